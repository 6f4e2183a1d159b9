"""Write the user's model with the cures of all its causes, once a new process has run that file."""

import errno
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..cure import find
from ..cure.change import Change, value_types
from ..cure.rewrites import CannotRewrite
from ..explain import locate
from ..explain.findings import Finding, Fix, Measured, Report
from ..job import FIXED_ROLE, Job
from ..model import edits, graph
from ..model.case import Case
from ..model.load import inline_attributes
from ..options import TorchModel
from ..oracle.failure import Trial
from ..oracle.prepare import UserModel
from ..report import fixed_file
from ..result import Verdict
from ..runtime import side_settings
from ..runtime.runner import Outcome
from ..runtime.sides import Side
from .conversion import Converted
from .experiment import AgainstOriginal, Experiment
from .loop import Diagnosis
from .notes import checked_on
from .whole_model import WholeModel, run_as_written, run_users_model, seconds_of_a_run

SESSIONS = 96
# Where sessions are slow, a cure that works is not made smaller once both of these are spent.
SESSIONS_IF_SLOW = 32
SECONDS_IF_SLOW = 30
NO_CURE = "no setting, and no nodes in float32, on the CPU or in another form, made the model right on the target"
NOT_AS_A_FILE = "a cure worked in our workers, but not as a file in a new process"
STOPPED = "it was stopped before a cure was found"
NO_REGIONS = "none with regions of the original was right on the target"


def add_fix(job: Job, report: Report, diagnosis: Diagnosis | None, converted: Converted | None) -> Report:
    """Write the fixed model, and return the report with that fix or with a note on why there is none."""
    assert job.options.fix
    job.control.show("fix")
    broken = converted if converted and converted.finding else None
    try:
        found = _write_fix(job, job.options.fix, diagnosis or _run_without_diagnosis(job, broken), broken)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        found = "the disk has no room for it"
    if isinstance(found, str):
        return replace(report, notes=[*report.notes, f"No fixed model was written: {found}."])
    fix, restored = found
    return replace(report, fix=fix, conversion=restored.measured if restored else report.conversion)


def _run_without_diagnosis(job: Job, broken: Converted | None) -> Diagnosis | None:
    """Return the first runs of a restored model that there was no time to diagnose. They are all that a fix needs."""
    if broken is None or broken.user_model is broken.given or not job.control.should_stop():
        return None
    return Diagnosis(run_users_model(job, broken.user_model, job.plan.required_target, broken.against_original))


def _write_fix(
    job: Job, path: Path, diagnosis: Diagnosis | None, broken: Converted | None
) -> tuple[Fix, Converted | None] | str:
    """Write and check a fixed model, or return the reason why there is none."""
    if broken and broken.user_model is broken.given:
        if isinstance(job.options.original, TorchModel):
            return "only a new export can mend it"
        return STOPPED if job.control.should_stop() else NO_REGIONS
    if diagnosis is None:
        return "the target could not be tried"
    whole, bugs = diagnosis.first, [finding for finding in diagnosis.findings if finding.bug]
    if broken:
        return _fix_with_regions(job, path, diagnosis, broken) or (STOPPED if job.control.should_stop() else NO_REGIONS)
    if bugs and not any(finding.blames_target for finding in bugs):
        return "the target is the side that is right"
    if whole.is_right and not bugs and not diagnosis.settings:
        if whole.side.build_only:
            return "the model already builds"
        return "the model already passes on the target"
    before = Measured(whole.experiment.check(Change()).relative_error, whole.seconds, whole.user_model.file.size)
    goal = _Goal(whole, whole.user_model, whole.experiment, before, _rounding_left(diagnosis))
    for change in _combine_cures(diagnosis):
        if fix := goal.write(change, path):
            return fix, None
    searched = list(_search_whole_model(diagnosis))
    for change in searched:
        if fix := replace(goal, left={}).write(change, path):
            return fix, None
    if searched:
        return NOT_AS_A_FILE
    return STOPPED if job.control.should_stop() else NO_CURE


def _fix_with_regions(job: Job, path: Path, diagnosis: Diagnosis, broken: Converted) -> tuple[Fix, Converted] | None:
    """Write the model with its regions restored and its bugs cured. The file is judged against the original."""
    whole, given = diagnosis.first, broken.given
    comparator, original = whole.experiment.comparator, AgainstOriginal(broken.truth, broken.on_target)
    target = comparator.target.on(whole.side)
    as_it_was = run_as_written(target, given.file, given.feeds, comparator.timeout)
    seconds = None if as_it_was.fault else seconds_of_a_run(target, as_it_was, given, comparator.timeout)
    trial = original.experiment(given.case, comparator, given).judge(as_it_was)
    before = Measured(trial.relative_error, seconds, given.file.size)
    cures = list(_combine_cures(diagnosis)) or [Change()]

    def with_regions_of(converted: Converted | None) -> tuple[Fix, Converted] | None:
        if converted is None:
            return None
        user_model = converted.user_model
        experiment = original.experiment(user_model.case, comparator, user_model)
        goal = _Goal(whole, user_model, experiment, before, {}, converted)
        fix = next(filter(None, (goal.write(change, path) for change in cures)), None)
        return (fix, converted) if fix else None

    cured_side = diagnosis.settings.on_side(comparator.target.side)
    cured_target = replace(broken.on_target, target=comparator.target.on(cured_side))
    return with_regions_of(broken) or with_regions_of(broken.restore_more_regions(job, cured_target))


def _combine_cures(diagnosis: Diagnosis) -> Iterator[Change]:
    """Yield changes that add up one cure for each bug.

    The first is made at all places like the bug's, the second at all places with its operators, and the third uses
    settings alone.
    """
    bugs = [finding for finding in diagnosis.findings if finding.blames_target]
    tried = []
    of_bugs = sum((finding.change.settings for finding in bugs), Change())
    of_others = Change(added=tuple(setting for setting in diagnosis.settings.added if setting not in of_bugs.added))
    for is_wide in (False, True):
        cures = [_find_cure(finding, diagnosis.first.user_model.case, is_wide) for finding in bugs]
        if all(cures) and (total := sum(filter(None, cures), of_others)) and total not in tried:
            tried.append(total)
            yield total
    if diagnosis.settings and all(finding.change.settings for finding in bugs) and diagnosis.settings not in tried:
        yield diagnosis.settings


def _find_cure(finding: Finding, model: Case, is_wide: bool) -> Change | None:
    assert finding.bug
    small, setting = finding.bug.case, finding.change.settings or None
    places = locate.find_places(model, small, None if is_wide else finding.bug.simplest)
    if setting and find.gives_up_speed(setting, finding.bug.comparator.target.side):
        setting = None
    return next(find.cures_for_bug(finding.bug.comparator, small, model, places, setting), None)


def _search_whole_model(diagnosis: Diagnosis) -> Iterator[Change]:
    """Yield the cures that a search on the whole model finds.

    The fewest nodes only just pass, so on a GPU the next run may be beyond the tolerance. They are therefore followed
    by the last other change that left at most half as large an error.
    """
    whole, names = diagnosis.first, diagnosis.first.user_model.names
    budgeted = whole.comparator.within(SESSIONS)
    errors: dict[Change, float | None] = {}  # None for a change that does not cure the model
    started = time.monotonic()

    def is_good_enough() -> bool:
        has_cure = any(error is not None for error in errors.values())
        return has_cure and len(errors) >= SESSIONS_IF_SLOW and time.monotonic() - started > SECONDS_IF_SLOW

    def works(change: Change) -> bool:
        if change not in errors and not budgeted.is_spent and not is_good_enough():
            errors[change] = (whole.experiment.check(change).relative_error or 0) if _cures(whole, change) else None
        return errors.get(change) is not None

    named = [name for finding in diagnosis.findings for name in finding.node_names]
    case, blamed = whole.case, locate.named(whole.case, named, names)
    # A value that overflows has to stay wide until it has been read.
    overflows = any(finding.conclusion.verdict is Verdict.FP16_OVERFLOW for finding in diagnosis.findings)
    wide = [name for index in blamed for name in case.nodes[index].output] if overflows else []
    readers = [reader for name in wide for reader in case.readers.get(name, ())]
    suspects = [case.nodes[index] for index in dict.fromkeys([*blamed, *readers])]
    bugs = [finding for finding in diagnosis.findings if finding.blames_target]
    # Where no setting cures a bug's nodes, none can cure the model.
    settings_may_help = all(finding.change.settings for finding in bugs)
    if found := find.cure_for_model(budgeted, whole.case, diagnosis.settings, suspects, works, settings_may_help):
        yield found
        passing = {change: error for change, error in errors.items() if error is not None}
        safer = [change for change, error in passing.items() if change != found and error <= passing[found] / 2]
        yield from safer[-1:]


def _cures(whole: WholeModel, change: Change) -> bool:
    """Return whether the model passes with this change. A lossy conversion's wide tolerance must not excuse a bug."""
    experiment = whole.experiment
    if not experiment.check(change).passed:
        return False
    if not experiment.has_original or whole.comparator.metric.is_users or whole.trial.passed:
        return True
    return whole.comparator.judge(whole.case, whole.trial.expected, experiment.outcome(change) or Outcome()).passed


def _rounding_left(diagnosis: Diagnosis) -> dict[str, float]:
    """Return the error that rounding or random numbers were shown to leave in each output, once the bugs are gone."""
    rounding = [finding for finding in diagnosis.findings if finding.conclusion.verdict.exit_code == 1]
    if diagnosis.has_nothing_to_reduce or not rounding:
        return {}
    errors, case = diagnosis.last.errors(), diagnosis.first.case
    left = {name: max(sample[name] for sample in errors) for name in (errors[0] if errors else ())}
    random = {name for finding in rounding for name in finding.change.pinned}
    drawn = [name for node in case.nodes if node.name in random for name in node.output]
    return left | dict.fromkeys(graph.computed_from(case.model, drawn), math.inf)


@dataclass(frozen=True)
class _Goal:
    """A goal holds what a written file has to give."""

    whole: WholeModel  # the changes use this model's neutral names
    user_model: UserModel  # the model to change
    experiment: Experiment  # judges the written file
    before: Measured
    left: dict[str, float]  # for each output, the error that is allowed since no bug causes it
    converted: Converted | None = None

    def write(self, change: Change, path: Path) -> Fix | None:
        """Write the file, and keep it if it is right."""
        file, restore = self.user_model.file, self.whole.user_model.names.restore
        as_written = graph.copy_of(file.as_written)
        inline_attributes(as_written, file.folder)
        edits.sort_nodes(as_written.graph)
        types = value_types(self.whole.comparator, self.whole.case) if change.in_float32 else {}
        try:
            model, settings = change.with_names(restore).on_model(
                as_written, file.folder, {restore(name): kind for name, kind in types.items()}
            )
        except CannotRewrite:
            return None
        side = settings.on_side(self.whole.side)
        with fixed_file.drafting(path) as draft:
            fixed_file.write(graph.copy_of(model), file.folder, draft)
            fixed = Case(model, tuple(self.user_model.feeds), file.folder, state=file.state)
            outcome = self._run_file(fixed, side, draft)
            trial = self.experiment.judge(outcome)
            if not trial.passed and not self._has_only_rounding_left(trial):
                return None
            files = fixed_file.publish(draft, path)
        size = sum(file.stat().st_size for file in files)
        measures = self.experiment.comparator.measure(self.user_model.case, trial)
        after = Measured(trial.relative_error, outcome.last_run_seconds, size, measures)
        unseen = ""
        if self.converted and self.converted.unseen:
            unseen = f", {self.converted.unseen} of which the search never saw"
        nodes = self._nodes(change)
        return Fix(
            files,
            side.own_settings(),
            self.before,
            after,
            trial.passed,
            checked_on(self.whole) + unseen,
            nodes,
            self._users_names(change.in_float32),
            len(self.converted.in_8_bits) if self.converted else 0,
        )

    def _run_file(self, fixed: Case, side: Side, draft: Path) -> Outcome:
        comparator = self.experiment.comparator
        comparator.target.release()
        # The user's engine cache would take the fixed model for the old one, whose names it has.
        runner = replace(comparator.target, role=FIXED_ROLE, side=side_settings.for_any_model(side))
        outcome = runner.run(fixed, comparator.timeout, draft)
        if side.build_only and comparator.reference and not outcome.fault:
            outcome = comparator.reference.run(fixed, comparator.timeout, draft)
            comparator.reference.release()
        elif not outcome.fault:
            seconds = seconds_of_a_run(runner, outcome, self.user_model, comparator.timeout)
            outcome = replace(outcome, last_run_seconds=seconds)
        runner.pool.stop_workers(only_role=FIXED_ROLE)
        return outcome

    def _has_only_rounding_left(self, trial: Trial) -> bool:
        if not (self.left and trial.mismatch and trial.expected and trial.actual):
            return False
        outputs = self.user_model.case.outputs
        compared = self.experiment.comparator.compare(outputs, trial.expected.runs, trial.actual.runs)
        return all(one.difference.share <= 2 * self.left.get(one.output, 0) for one in compared if one.difference.kind)

    def _nodes(self, change: Change) -> dict[str, Sequence[str]]:
        """Return the user's names of the changed nodes, by what was done to them."""
        found: dict[str, Sequence[str]] = {
            "replaced by the original's": self.converted.restored_nodes if self.converted else []
        }
        for rewrite in dict.fromkeys(name for _, name in change.rewritten):
            found[rewrite] = self._users_names([key for key, name in change.rewritten if name == rewrite])
        wide = "in float32, and the others in 16 bits by the model's own types" if change.others_in else "in float32"
        found |= {wide: self._users_names(change.in_float32), "on the CPU": self._users_names(change.on_cpu)}
        return {what: nodes for what, nodes in found.items() if nodes}

    def _users_names(self, keys: Sequence[str]) -> list[str]:
        user_model = self.whole.user_model
        return [
            user_model.names.restore(node.name)
            for node in graph.all_nodes(user_model.case.model)
            if graph.key_of(node) in keys
        ]
