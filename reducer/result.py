"""What a command returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

WRITTEN, NOTHING_TO_REDUCE, BAD_USAGE, NOT_SHAREABLE, INTERNAL_ERROR, INTERRUPTED = 0, 1, 2, 3, 4, 130
JSON_VERSION = 1


@dataclass(frozen=True)
class Result:
    """All of it is private but the files that `shareable` lists."""

    exit_code: int
    verdict: str
    summary: str  # what the command prints
    shareable: tuple[Path, ...] = ()
    private: tuple[Path, ...] = ()
    findings: Mapping[str, Any] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        """What --json prints."""
        files = {"shareable": list(map(str, self.shareable)), "private": list(map(str, self.private))}
        head = {"version": JSON_VERSION, "exit_code": self.exit_code, "verdict": self.verdict, "summary": self.summary}
        return {**head, "files": files, **self.findings}
