"""A metric and its figures, in words."""

import math
from dataclasses import dataclass
from typing import Any

from ..oracle.figures import Figures
from ..oracle.metric import Metric, Ruling, Score
from ..standalone.compare import Tolerance
from ..standalone.shell import command_line
from . import shares

OUTPUTS_NAMED = 3


@dataclass(frozen=True)
class Measures:
    """Of all samples."""

    metric: Metric
    tolerance: Tolerance
    score: Score

    @property
    def ruling(self) -> Ruling:
        return self.metric.ruling(self.score, self.tolerance)

    def worst_first(self) -> list[tuple[str, Figures]]:
        def badness(entry: tuple[str, Figures]) -> tuple[Ruling, float]:
            return self.metric.on_output(*entry, self.tolerance), entry[1].share

        return sorted(self.score.figures.items(), key=badness, reverse=True)

    def lines(self, most: int | None = OUTPUTS_NAMED) -> list[str]:
        """None where the largest error says all."""
        if not self.metric.decides:
            return []
        lines = [f"{name}: {self._described(name, figures)}" for name, figures in self.worst_first()[:most]]
        return [*lines, *([f"Your function refuses {self.score.refused} of the samples."] * bool(self.score.refused))]

    def missed_limit(self) -> str:
        """Return the first of the user's limits that is missed, with its figure, or "" if there is none."""
        for name, figures in self.worst_first():
            for limit in self.metric.limits:
                if limit.applies(name, figures) and not limit.holds(figures):
                    return f"{limit.kind} is {limit.figure(figures):.4g}, and you asked for {limit.value:g}"
        return ""

    def deciding_flags(self) -> str:
        """For an open ruling."""
        name, _ = self.worst_first()[0]
        labels, values = (command_line(["--metric", f"{name}={limit}"]) for limit in ("top1:0.99", "cosine:0.99"))
        return f"If '{name}' holds scores for labels or tokens, add {labels}; if it is an embedding, {values}."

    def as_json(self) -> dict[str, Any] | None:
        def of_output(figures: Figures) -> dict[str, float | None]:
            found = {"max": figures.largest, "cosine": figures.cosine, "top1": figures.top1, "kl": figures.kl}
            return {kind: value if math.isfinite(value) else None for kind, value in found.items()}

        return (
            {name: of_output(figures) for name, figures in self.score.figures.items()} if self.metric.decides else None
        )

    def _described(self, name: str, figures: Figures) -> str:
        labels = f"{figures.agreeing:,} of {figures.rows:,} labels agree (top1 {figures.top1:.4g})"
        if not figures.is_float:
            return labels
        if math.isinf(figures.largest):
            return shares.error(math.inf)
        asked = {limit.kind for limit in self.metric.limits if limit.applies(name, figures)}
        parts = {"cosine": f"cosine {figures.cosine:.5g}", "top1": labels, "kl": f"kl {figures.kl:.2g}"}
        fitting = [text for kind, text in parts.items() if figures.may_be_scores or kind in asked]
        return ", ".join([f"max {figures.largest:.2g}", *fitting])


def limit(metric: Metric, tolerance: Tolerance) -> str:
    own = [*map(str, metric.limits), *["your function"] * bool(metric.functions)]
    if not tolerance.share:
        own.append(f"your --atol {tolerance.atol:g} and --rtol {tolerance.rtol:g}")
    if own:
        return f"The limit is {', '.join(own)}."
    labels = ", if the labels hold" if metric.is_lossy else ""
    return f"A relative error of up to {shares.percent(tolerance.share)} is normal here{labels}."
