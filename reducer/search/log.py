"""What --verbose says of a search: a line for each candidate, and in the end a count for each pass."""

import logging
from collections import defaultdict
from dataclasses import dataclass

from ..model.case import Case
from ..values import slots

logger = logging.getLogger("ortreduce")


@dataclass
class Counts:
    candidates: int = 0
    kept: int = 0
    sessions: int = 0  # of the target
    seconds: float = 0.0


class PassLog:
    def __init__(self) -> None:
        self._counts: defaultdict[str, Counts] = defaultdict(Counts)

    def candidate(self, pass_name: str, case: Case, result: str, kept: bool, seconds: float) -> None:
        self._counts[pass_name].candidates += 1
        if kept:
            self._counts[pass_name].kept += 1
        if logger.isEnabledFor(logging.INFO):  # counting a large model's values takes time
            values = sum(slot.size for slot in slots.slots(case))
            size = f"nodes {case.node_count:,}, values {values:,}"
            logger.info("  %-22s %-32s %-36s %.3f s", pass_name, size, result, seconds)

    def spent(self, pass_name: str, sessions: int, seconds: float) -> None:
        self._counts[pass_name].sessions += sessions
        self._counts[pass_name].seconds += seconds

    def summarize(self, all_sessions: int) -> None:
        row = "  %-22s %10s %6s %16s %8s"
        logger.info(row, "pass", "candidates", "kept", "target sessions", "seconds")
        for name, counts in self._counts.items():
            if counts.candidates or counts.sessions:
                logger.info(row, name, counts.candidates, counts.kept, counts.sessions, f"{counts.seconds:.2f}")
        in_passes = sum(counts.sessions for counts in self._counts.values())
        logger.info(row, "outside the passes", "", "", all_sessions - in_passes, "")
