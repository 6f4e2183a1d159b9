"""One phase of a search: its best case so far, and the only place where a candidate is accepted."""

import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..errors import Lost
from ..model.case import Case
from ..model.edit import cut
from ..model.edit.cut import Fetch, Style
from ..oracle.failure import Failure, Trial
from .log import PassLog
from .ordering import is_simpler

Pass = Callable[["Search"], None]
NOT_UNDER_NEUTRAL_NAMES = (
    "the failure showed on your file, but not on the same graph under neutral names. If it comes and goes, pass "
    "--repeat 20; else it may depend on names, as a calibration table or a shape profile does"
)


class Stopped(Exception):
    """Time is up, or the user has pressed Ctrl-C."""


class Found(NamedTuple):
    """A case, and how it fails."""

    case: Case
    failure: Failure
    confirmed: bool = True  # False while only the user's own file has been seen to fail
    symbolic: bool = False  # the failure needs open shapes


@dataclass(frozen=True)
class Lab:
    """All that a search may ask of the world. Only `test` and `suspects` cost the target a session."""

    test: Callable[[Case], Trial]
    fetch: Fetch
    empty_outputs: Callable[[Case], int | None]  # None for an invalid case
    shapes_clash: Callable[[Case], bool] = lambda case: False
    suspects: Callable[[Case, str], Iterable[Case]] = lambda case, output: ()  # its parts that are off on their own
    repair: Callable[[Case], Case] = lambda case: case  # done to each candidate first
    sessions: Callable[[], int] = lambda: 0
    keeps_size: bool = True  # whether a large difference has to stay large
    seed: int = 0
    log: PassLog = field(default_factory=PassLog)


class Search:
    """Passes read `best` and offer candidates to `attempt`. Nothing else changes it."""

    def __init__(
        self,
        start: Found,
        lab: Lab,
        should_stop: Callable[[], bool] = lambda: False,
        on_attempt: Callable[[Found], None] = lambda found: None,
    ) -> None:
        self._found = start
        self._lab = lab
        self._should_stop = should_stop
        self._on_attempt = on_attempt
        self._stopped = False
        self._pass_name = ""
        self._seen: dict[bytes, Trial] = {}
        self.noted: set[Hashable] = set()  # by passes, of what is not worth trying again

    @property
    def lab(self) -> Lab:
        return self._lab

    @property
    def found(self) -> Found:
        return self._found

    @property
    def best(self) -> Case:
        return self._found.case

    @property
    def failure(self) -> Failure:
        return self._found.failure

    @property
    def stopped(self) -> bool:
        return self._stopped

    def run(self, passes: Sequence[Pass]) -> None:
        """Go round until every pass has seen the best case and left it alone."""
        settled: set[Pass] = set()
        while settled != set(passes) and not self._stopped:
            for step in passes:
                if step in settled or self._stopped:
                    continue
                before = self._found
                self.run_once(step)
                if self.best is before.case and self._found.symbolic == before.symbolic:
                    settled.add(step)
                    continue
                settled.clear()
                if len(self.best.nodes) > 2 * len(before.case.nodes):
                    break  # a body was opened: start again with the cheap passes

    def run_once(self, step: Pass) -> None:
        self._pass_name = step.__name__
        started, sessions = time.perf_counter(), self._lab.sessions()
        try:
            step(self)
        except Stopped:
            self._stopped = True
        finally:
            self._lab.log.spent(self._pass_name, self._lab.sessions() - sessions, time.perf_counter() - started)

    def attempt(self, candidate: Case | None, upstream: bool = False, moved: bool = False) -> bool:
        """Accept the candidate if it is simpler and fails in the same way; see `Failure.same_as`."""
        self._on_attempt(self._found)
        self.stop_if_asked()
        if candidate is None or not candidate.outputs or not candidate.nodes:
            return False
        candidate = self._lab.repair(candidate)
        if not is_simpler(candidate, self.best):
            return False
        started, key = time.perf_counter(), candidate.fingerprint
        is_new = key not in self._seen
        if is_new:
            self._seen[key] = replace(self._lab.test(candidate), expected=None, actual=None)
        trial = self._seen[key]
        objection = self._objection(candidate, trial, upstream, moved)
        result = objection or "fails, kept"
        if not is_new:
            result += " (known)"
        self._lab.log.candidate(self._pass_name, candidate, result, not objection, time.perf_counter() - started)
        if objection or trial.failure is None:
            return False
        self._found = Found(candidate, trial.failure, symbolic=self._found.symbolic)
        return True

    def attempt_in_turn(self, candidates: Iterable[Case | None], upstream: bool = False, moved: bool = False) -> bool:
        """Stop at the first that is accepted. Given a generator, the later ones are never built."""
        return any(self.attempt(candidate, upstream, moved) for candidate in candidates)

    def confirm(self) -> None:
        """Run the best case itself, which no accepted candidate has yet vouched for."""
        started = time.perf_counter()
        trial = self._lab.test(self.best)
        self._lab.log.candidate(self._pass_name, self.best, trial.status.value, False, time.perf_counter() - started)
        if not trial.failure or not trial.failure.same_as(self.failure, upstream=True):
            raise Lost(NOT_UNDER_NEUTRAL_NAMES)
        self._found = self._found._replace(failure=trial.failure, confirmed=True)

    def keep_shapes_open(self) -> None:
        self._found = self._found._replace(symbolic=True)

    def stop_if_asked(self) -> None:
        if self._should_stop():
            raise Stopped

    def cut(self, case: Case, nodes: Iterable[int], flipped: bool = False, expose_shared: bool = True) -> Case | None:
        kept, style = list(nodes), Style(self._found.symbolic, flipped, expose_shared)
        return cut.keep(case, kept, self._lab.fetch, style) if kept else None

    def _objection(self, candidate: Case, trial: Trial, upstream: bool, moved: bool) -> str:
        """Why the candidate is not kept; empty if it is."""
        found = trial.failure
        if found is None:
            return f"{trial.status.value} ({trial.remark})" if trial.remark else trial.status.value
        if not found.same_as(self.failure, upstream, moved):
            return "fails in another way"
        if self._left_provider(candidate, found):
            return "fails, but not on the provider"
        if self._lab.keeps_size and not found.as_large_as(self.failure):
            return "fails, but by too little"
        return ""

    def _left_provider(self, candidate: Case, found: Failure) -> bool:
        """Nodes that the target's provider used to run are now folded, or run on the CPU."""
        before = self.failure.on_provider or frozenset()
        return found.on_provider == frozenset() and any(node.name in before for node in candidate.nodes)
