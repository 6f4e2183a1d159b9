"""With --original: settle whether the conversion is at fault, and if so, which regions.

The runtime is then tried on the model with those regions restored.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

from ..conversion import blame, branches, match, pair, tolerance
from ..conversion.blame import Restorations, Samples
from ..conversion.branches import BranchRegions
from ..conversion.match import Matches
from ..conversion.pair import Pair, load_original, make_pair
from ..conversion.restore import Regions
from ..errors import UsageError, last_words
from ..explain import conversions as describing
from ..explain.conclusions import BadConversion, InvalidConversion, OpenConversion
from ..explain.conversions import Conversion
from ..explain.findings import Finding, Measured, Report
from ..job import Job
from ..model import generate, save
from ..model import load as model_file
from ..model.case import Case, Feed
from ..model.load import ModelFile
from ..oracle import validity
from ..oracle.comparator import Comparator
from ..oracle.failure import Failure, Trial
from ..oracle.prepare import UserModel, input_ports, reference_timeout
from ..report import fixed_file, wording
from ..runtime import side_settings
from ..runtime.runner import Outcome
from ..runtime.sides import Side
from .experiment import AgainstOriginal, model_as_truth, refuse_if_metric_is_open
from .loop import sort_by_severity
from .whole_model import run_as_written, seconds_of_a_run

NEAR = 5  # tensors are matched within this many times the tolerance
LEAST_NEAR = 0.01
MOST_NEAR = 0.3


@dataclass(frozen=True)
class RankedRegions:
    """Ranked regions hold what is needed to restore regions again for another side."""

    start: UserModel  # the model whose regions they are
    regions: Regions
    ranked: Sequence[str]
    worst: int  # the index of the worst sample


@dataclass(frozen=True)
class Converted:
    """This holds what comparing a converted model with its original has shown."""

    given: UserModel
    user_model: UserModel  # with the chosen regions restored
    truth: Outcome
    on_target: Comparator  # with the tolerance of a conversion, for cases with the user's names
    measured: Conversion | None  # None if the model cannot be loaded
    finding: Finding | None = None  # None if the conversion is right
    notes: Sequence[str] = ()
    search: RankedRegions | None = None
    chosen: Sequence[str] = ()
    in_8_bits: Sequence[str] = ()  # weights, by the user's names
    unseen: int = 0  # how many samples the model is right on, although the search never ran them
    runs: bool = True
    sessions: int = 0
    original: tuple[ModelFile, Sequence[Feed]] | None = None  # an ONNX original, with the samples as it takes them
    more_findings: Sequence[Finding] = ()  # an export may have several faults, each with its own repro

    @property
    def restored_nodes(self) -> list[str]:
        return self.measured.converted_nodes if self.measured else []

    @property
    def against_original(self) -> AgainstOriginal | None:
        """The truth that the runtime is judged by, or None if the conversion stays wrong and would fail anyway."""
        stays_wrong = self.finding is not None and self.user_model is self.given
        return None if stays_wrong else AgainstOriginal(self.truth, self.on_target)

    def add_to(self, report: Report | None) -> Report:
        """Return the report with the conversion's finding and notes added, or a new report if there is none."""
        comparator = self.on_target
        assert comparator.reference
        sides = str(comparator.reference.side.own_settings()), str(comparator.target.side.own_settings())
        report = report or Report([], *sides, 0)
        report = replace(
            report,
            conversion=self.measured,
            nodes_before=self.given.case.node_count,
            notes=[*self.notes, *report.notes],
        )
        if self.finding is None:
            return report
        # A difference between the sides that is normal has no part in what went wrong.
        others = [one for one in report.findings if one.bug or one.unshared or one.error > comparator.tolerance.share]
        findings = sort_by_severity([self.finding, *self.more_findings, *others])
        # The measures of the restored model would seem to contradict the finding.
        report = replace(report, measures=None)
        return replace(report, findings=findings, passes=False, target_sessions=self.sessions + report.target_sessions)

    def measure_original(self, side: Side) -> Measured | None:
        """Return the size of an ONNX original, and its time on this side unless that would take a build."""
        if self.original is None:
            return None
        (file, feeds), timeout = self.original, self.on_target.timeout
        if side.facts.builds or not side.gives_outputs or self.on_target.should_stop():
            return Measured(None, None, file.size)
        runner = self.on_target.target.on(side_settings.for_any_model(side))
        outcome = run_as_written(runner, file, list(feeds), timeout)
        return Measured(None, None if outcome.fault else seconds_of_a_run(runner, outcome, feeds, timeout), file.size)

    def restore_more_regions(self, job: Job, comparator: Comparator) -> "Converted | None":
        """Search again for a target that rounds more than the reference, or fuses. Return None if nothing changes."""
        if self.search is None or self.measured is None:
            return None
        search = replace(self.search, ranked=list(dict.fromkeys([*self.chosen, *self.search.ranked])))
        own = len(self.measured.regions) - len(self.chosen)
        before = replace(self, measured=replace(self.measured, regions=self.measured.regions[:own]))
        more = _restore_fewest_regions(job, before, search, comparator)
        has_changed = (set(more.chosen), more.in_8_bits) != (set(self.chosen), self.in_8_bits)
        return more if more.chosen and has_changed else None


def judge_conversion(job: Job, path: Path, user_model: UserModel) -> Converted:
    """Compare the user's model with the original at `path`, and restore regions if it fails."""
    job.control.show("original")
    original = load_original(path, user_model.file)
    if job.options.fix:
        fixed_file.check(job.options.fix, original.weight_paths)
    as_truth, on_target = model_as_truth(
        original, user_model, job.make_comparator(user_model, job.plan.required_target)
    )
    on_target = replace(on_target.with_metric(users_name=str), timeout=reference_timeout(on_target.timeout))
    link, truth = as_truth.link, as_truth.run(user_model.feeds, on_target.timeout)
    assert link
    if truth.fault:
        said = last_words(truth.fault.text)
        raise UsageError(f"the reference cannot run {original.path} ({said}); choose another --reference")
    pair = make_pair(original, user_model.file, link, user_model.feeds)
    comparator, trial = run_first_trial(pair.converted, truth, on_target)
    measured = Conversion(
        trial.relative_error,
        comparator.measure(pair.converted, trial),
        tolerance.kind_of(pair.original, pair.converted),
    )
    converted = Converted(user_model, user_model, truth, on_target, measured, notes=link.notes)
    converted = replace(converted, original=(original, [link.feed(user_model.feeds[-1])]))
    if trial.failure is None:
        return converted
    if trial.is_open and measured.measures:
        finding = Finding(OpenConversion(measured.measures), error=trial.relative_error or 0)
        converted = replace(converted, finding=finding)
        if not job.options.fix:
            return converted

    job.control.show("restore")
    job.control.wrap_up_on_interrupt()
    if trial.mismatch:
        search = _rank_regions(job, user_model, pair, trial.mismatch, comparator)
        converted = _restore_fewest_regions(job, converted, search, comparator)
    else:
        converted = _restore_until_it_runs(job, converted, original, link, trial.failure, comparator)
    finding = converted.finding or _make_finding(converted, trial.failure)
    remarks = [*converted.notes, *_notes_on_samples(converted, trial.failure, comparator)]
    return replace(converted, finding=finding, notes=remarks, sessions=comparator.target.sessions)


def report_unloadable(job: Job, said: str) -> Report:
    """Return the report for a converted model whose nodes make no graph."""
    model = model_file.parse(job.options.model)
    found = validity.ask_checker(model)
    finding = Finding(
        InvalidConversion(found or validity.make_complaint(said, model), bool(found), bool(job.module)), error=math.inf
    )
    remarks = ["No fixed model was written: its nodes make no graph."] if job.options.fix else []
    sides = str(job.plan.reference), str(job.plan.required_target)
    return Report([finding], *sides, len(model.graph.node), remarks, given_flags=job.options.given_flags)


def run_first_trial(converted: Case, truth: Outcome, on_target: Comparator) -> tuple[Comparator, Trial]:
    """Judge the converted model on the reference, unless it does better on the target, where it is meant to run."""
    assert on_target.reference
    comparator = replace(on_target, target=on_target.reference, repeat=1)
    trial = comparator.run_against(converted, truth)
    side = on_target.target.side
    if trial.failure and side.gives_outputs and (not trial.mismatch or not side.facts.builds):
        other = on_target.run_against(converted, truth)
        if other.passed or (not trial.mismatch and other.actual and not other.actual.fault):
            comparator, trial = on_target, other
    if trial.failure is None and not trial.passed:
        raise UsageError("the reference ran out of memory or disk; free some, or use smaller inputs")
    refuse_if_metric_is_open(comparator, converted, trial)
    return comparator, trial


def _rank_regions(
    job: Job, user_model: UserModel, pair: Pair, failure: Failure, comparator: Comparator
) -> RankedRegions:
    target = None if comparator.target is comparator.reference else comparator.target
    recorder = job.recorder(comparator.timeout, target)
    near = min(max(NEAR * tolerance.default_tolerance(pair.original, pair.converted), LEAST_NEAR), MOST_NEAR)

    def match_on(both: Pair, sample: int) -> Matches:
        return match.match_tensors(both.for_matching(sample), recorder.fetch, near)

    def rank(regions: Regions, sample: int) -> list[str]:
        if not tolerance.added_tolerance(pair.original, pair.converted):  # nearly all regions are exact
            return blame.rank_by_local_error(regions)
        on_sample = comparator.with_metric(feeds=[user_model.feeds[sample]])
        return blame.rank_by_effect(regions, regions.pair.for_matching(sample).original, on_sample)

    samples = branches.sample_for_each_branch(pair, failure.run)
    if not samples:
        regions = Regions(pair, match_on(pair, failure.run))
        return RankedRegions(user_model, regions, rank(regions, failure.run), failure.run)
    moved_out, matches, rankings = branches.move_out(pair), [], []
    for branch, sample in samples.items():
        matches.append(match_on(branches.only_branch(moved_out, branch, shows_results=True), sample))
        rankings.append(rank(Regions(branches.only_branch(moved_out, branch), matches[-1]), sample))
    of_both = BranchRegions(moved_out, matches)
    return RankedRegions(user_model, of_both, of_both.merge_rankings(rankings), failure.run)


def _restore_fewest_regions(job: Job, converted: Converted, search: RankedRegions, comparator: Comparator) -> Converted:
    """Return `converted` with the fewest regions restored that make it right.

    The search uses most samples. If the others then fail, they join the search, and none are left to show that its
    result holds beyond them.
    """
    regions, pair = search.regions, search.regions.pair
    given = Samples(pair.converted.feeds, converted.truth)
    searched = blame.searched_samples(pair.converted, search.worst)
    unseen = len(given.feeds) - len(searched)
    is_quantized = tolerance.adds_quantization(pair.original, pair.converted)
    wants_8_bits = bool(job.options.fix) and is_quantized
    on_nearby = _on_our_samples(search, converted.truth, comparator)

    trials = Restorations(regions, given.only(searched), comparator, on_nearby)
    chosen, weights = blame.find_fewest_regions(trials, search.ranked, wants_8_bits)
    if unseen and not (on_all := Restorations(regions, given, comparator, on_nearby)).works(chosen, in_8_bits=weights):
        trials, unseen = on_all, 0
        chosen_first = list(dict.fromkeys([*chosen, *search.ranked]))
        chosen, weights = blame.find_fewest_regions(trials, chosen_first, wants_8_bits, len(chosen))
    assert converted.measured
    cut_short = ["The search was cut short, so fewer regions may do."] if trials.was_cut_short and chosen else []
    restored = write_restored(job, search.start, regions.restore(chosen, weights)) if chosen else None
    return replace(
        converted,
        user_model=restored or converted.user_model,
        measured=_describe(converted.measured, chosen, trials),
        notes=[*converted.notes, *cut_short],
        search=search,
        chosen=chosen,
        in_8_bits=[pair.users_name(name) for name in weights],
        unseen=unseen,
    )


def _describe(measured: Conversion, chosen: Sequence[str], trials: Restorations) -> Conversion:
    return describing.describe_regions(measured, chosen, trials.regions, lambda some: trials.trial(some).relative_error)


def _on_our_samples(search: RankedRegions, truth: Outcome, comparator: Comparator) -> Restorations | None:
    """Return the restorations on variations of the worst sample, or None.

    These samples are not the user's, so they count only if restoring can make the model right on them.
    """
    pair = search.regions.pair
    if tolerance.adds_quantization(pair.original, pair.converted):
        ours = blame.nearby_samples(pair, truth, search.worst, comparator)
    elif tolerance.added_tolerance(pair.original, pair.converted) or isinstance(search.regions, BranchRegions):
        ours = None  # float16 is not meant for larger values, and a model whose branches are moved out cannot run
    else:
        ours = blame.varied_samples(pair, search.worst, comparator)
    trials = Restorations(search.regions, ours, comparator) if ours else None
    return trials if trials and trials.works(search.ranked, blame.MARGIN) else None


def _restore_until_it_runs(
    job: Job, converted: Converted, original: ModelFile, link: pair.Link, failure: Failure, comparator: Comparator
) -> Converted:
    """Restore the regions that keep the model from running, and then more if it is still wrong."""
    given = converted.given
    pair = make_pair(original, given.file, link, given.feeds)
    regions = blame.regions_by_name(pair, comparator.recorder)
    trials = Restorations(regions, Samples(pair.converted.feeds, converted.truth), comparator)
    chosen = trials.find_fewest(blame.rank_by_error_text(regions, failure.text), trials.runs)
    if not chosen:
        return replace(converted, measured=None if failure.stage != "run" else converted.measured, runs=False)
    assert converted.measured
    running = write_restored(job, given, regions.restore(chosen))
    measured = _describe(converted.measured, chosen, trials)
    converted = replace(converted, user_model=running, measured=measured)
    if still_wrong := trials.trial(chosen).mismatch:
        pair = make_pair(original, running.file, link, given.feeds)
        return _restore_fewest_regions(
            job, converted, _rank_regions(job, running, pair, still_wrong, comparator), comparator
        )
    return converted


def _make_finding(converted: Converted, failure: Failure) -> Finding:
    measured = converted.measured
    if failure.is_mismatch or failure.stage == "run":
        assert measured
        error = math.inf if measured.relative_error is None else measured.relative_error
        return Finding(BadConversion(measured, failure.text), error=error)
    model = converted.given.file.as_written
    found = validity.ask_checker(model)
    complaint = found or validity.make_complaint(failure.text, model)
    if restored := converted.restored_nodes:  # a complaint may also name all that follows from the fault
        complaint = complaint._replace(nodes=[name for name in complaint.nodes if name in restored] or restored)
    return Finding(InvalidConversion(complaint, by_checker=found is not None), error=math.inf)


def _notes_on_samples(converted: Converted, failure: Failure, comparator: Comparator) -> list[str]:
    given, remarks = converted.given, []
    if len(given.sample_names) > 1 and given.metric.decoder is None:
        remarks.append(f"Of your {len(given.sample_names)} samples, the worst is {given.sample_names[failure.run]}.")
    if converted.user_model is not given and (shapes := _name_lost_shapes(given, converted.user_model, comparator)):
        remarks.append(f"The restored nodes have a fixed size: with them the model no longer takes {shapes}.")
    return remarks


def _name_lost_shapes(given: UserModel, restored: UserModel, comparator: Comparator) -> str:
    """Name the input shapes that the user's model takes and the restored model does not, if any."""
    known = input_ports(given.file)
    doubled = generate.with_double_batch(given.feeds[0], known)
    for feed in [*doubled, *generate.reshaped(given.feeds[0], known)][:1]:
        after, before = (user_model.file.case([feed]) for user_model in (restored, given))
        target, timeout = comparator.target, comparator.timeout
        if target.run(after, timeout).fault and not target.run(before, timeout).fault:
            return wording.shapes(feed)
    return ""


def write_restored(job: Job, user_model: UserModel, case: Case) -> UserModel:
    path = Path(mkdtemp(dir=job.pool.folder), user_model.file.path.name)
    save.write_model(case.model, case.folder, path)
    return user_model.with_file(model_file.load(path))
