"""What running a case gives."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

Runs = Sequence[Sequence[np.ndarray]]  # for each run, its outputs
# The machine's trouble, which says nothing about the model.
_OUT_OF_RESOURCES = re.compile(
    r"bad[_ ]alloc|MemoryError|out ?of ?(device )?memory|failed to allocate|unable to allocate|ALLOC_FAILED"
    r"|ALLOCATION_FAILED|is smaller than requested bytes|no space left|^(signal 9|SIGKILL|exit status 137)$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Fault:
    kind: str  # "error", "crash" or "hang"; "check" from the user's command; "unknown" if it cannot tell
    stage: str  # "load" or "run"; "build" for a compiler's error in either
    text: str
    printed: str = ""  # private: what the user's program has said of its error

    @property
    def out_of_resources(self) -> bool:
        return _OUT_OF_RESOURCES.search(self.text) is not None

    @property
    def tells_nothing(self) -> bool:
        """Whether the model may have been right all the same."""
        return self.kind == "unknown" or self.out_of_resources


@dataclass(frozen=True)
class Outcome:
    runs: list[list[np.ndarray]] = field(default_factory=list)  # the outputs of each run that ended well
    fault: Fault | None = None
    seconds: float = 0.0
    declared: Sequence[tuple[str, str, list[int | str | None]]] = ()  # each output's name, type and inferred shape
    placement: Sequence[tuple[str, str]] | None = None  # each node's provider, where the release tells
    node_counts: Mapping[str, int] = field(default_factory=dict)  # by provider; old releases count a partition as one
    log: str = ""
    last_run_seconds: float = 0.0
    state: Mapping[str, int] = field(default_factory=dict)  # of the session's case, for runs that follow

    @property
    def providers(self) -> list[str]:
        """Those that ran nodes, where the engine tells."""
        return sorted(self.node_counts)

    def nodes_on(self, provider: str) -> frozenset[str] | None:
        if self.placement is None:
            return None
        return frozenset(node for node, place in self.placement if place == provider)
