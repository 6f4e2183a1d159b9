"""Describe a metric, its figures and the tolerance, in words and as JSON."""

import math
from typing import Any, NamedTuple

from ..oracle.figures import Figures, Labels
from ..oracle.metric import TEXT, Limit, Measures, Metric, Ruling
from ..oracle.outputs import Kind, Output, Reading
from ..standalone.compare import Tolerance
from ..standalone.processes import command_line
from .wording import count, describe_error, finite, percent

OUTPUTS_NAMED = 3
KINDS_IN_JSON = ("max", "cosine", "top1", "kl")


class Question(NamedTuple):
    """A question says why a ruling is open, and how the user can settle it."""

    doubt: str  # a clause
    advice: str  # whole sentences


def describe_outputs(measures: Measures, most: int | None = OUTPUTS_NAMED) -> list[str]:
    """Return a line of figures for each of the worst outputs. There are none where the relative error says it all."""
    if not measures.metric.decides:
        return []
    worst = [(name, figures) for name, figures in measures.worst_first() if is_worth_a_line(measures, name)][:most]
    lines = [f"{name}: {_describe_output(measures.metric, name, figures)}" for name, figures in worst]
    if measures.score.refused:
        lines.append(f"Your function refuses {measures.score.refused} of the samples.")
    return lines


def is_worth_a_line(measures: Measures, name: str) -> bool:
    """Return whether an output is a result, or else a state that is not right."""
    ruling = measures.metric.on_output(name, measures.score.figures[name], measures.tolerance)
    return measures.metric.kind_of(name) is not Kind.STATE or ruling is not Ruling.RIGHT


def describe_missed_limit(measures: Measures) -> str:
    """Return the first of the user's limits that is missed, with its figure, or "" if there is none."""
    for name, figures in measures.worst_first():
        for limit in measures.metric.limits:
            if figures.is_broken or not limit.applies(name, figures) or limit.rule_on(figures) is not Ruling.WRONG:
                continue
            if limit.kind == TEXT:
                return "it writes another text"
            return f"{limit.kind} is {limit.worst_figure(figures):.4g}, and you asked for {limit.value:g}"
    return ""


def ask(measures: Measures) -> Question:
    """Return why the ruling is open, and the flags that would settle it."""
    metric, ruling = measures.metric, measures.ruling
    name, figures = measures.worst_first()[0]

    def flag(option: str, value: object) -> str:
        return command_line([option, f"{name}={value}"])

    if ruling is Ruling.NOTHING_COMPARED:
        if name in metric.masks:
            advice = "--mask keeps the positions where its input is not 0, and --padding those where it is 0."
            return Question(f"the mask leaves nothing of '{name}'", advice)
        return Question("all outputs are empty", "Give samples that have results.")
    if ruling is Ruling.FUNCTION_CANNOT_FAIL:
        advice = "Check that your --metric compares its first argument, the expected outputs, with its second."
        return Question("your function also accepts noise, zeros and negated outputs", advice)
    if ruling is Ruling.NO_LABELS:
        advice = (
            f"Use {flag('--metric', 'cosine:0.99')} for an embedding, or {flag('--metric', 'max:0.05')} for values."
        )
        scores = f"If it holds class scores, add {flag('--class-axis', -1)}."
        return Question(f"'{name}' has no labels or scores for your metric to judge", f"{advice} {scores}")
    if ruling is Ruling.CANNOT_FAIL:
        doubt = f"a constant answer would pass too, and '{name}' is not near enough to the truth to rule that out"
        return Question(doubt, f"Give samples whose answers differ, or a stricter --metric, such as {name}=max:0.01.")
    if ruling is Ruling.READINGS_DISAGREE:
        flags = [
            flag("--class-axis", one.axis) if one.threshold is None else flag("--threshold", f"{one.threshold:g}")
            for one in figures.readings
        ]
        return Question(
            f"the result depends on how '{name}' gives its labels", f"Beside --metric, add {' or '.join(flags)}."
        )
    labels, values = (flag("--metric", limit) for limit in ("top1:0.99", "cosine:0.99"))
    if metric.kind_of(name) is Kind.EMBEDDING:
        return Question("the measures disagree", f"Say how close the embedding has to be, as in {values}.")
    advice = f"If '{name}' holds scores for labels or tokens, add {labels}; if it is an embedding, {values}."
    return Question("the measures disagree", advice)


def as_json(measures: Measures | None) -> dict[str, Any] | None:
    """Return the figures of each output, or None where only the tolerance decides. One without a meaning is null."""
    if measures is None or not measures.metric.decides:
        return None
    kinds = [*KINDS_IN_JSON, *(limit.kind for limit in measures.metric.limits if limit.kind == "rank")]
    return {
        name: {kind: finite(Limit(name, kind, 0).worst_figure(figures)) for kind in kinds}
        for name, figures in measures.score.figures.items()
    }


def _describe_output(metric: Metric, name: str, figures: Figures) -> str:
    """Return the measures that the user has asked for, and those that mean something for this kind of output."""
    if figures.is_broken:
        return describe_error(math.inf)
    if not figures.counted:
        return "there is nothing to compare"
    kind, readings = metric.kind_of(name), figures.readings
    asked = {limit.kind for limit in metric.limits if limit.applies(name, figures)}
    parts = [f"max {figures.largest:.2g}"] if figures.is_float else []
    has_classes = any(reading.threshold is None for reading in readings)
    may_be_embedding = kind is Kind.UNKNOWN and figures.may_be_scores and has_classes and not asked
    if figures.is_float and ("cosine" in asked or kind is Kind.EMBEDDING or may_be_embedding):
        parts.append(f"cosine {figures.cosine:.5g}")
    if "rank" in asked and (rank := Limit(name, "rank", 0).worst_figure(figures)) is not None:
        parts.append(f"rank {rank:.4g}")
    # One score that never crosses its threshold is more likely a measurement, such as a price.
    never_crosses = not has_classes and all(len(labels.true_labels) == 1 for labels in readings.values())
    is_values = kind is Kind.UNKNOWN and (bool(asked or metric.functions) or never_crosses)
    if not figures.is_float or asked & {"top1", "kl"} or (figures.may_be_scores and not is_values):
        names_axis = len(readings) > 1 or metric.outputs.get(name, Output()).axis not in (None, -1)
        parts += [_describe_labels(*entry, kind, figures.is_float, names_axis) for entry in readings.items()]
    is_by_default = metric.is_lossy and not asked and not metric.functions and figures.may_be_scores
    if is_by_default and (error := max((one.spread.centred_error for one in readings.values()), default=0)):
        parts.append(f"centred error {percent(error)}")
    if ties := sum(pick.actual != pick.expected and not pick.is_clear for step in figures.picks for pick in step):
        parts.append(f"{count(ties, 'token')} changed at a near tie")
    return ", ".join(parts)


def _describe_labels(reading: Reading, labels: Labels, kind: Kind, has_scores: bool, names_axis: bool) -> str:
    how = f" along axis {reading.axis}" if names_axis else ""
    if reading.threshold is not None:
        how = f" at the threshold {reading.threshold:g}"
    unit = "tokens" if kind is Kind.NEXT_TOKEN else "labels"
    agree = f"{labels.agreeing:,} of {labels.rows:,} {unit} agree{how} (top1 {labels.top1:.4g})"
    return f"{agree}, kl {labels.kl:.2g}" if has_scores else agree


def name_of_bound(metric: Metric) -> str:
    """Return the word for what a model has to meet: a "limit" of the user's --metric, or else a "tolerance"."""
    return "limit" if metric.limits or metric.functions else "tolerance"


def describe_tolerance(metric: Metric, tolerance: Tolerance) -> str:
    """Return a sentence that says how large a difference may be: by the user's own options, or by default."""
    own = ["the same text, except at near ties" if limit.kind == TEXT else str(limit) for limit in metric.limits]
    if metric.functions:
        own.append("your function")
    if not tolerance.share:
        own.append(f"your --atol {tolerance.atol:g} and --rtol {tolerance.rtol:g}")
    if own:
        return f"The {name_of_bound(metric)} is {', '.join(own)}."
    labels = ", if the labels hold" if metric.is_lossy else ""
    return f"The tolerance is {percent(tolerance.share)}{labels}."
