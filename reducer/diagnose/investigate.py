"""Find one cause of what the whole model does on the target: a bug in some of its nodes, or else a kind of rounding.

Only the test of subgraphs can show that the target has no bug. So a bug is always looked for first, and the other
experiments, such as a run in float32, merely give the rounding its name.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from .. import thresholds
from ..cure.change import Change
from ..errors import Lost
from ..explain import locate
from ..explain.conclusions import Agreement, Conclusion, EndsWell, RandomNumbers, Rounded, StaleCache, Unexplained
from ..explain.findings import Bug, Finding
from ..explain.locate import Point
from ..job import Job, Progress
from ..model import cut, graph
from ..model.case import Case
from ..model.graph import has_bodies, key_of
from ..oracle.comparator import SMALL_NODES, Comparator
from ..oracle.failure import Failure
from ..repro.simplify import ignore_rounding, make_oracle
from ..rounding import causes, number_types, step_functions
from ..rounding.causes import Cause, Rounding
from ..rounding.subgraphs import SubgraphTest
from ..runtime import side_settings
from ..search import table
from ..search.state import NOT_UNDER_NEUTRAL_NAMES, FailingCase, Search
from ..standalone.compare import alike
from ..values import slots
from .conclude import named_nodes
from .notes import passes_with
from .whole_model import WholeModel

MOST_AMPLIFIERS = 4  # this many are taken out of a subgraph in turn, in case a bug hides behind them
LIKELY_A_BUG = 0.1  # a subgraph with a larger relative error is cut down before rounding is considered
MOST_SAMPLES = 16
OTHER_ERROR = (
    "under neutral names the same graph fails in another way than your file, so the failure depends on a name or on "
    "how the file is laid out"
)


class Round(NamedTuple):
    """A round is one pass of the diagnosis: the cause that was found, and the model without it."""

    finding: Finding | None  # None for nodes that are wrong, but add nothing new to the user's error
    after: WholeModel | None = None  # None where that model cannot be run, or nothing can hide behind the cause
    note: str = ""


def investigate(job: Job, whole: WholeModel, progress: Progress) -> Bug | Round:
    """Return a bug, which still needs its repro, or a finished round with any other cause."""
    failure, side = whole.trial.failure, whole.side
    if failure is None:
        return _investigate_difference(job, whole, progress) if side.gives_outputs else Round(Finding(EndsWell(side)))
    if stale_cache := _find_stale_cache(whole):
        return stale_cache
    if not failure.is_mismatch:
        return _Investigation(job, whole, progress).find_cause_of_fault(failure)
    if whole.may_be_random and (random := step_functions.random_nodes(whole.case, whole.comparator.recorder)):
        return _pin_random_nodes(whole, random)
    return _investigate_difference(job, whole, progress)


def _find_stale_cache(whole: WholeModel) -> Round | None:
    """Return a finding if the user's file passes once the engine's cache is off."""
    cache_off = side_settings.engine_cache_off(whole.side)
    if not cache_off or not passes_with(whole, [cache_off]):
        return None
    change = Change(added=(cache_off,))
    return Round(Finding(StaleCache(whole.side, cache_off), error=whole.relative_error, change=change))


def _pin_random_nodes(whole: WholeModel, random: Sequence[str]) -> Round:
    """Give both sides the same random numbers. Those excuse only the outputs that they reach."""
    change = Change(pinned=tuple(random))
    after = whole.run_with(change)
    drawn = [name for node in whole.case.nodes if node.name in random for name in node.output]
    reached = graph.computed_from(whole.case.model, drawn)
    elsewhere = [error for sample in whole.errors() for name, error in sample.items() if name not in reached]
    if after and after.trial.passed and max(elsewhere, default=0) > (whole.comparator.tolerance.share or math.inf):
        return Round(Finding(Unexplained(whole.relative_error), error=whole.relative_error))
    conclusion = RandomNumbers(named_nodes(random, whole))
    return Round(_locate(Finding(conclusion, error=whole.relative_error, change=change), whole), after)


def _investigate_difference(job: Job, whole: WholeModel, progress: Progress) -> Bug | Round:
    """Find the cause of a difference in the outputs, which may be within the tolerance."""
    fails = whole.trial.failure is not None
    investigation = _Investigation(job, whole, progress)
    # A run in float32 only names the rounding, which is not worth a build of the whole model until it is needed.
    if whole.side.facts.builds and (not fails or investigation.bug_in_a_subgraph):
        return investigation.find_cause_of_difference()
    in_float32 = whole.run_in_float32() if whole.relative_error > thresholds.FLOAT32_ROUNDING else None
    if in_float32 is None or (in_float32.trial.failure and not in_float32.trial.mismatch):
        return investigation.find_cause_of_difference()
    has_fallen = in_float32.relative_error < whole.relative_error / thresholds.LEAST_FALL_IN_FLOAT32
    if has_fallen or (fails and in_float32.trial.passed):
        return investigation.find_cause_of_difference(in_float32)
    # The difference is there in float32 too, where the tolerance is smaller and a bug shows more clearly.
    cause = _Investigation(job, in_float32, progress).find_cause_of_difference()
    return cause if isinstance(cause, Bug) else _restate_for_users_side(cause, whole)


def _restate_for_users_side(in_float32: Round, whole: WholeModel) -> Round:
    """Give what was found in float32 the figures of the user's own side. What passes there needs no explanation."""
    assert in_float32.finding
    conclusion, tolerance = in_float32.finding.conclusion, whole.comparator.tolerance
    if isinstance(conclusion, Agreement | Rounded):
        conclusion = replace(conclusion, relative_error=whole.relative_error, tolerance=tolerance)
    elif whole.trial.passed:
        conclusion = Agreement(whole.relative_error, tolerance)
    return in_float32._replace(finding=replace(in_float32.finding, conclusion=conclusion, error=whole.relative_error))


class _Investigation:
    """An investigation holds the experiments on one model and one target, and what they have shown so far."""

    def __init__(self, job: Job, whole: WholeModel, progress: Progress) -> None:
        self._job, self._whole, self._progress = job, whole, progress
        self._comparator = number_types.for_nodes(whole.comparator, whole.case)
        self._random = step_functions.random_nodes(whole.case, self._comparator.recorder)
        self._subgraphs = SubgraphTest(self._comparator, self._random)
        # For each subgraph that is off, but by no more than its types allow, this has the kind of rounding.
        self._rounding_in_subgraphs: list[Rounding] = []

    def find_cause_of_fault(self, failure: Failure) -> Bug:
        """Cut the model down to the nodes that raise an error, crash or hang."""
        case = self._comparator.up_to_failure(self._whole.case, failure)
        if failure.kind == "error" or failure.printed:
            start = FailingCase(case, self._fail_under_neutral_names(case, failure))
        else:
            start = FailingCase(case, failure, confirmed=False)
        return Bug(self._cut_down(start, self._comparator), self._comparator)

    def _fail_under_neutral_names(self, case: Case, failure: Failure) -> Failure:
        """Return the error as the model with neutral names words it, since the search knows an error by its text."""
        neutral = self._comparator.run_against(case, self._whole.trial.expected).failure
        if neutral is None:
            raise Lost(NOT_UNDER_NEUTRAL_NAMES)
        restore = self._whole.user_model.names.restore
        if neutral.kind != failure.kind or not alike(restore(neutral.words), restore(failure.words)):
            raise Lost(OTHER_ERROR)
        return neutral

    def find_cause_of_difference(self, in_float32: WholeModel | None = None) -> Bug | Round:
        """Return a bug if there is one, or else name the rounding.

        `in_float32` is the model with both sides in float32. It is given only if most of the difference is gone there.
        """
        if failure := self._whole.trial.failure:
            return self.bug_in_a_subgraph or self._explain_large_difference(failure, in_float32)
        is_visible = self._whole.relative_error > thresholds.FLOAT32_ROUNDING
        needs_clearing = is_visible and not self._comparator.has_users_tolerance
        if needs_clearing and self.bug_in_a_subgraph:
            return self.bug_in_a_subgraph
        if in_float32:
            rounding: Rounding | None = self._name_coarser_type(in_float32)
        else:
            rounding = causes.name_small_difference(self._comparator, self._whole.case, self._whole.trial)
        return self._conclude(rounding, in_float32, is_cleared=not needs_clearing or self._subgraphs.were_tried)

    def _explain_large_difference(self, failure: Failure, in_float32: WholeModel | None) -> Bug | Round:
        """Find the cause of a difference beyond the tolerance, where no subgraph has shown a bug."""
        whole = self._whole
        if self._subgraphs.were_tried and (rounding := self._name_large_rounding(in_float32)):
            return self._conclude(rounding, in_float32, is_cleared=not self._subgraphs.were_too_many)
        # The bug may need more of the model than a subgraph has, as a fault in the planning of memory does.
        case = cut.without(whole.case, self._random, self._comparator.fetch) if self._random else None
        if bug := self._find_bug_in(FailingCase(case or whole.case, failure, confirmed=False), self._comparator):
            return bug
        if not self._subgraphs.were_tried and (rounding := self._name_large_rounding(in_float32)):
            return self._conclude(rounding, in_float32, is_cleared=False)
        return Round(self._make_finding(Unexplained(whole.relative_error)))

    @cached_property
    def bug_in_a_subgraph(self) -> Bug | None:
        """The first bug that the test of subgraphs finds, or None if it finds none."""
        for subgraph in self._suspect_subgraphs():
            comparator = number_types.for_subgraph(self._comparator, subgraph)
            failure = comparator.trial(subgraph).mismatch
            if failure and (bug := self._find_bug_in(FailingCase(subgraph, failure), comparator)):
                return bug
        return None

    def _suspect_subgraphs(self) -> Iterator[Case]:
        """Yield the subgraphs that are off on the worst samples. If their values do not fit, one sample is used."""
        whole, errors = self._whole, self._whole.errors()
        differing = [
            name for name in whole.case.outputs if any(sample[name] > thresholds.FLOAT32_ROUNDING for sample in errors)
        ]
        worst_first = sorted(range(len(errors)), key=lambda sample: -max(errors[sample].values()))
        is_thorough = whole.trial.failure is not None
        for count in dict.fromkeys([min(len(errors), MOST_SAMPLES), 1]):
            keeps_all = count == len(whole.case.feeds) or whole.case.state
            case = whole.case if keeps_all else slots.only_runs(whole.case, sorted(worst_first[:count]))
            yield from self._subgraphs.find_suspects(case, differing or case.outputs, whole.relative_error, is_thorough)
            if self._subgraphs.were_tried:
                return

    def _find_bug_in(self, start: FailingCase, comparator: Comparator) -> Bug | None:
        """Cut a failing case down to the fewest nodes that are off by more than their types allow.

        Where the search ends at nodes that only amplify rounding, those are pinned and it starts again.
        """
        for _ in range(MOST_AMPLIFIERS):
            is_small = start.confirmed and start.failure.relative_error < LIKELY_A_BUG
            if is_small and self._is_rounding(start.case, comparator):
                return None
            small = self._cut_down(start._replace(case=comparator.up_to_failure(start.case, start.failure)), comparator)
            if not self._is_rounding(small.case, comparator):
                return Bug(small, comparator, self._profile(), tuple(self._subgraphs.suspected))
            amplifying = locate.holders(start.case, {node.name for node in small.case.nodes})
            rest = cut.without(start.case, {start.case.nodes[index].name for index in amplifying}, comparator.fetch)
            failure = comparator.trial(rest).mismatch if rest else None
            if rest is None or failure is None:
                return None
            start = FailingCase(rest, failure)
        return None

    def _is_rounding(self, subgraph: Case, comparator: Comparator) -> bool:
        """Return whether rounding explains the subgraph's error, and remember its kind if so."""
        rounding = causes.find_in_subgraph(comparator, subgraph, self._whole.case)
        if rounding:
            self._rounding_in_subgraphs.append(rounding)
            self._subgraphs.has_overflow |= rounding.cause is Cause.OVERFLOW and bool(comparator.lowered)
        return rounding is not None

    def _cut_down(self, start: FailingCase, comparator: Comparator) -> FailingCase:
        """Remove nodes for as long as the case still fails. Every value stays as it was in the user's run."""
        progress = self._progress
        progress.begin()
        oracle = replace(make_oracle(self._job, comparator), suspects=self._subgraphs.find_shorter)
        # A corner of a tensor has other values than the whole, so it is checked for rounding as synthetic values are.
        cropping = Search(start, ignore_rounding(oracle, comparator), progress.should_stop, progress.cutting)
        if comparator.reference and comparator.target.side.engine.has_sessions:
            cropping.run(table.CROP)
        search = Search(cropping.failing, oracle, progress.should_stop, progress.cutting)
        search.run(table.NARROW)
        # Rounding that builds up over many nodes cannot be cut down, and trying would take a session for each of them.
        may_build_up = start.failure.is_mismatch and len(search.best.nodes) > SMALL_NODES
        if not (may_build_up and causes.find_in_subgraph(comparator, search.best, self._whole.case)):
            search.run(table.CUT)
        progress.cutting(search.failing)
        return search.failing

    def _name_large_rounding(self, in_float32: WholeModel | None) -> Rounding | None:
        """Return the kind of rounding behind a difference beyond the tolerance, or None if none explains it."""
        whole, in_subgraphs = self._whole, self._rounding_in_subgraphs
        overflow = next((rounding for rounding in in_subgraphs if rounding.cause is Cause.OVERFLOW), None)
        if overflow and self._is_harmful(overflow):
            return overflow
        if in_float32:
            return self._name_coarser_type(in_float32)
        if self._comparator.has_users_tolerance:
            return None
        flipped, right = self._subgraphs.flipped, self._subgraphs.slow_and_right
        return causes.name_large_difference(whole.comparator, whole.case, whole.trial, in_subgraphs, flipped, right)

    def _is_harmful(self, overflow: Rounding) -> bool:
        """Return whether most of the error goes once the values that overflow are kept in float32.

        Some overflows do no harm, such as that of an attention mask.
        """
        whole = self._whole
        if math.isinf(whole.relative_error) or whole.comparator.lowered:
            return True
        values = {name for node in whole.case.nodes if node.name in overflow.nodes for name in node.output}
        around = [node for node in whole.case.nodes if not values.isdisjoint([*node.input, *node.output])]
        change = Change(in_float32=tuple(key_of(node) for node in around if not has_bodies(node)))
        comparator, case = change.apply(whole.comparator, whole.case)
        left = comparator.run_against(case, whole.trial.expected).relative_error
        return left is not None and left < whole.relative_error * thresholds.MOST_LEFT_BY_MAIN_CAUSE

    def _name_coarser_type(self, in_float32: WholeModel) -> Rounding:
        """Return the rounding of a side that computes float32 tensors in TF32 or in a narrower type."""
        cause = Cause.LOWERED if self._whole.comparator.lowered else Cause.TF32
        return Rounding(cause, left=in_float32.relative_error)

    def _conclude(self, rounding: Rounding | None, in_float32: WholeModel | None, is_cleared: bool) -> Round:
        """Make the round for a kind of rounding, or for plain agreement if there is none.

        `is_cleared` says that every subgraph was tried, so that no bug can hide behind the rounding.
        """
        whole, comparator = self._whole, self._whole.comparator
        if rounding is None:
            agreement = Agreement(whole.relative_error, comparator.tolerance, in_doubt=not is_cleared)
            return Round(self._make_finding(agreement))
        is_coarser_type = rounding.cause in (Cause.TF32, Cause.LOWERED)
        change = whole.change_to_float32() if is_coarser_type else Change()
        conclusion = Rounded(
            rounding,
            whole.relative_error,
            comparator.tolerance,
            whole.side,
            change.on_side(whole.side),
            comparator.lowered,
            number_types.in_low_precision(comparator, whole.case),
            named_nodes(rounding.nodes, whole),
            in_doubt=not is_cleared,
        )
        return Round(replace(self._make_finding(conclusion), change=change), in_float32 if is_coarser_type else None)

    def _make_finding(self, conclusion: Conclusion) -> Finding:
        return _locate(Finding(conclusion, error=self._whole.relative_error, profile=self._profile()), self._whole)

    def _profile(self) -> list[Point]:
        """Return the error of each subgraph, in the order of the user's model."""
        return locate.profile(self._whole.user_model.case, self._subgraphs.errors, self._whole.user_model.names)


def _locate(finding: Finding, whole: WholeModel) -> Finding:
    """Add to a finding where its nodes lie in the user's model, for the private page."""
    case, names = whole.user_model.case, whole.user_model.names
    named = locate.named(case, finding.conclusion.nodes, names)
    ways = [locate.way(case, index) for index in named[:1]]
    return replace(finding, fault_ways=ways, neighbourhood=locate.diagram_among_neighbours(case, named, names.restore))
