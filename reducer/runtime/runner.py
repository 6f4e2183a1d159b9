"""The interface between a side and the layers above."""

import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ..model.case import Case, Feed
from ..model.schemas import Schema
from . import precision, profiles
from .outcome import Outcome
from .pool import ERRORS_ONLY, Pool
from .profiles import Profile
from .providers import WEB
from .sides import Side

LARGE_MODEL_BYTES = 256 << 20  # such a model is held by one session at a time


@dataclass(frozen=True)
class Runner(ABC):
    """Runs cases on one side. `runners.runner_for` makes one."""

    side: Side
    role: str
    pool: Pool
    log_level: int = ERRORS_ONLY
    fresh_process: bool = False  # for each session, since some failures depend on what a process did before
    single_thread: bool = False  # a thread pool takes longer to start than a tiny model does to run
    optimized_path: Path | None = None  # where the engine is to save the graph that it really runs
    profile: Profile | None = None  # the user's shape profile, which the side itself has lost
    _tally: Counter[str] = field(default_factory=Counter)  # shared with the runner's variants

    @property
    def sessions(self) -> int:
        """How many this runner and its variants have made."""
        return self._tally["sessions"]

    @property
    def cost(self) -> int:
        """Those sessions, or the builds that they took."""
        return self._tally["cost"]

    @property
    def python(self) -> str:
        """The interpreter that holds the side's engine."""
        return sys.executable

    @property
    def lowered(self) -> str:
        """The coarser type in which the side computes float32 tensors, if any."""
        return precision.lowered(self.side, self.about)

    def on(self, side: Side) -> "Runner":
        """A variant for another side of the same engine."""
        return replace(self, side=side)

    def side_for(self, case: Case) -> Side:
        return profiles.applied(self.side, self.profile, case) if self.profile else self.side

    def is_in_doubt(self, outcome: Outcome) -> bool:
        """Return whether a browser has ended. Something else may have done that, so it counts only the second time."""
        return self.side.provider == WEB and outcome.fault is not None and outcome.fault.kind == "crash"

    def run(self, case: Case, timeout: float | None, path: Path | None = None) -> Outcome:
        """Run the case's feeds in one new session. With `path`, that file may stand in for the case's model."""
        builds = profiles.builds_for(self.side_for(case), case)
        self._tally.update(sessions=1, cost=builds or 1)
        with self.pool.meter.session(self.role == "target", builds):
            return self._run(case, timeout, path)

    @abstractmethod
    def _run(self, case: Case, timeout: float | None, path: Path | None) -> Outcome: ...

    @abstractmethod
    def prove_alive(self, timeout: float | None) -> None:
        """Raise SideCannotStart unless a trivial model runs."""

    # The rest needs a session that stays open, which a command lacks.

    def open(self, case: Case, timeout: float | None, path: Path | None) -> Outcome:
        """A new session for the case, in which nothing has run yet."""
        return Outcome()

    def resume(self, before: Outcome, feeds: Iterable[Feed], timeout: float | None) -> Outcome:
        """Go on in the session that gave `before`."""
        return before

    def release(self) -> None:  # noqa: B027
        """Close the session, to free its memory."""

    def about(self) -> dict[str, Any]:
        """What the engine says of itself, such as its "version"."""
        return {}

    def libraries(self) -> dict[str, str]:
        """The versions of the libraries that the side has loaded."""
        return {}

    def schemas(self, operators: Iterable[str]) -> dict[str, Schema]:
        return {}


def trivial_case() -> Case:
    given, result = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]) for name in ("x0", "y0"))
    graph = helper.make_graph([helper.make_node("Add", ["x0", "x0"], ["y0"], "n0")], "graph", [given], [result])
    model = helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)])
    return Case(model, ({"x0": np.array([1, 2], np.float32)},))
