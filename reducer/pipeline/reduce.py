"""The `reduce` command: its steps, in order. docs/architecture.md says what each does."""

import contextlib
from dataclasses import replace
from typing import NamedTuple

from ..control import Control
from ..cure import remedies
from ..cure.remedies import Remedies
from ..errors import InvalidGraph, Lost, NotShareable, OutOfTime, SideCannotStart
from ..explain import locate, verdict
from ..explain.findings import Conclusion, Conversion, Findings
from ..model.io import inputs
from ..model.io import load as model_file
from ..options import Options
from ..oracle.refusals import Triaged, refuse_if_file_is_at_fault
from ..oracle.specification import Specification
from ..oracle.subject import load
from ..oracle.trial import Trial
from ..report import fixed_file
from ..report.files import PRIVATE_SUFFIXES, REPRO_SUFFIXES, OutputSet
from ..result import Result
from ..rounding.causes import Rounding
from ..rounding.judge import RoundingJudge
from ..runtime.defaults import Plan
from ..runtime.pool import Pool
from ..search.log import PassLog
from . import conclude, conversion
from .audit import Auditor, prepare_in_background
from .diagnose import cut
from .draft import rebuild
from .experiments import error_profile, explain, next_command
from .fix import with_fix
from .lab import kept_to_one_bug, kept_valid, lab_for
from .notes import dismiss, notes_if_failing, notes_if_healthy, with_observed
from .progress import Progress
from .publish import blame_conversion, keep_private, nothing_to_reduce, publish, with_issue_and_zip
from .rewrite import private_values, refuse_real_values, rewrite
from .survey import surveyed
from .try_snippet import trying
from .verify import as_witnessed, verify
from .whole import in_fresh_processes, judge_for, oracle_for, recorder_for, triage

STOPPED_EARLY = "it was stopped before a repro could be verified"


def run(options: Options, plan: Plan, pool: Pool, control: Control) -> Result:
    try:
        reduction = Reduction(options, plan, pool, control)
    except InvalidGraph as error:
        if options.original is None:
            raise
        found = conversion.invalid(options.model, str(error), str(plan.reference), str(plan.required_target))
        return blame_conversion(found, OutputSet(options.out))
    return reduction.run()


class Healthy(NamedTuple):
    """A target on which there is nothing to reduce."""

    found: Findings
    triaged: Triaged
    judge: RoundingJudge
    named: list[int]  # the nodes in its verdict


class Reduction:
    """It hands each step what that step needs, and is itself handed to none."""

    def __init__(self, options: Options, plan: Plan, pool: Pool, control: Control) -> None:
        self.options, self.plan, self.pool, self.control = options, plan, pool, control
        self.log = PassLog()
        self.healthy_conversion: Conversion | None = None
        self.outputs = OutputSet(options.out)
        self.outputs.check(REPRO_SUFFIXES, PRIVATE_SUFFIXES, options.files_read)
        if options.fix:
            fixed_file.check(options.fix, [*options.files_read, *self.outputs.all_paths()])
        control.show("load")
        self.subject = load(options, plan, pool)
        self._protect_weights(self.subject.original)
        self.observed = inputs.read_outputs(options.observed, self.subject.original.as_written.graph)

    def run(self) -> Result:
        """Try the targets in turn, and reduce the first that fails."""
        subject, plan = self.subject, self.plan
        healthy: list[Healthy] = []
        notes = list(plan.notes)
        if self.options.original:
            self.control.show("original")
            original = model_file.load(self.options.original)
            self._protect_weights(original)
            oracle = oracle_for(subject, plan.reference, plan.required_target, self.options, self.pool)
            judged = conversion.judge(subject, original, oracle)
            if judged.trial.failure:
                return self._blame_conversion(judged)
            self.healthy_conversion = Conversion(judged.share, judged.judging.tolerance)
        for side in plan.targets:
            if healthy and self.control.should_stop():
                notes.append(f"{side.provider} was not tried, since the time was up.")
                continue
            self.control.show("triage", subject.case.node_count)
            try:
                triaged = triage(subject, oracle_for(subject, plan.reference, side, self.options, self.pool), side)
            except SideCannotStart:
                if side not in plan.optional:
                    raise
                notes.append(f"{side.provider} was not tried: it does not load here, or takes none of the nodes.")
                continue
            judge = judge_for(triaged.oracle, plan, self.pool)
            outcome = self._judged(triaged, judge, notes)
            self.log.summarize(triaged.oracle.target.sessions)
            if isinstance(outcome, Result):
                return outcome
            conclusion = with_observed(outcome, subject, triaged, self.observed, self.pool)
            found = conclude.findings(conclusion, triaged, notes_if_healthy(subject, triaged, judge))
            healthy.append(Healthy(found, triaged, judge, locate.named(triaged.case, outcome.nodes, subject.names)))
        return self._report_gravest(healthy, notes)

    def _protect_weights(self, model: model_file.Original) -> None:
        """The fixed model must not take the place of a file that this model reads."""
        if self.options.fix:
            fixed_file.check(self.options.fix, model.weight_paths)

    def _report_gravest(self, healthy: list[Healthy], notes: list[str]) -> Result:
        """Among equals that is the first target. Each of the others gets a note."""
        gravest, *others = sorted(healthy, key=lambda target: -target.found.conclusion.verdict.exit_code)
        found, triaged, judge, named = gravest
        found = conclude.with_other_targets(found, [other.found for other in others], notes)
        found = surveyed(found, self.subject, triaged, judge, named, has_time=not self.control.should_stop())
        return nothing_to_reduce(self._completed(found, triaged, judge, named), self.outputs)

    def _judged(self, triaged: Triaged, judge: RoundingJudge, notes: list[str]) -> Result | Conclusion:
        self.pool.meter.enforce(self.control.seconds_late)
        try:
            exact = judge.test_without_tf32(triaged.case, triaged.trial)
            return dismiss(self.subject, triaged, judge, exact) or self._investigate(triaged, judge, exact, notes)
        except OutOfTime:
            return conclude.out_of_time(triaged)
        finally:
            self.pool.meter.relax()

    def _blame_conversion(self, judged: conversion.Judged) -> Result:
        self.control.show("restore")
        self.control.wrap_up_on_interrupt()
        recorder = recorder_for(
            judged.on_target, self.plan, self.pool, target_records=judged.judging is judged.on_target
        )
        found = conversion.blamed(judged, self.subject, recorder, self.options.fix, self.control.should_stop)
        return blame_conversion(found, self.outputs)

    def _investigate(
        self, triaged: Triaged, judge: RoundingJudge, exact: Trial | None, notes: list[str]
    ) -> Result | Conclusion:
        """A failure that is lost may depend on what its process did before, so it gets a second try in new ones."""
        failure = triaged.trial.failure
        assert failure
        self.control.wrap_up_on_interrupt()
        names, notes = self.subject.names, [*notes, *notes_if_failing(self.subject, triaged, self.observed)]
        while True:
            progress = Progress(triaged.case, self.control, self.outputs, names, judge.recorder.fetch)
            try:
                return self._reduce(triaged, judge, judge.for_search(failure, exact), progress, notes)
            except Lost as lost:
                refuse_if_file_is_at_fault(self.subject.original, self.subject.feeds, triaged)
                stopped = self.control.should_stop()
                reason = STOPPED_EARLY if stopped else str(lost)
                if stopped or judge.oracle.target.fresh_process:
                    break
            except NotShareable as refusal:
                reason = str(refusal)
                break
            except OutOfTime:
                reason = STOPPED_EARLY
                break
            judge, exact = judge_for(in_fresh_processes(judge.oracle), self.plan, self.pool), None
        self.pool.meter.relax()
        resume = conclude.how_to_resume(progress.best, names, triaged.side, self.options)
        if progress.is_bug or not (self.control.should_stop() and failure.is_mismatch):
            found = conclude.findings(conclude.not_shareable(reason, resume), triaged, notes)
            found = conclude.with_nodes(found, triaged, progress, names)
        else:
            found = conclude.findings(conclude.out_of_time(triaged, resume), triaged, notes)
            found = replace(found, failure=failure)
        found = self._completed(found, triaged, judge, _blamed(triaged, progress))
        return keep_private(progress.best_with_edges(), found, names, self.outputs)

    def _reduce(
        self, triaged: Triaged, judge: RoundingJudge, searching: RoundingJudge, progress: Progress, notes: list[str]
    ) -> Result | Conclusion:
        options, names, whole, failure = self.options, self.subject.names, triaged.case, triaged.trial.failure
        assert failure
        auditor = Auditor(self.subject.original, self.plan.sides, options, self.pool.folder)
        specification = Specification(self.pool)

        self.control.show("cut", whole.node_count)
        lab = lab_for(searching.test, searching, specification, options.seed, self.log)
        small = cut(whole, failure, names, searching, lab, progress)
        if isinstance(small, Rounding):
            return verdict.large_difference(small, whole, failure.share, names, judge.in_low_precision(whole))
        progress.is_bug = True
        secrets = auditor.secrets(self.subject.feeds, private_values(small.found.case, judge.recorder))

        lab = lab_for(searching.test_other_values, searching, specification, options.seed, self.log)
        lab = kept_valid(lab, small.found.case, judge.oracle, self.pool)
        rewritten = rewrite(small.found, lab, judge.recorder, progress)
        search_sessions = judge.oracle.target.sessions
        known = Remedies()
        if small.found.failure.is_mismatch and not progress.stopped:
            known = remedies.find(small.found.case, rewritten.case, judge.oracle)
        if not known.cure(rewritten.case, judge.oracle):  # it has slipped to another bug, which is rare
            rewritten = rewrite(small.found, kept_to_one_bug(lab, known, judge.oracle), judge.recorder, progress)
            search_sessions = judge.oracle.target.sessions
        refuse_real_values(rewritten, names, progress.stopped, options.allow_real_values)

        self.control.show("rebuild", rewritten.case.node_count)
        draft = rebuild(rewritten, judge.oracle, judge.recorder.fetch, auditor.public_message, options)
        found = conclude.findings(conclude.on_repro(draft.repro, triaged), triaged, notes)
        found = replace(conclude.with_nodes(found, triaged, progress, names), target_sessions=search_sessions)

        self.pool.meter.refuse_if_late()
        # The scripts hardly depend on the explanation, so they run meanwhile.
        with (
            verify(draft, self.pool.folder) as witness,
            trying(draft.repro, judge.oracle, self.pool.folder) as proven_snippet,
        ):
            self.control.show("explain")
            prepare_in_background(secrets)
            repro = draft.repro
            with contextlib.suppress(OutOfTime):
                if not self.control.should_stop():
                    explanation = explain(repro, draft.trial, known, triaged, judge, specification)
                    repro = replace(repro, explanation=explanation)
                    invalid = conclude.invalidity(repro, self.subject.original)
                    repro = replace(repro, model_is_invalid=invalid is not None)
                    found = replace(found, conclusion=conclude.on_repro(repro, triaged, invalid))
                    profile = error_profile(triaged, small.found.case, small.local_errors, judge, names)
                    command = next_command(repro.explanation.workaround, triaged.side, options)
                    found = replace(found, profile=profile, next_command=command)
            self.pool.stop_workers()
            self.control.show("verify")
            seen = witness()
            repro = as_witnessed(repro, seen, auditor.public_message)
            repro = replace(repro, snippet=proven_snippet(repro))

        self.control.show("audit")
        files = with_issue_and_zip(draft.files, repro)
        named = {self.outputs.public(suffix).name: content for suffix, content in files.items()}
        results = [*seen.expected, *seen.actual]
        receipt = auditor.audit(named, draft.rebuilt, repro.case, secrets, results, repro.failure.text)

        found = self._completed(
            replace(found, repro=repro, receipt=receipt), triaged, judge, _blamed(triaged, progress)
        )

        self.control.show("publish")
        return publish(files, found, self.outputs)

    def _completed(self, found: Findings, triaged: Triaged, judge: RoundingJudge, suspects: list[int]) -> Findings:
        found = replace(found, conversion=self.healthy_conversion)
        if self.options.fix is None:
            return found
        self.control.show("fix")
        self.pool.meter.relax()  # cures heed the stop themselves, and one that was found is still written
        return with_fix(found, self.options.fix, self.subject, triaged, judge, suspects, self.control.should_stop)


def _blamed(triaged: Triaged, progress: Progress) -> list[int]:
    return locate.fault_indices(triaged.case, progress.with_own_values)
