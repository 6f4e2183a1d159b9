"""With --fix: choose the cures of all causes, and have the user's model written with them.

One file that is right comes first, and the fastest such file. Next are parts that run one after another, and last is a
file that holds only the cures that there are. `fixed_model.py` writes each of them, and checks it in a new process.
"""

import errno
import itertools
import math
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ..cure import find
from ..cure.change import Change
from ..explain import locate
from ..explain.findings import Finding, Fix, Measured, Report
from ..job import Job
from ..model import graph
from ..model.case import Case
from ..model.graph import key_of
from ..result import Verdict
from ..runtime.runner import Outcome
from .conversion import Converted
from .experiment import AgainstOriginal
from .fixed_model import Goal
from .loop import Diagnosis
from .model import Repaired
from .whole_model import WholeModel, run_as_written, run_users_model, seconds_of_a_run

SESSIONS = 96
# Where sessions are slow, a cure that works is not made smaller once both of these are spent.
SESSIONS_IF_SLOW = 32
SECONDS_IF_SLOW = 30
CURES_FOR_A_BUG = 3
# Another cure is tried, and taken, only for a gain of this factor and this many seconds. Less may be noise.
CLEARLY_SLOWER = 1.25
LEAST_GAIN_SECONDS = 1e-3
NO_CURE = "no setting, and no nodes in float32, on the CPU or in another form, made the model right on the target"
NOT_AS_A_FILE = "a cure worked in our workers, but not as a file in a new process"
STOPPED = "it was stopped before a cure was found"
NO_REGIONS = "none with regions of the original was right on the target"


class _Cures:
    """This finds the cures of each bug as they are asked for, and searches only once for the same places."""

    def __init__(self, model: Case) -> None:
        self._model = model
        self._searches: dict[Hashable, Iterator[Change]] = {}

    def of(self, finding: Finding, is_wide: bool) -> Iterator[Change]:
        """Yield cures for all places like the bug's own or, with `is_wide`, for all places with its operators."""
        assert finding.bug
        comparator, small, setting = finding.bug.comparator, finding.bug.case, finding.change.settings or None
        simplest = finding.bug.simplest
        places = locate.find_places(self._model, small, None if is_wide else simplest)
        if setting and find.gives_up_speed(setting, comparator.target.side):
            setting = None
        key = small.fingerprint, tuple(key_of(node) for place in places for node in place.values())
        search = self._searches.get(key) or find.cures_for_bug(
            comparator, small, self._model, places, setting, simplest
        )
        self._searches[key], from_start = itertools.tee(search)
        yield from from_start


def add_fix(
    job: Job, report: Report, diagnosis: Diagnosis | None, converted: Converted | None, repaired: Repaired | None
) -> Report:
    """Write the fixed model, and return the report with that fix or with a note on why there is none."""
    assert job.options.fix
    job.control.show("fix")
    broken = converted if converted and converted.finding else None
    try:
        found = _write_fix(job, job.options.fix, diagnosis or _run_without_diagnosis(job, broken), broken, repaired)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        found = "the disk has no room for it"
    if isinstance(found, str):
        return replace(report, notes=[*report.notes, f"No fixed model was written: {found}."])
    fix, restored = found
    fix = replace(fix, original=converted.measure_original(fix.side) if converted else None)
    return replace(report, fix=fix, conversion=restored.measured if restored else report.conversion)


def _run_without_diagnosis(job: Job, broken: Converted | None) -> Diagnosis | None:
    """Return the first runs of a restored model that there was no time to diagnose. They are all that a fix needs."""
    if broken is None or broken.user_model is broken.given or not job.control.should_stop():
        return None
    return Diagnosis(run_users_model(job, broken.user_model, job.plan.required_target, broken.against_original))


def _write_fix(
    job: Job, path: Path, diagnosis: Diagnosis | None, broken: Converted | None, repaired: Repaired | None
) -> tuple[Fix, Converted | None] | str:
    """Write and check a fixed model, or return the reason why there is none."""
    if broken and broken.user_model is broken.given:
        return STOPPED if job.control.should_stop() else NO_REGIONS
    if diagnosis is None:
        return "the target could not be tried"
    whole, bugs = diagnosis.first, [finding for finding in diagnosis.findings if finding.bug]
    if broken:
        return _fix_with_regions(job, path, diagnosis, broken) or (STOPPED if job.control.should_stop() else NO_REGIONS)
    needs_no_cure = whole.is_right and not bugs and not diagnosis.settings
    if not repaired and bugs and not any(finding.blames_target for finding in bugs):
        return "the target is the side that is right"
    if not repaired and needs_no_cure:
        return "the model already builds" if whole.side.build_only else "the model already passes on the target"
    before = _measure_before(whole, repaired)
    repairs = repaired.repairs if repaired else ()
    goal = Goal(whole, whole.user_model, whole.experiment, before, _rounding_left(diagnosis), repairs=repairs)
    cures = _Cures(whole.user_model.case)
    if fix := _write_fastest(goal, [Change()] if needs_no_cure else _combine_cures(diagnosis, cures), path):
        return fix, None
    searched = list(_search_whole_model(diagnosis))
    for change in searched:
        if fix := replace(goal, left={}).write(change, path):
            return fix, None
    if fix := _write_what_there_is(job, goal, diagnosis, cures, path):
        return fix, None
    if searched:
        return NOT_AS_A_FILE
    return STOPPED if job.control.should_stop() else NO_CURE


def _measure_before(whole: WholeModel, repaired: Repaired | None) -> Measured:
    """Return the figures of the user's own file on the target."""
    if repaired is None:
        return Measured(whole.experiment.check(Change()).relative_error, whole.seconds, whole.user_model.file.size)
    has_run = math.isfinite(repaired.error)
    return Measured(repaired.error if has_run else None, repaired.seconds, repaired.given.file.size)


def _write_fastest(goal: Goal, changes: Iterable[Change], path: Path) -> Fix | None:
    """Write the model with the first change that works. While that is slower than the user's, try the others too."""
    best = None
    for change in changes:
        seconds_to_beat = _clearly_less(best.after.seconds) if best else math.inf
        best = goal.write(change, path, seconds_to_beat) or best
        if best and not _is_worth_another_try(best, goal.whole):
            break
    return best


def _clearly_less(seconds: float | None) -> float:
    return min(seconds / CLEARLY_SLOWER, seconds - LEAST_GAIN_SECONDS) if seconds else 0


def _is_worth_another_try(fix: Fix, whole: WholeModel) -> bool:
    is_slower = _clearly_less(fix.after.seconds) > (fix.before.seconds or math.inf)
    return is_slower and not whole.side.facts.builds and not whole.comparator.should_stop()


def _write_what_there_is(job: Job, goal: Goal, diagnosis: Diagnosis, cures: _Cures, path: Path) -> Fix | None:
    """Where no single file is right, write parts that are, or else one file with the cures and repairs that exist."""
    whole, case = diagnosis.first, diagnosis.first.user_model.case
    bugs = [finding for finding in diagnosis.findings if finding.blames_target]
    first_cures = [next(cures.of(finding, is_wide=False), None) for finding in bugs]
    partial = sum(filter(None, first_cures), Change())
    uncured = [finding for finding, cure in zip(bugs, first_cures) if cure is None]
    # A cure that is right on its own nodes may still fail in the model, so the second try trusts none.
    for change, apart in dict.fromkeys([(partial, _keys_of(uncured, case)), (Change(), _keys_of(bugs, case))]):
        may_split = apart and not whole.side.is_on_cpu and not case.state and not job.control.should_stop()
        if may_split and (fix := goal.write_parts(change, apart, job.plan.recording[-1], path)):
            return fix
    if (partial and uncured) or goal.repairs:
        return goal.write_uncured(partial, [name for finding in uncured for name in finding.node_names], path)
    return None


def _keys_of(bugs: Sequence[Finding], case: Case) -> tuple[str, ...]:
    """Return the nodes of the main graph that have these bugs, or hold nodes that do, at all their places."""
    places = [place for one in bugs if one.bug for place in locate.find_places(case, one.bug.case, one.bug.simplest)]
    holders = locate.holders(case, {node.name for place in places for node in place.values()})
    return tuple(key_of(case.nodes[index]) for index in holders)


def _fix_with_regions(job: Job, path: Path, diagnosis: Diagnosis, broken: Converted) -> tuple[Fix, Converted] | None:
    """Write the model with its regions restored and its bugs cured. The file is judged against the original."""
    whole, given = diagnosis.first, broken.given
    comparator, original = whole.experiment.comparator, AgainstOriginal(broken.truth, broken.on_target)
    target = comparator.target.on(whole.side)
    as_it_was = run_as_written(target, given.file, given.feeds, comparator.timeout)
    seconds = None if as_it_was.fault else seconds_of_a_run(target, as_it_was, given.feeds, comparator.timeout)
    trial = original.experiment(given.case, comparator, given).judge(as_it_was)
    before = Measured(trial.relative_error, seconds, given.file.size)
    combined = _combine_cures(diagnosis, _Cures(whole.user_model.case))
    cures = list(itertools.islice(combined, CURES_FOR_A_BUG)) or [Change()]

    def with_regions_of(converted: Converted | None) -> tuple[Fix, Converted] | None:
        if converted is None:
            return None
        user_model = converted.user_model
        experiment = original.experiment(user_model.case, comparator, user_model)
        goal = Goal(whole, user_model, experiment, before, {}, converted)
        fix = next(filter(None, (goal.write(change, path) for change in cures)), None)
        return (fix, converted) if fix else None

    cured_side = diagnosis.settings.on_side(comparator.target.side)
    cured_target = replace(broken.on_target, target=comparator.target.on(cured_side))
    return with_regions_of(broken) or with_regions_of(broken.restore_more_regions(job, cured_target))


def _combine_cures(diagnosis: Diagnosis, cures: _Cures) -> Iterator[Change]:
    """Yield changes that add up one cure for each bug.

    First come each bug's first cures, at all places like its own and then at all places with its operators. Its other
    cures follow, and last the settings alone.
    """
    case, bugs = diagnosis.first.user_model.case, [finding for finding in diagnosis.findings if finding.blames_target]
    of_bugs = sum((finding.change.settings for finding in bugs), Change())
    of_others = Change(added=tuple(setting for setting in diagnosis.settings.added if setting not in of_bugs.added))
    narrow, wide = (_take_turns([cures.of(one, is_wide) for one in bugs]) for is_wide in (False, True))
    turns = itertools.chain(itertools.islice(narrow, 1), itertools.islice(wide, 1), narrow)
    totals = (sum(turn, of_others) for turn in turns)
    has_settings = all(finding.change.settings for finding in bugs)
    tried = [Change()]
    for total in itertools.chain(totals, [diagnosis.settings] if has_settings else []):
        if total not in tried:
            tried.append(total)
            if find.holds_on_long_axes(diagnosis.first.comparator, case, total):
                yield total


def _take_turns(cures: Sequence[Iterator[Change]]) -> Iterator[list[Change]]:
    """Yield each bug's first cure, then each one's second, and so on. A bug that has no more keeps its last."""
    latest: list[Change | None] = [None] * len(cures)
    for _ in range(CURES_FOR_A_BUG):
        latest = [next(more, last) for more, last in zip(cures, latest)]
        if None in latest:
            return
        yield [cure for cure in latest if cure]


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
        # Other inputs may overflow the same nodes in another place.
        everywhere = (
            replace(found, in_float32=locate.with_same_patterns(case, found.in_float32)) if overflows else found
        )
        if everywhere != found and _cures(whole, everywhere):
            yield everywhere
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
