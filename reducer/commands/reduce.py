"""The `reduce` command finds the causes of a failure and publishes them. docs/architecture.md explains each step."""

from dataclasses import replace
from pathlib import Path

from ..control import Control
from ..diagnose import conversion, export, generation, notes
from ..diagnose.conversion import Converted
from ..diagnose.cost import CostDiagnosis
from ..diagnose.cost_conversion import report_on_conversion
from ..diagnose.export_fix import NewFile, Suspects
from ..diagnose.fix import add_fix
from ..diagnose.generation import TrueText
from ..diagnose.loop import Diagnosis, diagnose
from ..diagnose.model import Repaired, repair_model
from ..diagnose.own_export import OwnExport, report_without_graph
from ..diagnose.whole_model import OnlyTheTargetRuns, WholeModel, run_users_model
from ..errors import InvalidGraph, SideCannotStart, Unloadable, UsageError
from ..explain.conclusions import AboutConversion
from ..explain.findings import Measured, Report
from ..explain.texts import Texts
from ..job import Job
from ..model import inputs
from ..model import load as model_file
from ..model.inputs import Sample
from ..options import Options
from ..oracle.prepare import UserModel, load_user_model
from ..repair.declarations import graft_from_original
from ..repair.flaws import Repair
from ..report import fixed_file, verdicts
from ..report.files import PRIVATE_SUFFIXES, REPRO_SUFFIXES, WEB_SUFFIXES
from ..report.page import publish
from ..result import NOTHING_TO_REDUCE, Result
from ..runtime.defaults import Plan
from ..runtime.pool import Pool
from ..runtime.providers import SPECIFICATION, WEB
from ..runtime.sides import Side


def command(options: Options, plan: Plan, pool: Pool, control: Control) -> Result:
    """Load the user's model, diagnose it, and publish the report with any repro and fixed model."""
    job = Job.of(options, plan, pool, control)
    _refuse_clashing_files(job)
    if options.exporter:
        exported = OwnExport.of(job).export()
        if isinstance(exported, Report):
            return publish(
                _with_note_on_earlier_fix(exported, options), job.outputs, is_final=not control.should_stop()
            )
        job, options = exported, exported.options
    control.show("load")
    graft = None
    try:
        user_model = load_user_model(options, plan, pool)
    except InvalidGraph as error:
        if options.original is None:
            raise
        try:
            graft = _graft(options, error)
            user_model = load_user_model(options, plan, pool, graft.model)
        except InvalidGraph:
            report = conversion.report_unloadable(job, str(error))
            report = report_without_graph(job, report) if job.module else report
            return publish(_with_note_on_earlier_fix(report, options), job.outputs)
    if options.fix:
        fixed_file.check(options.fix, user_model.file.weight_paths)
    if options.ratio:
        return _reduce_cost(job, user_model)
    return _Reduction(job, user_model, graft).result()


def _reduce_cost(job: Job, user_model: UserModel) -> Result:
    """Answer --slower or --memory for the first target. A model that does not run there is reduced for that."""
    job.control.show("compare", user_model.case.node_count)
    whole = run_users_model(job, user_model, job.plan.required_target)
    if whole.trial.failure and not whole.trial.mismatch:
        note = "The model does not run on the target, so it was not measured."
        job = replace(job, plan=replace(job.plan, notes=[*job.plan.notes, note]))
        return _Reduction(job, user_model, None).result()
    if isinstance(job.options.original, Path):
        report = report_on_conversion(job, job.options.original, whole)
    else:
        report = CostDiagnosis.of(job, whole).report()
    job.control.show("publish")
    report = _with_note_on_earlier_fix(report, job.options)
    return publish(report, job.outputs, user_model.names, is_final=not job.control.should_stop())


def _graft(options: Options, error: InvalidGraph) -> Repair:
    """Return the converted model with the nodes that it has lost, or raise the error again."""
    original = model_file.load(options.original) if isinstance(options.original, Path) else None
    if original and (repair := graft_from_original(model_file.parse(options.model), original)):
        return repair
    raise error


class _Reduction:
    """A _Reduction holds the state of one `reduce` command, from the loaded model to the published result."""

    def __init__(self, job: Job, user_model: UserModel, graft: Repair | None) -> None:
        self.job, self.notes = job, [*job.plan.notes, *notes.on_skipped_files(job.options)]
        self.notes += notes.on_metric(user_model.metric)
        self.true_texts: list[TrueText] = []
        if job.options.generate:
            user_model, self.true_texts = generation.with_all_steps(job, user_model)
        self.observed: list[Sample] = inputs.read_outputs(job.options.observed, user_model.file.as_written.graph)
        self.repaired = Repaired(user_model, user_model, [graft]) if graft else None
        self.converted: Converted | None = None
        self.suspects: Suspects | None = None
        if isinstance(job.options.original, Path):
            self.converted = conversion.judge_conversion(job, job.options.original, user_model)
        elif job.module:
            self.converted, self.suspects = export.judge_export(job, user_model)
        self.user_model = self.converted.user_model if self.converted else user_model

    def result(self) -> Result:
        job = self.job
        diagnosis = self._diagnose_targets()
        report = self._report(diagnosis)
        had_fix = job.options.fix is not None and fixed_file.is_earlier_fix(job.options.fix)
        if job.options.fix:
            self._publish_interim(report)  # the fixed model may be large, and the disk may not have room for it
            report = self._add_fix(report, diagnosis)
        job.control.show("publish")
        if had_fix and report.fix and not report.fix.parts:
            report = replace(report, notes=[*report.notes, f"Replaced, from an earlier run: {job.options.fix}."])
        report = _with_note_on_earlier_fix(report, job.options)
        return publish(report, job.outputs, self.user_model.names, is_final=not job.control.should_stop())

    def _add_fix(self, report: Report, diagnosis: Diagnosis | None) -> Report:
        """Write a new export if the user's is wrong, or if they have none yet. Otherwise cure their file."""
        job, converted = self.job, self.converted
        is_wrong = any(isinstance(finding.conclusion, AboutConversion) for finding in report.findings)
        needs_export = (is_wrong and self._has_broken_conversion) or (job.options.exporter and report.passes)
        if not (converted and self.suspects and needs_export):
            return add_fix(job, report, diagnosis, converted, self.repaired)
        given, error = converted.given, converted.measured.relative_error if converted.measured else None
        before = Measured(
            error, diagnosis.first.seconds if diagnosis else None, 0 if job.options.exporter else given.file.size
        )
        return NewFile(job, self.suspects, given.feeds, converted.truth, given.with_file, before).add_to(report)

    def _diagnose_targets(self) -> Diagnosis | None:
        """Try the targets in turn, up to the first that has a bug. Each of the others gets a note."""
        healthy: list[Diagnosis] = []
        for side in self.job.plan.targets:
            if (healthy or self._has_broken_conversion) and self.job.control.should_stop():
                self.notes.append(f"{side.provider} was not tried, since the time was up.")
            elif whole := self._run_whole_model(side):
                diagnosis = self._diagnose_target(whole)
                if not diagnosis.has_nothing_to_reduce:
                    return diagnosis
                healthy.append(diagnosis)
        reports = [(diagnosis, diagnosis.report(self.job, [])) for diagnosis in healthy]
        reports.sort(key=lambda pair: -pair[1].most_severe.conclusion.verdict.exit_code)
        mended = ", once the model is mended" if self._has_broken_conversion or self.repaired else ""
        for _, other in reports[1:]:
            self.notes.append(f"Also tried {other.target}{mended}: {verdicts.in_words(other.most_severe).text}")
        return reports[0][0] if reports else None

    def _run_whole_model(self, side: Side) -> WholeModel | None:
        """Run the user's whole model on a target. Return None if this target is skipped."""
        job = self.job
        job.control.show("compare", self.user_model.case.node_count)
        if self.converted and not self.converted.runs:
            return None
        try:
            return self._run_once_repaired(side)
        except UsageError as error:
            if self._has_broken_conversion:
                self.notes.append(f"The runtime was not tried: {error}.")
            elif isinstance(error, SideCannotStart) and side in job.plan.optional:
                self.notes.append(f"{side.provider} was not tried: it does not load here, or takes none of the nodes.")
            else:
                raise
            return None

    def _run_once_repaired(self, side: Side) -> WholeModel:
        """Run the user's whole model. If the model itself is at fault, go on with its repaired form."""
        whole = refusal = None
        try:
            whole = self._run_with_a_reference(side)
        except Unloadable as error:
            refusal = error
        is_exports_fault = self.job.module is not None and self._has_broken_conversion  # that explains it already
        may_repair = self.repaired is None and not is_exports_fault
        if may_repair and (repaired := repair_model(self.job, self.user_model, side, whole)):
            self.repaired, self.user_model = repaired, repaired.user_model
            return self._run_with_a_reference(side)
        if whole is None:
            assert refusal
            raise refusal
        return whole

    def _run_with_a_reference(self, side: Side) -> WholeModel:
        """Run the user's whole model on both sides.

        ONNX's evaluator takes the place of a default reference that cannot run the model.
        """
        original = self.converted.against_original if self.converted else None
        try:
            return run_users_model(self.job, self.user_model, side, original)
        except OnlyTheTargetRuns as error:
            if self.job.options.reference is not None:
                raise
            job = replace(self.job, plan=replace(self.job.plan, reference=Side(SPECIFICATION)))
            try:
                whole = run_users_model(job, self.user_model, side, original)
            except UsageError:
                raise error from None
            self.job = job
            self.notes.append("ONNX Runtime's CPU cannot run the model, so the reference is onnx.reference.")
            return whole

    def _diagnose_target(self, whole: WholeModel) -> Diagnosis:
        """Search for causes, round by round, and return them.

        What was found is kept, whatever goes wrong in a later round.
        """
        diagnosis = Diagnosis(whole)
        try:
            for latest in diagnose(self.job, whole):
                diagnosis.rounds.append(latest)
                if latest.finding and latest.after and not latest.after.is_settled:
                    self._publish_interim(self._report(diagnosis))
        except UsageError as error:
            if not diagnosis.findings:
                raise
            diagnosis.notes.append(f"The search for more causes has ended early: {error}.")
        diagnosis.close(self.job.control.should_stop())
        if whole.unvaried and all(one.conclusion.verdict.exit_code == NOTHING_TO_REDUCE for one in diagnosis.findings):
            self.notes.append("Your inputs pass. On a variation of them, rounding made a larger difference.")
            return self._diagnose_target(whole.unvaried)  # rounding on inputs of our own is no answer about the user's
        if not diagnosis.has_nothing_to_reduce:
            diagnosis.notes[:0] = notes.if_failing(whole, self.observed)
        elif not self._has_broken_conversion and not self.repaired:  # remarks on a healthy runtime would hide these
            diagnosis.notes[:0] = notes.if_healthy(whole)
        self.job.log.summarize(whole.comparator.target.sessions)
        return diagnosis

    def _report(self, diagnosis: Diagnosis | None) -> Report:
        report = diagnosis.report(self.job, self.observed) if diagnosis else None
        report = self.converted.add_to(report) if self.converted else report
        assert report
        report = self.repaired.add_to(report) if self.repaired else report
        return replace(
            report,
            notes=[*self.notes, *report.notes],
            given_flags=self.job.options.given_flags,
            texts=self._compare_texts(diagnosis),
        )

    def _compare_texts(self, diagnosis: Diagnosis | None) -> Texts | None:
        """With --generate, return where the user's model, as it is, leaves the true texts."""
        decoder = self.user_model.metric.decoder
        if decoder and self.converted and self._has_broken_conversion:
            measures = self.converted.measured and self.converted.measured.measures
            return generation.compare_with_true_texts(self.true_texts, measures.score, decoder) if measures else None
        if decoder is None or diagnosis is None or not diagnosis.first.side.gives_outputs:
            return None
        return generation.compare_with_true_texts(self.true_texts, diagnosis.first.experiment.score(), decoder)

    def _publish_interim(self, report: Report) -> None:
        """Publish an interim report if it has a repro, so that a later error cannot lose that repro."""
        if report.most_severe.files:
            publish(report, self.job.outputs, self.user_model.names, is_final=False)

    @property
    def _has_broken_conversion(self) -> bool:
        return self.converted is not None and self.converted.finding is not None


def _with_note_on_earlier_fix(report: Report, options: Options) -> Report:
    """Return the report with a note if the file of --fix is from an earlier run.

    That file stays where this run has none to put in its place, but it must not pass for this run's.
    """
    if (report.fix and not report.fix.parts) or options.fix is None or not fixed_file.is_earlier_fix(options.fix):
        return report
    note = f"{options.fix} is from an earlier run, and was left as it was. This run has not checked it."
    return replace(report, notes=[*report.notes, note])


def _refuse_clashing_files(job: Job) -> None:
    options = job.options
    is_for_web = any(side.provider == WEB for side in job.plan.targets)
    job.outputs.check(WEB_SUFFIXES if is_for_web else REPRO_SUFFIXES, PRIVATE_SUFFIXES, options.files_read)
    if options.fix:
        fixed_file.check(options.fix, [*options.files_read, *job.outputs.all_paths()])
