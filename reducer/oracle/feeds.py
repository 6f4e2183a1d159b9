"""Settle what to feed the model: the user's samples, or generated ones that it accepts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import UsageError
from ..model import generate, inputs
from ..model.case import Feed
from ..model.load import Original
from ..runtime.outcome import Runner


def choose(
    original: Original, specs: Sequence[Any], shape_specs: Sequence[str], runners: Sequence[Runner], seed: int
) -> tuple[list[Feed], list[str]]:
    """The feeds, by the user's names, and which inputs in them are generated."""
    known = inputs.ports(original.as_written.graph.input)
    weights = {tensor.name for tensor in original.as_written.graph.initializer}
    known = {name: port for name, port in known.items() if name in original.inputs}
    needed = {name: port for name, port in known.items() if name not in weights}
    for port in (port for port in needed.values() if not port.element_type):
        raise UsageError(f"the input '{port.name}' is not a plain tensor; export the model with tensor inputs")
    samples = inputs.read_samples(
        specs, needed if len(needed) == 1 and len(specs) == 1 and _is_bare(specs[0]) else known
    )
    shapes = generate.parse_shapes(shape_specs, needed)
    missing = [port for name, port in needed.items() if not samples or name not in samples[0]]
    if samples and (unsized := [port for port in missing if port.name not in shapes]):
        raise UsageError(f"the inputs lack '{unsized[0].name}'; add it to --inputs, or have it generated with --shape")
    if any(sample.keys() != samples[0].keys() for sample in samples):
        raise UsageError("the samples in --inputs do not all have the same names; give the same inputs in each")
    if not missing:
        return list(samples or [{}]), []
    return _accepted(original, samples or [{}], missing, shapes, runners, seed), [port.name for port in missing]


def _is_bare(spec: Any) -> bool:
    """A lone array needs no name if the model has one input, however many weights it also lists as inputs."""
    return (
        not isinstance(spec, Mapping)
        and "=" not in str(spec)
        and not str(spec).strip().lower().endswith((".npz", ".json"))
    )


def _accepted(
    original: Original,
    samples: Sequence[Feed],
    missing: Sequence[inputs.Port],
    shapes: Mapping[str, Sequence[int]],
    runners: Sequence[Runner],
    seed: int,
) -> list[Feed]:
    """The first guess that runs, and if possible gives finite outputs."""
    complaint = None
    for runner in runners:
        ran: list[list[Feed]] = []
        for guess in generate.guesses(missing, shapes, seed):
            feeds: list[Feed] = [{**sample, **guess} for sample in samples]
            outcome = runner.run(original.case(feeds[:1]), None)
            if outcome.fault and outcome.fault.stage == "load":
                break
            if outcome.fault and outcome.fault.kind == "error":
                complaint = complaint or outcome.fault.text
                continue
            ran.append(feeds)
            finite = all(np.isfinite(a).all() for run in outcome.runs for a in run if a.dtype.kind == "f")
            if finite or len(ran) == 3:
                return ran[-1 if finite else 0]
        if ran:
            return ran[0]
        if complaint:
            said = original.names.restore(" ".join(complaint.split()))[-200:]
            raise UsageError(f"the model accepts none of the generated inputs ({said}); give --inputs or --shape")
    guess = next(generate.guesses(missing, shapes, seed))  # no side loads the model, so any feed will do
    return [{**sample, **guess} for sample in samples]
