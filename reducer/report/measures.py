"""Describe a metric, its figures and the tolerance, in words and as JSON."""

import math
from typing import Any

from ..oracle.figures import Figures
from ..oracle.metric import Measures, Metric
from ..standalone.compare import Tolerance
from ..standalone.processes import command_line
from .wording import describe_error, percent

OUTPUTS_NAMED = 3


def describe_outputs(measures: Measures, most: int | None = OUTPUTS_NAMED) -> list[str]:
    """Return a line of figures for each of the worst outputs. There are none where the relative error says it all."""
    if not measures.metric.decides:
        return []
    worst = measures.worst_first()[:most]
    lines = [f"{name}: {_describe_output(measures.metric, name, figures)}" for name, figures in worst]
    if measures.score.refused:
        lines.append(f"Your function refuses {measures.score.refused} of the samples.")
    return lines


def describe_missed_limit(measures: Measures) -> str:
    """Return the first of the user's limits that is missed, with its figure, or "" if there is none."""
    for name, figures in measures.worst_first():
        for limit in measures.metric.limits:
            if limit.applies(name, figures) and not limit.holds(figures):
                return f"{limit.kind} is {limit.figure(figures):.4g}, and you asked for {limit.value:g}"
    return ""


def suggest_metric(measures: Measures) -> str:
    """Return the advice on which --metric would settle an open ruling."""
    name, _ = measures.worst_first()[0]
    labels, values = (command_line(["--metric", f"{name}={limit}"]) for limit in ("top1:0.99", "cosine:0.99"))
    return f"If '{name}' holds scores for labels or tokens, add {labels}; if it is an embedding, {values}."


def as_json(measures: Measures | None) -> dict[str, Any] | None:
    """Return the figures of each output, or None where only the tolerance decides."""
    if measures is None or not measures.metric.decides:
        return None

    def of_output(figures: Figures) -> dict[str, float | None]:
        found = {"max": figures.largest, "cosine": figures.cosine, "top1": figures.top1, "kl": figures.kl}
        return {kind: value if math.isfinite(value) else None for kind, value in found.items()}

    return {name: of_output(figures) for name, figures in measures.score.figures.items()}


def _describe_output(metric: Metric, name: str, figures: Figures) -> str:
    labels = f"{figures.agreeing:,} of {figures.rows:,} labels agree (top1 {figures.top1:.4g})"
    if not figures.is_float:
        return labels
    if math.isinf(figures.largest):
        return describe_error(math.inf)
    asked = {limit.kind for limit in metric.limits if limit.applies(name, figures)}
    parts = {"cosine": f"cosine {figures.cosine:.5g}", "top1": labels, "kl": f"kl {figures.kl:.2g}"}
    fitting = [text for kind, text in parts.items() if figures.may_be_scores or kind in asked]
    return ", ".join([f"max {figures.largest:.2g}", *fitting])


def name_of_bound(metric: Metric) -> str:
    """Return the word for what a model has to meet: a "limit" of the user's --metric, or else a "tolerance"."""
    return "limit" if metric.limits or metric.functions else "tolerance"


def describe_tolerance(metric: Metric, tolerance: Tolerance) -> str:
    """Return a sentence that says how large a difference may be: by the user's own options, or by default."""
    own = [str(limit) for limit in metric.limits]
    if metric.functions:
        own.append("your function")
    if not tolerance.share:
        own.append(f"your --atol {tolerance.atol:g} and --rtol {tolerance.rtol:g}")
    if own:
        return f"The {name_of_bound(metric)} is {', '.join(own)}."
    labels = ", if the labels hold" if metric.is_lossy else ""
    return f"The tolerance is {percent(tolerance.share)}{labels}."
