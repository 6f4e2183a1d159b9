"""With --original: settle whether the conversion is at fault, and if so, which regions.

The runtime is then tried on the model with those regions restored.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

from ..conversion import bar, blame, match, ports
from ..conversion.blame import Restorations
from ..conversion.pair import pair_of
from ..conversion.restore import Regions
from ..errors import UsageError, last_words
from ..explain import locate, verdict
from ..explain.findings import Conversion, Finding, Point, Region, Report
from ..model.case import Case
from ..model.graph import key_of
from ..model.io import load as model_file
from ..model.io import save
from ..oracle import checker
from ..oracle.refusals import reference_timeout
from ..oracle.run import Run
from ..oracle.subject import Subject
from ..report import fixed_file
from ..rounding.number_types import has_half_types
from ..runtime.outcome import Outcome
from .diagnosis import by_gravity
from .job import Job

ERRORS_MEASURED = 12  # after so many regions, only the error with all of them is
NEAR = 5  # tensors are matched within so many times the normal error
LEAST_NEAR = 0.01
MOST_NEAR = 0.3


@dataclass(frozen=True)
class Converted:
    """The converted model against its original."""

    given: Subject
    subject: Subject  # with the chosen regions restored
    truth: Outcome
    on_target: Run  # with the limit of a conversion
    measured: Conversion | None  # None if the model cannot be loaded
    finding: Finding | None = None  # None if the conversion is right
    regions: Regions | None = None
    chosen: Sequence[str] = ()
    runs: bool = True
    sessions: int = 0

    @property
    def restored_nodes(self) -> list[str]:
        regions = self.regions
        if regions is None:
            return []
        indices = (regions.in_converted.get(region, set()) for region in self.chosen)
        return list(dict.fromkeys(name for some in indices for name in _names(regions.pair.converted, some)))

    def added_to(self, report: Report | None) -> Report:
        run = self.on_target
        assert run.reference
        sides = str(run.reference.side.own_settings()), str(run.target.side.own_settings())
        report = replace(
            report or Report([], *sides, 0), conversion=self.measured, nodes_before=self.given.case.node_count
        )
        if self.finding is None:
            return report
        findings = by_gravity([self.finding, *report.findings])
        notes, sessions = [*self.finding.notes, *report.notes], self.sessions + report.target_sessions
        return replace(report, findings=findings, notes=notes, target_sessions=sessions)

    def with_more_regions(self, job: Job, run: Run) -> "Converted | None":
        """For a target that rounds more than the reference does, or fuses."""
        if self.regions is None:
            return None
        trials = Restorations(self.regions, self.truth, run)
        more = blame.fewest(trials, self.chosen)
        if not more or set(more) == set(self.chosen):
            return None
        assert self.measured
        measured = _described(more, trials, self.measured)
        return replace(self, subject=_restored(job, self.given, self.regions, more), chosen=more, measured=measured)


def judged(job: Job, subject: Subject) -> Converted:
    assert job.options.original
    job.control.show("original")
    original = model_file.load(job.options.original)
    if job.options.fix:
        fixed_file.check(job.options.fix, original.weight_paths)
    pair = pair_of(original, subject.original, ports.link(original, subject.original), subject.feeds)
    on_target = bar.for_conversion(job.run_on(subject, job.plan.required_target), pair.converted)
    on_target = replace(on_target, timeout=reference_timeout(on_target.timeout))
    assert on_target.reference
    truth = on_target.reference.run(pair.original, on_target.timeout)
    if truth.fault:
        said = last_words(truth.fault.text.replace(pair.suffix, ""))
        raise UsageError(f"the reference cannot run {original.path} ({said}); choose another --reference")
    run = replace(on_target, target=on_target.reference, repeat=1)
    trial = run.against(pair.converted, truth)
    if trial.actual and trial.actual.fault and on_target.target.side.gives_outputs:  # it may be for the target alone
        other = on_target.against(pair.converted, truth)
        if other.actual and not other.actual.fault:
            run, trial = on_target, other
    if trial.failure is None and not trial.passed:
        raise UsageError("the reference ran out of memory or disk; free some, or use smaller inputs")
    converted = Converted(subject, subject, truth, on_target, Conversion(trial.share, run.tolerance))
    failure = trial.failure
    if failure is None:
        return converted
    if not failure.is_mismatch and failure.stage != "run":
        return replace(converted, measured=None, finding=_invalid(subject.original.path, failure.text), runs=False)

    job.control.show("restore")
    job.control.wrap_up_on_interrupt()
    recorder = job.recorder(run.timeout, run.target if run is on_target else None)
    near = min(max(NEAR * bar.normal_share(pair.converted), LEAST_NEAR), MOST_NEAR)
    regions = Regions(pair, match.match(pair.on_sample(failure.run), recorder.fetch, near))
    trials = Restorations(regions, truth, run)
    chosen, notes = blame.fewest(trials), []
    if trials.was_cut_short and chosen:
        notes.append("The search was cut short, so fewer regions may do.")
    if len(subject.sample_names) > 1:
        notes.append(f"Of your {len(subject.sample_names)} samples, the worst is {subject.sample_names[failure.run]}.")
    measured = _described(chosen, trials, Conversion(trial.share, run.tolerance))
    error = math.inf if trial.share is None else trial.share
    return replace(
        converted,
        subject=_restored(job, subject, regions, chosen) if chosen else subject,
        measured=measured,
        finding=Finding(verdict.broken_conversion(measured, failure.text), error=error, notes=notes),
        regions=regions,
        chosen=chosen,
        runs=bool(chosen) or failure.is_mismatch,
        sessions=run.target.sessions,
    )


def unloadable(job: Job, said: str) -> Report:
    """For a converted model whose nodes make no graph."""
    nodes = len(model_file.parse(job.options.model).graph.node)
    return Report([_invalid(job.options.model, said)], str(job.plan.reference), str(job.plan.required_target), nodes)


def _invalid(path: Path, said: str) -> Finding:
    model = model_file.parse(path)
    found = checker.complaint(model)
    conclusion = verdict.invalid_conversion(found or checker.naming_nodes(said, model), by_checker=found is not None)
    return Finding(conclusion, error=math.inf)


def _restored(job: Job, subject: Subject, regions: Regions, chosen: Sequence[str]) -> Subject:
    case, path = regions.restored(chosen), Path(mkdtemp(dir=job.pool.folder), subject.original.path.name)
    save.write_model(case.model, case.folder, path)
    return subject.with_model(path)


def _described(chosen: Sequence[str], trials: Restorations, measured: Conversion) -> Conversion:
    regions, pair = trials.regions, trials.regions.pair
    described = []
    for count, name in enumerate(chosen, 1):
        is_measured = count <= ERRORS_MEASURED or count == len(chosen)
        described.append(
            Region(
                _names(pair.converted, regions.in_converted.get(name, set())),
                [pair.users_name(node) for node in _names(pair.original, regions.in_original[name])],
                trials.trial(chosen[:count]).share if is_measured else None,
            )
        )

    def points(errors: Mapping[str, float]) -> list[Point]:
        places = sorted((pair.original.producers[name], name) for name in errors)
        return [Point(locate.way(pair.original, index), pair.users_name(name), errors[name]) for index, name in places]

    option = "node_block_list" if has_half_types(pair.converted) and not has_half_types(pair.original) else ""
    if bar.is_quantized(pair.converted) and not bar.is_quantized(pair.original):
        option = "nodes_to_exclude"
    return Conversion(
        measured.share,
        measured.tolerance,
        described,
        option,
        points(regions.matches.errors),
        points(regions.matches.local_errors),
        [locate.way(pair.original, pair.original.producers[name]) for name in chosen],
    )


def _names(case: Case, indices: set[int]) -> list[str]:
    """Without the nodes that only prepare weights. One without a name goes by its first output."""
    nodes = [case.nodes[index] for index in sorted(indices)]
    return [node.name or key_of(node) for node in nodes if not case.varying.isdisjoint(node.output)]
