"""Settle what to feed the model: the user's samples, or generated ones that it accepts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import UsageError
from ..model.case import Feed
from ..model.io import generate, inputs
from ..model.io.load import Original
from ..options import Options
from ..runtime.runner import Runner
from .refusals import reference_timeout, refuse_if_not_a_failure

TRIES_FOR_FINITE = 3


class Chosen(NamedTuple):
    feeds: list[Feed]  # by the user's names
    generated: list[str]  # the inputs in them that we made up
    sample_names: list[str]


def input_ports(original: Original) -> dict[str, inputs.Port]:
    main = original.as_written.graph
    known = inputs.ports((v for v in main.input if v.name in original.inputs), {t.name for t in main.initializer})
    for port in known.values():
        if port.required and not port.element_type:
            raise UsageError(f"the input '{port.name}' is not a plain tensor; export the model with tensor inputs")
    return known


def choose(
    original: Original, named: Sequence[inputs.NamedSample], options: Options, runners: Sequence[Runner]
) -> Chosen:
    needed = {name: port for name, port in input_ports(original).items() if port.required}
    samples, sample_names = [sample.arrays for sample in named], [sample.name for sample in named]
    shapes = generate.parse_shapes(options.shapes, needed)
    missing = [port for name, port in needed.items() if not samples or name not in samples[0]]
    if samples and (unsized := [port for port in missing if port.name not in shapes]):
        raise UsageError(f"the inputs lack '{unsized[0].name}'; add it to --inputs, or have it generated with --shape")
    for sample in named:
        refuse_other_names(sample, samples[0])
    if not missing:
        return Chosen(list(samples or [{}]), [], sample_names)
    feeds = _accepted(original, samples or [{}], missing, shapes, runners, options)
    return Chosen(feeds, [port.name for port in missing], sample_names)


def refuse_other_names(sample: inputs.NamedSample, first: Feed) -> None:
    if not sample.arrays.keys() <= first.keys():
        raise UsageError(f"{sample.name} has an input that the first sample lacks; give the same names in each")


def _accepted(
    original: Original,
    samples: Sequence[Feed],
    missing: Sequence[inputs.Port],
    shapes: Mapping[str, Sequence[int]],
    runners: Sequence[Runner],
    options: Options,
) -> list[Feed]:
    """The first guess that runs, and if possible gives finite outputs."""
    complaint = None
    for runner in runners:
        ran: list[list[Feed]] = []
        for guess in generate.guesses(missing, shapes, options.seed, options.shares_shapes):
            feeds: list[Feed] = [{**sample, **guess} for sample in samples]
            outcome = runner.run(original.case(feeds[:1]), reference_timeout(options.timeout))
            if outcome.fault and outcome.fault.out_of_resources and not (ran or complaint):
                refuse_if_not_a_failure(outcome.fault, runner, options.timeout, original.names)
            if outcome.fault and outcome.fault.stage != "run":
                break
            if outcome.fault and outcome.fault.kind == "error":
                complaint = complaint or outcome.fault.text
                continue
            if all(np.isfinite(array).all() for run in outcome.runs for array in run if array.dtype.kind == "f"):
                return feeds
            ran.append(feeds)
            if len(ran) == TRIES_FOR_FINITE:
                break
        if ran:
            return ran[0]
        if complaint:
            said = original.names.quote(complaint)
            raise UsageError(f"the model accepts none of the generated inputs ({said}); give --inputs or --shape")
    guess = next(generate.guesses(missing, shapes, options.seed))  # no side loads the model, so any feed will do
    return [{**sample, **guess} for sample in samples]
