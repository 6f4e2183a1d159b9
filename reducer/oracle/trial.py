"""What one try of a case has shown."""

import enum
from dataclasses import dataclass

from ..runtime.outcome import Outcome
from .failure import Failure


class Status(enum.Enum):
    """A search may treat UNKNOWN like PASSED, since it only looks for failures. A cure may not."""

    PASSED = "passes"
    FAILED = "fails"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Trial:
    status: Status
    failure: Failure | None = None
    expected: Outcome | None = None  # None where there is no reference
    actual: Outcome | None = None  # None where the reference refused the case
    remark: str = ""  # why it is unknown, or why a difference does not count

    @property
    def passed(self) -> bool:
        return self.status is Status.PASSED

    @property
    def outcomes(self) -> dict[str, Outcome]:
        """Of the sides that ran, by role."""
        both = {"reference": self.expected, "target": self.actual}
        return {role: outcome for role, outcome in both.items() if outcome}

    def excused(self, remark: str) -> "Trial":
        """The same runs, whose difference is no failure after all."""
        return Trial(Status.PASSED, None, self.expected, self.actual, remark)
