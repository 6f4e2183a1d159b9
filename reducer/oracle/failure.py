"""Trials and failures: what comparing one case has shown, and when two failures are the same one."""

import enum
import re
from dataclasses import dataclass

from ..runtime.runner import Outcome
from ..standalone.compare import gist
from ..thresholds import LARGE_ERRORS

MISMATCHES = ("values", "nonfinite", "shape")  # from the least severe to the most severe
SLOW, MEMORY = "slow", "memory"
SMALLEST_TELLING_GAP = 1e-5


@dataclass(frozen=True)
class Failure:
    """A failure describes how a trial has failed."""

    kind: str  # one of MISMATCHES, or "error", "crash", "hang", "check", "slow" or "memory"
    run: int = 0
    stage: str = ""
    text: str = ""
    output: str = ""
    relative_error: float = 0.0  # relative to the output's largest values
    gap: float = 0.0  # the largest absolute difference
    ratio: float = 0.0  # of the target's time or memory to the reference's
    finite_reference: bool = True
    on_provider: frozenset[str] | None = None  # the nodes that the target's provider took, where the release tells

    printed: str = ""  # private: the lines in which the user's program has said what went wrong

    @property
    def words(self) -> str:
        """The failure's message. What the user's program has printed is preferred."""
        return self.printed or self.text

    @property
    def is_mismatch(self) -> bool:
        return self.kind in MISMATCHES

    @property
    def category(self) -> str:
        return "mismatch" if self.is_mismatch else self.kind

    @property
    def blamed(self) -> set[str]:
        """The nodes and values that an error names."""
        return set(re.findall(r"(?<![A-Za-z0-9])[vn]\d+(?:__\d+)*", self.words))

    def same_as(self, earlier: "Failure", upstream: bool = False, moved: bool = False) -> bool:
        """Whether this is still the earlier failure.

        `upstream` allows the cause of a mismatch to look unlike its effect, as when wrong values end in a NaN.
        `moved` allows an error another stage and text if it names the same value. That is for a node that was lifted
        out of a body, since a runtime checks some things at load in the main graph, and only when running in a body.
        """
        if self.is_mismatch and earlier.is_mismatch:
            new_nan_on_reference = earlier.finite_reference and not self.finite_reference
            return upstream or (self.kind == earlier.kind and not new_nan_on_reference)
        if self.kind != earlier.kind:
            return False
        if moved and any(name.startswith("v") for name in self.blamed & earlier.blamed):
            return True
        same_text = gist(self.text) == gist(earlier.text) if self.kind == "error" else self.text == earlier.text
        if _without_numbers(self.printed) != _without_numbers(earlier.printed):
            return False
        return self.stage == earlier.stage and (same_text or self.kind == "hang")

    def as_large_as(self, earlier: "Failure") -> bool:
        """Return whether this difference is still about as large as the earlier one.

        A large difference has to stay large, or the search would drift down into rounding.
        """
        if self.kind != "values" or not earlier.is_mismatch:
            return True
        exceeded = (large for large in LARGE_ERRORS if earlier.relative_error > large)
        least_error = next(exceeded, earlier.relative_error / 4)
        return self.relative_error > least_error and self.gap >= min(SMALLEST_TELLING_GAP, earlier.gap / 1000)


def _without_numbers(printed: str) -> list[str]:
    return [word for word in gist(printed).split() if word.lower() not in ("nan", "inf")]


class Status(enum.Enum):
    """A status says whether a trial has passed, has failed or could not tell.

    A search may treat UNKNOWN like PASSED, since it only looks for failures. A cure may not.
    """

    PASSED = "passes"
    FAILED = "fails"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Trial:
    """A trial is the result of comparing one case."""

    status: Status
    failure: Failure | None = None
    expected: Outcome | None = None  # None where there is no reference
    actual: Outcome | None = None  # None where the reference refused the case
    remark: str = ""  # why it is unknown, or why a difference does not count
    relative_error: float | None = None  # set even within the tolerance; None if nothing was compared
    is_open: bool = False  # the trial has not passed, but might pass by a metric of the user's

    @property
    def passed(self) -> bool:
        return self.status is Status.PASSED

    @property
    def mismatch(self) -> Failure | None:
        return self.failure if self.failure and self.failure.is_mismatch else None

    @property
    def outcomes(self) -> dict[str, Outcome]:
        """The outcomes of the sides that ran, by role."""
        both = {"reference": self.expected, "target": self.actual}
        return {role: outcome for role, outcome in both.items() if outcome}

    def excuse(self, remark: str) -> "Trial":
        """Return this trial as passed, with the reason why its difference is no failure after all."""
        return Trial(Status.PASSED, None, self.expected, self.actual, remark, self.relative_error)
