"""Find one cause of what the whole model does on the target: nodes that are wrong on their own, or else rounding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ..cure.change import Change
from ..errors import Lost
from ..explain import locate
from ..explain.conclusions import Agreement, Conclusion, EndsWell, RandomNumbers, Rounded, StaleCache, Unexplained
from ..explain.findings import Culprit, Finding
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
from ..rounding.number_types import FLOAT32_ROUNDING
from ..rounding.subgraphs import SubgraphTest
from ..runtime import side_settings
from ..search import table
from ..search.state import NOT_UNDER_NEUTRAL_NAMES, FailingCase, Oracle, Search
from ..standalone.compare import alike
from ..values import slots
from .conclude import named_nodes
from .notes import passes_with
from .whole_model import WholeModel

AMPLIFIERS_IN_A_SUBGRAPH = 4  # so many are taken out of it in turn, in case a bug hides behind them
LIKELY_A_BUG = 0.1  # a part that is off by more is cut down before rounding is considered
LEAST_FALL = 8  # so many times smaller a difference must get in float32, for a coarser type to be called its cause
MOST_SAMPLES = 16
OTHER_ERROR = (
    "under neutral names the same graph fails in another way than your file, so the failure depends on a name or on "
    "how the file is laid out"
)


class Explained(NamedTuple):
    finding: Finding
    after: WholeModel | None = None  # the model without that cause, if more could hide behind it


def investigate(job: Job, whole: WholeModel, progress: Progress) -> Culprit | Explained:
    failure, side = whole.trial.failure, whole.side
    if failure is None and not side.gives_outputs:
        return Explained(Finding(EndsWell(side)))
    if failure and (cache_off := side_settings.engine_cache_off(side)) and passes_with(whole, [cache_off]):
        change = Change(added=(cache_off,))
        return Explained(Finding(StaleCache(side, cache_off), error=whole.relative_error, change=change))
    if failure and not failure.is_mismatch:
        return _Inquiry(job, whole, progress).on_fault(failure)
    if failure and whole.is_random and (random := step_functions.random_nodes(whole.case, whole.comparator.recorder)):
        return _with_random_pinned(whole, random)

    inquiry = _Inquiry(job, whole, progress)
    # A run in float32 only names the rounding, which is not worth a build of the whole model until it is needed.
    if side.facts.builds and (failure is None or inquiry.wrong_nodes):
        return inquiry.on_difference()
    exact = whole.in_float32() if whole.relative_error > FLOAT32_ROUNDING else None
    if exact is None or (exact.trial.failure and not exact.trial.mismatch):
        return inquiry.on_difference()
    if exact.relative_error < whole.relative_error / LEAST_FALL or (failure and exact.trial.passed):
        return inquiry.on_difference(exact)
    found = _Inquiry(job, exact, progress).on_difference()  # it is there in float32 too, where less is normal
    return found if isinstance(found, Culprit) else _for_users_side(found, whole)


def _for_users_side(in_float32: Explained, whole: WholeModel) -> Explained:
    """Give what was found in float32 the figures of the user's own side. What passes there needs no explanation."""
    conclusion, tolerance = in_float32.finding.conclusion, whole.comparator.tolerance
    if isinstance(conclusion, Agreement | Rounded):
        conclusion = replace(conclusion, relative_error=whole.relative_error, tolerance=tolerance)
    elif whole.trial.passed:
        conclusion = Agreement(whole.relative_error, tolerance)
    return in_float32._replace(finding=replace(in_float32.finding, conclusion=conclusion, error=whole.relative_error))


def _with_random_pinned(whole: WholeModel, random: Sequence[str]) -> Explained:
    """Random numbers excuse only the outputs that they reach."""
    change, case = Change(pinned=tuple(random)), whole.case
    after = whole.after(change)
    reached = graph.computed_from(
        case.model, [name for node in case.nodes if node.name in random for name in node.output]
    )
    elsewhere = [error for sample in whole.errors() for name, error in sample.items() if name not in reached]
    if after and after.trial.passed and max(elsewhere, default=0) > (whole.comparator.tolerance.share or math.inf):
        return Explained(Finding(Unexplained(whole.relative_error), error=whole.relative_error))
    conclusion = RandomNumbers(named_nodes(random, whole))
    return Explained(_located(Finding(conclusion, error=whole.relative_error, change=change), whole), after)


@dataclass
class _Inquiry:
    job: Job
    whole: WholeModel
    progress: Progress

    def __post_init__(self) -> None:
        self._comparator = number_types.for_nodes(self.whole.comparator, self.whole.case)
        self._random = step_functions.random_nodes(self.whole.case, self._comparator.recorder)
        self._subgraphs = SubgraphTest(self._comparator, self._random)
        self._rounding_in_subgraphs: list[
            Rounding
        ] = []  # of the parts that are off, but by no more than their types allow

    def on_fault(self, failure: Failure) -> Culprit:
        """An error's text is its signature, so the search needs it as the neutral model words it."""
        case = self._comparator.up_to_failure(self.whole.case, failure)
        if failure.kind != "error" and not failure.printed:
            return Culprit(
                self._cut_down(FailingCase(case, failure, confirmed=False), self._comparator), self._comparator
            )
        found = self._comparator.trial(case).failure
        if found is None:
            raise Lost(NOT_UNDER_NEUTRAL_NAMES)
        restore = self.whole.user_model.names.restore
        if found.kind != failure.kind or not alike(restore(found.words), restore(failure.words)):
            raise Lost(OTHER_ERROR)
        return Culprit(self._cut_down(FailingCase(case, found), self._comparator), self._comparator)

    def on_difference(self, exact: WholeModel | None = None) -> Culprit | Explained:
        """`exact` is the model with both sides in float32, if most of the difference is gone there."""
        failure = self.whole.trial.failure
        needs_clearing = failure or (
            self.whole.relative_error > FLOAT32_ROUNDING and not self._comparator.has_users_tolerance
        )
        if needs_clearing and (found := self.wrong_nodes):
            return found
        if failure is None:
            rounding = (
                self._lowering(exact)
                if exact
                else causes.of_small_difference(self._comparator, self.whole.case, self.whole.trial)
            )
            return self._explained(rounding, exact, is_cleared=not needs_clearing or self._subgraphs.were_tried)
        if self._subgraphs.were_tried and (rounding := self._large_rounding(exact)):
            return self._explained(rounding, exact, is_cleared=not self._subgraphs.were_too_many)
        # It needs more of the model than a stretch has, as a fault in the planning of memory does.
        case = cut.without(self.whole.case, self._random, self._comparator.fetch) if self._random else None
        if found := self._find_bug_in(FailingCase(case or self.whole.case, failure, confirmed=False), self._comparator):
            return found
        if not self._subgraphs.were_tried and (rounding := self._large_rounding(exact)):
            return self._explained(rounding, exact, is_cleared=False)
        return Explained(self._finding(Unexplained(self.whole.relative_error)))

    @cached_property
    def wrong_nodes(self) -> Culprit | None:
        """The fewest in some stretch that are off by more than their types allow."""
        errors, is_thorough = self.whole.errors(), self.whole.trial.failure is not None
        off = [name for name in self.whole.case.outputs if any(one[name] > FLOAT32_ROUNDING for one in errors)]
        worst_first = sorted(range(len(errors)), key=lambda sample: -max(errors[sample].values()))
        for count in dict.fromkeys([min(len(errors), MOST_SAMPLES), 1]):  # all samples' values may not fit
            is_all = count == len(self.whole.case.feeds) or self.whole.case.state
            case = self.whole.case if is_all else slots.only_runs(self.whole.case, sorted(worst_first[:count]))
            for subgraph in self._subgraphs.suspects(case, off or case.outputs, self.whole.relative_error, is_thorough):
                comparator = number_types.for_subgraph(self._comparator, subgraph)
                if (failure := comparator.trial(subgraph).mismatch) and (
                    found := self._find_bug_in(FailingCase(subgraph, failure), comparator)
                ):
                    return found
            if self._subgraphs.were_tried:
                break
        return None

    def _find_bug_in(self, start: FailingCase, comparator: Comparator) -> Culprit | None:
        """The fewest nodes of it that are off by more than their types allow."""
        for _ in range(AMPLIFIERS_IN_A_SUBGRAPH):
            if (
                start.confirmed
                and start.failure.relative_error < LIKELY_A_BUG
                and self._is_rounding(start.case, comparator)
            ):
                return None
            small = self._cut_down(start._replace(case=comparator.up_to_failure(start.case, start.failure)), comparator)
            if not self._is_rounding(small.case, comparator):
                return Culprit(small, comparator, self._profile(), tuple(self._subgraphs.suspected))
            amplifying = locate.holders(start.case, {node.name for node in small.case.nodes})
            rest = cut.without(start.case, {start.case.nodes[index].name for index in amplifying}, comparator.fetch)
            failure = comparator.trial(rest).mismatch if rest else None
            if rest is None or failure is None:
                return None
            start = FailingCase(rest, failure)
        return None

    def _is_rounding(self, subgraph: Case, comparator: Comparator) -> bool:
        found = causes.find_in_subgraph(comparator, subgraph, self.whole.case)
        self._rounding_in_subgraphs += [found] if found else []
        return found is not None

    def _cut_down(self, start: FailingCase, comparator: Comparator) -> FailingCase:
        """Every value stays as it was in the user's run."""
        self.progress.begin()
        oracle = replace(make_oracle(self.job, comparator), suspects=self._subgraphs.shorter)

        def search_from(failing: FailingCase, with_oracle: Oracle) -> Search:
            return Search(failing, with_oracle, self.progress.should_stop, self.progress.cutting)

        # A corner has other values than the whole, so it is checked for rounding as synthetic ones are.
        cropping = search_from(start, ignore_rounding(oracle, comparator))
        if comparator.reference and comparator.target.side.engine.has_sessions:
            cropping.run(table.CROP)
        search = search_from(cropping.failing, oracle)
        search.run(table.NARROW)
        # Rounding that builds up over many nodes cannot be cut down, and trying would take a session for each of them.
        may_build_up = start.failure.is_mismatch and len(search.best.nodes) > SMALL_NODES
        if not (may_build_up and causes.find_in_subgraph(comparator, search.best, self.whole.case)):
            search.run(table.CUT)
        self.progress.cutting(search.failing)
        return search.failing

    def _large_rounding(self, exact: WholeModel | None) -> Rounding | None:
        overflow = next((found for found in self._rounding_in_subgraphs if found.cause is Cause.OVERFLOW), None)
        if overflow and self._is_harmful(overflow):
            return overflow
        if exact:
            return self._lowering(exact)
        if self._comparator.has_users_tolerance:
            return None
        whole = self.whole
        return causes.of_large_difference(
            whole.comparator, whole.case, whole.trial, self._rounding_in_subgraphs, self._subgraphs.flipped
        )

    def _is_harmful(self, overflow: Rounding) -> bool:
        """Whether most of the error goes once the values that overflow are kept in float32. A mask's does no harm."""
        whole = self.whole
        if math.isinf(whole.relative_error) or whole.comparator.lowered:
            return True
        values = {name for node in whole.case.nodes if node.name in overflow.nodes for name in node.output}
        around = [node for node in whole.case.nodes if not values.isdisjoint([*node.input, *node.output])]
        change = Change(in_float32=tuple(key_of(node) for node in around if not has_bodies(node)))
        comparator, case = change.applied(whole.comparator, whole.case)
        left = comparator.against(case, whole.trial.expected).relative_error
        return left is not None and left < whole.relative_error / 2

    def _lowering(self, exact: WholeModel) -> Rounding:
        return Rounding(Cause.LOWERED if self.whole.comparator.lowered else Cause.TF32, left=exact.relative_error)

    def _explained(self, rounding: Rounding | None, exact: WholeModel | None, is_cleared: bool) -> Explained:
        whole, comparator = self.whole, self.whole.comparator
        is_lowering = rounding is not None and rounding.cause in (Cause.TF32, Cause.LOWERED)
        change = whole.change_to_float32() if is_lowering else Change()
        conclusion: Conclusion = Agreement(whole.relative_error, comparator.tolerance, in_doubt=not is_cleared)
        if rounding:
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
        return Explained(replace(self._finding(conclusion), change=change), exact if is_lowering else None)

    def _finding(self, conclusion: Conclusion) -> Finding:
        return _located(Finding(conclusion, error=self.whole.relative_error, profile=self._profile()), self.whole)

    def _profile(self) -> list[Point]:
        return locate.profile(self.whole.user_model.case, self._subgraphs.errors, self.whole.user_model.names)


def _located(finding: Finding, whole: WholeModel) -> Finding:
    case, names = whole.user_model.case, whole.user_model.names
    named = locate.named(case, finding.conclusion.nodes, names)
    ways = [locate.way(case, index) for index in named[:1]]
    return replace(finding, fault_ways=ways, neighbourhood=locate.diagram_among_neighbours(case, named, names.restore))
