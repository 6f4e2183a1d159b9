"""Define Runner, the interface between a side and the layers above, and Outcome, the result of running a case.

`runners.py` has the implementations.
"""

import re
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ..model.case import Case, Feed
from ..model.graph import Schema
from . import profiles, side_settings
from .pool import ERRORS_ONLY, Pool
from .profiles import Profile
from .providers import WEB
from .sides import Side

Runs = Sequence[Sequence[np.ndarray]]  # for each run, its outputs
# These messages show that the machine ran out of memory or disk space, which says nothing about the model.
_OUT_OF_RESOURCES = re.compile(
    r"bad[_ ]alloc|MemoryError|out ?of ?(device )?memory|failed to allocate|unable to allocate|ALLOC_FAILED"
    r"|ALLOCATION_FAILED|is smaller than requested bytes|no space left|^(signal 9|SIGKILL|exit status 137)$",
    re.IGNORECASE,
)

LARGE_MODEL_BYTES = 256 << 20  # such a model is held by one session at a time
SLOW_RUN_SECONDS = 1  # a run of the reference that takes this long is worth sparing, or giving a worker of its own


@dataclass(frozen=True)
class Fault:
    """A Fault says how a session went wrong, and at which stage."""

    kind: str  # "error", "crash" or "hang"; "check" from the user's command; "unknown" if it cannot tell
    stage: str  # "load" or "run"; "build" for a compiler's error in either
    text: str
    printed: str = ""  # private: what the user's program has said of its error

    @property
    def out_of_resources(self) -> bool:
        return _OUT_OF_RESOURCES.search(self.text) is not None

    @property
    def tells_nothing(self) -> bool:
        """This is true if the model may have been right in spite of the fault."""
        return self.kind == "unknown" or self.out_of_resources


@dataclass(frozen=True)
class Outcome:
    """An Outcome holds what one session gave: the outputs of its runs, any fault, and where its nodes ran."""

    runs: list[list[np.ndarray]] = field(default_factory=list)  # the outputs of each run that ended well
    fault: Fault | None = None
    seconds: float = 0.0
    declared: Sequence[tuple[str, str, list[int | str | None]]] = ()  # each output's name, type and inferred shape
    placement: Sequence[tuple[str, str]] | None = None  # each node's provider, where the release tells
    node_counts: Mapping[str, int] = field(default_factory=dict)  # by provider; old releases count a partition as one
    log: str = ""
    last_run_seconds: float = 0.0
    state: Mapping[str, int] = field(default_factory=dict)  # the case's state_positions, for later runs

    @property
    def providers(self) -> list[str]:
        """These are the providers that ran nodes, if the engine tells."""
        return sorted(self.node_counts)

    @property
    def is_slow(self) -> bool:
        return self.last_run_seconds >= SLOW_RUN_SECONDS

    def nodes_on(self, provider: str) -> frozenset[str] | None:
        """Return the names of the nodes that ran on a provider, or None if the engine does not tell."""
        if self.placement is None:
            return None
        return frozenset(node for node, place in self.placement if place == provider)


@dataclass(frozen=True)
class Runner(ABC):
    """A Runner runs cases on one side. `runners.runner_for` makes one."""

    side: Side
    role: str
    pool: Pool
    log_level: int = ERRORS_ONLY
    fresh_process: bool = False  # a new process for each session, since some failures depend on earlier ones
    single_thread: bool = False  # a thread pool takes longer to start than a tiny model does to run
    optimized_path: Path | None = None  # where the engine is to save the graph that it really runs
    as_in_a_program: bool = False  # without the settings that keep our workers out of each other's way
    profile_prefix: Path | None = None  # where the engine is to save the time of each node
    profile: Profile | None = None  # the user's shape profile, which was taken out of the side's options
    _tally: Counter[str] = field(default_factory=Counter)  # shared with the runner's variants

    @property
    def sessions(self) -> int:
        """This is the number of sessions that this runner and its variants have made."""
        return self._tally["sessions"]

    @property
    def cost(self) -> int:
        """This counts the same sessions, but each one as often as it built an engine, and at least once."""
        return self._tally["cost"]

    @property
    def python(self) -> str:
        """This is the interpreter that holds the side's engine."""
        return sys.executable

    @property
    def lowered(self) -> str:
        """This is the coarser type in which the side computes float32 tensors, or "" if there is none."""
        return side_settings.lowered_type(self.side, self.about)

    def on(self, side: Side) -> "Runner":
        """Return a variant of this runner for another side of the same engine."""
        return replace(self, side=side)

    def side_for(self, case: Case) -> Side:
        """Return the side with the user's shape profile, if any, carried over to this case."""
        return profiles.applied(self.side, self.profile, case) if self.profile else self.side

    def is_in_doubt(self, outcome: Outcome) -> bool:
        """Return whether a browser has crashed.

        Something other than the model may have ended it, so the crash counts only if it happens a second time.
        """
        return self.side.provider == WEB and outcome.fault is not None and outcome.fault.kind == "crash"

    def run(
        self,
        case: Case,
        timeout: float | None,
        path: Path | None = None,
        elsewhere: Callable[[], Outcome | None] = lambda: None,
    ) -> Outcome:
        """Run the case's feeds in one new session. With `path`, that file may stand in for the case's model.

        `elsewhere` gives the outcome if another worker has been asked for it. The session counts all the same.
        """
        with self.counted(profiles.builds_for(self.side_for(case), case)):
            return elsewhere() or self._run(case, timeout, path)

    def counted(self, builds: int = 0) -> AbstractContextManager[None]:
        """Return a context that counts as one session, in which this many engines are built."""
        self._tally.update(sessions=1, cost=builds or 1)
        return self.pool.meter.session(self.role in ("target", "measured target"), builds)

    @abstractmethod
    def _run(self, case: Case, timeout: float | None, path: Path | None) -> Outcome: ...

    @abstractmethod
    def prove_alive(self, timeout: float | None) -> None:
        """Raise SideCannotStart unless a trivial model runs."""

    # The methods below need a session that stays open, which a command lacks.

    def open(self, case: Case, timeout: float | None, path: Path | None) -> Outcome:
        """Open a new session for the case, and run nothing yet."""
        return Outcome()

    def resume(self, before: Outcome, feeds: Iterable[Feed], timeout: float | None) -> Outcome:
        """Run more feeds in the session that gave `before`."""
        return before

    def run_each(self, case: Case, feeds: Iterable[Feed], timeout: float | None) -> Iterator[list[np.ndarray] | None]:
        """Yield the outputs for each feed, or None where it fails. One session serves as long as it lives."""
        session = None
        for feed in feeds:
            session = session or self.open(replace(case, feeds=(feed,), state={}), timeout, None)
            outcome = session if session.fault else self.resume(session, [feed], timeout)
            yield outcome.runs[0] if outcome.runs else None
            survives = outcome.fault is None or (outcome.fault.kind == "error" and self.side.facts.survives_errors)
            if self.side.engine.builds_for_feeds or not (survives or session.fault):
                session = None

    def measure(
        self, request: Mapping[str, Any], feeds: Sequence[Feed], timeout: float | None
    ) -> dict[str, Any] | Fault:
        """Have the worker carry out one step of a measurement, and return its figures."""
        return Fault("unknown", "run", "this side cannot be measured")

    def release(self) -> None:  # noqa: B027
        """Close the session, to free its memory."""

    def about(self) -> dict[str, Any]:
        """Return what the engine says of itself, such as its "version"."""
        return {}

    def libraries(self) -> dict[str, str]:
        """Return the versions of the libraries that the side has loaded."""
        return {}

    def schemas(self, operators: Iterable[str]) -> dict[str, Schema]:
        """Return the engine's own schemas for these operators."""
        return {}


def trivial_case() -> Case:
    """Return a case of one Add node, which any working side can run."""
    given, result = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]) for name in ("x0", "y0"))
    graph = helper.make_graph([helper.make_node("Add", ["x0", "x0"], ["y0"], "n0")], "graph", [given], [result])
    model = helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)])
    return Case(model, ({"x0": np.array([1, 2], np.float32)},))
