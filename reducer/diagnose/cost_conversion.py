"""With --original and a ratio: measure a conversion against its original, and find the regions that hold the gap."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..conversion import match, tolerance
from ..conversion.pair import load_original, make_pair
from ..conversion.restore import Regions
from ..cure.change import Change
from ..errors import InvalidGraph, UsageError, last_words
from ..explain import locate
from ..explain.conclusions import CostlyConversion, WithinRatio
from ..explain.conversions import Conversion, describe_regions
from ..explain.costs import Costs, NodeTime
from ..explain.findings import Finding, Measured, Report
from ..job import Job
from ..model.case import Case
from ..oracle import node_times
from ..oracle.cost import CannotMeasure, Cost, CostComparator, Limit, Subject
from ..oracle.failure import SLOW
from ..oracle.prepare import reference_timeout
from ..report import fixed_file, wording
from ..search.minimize import smallest_subset
from ..thresholds import LEAST_SHARE_OF_GAP
from .conversion import MOST_NEAR, Converted, write_restored
from .cost import NO_CURE, as_written, measure_fix, measure_whole
from .experiment import AgainstOriginal, model_as_truth
from .fixed_model import Goal
from .whole_model import WholeModel

# A region with a smaller share of the gap is restored only if those with a larger one do not suffice.
LEAST_SHARES = (LEAST_SHARE_OF_GAP, 0.03, 0.01, 0.003, 0)
FEW_REGIONS = 8
MOST_MEASURED = 60  # sets of regions, where there is no profile


def report_on_conversion(job: Job, path: Path, whole: WholeModel) -> Report:
    """Measure both models on the target. If the converted one is beyond the ratio, restore its costliest regions."""
    user_model, comparator = whole.user_model, whole.comparator
    original = load_original(path, user_model.file)
    if job.options.fix:
        fixed_file.check(job.options.fix, original.weight_paths)
    as_truth, on_target = model_as_truth(original, user_model, comparator)
    assert as_truth.link
    feeds = [as_truth.link.feed(feed) for feed in user_model.feeds]
    reference = Subject(comparator.target, original.as_written_case(feeds), original.loadable_path)
    job.control.show("measure")
    costs = measure_whole(
        job.options, reference, as_written(comparator.target.on(whole.side), user_model), comparator.timeout
    )

    truth = as_truth.run(user_model.feeds, reference_timeout(comparator.timeout))
    if truth.fault:
        raise UsageError(
            f"the reference cannot run {path} ({last_words(truth.fault.text)}); choose another --reference"
        )
    against = AgainstOriginal(truth, on_target.with_metric(users_name=str))
    experiment = against.experiment(user_model.case, comparator, user_model)
    trial, pair = experiment.check(Change()), make_pair(original, user_model.file, as_truth.link, user_model.feeds)
    measures = experiment.comparator.measure(user_model.case, trial)
    measured = Conversion(trial.relative_error, measures, tolerance.kind_of(pair.original, pair.converted))
    notes = [*job.plan.notes, *as_truth.notes]
    if not trial.passed:
        notes.append("The outputs may be too far from the original's too. Leave out the ratio to find out why.")
    side = str(whole.side.own_settings())
    report = Report(
        [], f"{path} on {side}", side, user_model.case.node_count, notes, given_flags=job.options.given_flags
    )
    if not costs.fails:
        passes = not costs.whole.is_open
        return replace(report, findings=[Finding(WithinRatio(costs))], costs=costs, conversion=measured, passes=passes)

    job.control.show("restore")
    job.control.wrap_up_on_interrupt()
    regions = Regions(pair, match.match_tensors(pair.for_matching(0), comparator.fetch, MOST_NEAR))
    search = _RegionSearch(job, regions, CostComparator.of(comparator, costs.gauge, Limit(costs.asked)), costs)
    chosen, restored = search.find_fewest()
    costs = replace(costs, times=search.times)
    measured = describe_regions(measured, chosen, regions, lambda _: None)
    with_shares = [one._replace(share_of_gap=search.share_of(name)) for name, one in zip(chosen, measured.regions)]
    measured = replace(measured, regions=with_shares, errors=(), local_errors=())
    failure = search.comparator.failure_of(costs.whole)
    finding = Finding(
        CostlyConversion(costs, measured, restored), failure, error=1.0, fault_ways=measured.region_ways[:1]
    )
    report = replace(
        report, findings=[finding], costs=costs, conversion=measured, target_sessions=comparator.target.sessions
    )
    if not job.options.fix:
        return report
    fix = None
    if chosen:
        job.control.show("fix")
        fixed = write_restored(job, user_model, regions.restore(chosen))
        seconds = costs.whole.target.amount if costs.gauge.kind == SLOW else whole.seconds
        before = Measured(trial.relative_error, seconds, user_model.file.size)
        left = {} if trial.passed else dict.fromkeys(fixed.case.outputs, trial.relative_error or 0)
        converted = Converted(user_model, fixed, truth, on_target, measured)
        goal = Goal(whole, fixed, against.experiment(fixed.case, comparator, fixed), before, left, converted)
        fix = goal.write(Change(), job.options.fix)
    if fix is None:
        return replace(report, notes=[*notes, f"No fixed model was written: {NO_CURE}."])
    meets_metric = fix.is_right
    fix, costs = measure_fix(job, fix, costs, reference, whole)
    more = (
        []
        if meets_metric
        else [f"Against the original, {wording.describe_error(fix.after.relative_error or 0)} in the fixed model."]
    )
    return replace(report, fix=fix, costs=costs, notes=[*notes, *more])


class _RegionSearch:
    """A region search ranks the regions by the profiles of both models, and measures the model with some restored."""

    def __init__(self, job: Job, regions: Regions, comparator: CostComparator, costs: Costs) -> None:
        self.job, self.regions, self.comparator, self.costs = job, regions, comparator, costs
        self.times: list[NodeTime] = []
        self._costs: dict[frozenset[str], Cost | None] = {}
        self.gaps = self._rank() if costs.gauge.kind == SLOW else {}

    def share_of(self, region: str) -> float:
        total = max(sum(gap for gap in self.gaps.values() if gap > 0), self.costs.whole.gap)
        return max(self.gaps.get(region, 0), 0) / total

    def find_fewest(self) -> tuple[list[str], Cost | None]:
        """Return the fewest regions with which the model is within the ratio, and what it then costs."""
        ranked = sorted(self._changed_regions(), key=lambda name: -self.gaps.get(name, 0))
        limit = self.costs.gauge.limit_for(self.costs.asked)

        def is_within(chosen: Sequence[str]) -> bool:
            cost = self._cost_with(chosen)
            return cost is not None and not cost.exceeds(limit)

        if self.gaps:
            likely = ([name for name in ranked if self.share_of(name) > least] for least in LEAST_SHARES)
            chosen = next(filter(is_within, filter(None, likely)), [])
        else:
            chosen = smallest_subset(ranked, is_within)
        is_the_original = len(chosen) == len(self.regions.in_original) > FEW_REGIONS
        return (chosen, self._cost_with(chosen)) if chosen and not is_the_original else ([], None)

    def _changed_regions(self) -> list[str]:
        pair = self.regions.pair

        def operators(case: Case, nodes: Mapping[str, set[int]], name: str) -> list[str]:
            return sorted(case.nodes[index].op_type for index in nodes.get(name, ()))

        def is_changed(name: str) -> bool:
            has_other_type = self.regions.matches.taps[name].element_type != self.regions.matches.types.get(name)
            ours = operators(pair.converted, self.regions.in_converted, name)
            return has_other_type or ours != operators(pair.original, self.regions.in_original, name)

        changed = list(filter(is_changed, self.regions.in_original))
        return changed or list(self.regions.in_original)

    def _cost_with(self, chosen: Sequence[str]) -> Cost | None:
        key, target = frozenset(chosen), self.comparator.target
        if key not in self._costs and len(self._costs) < MOST_MEASURED and not self.job.control.should_stop():
            try:
                subjects = Subject(target, self.regions.pair.original), Subject(target, self.regions.restore(chosen))
                self._costs[key] = self.costs.gauge.quickly(*subjects)
            except (CannotMeasure, InvalidGraph):
                self._costs[key] = None
        return self._costs.get(key)

    def _rank(self) -> dict[str, float]:
        """Return how much longer each region takes in the converted model, by the profiles."""
        pair, gauge, target = self.regions.pair, self.costs.gauge, self.comparator.target
        theirs = node_times.profile(gauge, "reference", Subject(target, pair.original))
        ours = node_times.profile(gauge, "target", Subject(target, pair.converted))
        if theirs is None or ours is None:
            return {}
        for name, nodes in sorted(self.regions.in_original.items(), key=lambda one: max(one[1])):
            before = sum(theirs.seconds[index] for index in nodes)
            now = sum(ours.seconds[index] for index in self.regions.in_converted.get(name, ()))
            self.times.append(NodeTime(locate.way(pair.original, max(nodes)), name, before, now))
        gaps = {one.node: one.target - one.reference for one in self.times}
        self.times = [one._replace(node=pair.users_name(one.node)) for one in self.times]
        return gaps
