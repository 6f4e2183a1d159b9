"""With --slower or --memory: measure the user's model on both sides, find what holds the gap, and cure it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..cure import find, workarounds
from ..cure.change import Change
from ..cure.rewrites import CannotRewrite
from ..errors import NotShareable, SideCannotStart, UsageError, last_words
from ..explain import locate
from ..explain.conclusions import CostlyAsAWhole, CostlyNodes, Unshared, UsersNode, WithinRatio
from ..explain.costs import Costs, LeftOnCpu, NodeTime
from ..explain.findings import Finding, Fix, Measured, Report, Workaround
from ..job import Job, Progress
from ..model import graph
from ..model import load as model_file
from ..model.case import Case
from ..options import Options
from ..oracle import node_times
from ..oracle.cost import CannotMeasure, Cost, CostComparator, Gauge, Limit, Subject, as_growth, device_of
from ..oracle.failure import MEMORY, SLOW
from ..oracle.node_times import NodeTimes
from ..oracle.prepare import UserModel, reference_timeout
from ..report import wording
from ..repro.costly import make_costly_repro
from ..runtime.runner import Runner
from ..search.state import FailingCase
from ..thresholds import LEAST_GROWTH, QUIET_SPREAD
from . import conclude
from .cost_causes import Cause, CauseSearch
from .fixed_model import Goal
from .whole_model import WholeModel

LEFT_BY_A_CURE = 0.4  # of the nodes' own gap, at most
CURES_TRIED = 3  # for each cause
NO_CURE = "no setting, and no nodes in another form, made the model clearly cheaper and kept it right"


def as_written(runner: Runner, user_model: UserModel) -> Subject:
    """Return the user's own file on a side, as their program would load it."""
    file = user_model.file
    return Subject(runner, replace(file.as_written_case(user_model.feeds), state={}), file.loadable_path)


def measure_whole(
    options: Options, reference: Subject, target: Subject, timeout: float | None, is_resident: bool = False
) -> Costs:
    """Measure a whole model on both sides, with the control. Raise UsageError if a side does not run it."""
    assert options.ratio
    gauge = Gauge(SLOW if options.slower else MEMORY, timeout or reference_timeout(None), is_resident=is_resident)
    try:
        cost = gauge.with_control(reference, target, options.ratio)
        if (
            gauge.kind == SLOW
            and cost.exceeds(gauge.limit_for(options.ratio))
            and cost.ratio < QUIET_SPREAD**2 * options.ratio
        ):
            # One process can be unlucky for all its life, so a near thing has to show in new ones too.
            target.runner.pool.stop_workers(only_role="measured target")
            cost = min(cost, gauge.with_control(reference, target, options.ratio), key=lambda one: one.ratio)
    except CannotMeasure as error:
        role = "target" if error.role == "target" else "reference"
        raise UsageError(
            f"the {role} cannot be measured ({last_words(str(error))}); reduce that failure first"
        ) from None
    if gauge.kind == MEMORY and cost.target.growth >= LEAST_GROWTH:
        gauge, cost = replace(gauge, is_growth=True), as_growth(cost)
    target.runner.pool.stop_workers(only_role="measured control")
    return Costs(gauge, options.ratio, cost, is_on_device=device_of(target.runner) is not None)


def note_on_outputs(whole: WholeModel) -> list[str]:
    if whole.trial.mismatch is None:
        return []
    return [
        f"The outputs differ too: {wording.describe_error(whole.relative_error)}. Leave out the ratio to find out why."
    ]


@dataclass
class CostDiagnosis:
    """A cost diagnosis holds the user's model on one target, whose outputs have been compared, and what it costs."""

    job: Job
    whole: WholeModel
    costs: Costs

    @staticmethod
    def of(job: Job, whole: WholeModel) -> "CostDiagnosis":
        comparator, user_model = whole.comparator, whole.user_model
        assert comparator.reference
        job.control.show("measure")
        comparator.reference.release()
        subjects = (
            as_written(comparator.reference, user_model),
            as_written(comparator.target.on(whole.side), user_model),
        )
        return CostDiagnosis(job, whole, measure_whole(job.options, *subjects, comparator.timeout))

    @property
    def case(self) -> Case:
        return replace(self.whole.user_model.case, state={}) if self.whole.case.state else self.whole.user_model.case

    def report(self) -> Report:
        """Find the causes, make their repros and any fixed model, and return the report."""
        job, whole = self.job, self.whole
        assert whole.comparator.reference
        sides = str(whole.comparator.reference.side.own_settings()), str(whole.side.own_settings())
        report = Report(
            [],
            *sides,
            self.case.node_count,
            [*job.plan.notes, *note_on_outputs(whole)],
            given_flags=job.options.given_flags,
        )
        if not self.costs.fails:
            why = "no gap was shown" if self.costs.whole.is_open else "there is nothing to cure"
            notes = [f"No fixed model was written: {why}."] if job.options.fix else []
            finding = Finding(WithinRatio(self.costs))
            return replace(
                report,
                findings=[finding],
                costs=self.costs,
                passes=not self.costs.whole.is_open,
                notes=[*report.notes, *notes],
            )
        job.control.wrap_up_on_interrupt()
        comparator, cost = self._without_feeding()
        failure = CostComparator.of(whole.comparator, self.costs.gauge, comparator.limit).failure_of(self.costs.whole)
        ranked = self._rank(comparator) if self.costs.gauge.kind == SLOW else {}
        is_feeding = not cost.exceeds(comparator.limit)
        job.control.show("cut", self.case.node_count)
        causes = [] if is_feeding else list(CauseSearch(job, comparator, self.case, cost, ranked).causes())
        causes.sort(key=lambda cause: -cause.share)
        settings = [self._find_setting(comparator, cause) for cause in causes]
        findings = [replace(self._reduce(comparator, *one), failure=failure) for one in zip(causes, settings)]
        findings.sort(key=lambda finding: finding.repro is None)
        spread = Finding(CostlyAsAWhole(self.costs, is_feeding, job.control.should_stop()), failure)
        report = replace(report, findings=findings or [spread], target_sessions=comparator.target.sessions)
        job.log.summarize(comparator.target.sessions)
        if job.options.fix:
            report = self._add_fix(report, comparator, causes, settings)
        elif causes and all(settings):
            report = replace(report, workaround=self._check_workaround(sum(filter(None, settings), Change())))
        return replace(report, costs=self.costs)

    def _without_feeding(self) -> tuple[CostComparator, Cost]:
        """Return the comparator for subgraphs, and the model's cost by it.

        A cut has inputs and outputs that the model lacks, so on a GPU their copies must not be timed.
        """
        gauge, plain = self.costs.gauge, self.whole.comparator
        comparator = CostComparator.of(plain, gauge, gauge.limit_for(self.costs.asked))
        assert plain.reference
        if gauge.kind != SLOW or not any(runner.side.facts.on_nvidia for runner in (plain.reference, plain.target)):
            return comparator, self.costs.whole
        resident = replace(comparator, gauge=replace(gauge, is_resident=True))
        cost = resident.cost(self.case)
        self.costs = replace(self.costs, resident=cost)
        return (resident, cost) if cost else (comparator, self.costs.whole)

    def _rank(self, comparator: CostComparator) -> dict[int, float]:
        """Return each node's gap by the profiles, and keep what else they show."""
        assert comparator.reference
        self.job.control.show("profile")
        case, names = self.case, self.whole.user_model.names
        target = node_times.profile(comparator.gauge, "target", Subject(comparator.target, case))
        if target is None:
            return {}
        reference = (
            node_times.profile(comparator.gauge, "reference", Subject(comparator.reference, case)) or NodeTimes()
        )
        times = [
            NodeTime(locate.way(case, index), names.restore(node.name), reference.seconds[index], target.seconds[index])
            for index, node in enumerate(case.nodes)
        ]
        # A provider keeps computations of shapes on the CPU on purpose.
        working = [
            case.nodes[index]
            for index in dict.fromkeys(target.on_cpu)
            if not case.from_shapes.issuperset(case.nodes[index].output)
        ]
        left = [f"{names.restore(node.name)} ({names.kind_of(node)})" for node in working]
        is_accelerator = not comparator.target.side.is_on_cpu
        on_cpu = LeftOnCpu(left, len(target.copies), sum(target.copies)) if left and is_accelerator else None
        self.costs = replace(self.costs, times=times, left_on_cpu=on_cpu)
        return {index: one.target - one.reference for index, one in enumerate(times)}

    def _for_cures(self, comparator: CostComparator, case: Case, own: Cost) -> CostComparator:
        """Return the comparator by which a changed case passes if it is right, and most of its gap is gone."""
        return replace(comparator, baseline=case, limit=Limit(1, LEFT_BY_A_CURE * own.gap))

    def _find_setting(self, comparator: CostComparator, cause: Cause) -> Change | None:
        return self._setting_for(self._for_cures(comparator, cause.small, cause.own), cause.small)

    def _setting_for(self, curing: CostComparator, case: Case) -> Change | None:
        assert curing.reference
        side, on_both = curing.target.side, {key for key, _ in curing.reference.side.settings()}

        def works(change: Change) -> bool:
            # More threads than the reference has, say, would win the comparison and cure nothing.
            return on_both.isdisjoint(change.removed) and curing.on(change.on_side(side)).passes(case)

        savers = [Change(added=(saver,)) for saver in side.facts.savers if curing.gauge.kind == MEMORY]
        savers.append(sum(savers, Change()))
        return next(filter(works, filter(None, dict.fromkeys(savers))), None) or workarounds.find(curing, case, works)

    def _reduce(self, comparator: CostComparator, cause: Cause, setting: Change | None) -> Finding:
        """Return the finding of a cause, with its repro or with the reason why none may be shared."""
        job, names = self.job, self.whole.user_model.names
        progress = Progress(job, self.case, names, comparator.fetch)
        progress.begin()
        progress.cutting(FailingCase(cause.small, comparator.failure_of(cause.own)))
        last = cause.small.nodes[-1].name
        shares = {
            names.restore(place[last].name): share for place, share in zip(cause.places, cause.shares) if last in place
        }
        conclusion = CostlyNodes(self.costs, cause.share, cause.own.ratio, shares)
        try:
            made = make_costly_repro(job, self.whole.user_model, comparator, cause.small, cause.own, setting, progress)
            finding = conclude.make_finding(conclusion, self.whole, progress, comparator)
            finding = replace(finding, repro=made.repro, files=made.files, receipt=made.receipt)
        except NotShareable as refusal:
            finding = conclude.make_finding(Unshared(str(refusal)), self.whole, progress, comparator)
            finding = replace(finding, unshared=progress.best_with_edges())
        own_order = [node.name for node in graph.all_nodes(cause.small.model) if node.op_type != "Constant"]
        nodes = [place[name] for place in cause.places for name in own_order if name in place]
        named = list(dict.fromkeys(UsersNode(names.restore(node.name), names.kind_of(node)) for node in nodes))
        return replace(
            finding, error=cause.share, nodes=named or finding.nodes, same_pattern=(), change=setting or Change()
        )

    def _measure_changed(self, change: Change) -> Cost | None:
        """Return what the user's model costs with a change, against the unchanged model on the reference."""
        comparator = CostComparator.of(self.whole.comparator, self.costs.gauge, Limit(self.costs.asked))
        try:
            changed, case = change.apply(replace(comparator, baseline=self.case), self.case)
            assert isinstance(changed, CostComparator)
            return changed.cost(case)
        except (CannotRewrite, SideCannotStart):
            return None

    def _check_workaround(self, change: Change) -> Workaround:
        cost = self._measure_changed(change)
        cures = None if cost is None else not cost.exceeds(self.costs.gauge.limit_for(self.costs.asked))
        return Workaround(change, change.on_side(self.whole.side).own_settings(), cures, None)

    def _changes(
        self, comparator: CostComparator, causes: Sequence[Cause], settings: Sequence[Change | None]
    ) -> Iterator[Change]:
        """Yield changes that add up one cure for each cause that has any, and then settings for the whole model."""
        each = []
        for cause, setting in zip(causes, settings):
            curing = self._for_cures(comparator, cause.small, cause.own)
            keeps_speed = setting is not None and not find.gives_up_speed(setting, comparator.target.side)
            places = sorted(cause.places, key=lambda place: any(name != node.name for name, node in place.items()))
            others = find.cures_for_bug(curing, cause.small, self.case, places, setting=None, simplest=None)
            cures = [*([setting] if setting and keeps_speed else []), *itertools.islice(others, CURES_TRIED - 1)]
            each.append(cures or ([setting] if setting else []))
        for turn in range(max(map(len, each), default=0)):
            yield sum((cures[min(turn, len(cures) - 1)] for cures in each if cures), Change())
        if not all(each) or not each:
            plain = CostComparator.of(self.whole.comparator, self.costs.gauge, comparator.limit)
            if setting := self._setting_for(self._for_cures(plain, self.case, self.costs.whole), self.case):
                yield setting

    def _add_fix(
        self, report: Report, comparator: CostComparator, causes: Sequence[Cause], settings: Sequence[Change | None]
    ) -> Report:
        """Write the cheapest of the changed models that is right, if it is clearly cheaper than the user's."""
        job, whole = self.job, self.whole
        assert job.options.fix
        job.control.show("fix")
        measured = [
            (change, cost)
            for change in self._changes(comparator, causes, settings)
            if (cost := self._measure_changed(change))
        ]
        # Of those that cost about the same, the earlier is the smaller change.
        least = min((cost.ratio for _, cost in measured), default=0)
        measured.sort(key=lambda one: max(one[1].ratio, QUIET_SPREAD * least))
        goal = Goal(whole, whole.user_model, whole.experiment, before_of(whole, self.costs), errors_of(whole))
        for change, cost in measured:
            if is_clearly_cheaper(cost, self.costs) and (fix := goal.write(change, job.options.fix)):
                assert whole.comparator.reference
                fix, self.costs = measure_fix(
                    job, fix, self.costs, as_written(whole.comparator.reference, whole.user_model), whole
                )
                return replace(report, fix=fix)
        why = "it was stopped before a cure was found" if job.control.should_stop() else NO_CURE
        return replace(report, notes=[*report.notes, f"No fixed model was written: {why}."])


def is_clearly_cheaper(cost: Cost, costs: Costs) -> bool:
    return QUIET_SPREAD * cost.ratio < costs.whole.ratio


def before_of(whole: WholeModel, costs: Costs) -> Measured:
    seconds = costs.whole.target.amount if costs.gauge.kind == SLOW else whole.seconds
    return Measured(whole.checked_error, seconds, whole.user_model.file.size)


def errors_of(whole: WholeModel) -> dict[str, float]:
    """Return the error that each output has anyway, which a cure for its cost need not take away."""
    errors = whole.errors()
    return {name: max(sample[name] for sample in errors) for name in (errors[0] if errors else ())}


def measure_fix(job: Job, fix: Fix, costs: Costs, reference: Subject, whole: WholeModel) -> tuple[Fix, Costs]:
    """Measure the file that was written as the user's own was, and return the fix and the costs with its figures."""
    file = model_file.load(fix.files[0])
    runner = whole.comparator.target.on(fix.side.inheriting())
    after = measure_whole(
        job.options,
        reference,
        Subject(runner, file.as_written_case(whole.user_model.feeds), file.loadable_path),
        whole.comparator.timeout,
    )
    seconds = after.whole.target.amount if costs.gauge.kind == SLOW else fix.after.seconds
    fix = replace(
        fix,
        is_right=not after.fails and not after.whole.is_open,
        is_about_cost=True,
        after=fix.after._replace(seconds=seconds),
    )
    return fix, replace(costs, after_fix=as_growth(after.whole) if costs.gauge.is_growth else after.whole)
