"""Define what a command returns."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

WRITTEN = 0
NOTHING_TO_REDUCE = 1
JSON_VERSION = 1


class Verdict(enum.Enum):
    """A verdict says how a command ended, with its name in JSON and its exit status. See docs/verdicts.md."""

    BUG = "bug", WRITTEN
    BEYOND_TOLERANCE = "beyond_tolerance", WRITTEN
    FAILS_ON_BOTH = "fails_on_both", WRITTEN
    COMMAND_FAILS = "command_fails", WRITTEN
    SLOW = "slow", WRITTEN
    MEMORY = "memory", WRITTEN
    EXPORTER = "conversion", WRITTEN
    ANONYMIZED = "anonymized", WRITTEN
    BISECTED = "bisected", WRITTEN
    WITHIN_BAR = "within_bar", 0
    CAPTURED = "captured", WRITTEN

    AGREE = "agree", NOTHING_TO_REDUCE
    TF32 = "tf32", NOTHING_TO_REDUCE
    FP16_ROUNDING = "fp16_rounding", NOTHING_TO_REDUCE
    FP16_OVERFLOW = "fp16_overflow", NOTHING_TO_REDUCE
    FLIP = "flip", NOTHING_TO_REDUCE
    AMPLIFIED = "amplified", NOTHING_TO_REDUCE
    JITTER = "jitter", NOTHING_TO_REDUCE
    STALE_CACHE = "stale_cache", NOTHING_TO_REDUCE
    YOUR_PROGRAM = "your_program", NOTHING_TO_REDUCE
    CONVERSION = "conversion", NOTHING_TO_REDUCE
    MODEL = "model", NOTHING_TO_REDUCE
    SLOW_AS_A_WHOLE = "slow", NOTHING_TO_REDUCE
    MEMORY_AS_A_WHOLE = "memory", NOTHING_TO_REDUCE
    UNDECIDED = "undecided", NOTHING_TO_REDUCE
    CANNOT_TELL = "undecided", 2  # a gate in CI must neither pass nor fail on this
    BEYOND_BAR = "beyond_bar", 1
    NOTHING_CAPTURED = "nothing_captured", NOTHING_TO_REDUCE

    BAD_USAGE = "bad_usage", 2
    NOT_SHAREABLE = "not_shareable", 3
    UNEXPLAINED = "unexplained", 3
    INTERNAL_ERROR = "internal_error", 4
    INTERRUPTED = "interrupted", 130

    def __init__(self, key: str, exit_code: int) -> None:
        self.key = key
        self.exit_code = exit_code


OF_CONVERSIONS = (Verdict.CONVERSION, Verdict.EXPORTER, Verdict.UNDECIDED)


class Written(NamedTuple):
    """This holds the files that a command wrote: those that may be shared, and the private ones."""

    shareable: tuple[Path, ...] = ()
    private: tuple[Path, ...] = ()


NO_FILES = Written()


@dataclass(frozen=True)
class Result:
    """A result is what a command found and wrote. All of it is private, except the files that `shareable` lists."""

    exit_code: int
    verdict: str
    summary: str  # what the command prints
    shareable: tuple[Path, ...] = ()
    private: tuple[Path, ...] = ()
    findings: Mapping[str, Any] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        """Return what --json prints."""
        files = {"shareable": list(map(str, self.shareable)), "private": list(map(str, self.private))}
        head = {"version": JSON_VERSION, "exit_code": self.exit_code, "verdict": self.verdict, "summary": self.summary}
        return {**head, "files": files, **self.findings}


def result_of(
    verdict: Verdict, summary: str, written: Written = NO_FILES, findings: Mapping[str, Any] | None = None
) -> Result:
    """Build a result with the verdict's name and exit status."""
    return Result(verdict.exit_code, verdict.key, summary, written.shareable, written.private, findings or {})
