"""Make a metric from the command's options, or raise UsageError with what is wrong with them."""

import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ..errors import UsageError
from ..model import state
from ..model.case import Case
from ..model.decoder import Decoder
from ..model.inputs import Ports, find_port, ports
from ..model.load import ModelFile
from ..options import FUNCTION_IN_A_FILE, Options
from ..runtime.sides import suggest
from . import users_function
from .metric import AT_LEAST, AT_MOST, TEXT, Limit, Mask, Metric
from .outputs import Kind, Output, describe_outputs
from .users_function import UsersFunction


def parse_metric(options: Options, file: ModelFile, fed: Ports, decoder: Decoder | None) -> Metric:
    """Return the metric for this model. `fed` are the inputs that its samples have."""
    outputs = ports(file.as_written.graph.output)
    judged = [find_port(name, outputs).name for name in options.outputs] or list(outputs)
    limits, functions = [], []
    for spec in options.metric:
        if callable(spec):
            functions.append(UsersFunction(spec, getattr(spec, "__name__", "given")))
        elif in_a_file := FUNCTION_IN_A_FILE.fullmatch(spec.strip()):
            functions.append(users_function.load(Path(os.path.expanduser(in_a_file[1])), in_a_file[2]))
        else:
            limits.append(_parse_limit(spec, outputs))
    masks = dict(_parse_mask(spec, outputs, fed, marks_padding=False) for spec in options.mask)
    masks |= dict(_parse_mask(spec, outputs, fed, marks_padding=True) for spec in options.padding)
    described = _describe_outputs(options, file, outputs)
    if decoder:
        judged = [decoder.logits]
        described[decoder.logits] = Output(Kind.NEXT_TOKEN, axis=-1)
        limits = limits if limits or functions else [Limit(decoder.logits, TEXT, 0)]
    for name in filter(None, (*(limit.output for limit in limits), *masks)):
        if name not in judged and decoder:
            raise UsageError(f"'{name}' has a --metric, but --generate judges only '{decoder.logits}'; leave it out")
        if name not in judged:
            raise UsageError(f"'{name}' has a --metric or a --mask, but is not among --outputs; add it there")
    return Metric(limits, functions, frozenset(outputs) - set(judged), masks, described, decoder)


def _describe_outputs(options: Options, file: ModelFile, outputs: Ports) -> dict[str, Output]:
    """Return what each output holds, by the model itself and by the user's --class-axis and --threshold."""
    main = file.as_written.graph
    states = {*file.state.values(), *state.likely(main).values()}
    described = describe_outputs(main, states, Case(file.as_written, ()).opsets.get("", 1))
    axes = _parse_numbers("--class-axis", options.class_axis, outputs)
    limits = _parse_numbers("--threshold", options.threshold, outputs)
    for name, output in described.items():
        # A flag that names no output is meant for the scores, if the model has other outputs than embeddings.
        has_scores = any(other.kind not in (Kind.STATE, Kind.EMBEDDING) for other in described.values())
        is_meant = output.kind is not Kind.STATE and (output.kind is not Kind.EMBEDDING or not has_scores)
        axis, threshold = (given.get(name, given.get(None) if is_meant else None) for given in (axes, limits))
        rank = len(outputs[name].dims or ())
        if axis is not None and (axis % 1 or (outputs[name].dims is not None and not -rank <= axis < rank)):
            raise UsageError(f"--class-axis {axis:g} is no axis of the output: {outputs[name]}; write OUTPUT=AXIS")
        described[name] = output.with_flags(None if axis is None else int(axis), threshold)
    return described


def _parse_numbers(flag: str, specs: Sequence[str | float], outputs: Ports) -> dict[str | None, float]:
    """Return the number of each [OUTPUT=]NUMBER by its output, which is None where it names none."""
    numbers = {}
    for spec in specs:
        output, has_output, text = str(spec).rpartition("=")
        if not math.isfinite(number := _parse_number(text)):
            raise UsageError(f"{flag} {spec} needs a number; write it as NUMBER or OUTPUT=NUMBER")
        numbers[find_port(output, outputs).name if has_output else None] = number
    return numbers


def _parse_number(text: str) -> float:
    """Return the number in a text such as 0.99 or 99%, or NaN if there is none."""
    text = text.strip()
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return math.nan


def _parse_limit(spec: str, outputs: Ports) -> Limit:
    output, has_output, rest = spec.rpartition("=")
    kind, _, number = (part.strip().lower() for part in rest.partition(":"))
    if kind not in (kinds := [*AT_MOST, *AT_LEAST]):
        raise UsageError(f"'{spec}' is no metric, which is KIND:LIMIT or FILE.py:FUNCTION; {suggest(kind, kinds)}")
    value = _parse_number(number)
    least = -1 if kind == "cosine" else 0
    most = 1 if kind in AT_LEAST else sys.float_info.max
    if not least <= value <= most:
        span = f"from {least} to 1, as in {kind}:0.99" if kind in AT_LEAST else f"of zero or more, as in {kind}:0.01"
        raise UsageError(f"--metric {spec} needs a number {span}")
    return Limit(find_port(output, outputs).name if has_output else None, kind, value)


def _parse_mask(spec: str, outputs: Ports, fed: Ports, marks_padding: bool) -> tuple[str, Mask]:
    """Return the output and the mask that OUTPUT=INPUT names. Both names may hold an = of their own."""
    splits = [(spec[:at], spec[at + 1 :]) for at, character in enumerate(spec) if character == "="]
    if not splits:
        raise UsageError(f"'{spec}' is no mask; write it as OUTPUT=INPUT")
    output, given = next((split for split in splits if split[0].strip() in outputs), splits[0])
    return find_port(output, outputs).name, Mask(find_port(given, fed).name, marks_padding)
