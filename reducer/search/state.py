"""Hold the state of one phase of a search: its best case so far, and the only place that accepts a candidate.

`is_simpler` defines which candidates are steps forward, and `PassLog` prints what --verbose says about the search.
"""

import contextlib
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple, NoReturn

from onnx import ValueInfoProto

from ..errors import Lost
from ..model import cut, graph, tensors
from ..model.case import Case
from ..model.cut import Fetch, Style
from ..oracle.failure import Failure, Status, Trial
from ..values import policy, sizes, slots

logger = logging.getLogger("ortreduce")

# Looking ahead holds up the current test, so it may take only this share of a test's time, or else these seconds.
SHARE_FOR_REHEARSALS, LEAST_FOR_REHEARSALS = 0.25, 0.1
MOST_GUESSES = 12  # in a row; a later candidate is seldom reached

Pass = Callable[["Search"], None]
NOT_UNDER_NEUTRAL_NAMES = (
    "the failure showed on your file, but not on the same graph under neutral names. If it comes and goes, pass "
    "--repeat 20; else it may depend on names, as a calibration table or a shape profile does"
)


@dataclass
class Counts:
    candidates: int = 0
    kept: int = 0
    sessions: int = 0  # the target's sessions
    seconds: float = 0.0


class PassLog:
    """A pass log prints, for --verbose, a line for each candidate and in the end the counts for each pass."""

    def __init__(self, is_quiet: bool = False) -> None:
        self._is_quiet = is_quiet
        self._counts: defaultdict[str, Counts] = defaultdict(Counts)

    def candidate(self, pass_name: str, case: Case, result: str, kept: bool, seconds: float) -> None:
        self._counts[pass_name].candidates += 1
        if kept:
            self._counts[pass_name].kept += 1
        if not self._is_quiet and logger.isEnabledFor(logging.INFO):  # counting a large model's values takes time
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


class SearchStopped(Exception):
    """This is raised when time is up, or when the user has pressed Ctrl-C."""


class FailingCase(NamedTuple):
    """This holds a case, and how it fails."""

    case: Case
    failure: Failure
    confirmed: bool = True  # False while only the user's own file has been seen to fail
    symbolic: bool = False  # the failure needs open shapes


@dataclass(frozen=True)
class Oracle:
    """An oracle holds all that a search may ask. Only `test` and `suspects` cost the target a session."""

    test: Callable[[Case], Trial]
    fetch: Fetch
    empty_outputs: Callable[[Case], int | None]  # counts the empty outputs; None for an invalid case
    shapes_clash: Callable[[Case], bool] = lambda case: False
    # Gives the subgraphs of a case that are wrong on their own.
    suspects: Callable[[Case, str], Iterable[Case]] = lambda case, output: ()
    repair: Callable[[Case], Case] = lambda case: case  # applied to each candidate first
    sessions: Callable[[], int] = lambda: 0
    free_lanes: Callable[[], int] = lambda: 0  # how many tests could start ahead of time now
    start_test: Callable[[Case], None] = lambda case: None  # makes a later `test` of this case quick
    seconds_of_a_test: Callable[[], float] = lambda: 0.0
    keeps_size: bool = True  # whether a large difference has to stay large
    has_sharp_sizes: bool = True  # False where a failure fades as sizes shrink, so that a power of two is near enough
    seed: int = 0
    log: PassLog = field(default_factory=PassLog)


class Search:
    """A search holds the best failing case so far.

    Passes read `best` and offer candidates to `attempt`. Nothing else changes the best case.
    """

    def __init__(
        self,
        start: FailingCase,
        oracle: Oracle,
        should_stop: Callable[[], bool] = lambda: False,
        on_attempt: Callable[[FailingCase], None] = lambda found: None,
    ) -> None:
        self._failing = start
        self._oracle = oracle
        self._should_stop = should_stop
        self._on_attempt = on_attempt
        self._stopped = False
        self._seen: dict[bytes, Trial] = {}
        self._passes: Sequence[Pass] = ()  # the one that is running, and those that come after it
        self._before_pass: tuple[FailingCase, set[Hashable]] = start, set()
        self.noted: set[Hashable] = set()  # passes note here what is not worth trying again

    @property
    def oracle(self) -> Oracle:
        return self._oracle

    @property
    def failing(self) -> FailingCase:
        return self._failing

    @property
    def best(self) -> Case:
        return self._failing.case

    @property
    def failure(self) -> Failure:
        return self._failing.failure

    @property
    def stopped(self) -> bool:
        return self._stopped

    @property
    def _pass_name(self) -> str:
        return self._passes[0].__name__ if self._passes else ""

    def run(self, passes: Sequence[Pass]) -> None:
        """Repeat the passes until every pass has seen the best case and left it unchanged."""
        settled: set[Pass] = set()
        while settled != set(passes) and not self._stopped:
            for position, step in enumerate(passes):
                if step in settled or self._stopped:
                    continue
                before = self._failing
                self.run_once(step, [later for later in passes[position + 1 :] if later not in settled])
                if self.best is before.case and self._failing.symbolic == before.symbolic:
                    settled.add(step)
                    continue
                settled.clear()
                if len(self.best.nodes) > 2 * len(before.case.nodes):
                    break  # a body was opened: start again with the cheap passes

    def run_once(self, step: Pass, following: Sequence[Pass] = ()) -> None:
        """Run one pass. `following` are those that are likely to run after it."""
        self._passes = [step, *following]
        self._before_pass = self._failing, set(self.noted)
        started, sessions = time.perf_counter(), self._oracle.sessions()
        try:
            step(self)
        except SearchStopped:
            self._stopped = True
        finally:
            self._oracle.log.spent(self._pass_name, self._oracle.sessions() - sessions, time.perf_counter() - started)

    def attempt(self, candidate: Case | None, upstream: bool = False, moved: bool = False) -> bool:
        """Accept the candidate if it is simpler and fails in the same way; see `Failure.same_as`."""
        self._on_attempt(self._failing)
        self.stop_if_asked()
        if candidate is None or not candidate.outputs or not candidate.nodes:
            return False
        candidate = self._oracle.repair(candidate)
        if not is_simpler(candidate, self.best):
            return False
        started, key = time.perf_counter(), candidate.fingerprint
        is_new = key not in self._seen
        if is_new:
            self._look_ahead(key)
            self._seen[key] = replace(self._oracle.test(candidate), expected=None, actual=None)
        trial = self._seen[key]
        objection = self._objection(candidate, trial, upstream, moved)
        result = objection or ("fails, kept" + (f" ({trial.remark})" if trial.remark else ""))
        if not is_new:
            result += " (known)"
        self._oracle.log.candidate(self._pass_name, candidate, result, not objection, time.perf_counter() - started)
        if objection or trial.failure is None:
            return False
        self._failing = FailingCase(candidate, trial.failure, symbolic=self._failing.symbolic)
        return True

    def attempt_in_turn(self, candidates: Iterable[Case | None], upstream: bool = False, moved: bool = False) -> bool:
        """Attempt the candidates until one is accepted. Given a generator, the later ones are never built."""
        return any(self.attempt(candidate, upstream, moved) for candidate in candidates)

    def confirm(self) -> None:
        """Test the best case itself, when no candidate has been accepted yet. Raise Lost if the failure is gone."""
        started = time.perf_counter()
        trial = self._oracle.test(self.best)
        self._oracle.log.candidate(self._pass_name, self.best, trial.status.value, False, time.perf_counter() - started)
        if not trial.failure or not trial.failure.same_as(self.failure, upstream=True):
            raise Lost(NOT_UNDER_NEUTRAL_NAMES)
        self._failing = self._failing._replace(failure=trial.failure, confirmed=True)

    def keep_shapes_open(self) -> None:
        self._failing = self._failing._replace(symbolic=True)

    def stop_if_asked(self) -> None:
        if self._should_stop():
            raise SearchStopped

    def cut(self, case: Case, nodes: Iterable[int], flipped: bool = False, expose_shared: bool = True) -> Case | None:
        """Return the subgraph of these nodes as a candidate, or None if there are no nodes."""
        kept, style = list(nodes), Style(self._failing.symbolic, flipped, expose_shared)
        return cut.keep(case, kept, self._oracle.fetch, style) if kept else None

    def _look_ahead(self, current: bytes) -> None:
        """Start the tests that are likely to follow the current one, in whatever lanes are free.

        They are found by rehearsing the passes: once as if every new candidate passed, and once as if each failed.
        """
        lanes = self._oracle.free_lanes()
        deadline = time.monotonic() + max(SHARE_FOR_REHEARSALS * self._oracle.seconds_of_a_test(), LEAST_FOR_REHEARSALS)
        for fails, count in ((False, (lanes + 1) // 2), (True, lanes // 2)):
            if count:
                self._rehearse(current, fails, count, deadline)

    def _rehearse(self, current: bytes, fails: bool, count: int, deadline: float) -> None:
        """Run the passes again in a copy of this search, which guesses the results that are not known yet.

        A pass does the same whenever it gets the same answers, so the copy arrives at the current candidate.
        """
        lanes_left = self._oracle.free_lanes() - count
        guessed = 0

        def guess(candidate: Case) -> Trial:
            nonlocal guessed
            guessed += 1
            if candidate.fingerprint != current:
                self._oracle.start_test(candidate)
            return Trial(Status.FAILED, copy.failure) if fails else Trial(Status.PASSED)

        def is_done() -> bool:
            return self._oracle.free_lanes() <= lanes_left or guessed > MOST_GUESSES or time.monotonic() > deadline

        def give_up(*_: object) -> NoReturn:
            raise SearchStopped

        oracle = replace(self._oracle, test=guess, suspects=give_up, free_lanes=lambda: 0, log=PassLog(is_quiet=True))
        start, noted = self._before_pass
        copy = Search(start, oracle, is_done)
        copy.noted, copy._seen = set(noted), dict(self._seen)
        with contextlib.suppress(Lost):
            for step in itertools.takewhile(lambda _: not copy.stopped, self._passes):
                copy.run_once(step)

    def _objection(self, candidate: Case, trial: Trial, upstream: bool, moved: bool) -> str:
        """Return the reason why the candidate is not kept, or "" if it is kept."""
        found = trial.failure
        if found is None:
            return f"{trial.status.value} ({trial.remark})" if trial.remark else trial.status.value
        if not found.same_as(self.failure, upstream, moved):
            return "fails in another way"
        if self._left_provider(candidate, found):
            return "fails, but not on the provider"
        if self._oracle.keeps_size and not found.as_large_as(self.failure):
            return "fails, but by too little"
        return ""

    def _left_provider(self, candidate: Case, found: Failure) -> bool:
        """Return whether nodes that the target's provider used to run are now folded, or run on the CPU."""
        before = self.failure.on_provider or frozenset()
        return found.on_provider == frozenset() and any(node.name in before for node in candidate.nodes)


def is_simpler(candidate: Case, best: Case) -> bool:
    """Return whether the candidate is simpler than the best case, by the first measure in which they differ.

    Every accepted candidate is simpler than the one before, so a search always ends.
    """
    for ours, theirs in zip(_measures(candidate), _measures(best)):
        if ours != theirs:
            return ours < theirs
    return False


def data_left(case: Case) -> int:
    """Count the user's values that are still to be replaced, other than those that look like sizes."""
    return sum(len(policy.untried(slot)) for slot in slots.slots(case) if not slot.looks_like_size)


def _measures(case: Case) -> Iterator[int]:
    """Yield the measures of a case, the most important first. This is lazy, since the first mostly decides."""
    yield _expanded_nodes(case)
    yield len(case.feeds)
    yield len(case.state)
    yield len(case.outputs)
    yield data_left(case)
    yield len(sizes.fed_sizes(case))
    yield sum(len(policy.untried(slot)) for slot in slots.slots(case) if slot.looks_like_size)
    yield sum(slot.size for slot in slots.slots(case)) + sum(size.value for size in sizes.sizes(case))
    yield _operands_and_attributes(case)
    yield _declarations(case)
    yield sum(slot.recipe.rank for slot in slots.slots(case) if slot.recipe)


def _operands_and_attributes(case: Case) -> int:
    nodes = graph.all_nodes(case.model)
    return sum(len(node.attribute) + len([name for name in node.input if name]) for node in nodes)


def _declarations(case: Case) -> int:
    """Count the open sizes of inputs, and whatever is declared about computed values."""
    model = case.model
    open_sizes = [dim for value in model.graph.input for dim in _dims(value) if not isinstance(dim, int)]
    stated_sizes = [dim for value in sizes.declarations_except_inputs(model) for dim in _dims(value) if dim is not None]
    return len(open_sizes) + len(stated_sizes) + sum(len(scope.value_info) for scope in graph.scopes(model))


def _dims(value: ValueInfoProto) -> tensors.Dims:
    dims = tensors.declared_dims(value)
    return [None] if dims is None else dims


def _expanded_nodes(case: Case) -> int:
    """Count the nodes. A call counts as one node more than its function, so that inlining it is a step forward."""
    functions = {function.name: function for function in case.model.functions}
    if not functions:
        return case.node_count

    @cache
    def in_function(name: str) -> int:
        return in_scope(functions[name])

    def in_scope(root: graph.Scope) -> int:
        operators = [node.op_type for scope in graph.nested(root) for node in scope.node if node.op_type != "Constant"]
        return len(operators) + sum(in_function(operator) for operator in operators if operator in functions)

    return in_scope(case.model.graph)
