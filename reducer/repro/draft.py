"""Build the repro anew, and gather what may be said of it in public. The writers of shared files get nothing else."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..errors import Lost, SideCannotStart
from ..explain.findings import Explanation, PublicSetup, Rate, Repro
from ..model import cut, save
from ..model.case import Case
from ..options import Options
from ..oracle.comparator import Comparator
from ..oracle.failure import Failure, Trial
from ..privacy import rebuild as builder
from ..privacy import receipt
from ..privacy.rebuild import Rebuilt
from ..privacy.text import is_in_doubt, public_side
from ..report import script, web_page
from ..runtime import machine, side_settings
from ..runtime.profiles import Profile
from ..runtime.providers import Setting
from ..runtime.runner import Runner
from ..runtime.sides import Side
from ..runtime.witness import ScriptSide
from ..search.minimize import smallest_subset
from ..search.state import FailingCase
from ..standalone.compare import Tolerance, gist
from ..standalone.replay import Ending, is_plainly_wrong
from ..standalone.settings import runtime_variables
from ..thresholds import LARGE_ERRORS

PAGE_ROLE = "page's reference"
EXPECTED_FAILURES = 10  # repro.py tries a flaky failure often enough to expect this many failures
LEAST_SESSIONS_FOR_RATE = 20
NOT_ONCE_REBUILT = (
    "the reduced case fails, but not once it is built anew from the fields that may be shared. If the failure comes "
    "and goes, pass --repeat 20; else it depends on a name or on metadata"
)


class SideSetting(NamedTuple):
    """A SideSetting is one setting of the reference or of the target."""

    role: str
    setting: Setting


@dataclass(frozen=True)
class Draft:
    """A Draft is a rebuilt repro that fails in our workers, but is not yet explained, verified or audited."""

    rebuilt: Rebuilt
    repro: Repro
    trial: Trial  # the result of comparing the repro
    files: dict[str, bytes]  # by suffix
    sides: dict[str, ScriptSide]  # private: what repro.py needs to run here, by role
    expected: Sequence[np.ndarray] = ()  # what repro.html holds as the right outputs


def draft_repro(
    failing: FailingCase, comparator: Comparator, clean: Callable[[str, Case], str], options: Options
) -> Draft:
    """Rebuild a failing case from what may be shared, check that it still fails, and make its files.

    `clean` returns what may be shared of a message about a repro.
    """
    declared = cut.declare_edges(failing.case, comparator.fetch)
    rebuilt = builder.rebuild(declared, options.allow_real_values, options.allow_custom_ops)
    files = {".onnx": rebuilt.case.serialized, ".npz": save.npz_bytes(rebuilt.case.feeds)}
    case = receipt.read_back(rebuilt.case, files[".onnx"], files[".npz"])
    comparator = _without_needless_profile(comparator, case, failing.failure)
    trial = _confirm_failure(comparator, case, failing.failure)
    needless = _needless_settings(comparator, case, failing.failure)
    runners = [] if failing.failure.kind == "check" else script_runners(comparator)
    setups = {runner.role: _setup(runner, needless, case) for runner in runners if not runner.side.check}
    repro = _describe(case, trial, comparator, setups, clean, options.timeout)
    sides = {one.role: ScriptSide(one, public_side(_without(one, needless)).withheld) for one in runners}
    files[".py"] = script.script(repro).encode()
    expected = []
    if repro.is_in_browser:
        expected = _run_reference_anew(comparator, case)
        files[".html"] = web_page.page(repro, expected).encode()
    return Draft(rebuilt, repro, trial, files, sides, expected)


def _run_reference_anew(comparator: Comparator, case: Case) -> list[np.ndarray]:
    """Return the reference's outputs, from a new process.

    Its usual worker has held the user's weights, and a kernel may read stale memory.
    """
    runs = []
    if comparator.reference:
        runs = replace(comparator.reference, role=PAGE_ROLE).run(case, comparator.timeout).runs
    comparator.target.pool.stop_workers(only_role=PAGE_ROLE)
    return [array for outputs in runs for array in outputs]


def script_runners(comparator: Comparator) -> list[Runner]:
    """Return the runners of the sides that repro.py runs itself. A command is its own judge, so it has none."""
    if not comparator.target.side.engine.has_sessions:
        return []
    return [comparator.reference, comparator.target] if comparator.reference else [comparator.target]


def _without_needless_profile(comparator: Comparator, case: Case, failure: Failure) -> Comparator:
    """Return the comparator without the user's shape profile, unless the failure needs its ranges.

    Only then are those ranges published.
    """
    narrow = replace(comparator, target=replace(comparator.target, profile=Profile()))
    if comparator.target.profile is None or narrow.target.side_for(case) == comparator.target.side_for(case):
        return comparator
    found = narrow.trial(case).failure
    return narrow if found and found.same_as(failure) else comparator


def _confirm_failure(comparator: Comparator, case: Case, failure: Failure) -> Trial:
    """Return a trial in which the rebuilt case has the same failure. Raise Lost if there is none."""
    for _ in range(1 if comparator.repeat == 1 else 3):
        trial = comparator.trial(case)
        if trial.failure and trial.failure.same_as(failure):
            return trial
    raise Lost(NOT_ONCE_REBUILT)


def _describe(
    case: Case,
    trial: Trial,
    comparator: Comparator,
    setups: Mapping[str, PublicSetup],
    clean: Callable[[str, Case], str],
    timeout: float | None,
) -> Repro:
    """Return the Repro, which holds all that may be said of the case in public."""
    assert trial.failure and trial.actual
    failure, provider = trial.failure, comparator.target.side.facts
    rate, sessions = _count_failures(comparator, case, trial), 1
    if rate:
        sessions = max(comparator.repeat, math.ceil(EXPECTED_FAILURES * rate.sessions / max(rate.failed, 1)))
    tolerance = _script_tolerance(comparator.tolerance, failure)
    if failure.kind == "error":
        public_failure = replace(failure, text=gist(clean(failure.text, case)))
    else:
        public_failure = replace(failure, printed="")
    return Repro(
        case,
        public_failure,
        trial.actual.providers,
        setups.get("reference"),
        setups.get("target"),
        tolerance,
        timeout=timeout if timeout and failure.kind in ("hang", "check") else provider.patience.seconds,
        sessions=sessions,
        disclosure=receipt.disclose(case, receipt.items(case)),
        machine=machine.describe(provider, comparator.target.about(), comparator.target.libraries()),
        explanation=Explanation(rate=rate),
        is_plainly_wrong=_is_plainly_wrong(trial, tolerance),
    )


def _is_plainly_wrong(trial: Trial, tolerance: Tolerance) -> bool:
    """Return whether repro.py's simplest judge, `is_plainly_wrong`, sees this mismatch.

    It does not for text, or where the error is in values that are far smaller than their neighbours.
    """
    if trial.mismatch is None or trial.expected is None or trial.actual is None:
        return False
    expected, actual = ([array for run in one.runs for array in run] for one in (trial.expected, trial.actual))
    if any(array.dtype.kind not in "fiub" for array in expected):
        return False
    return is_plainly_wrong({"tolerance": tolerance._asdict()}, expected, Ending("outputs", "", actual))


def _count_failures(comparator: Comparator, case: Case, trial: Trial) -> Rate | None:
    """Count how often a flaky case fails in many sessions. Return None if the comparator does not repeat."""
    if comparator.repeat == 1:
        return None
    sessions = max(LEAST_SESSIONS_FOR_RATE, 2 * comparator.repeat)
    failures = [
        comparator.judge(case, trial.expected, comparator.target.run(case, comparator.timeout)).failure
        for _ in range(sessions)
    ]
    return Rate(sessions - failures.count(None), sessions)


def _setup(runner: Runner, needless: Sequence[SideSetting], case: Case) -> PublicSetup:
    """Return what may be shared of a side: its needed settings, its release, and placeholders for private settings."""
    needed = runner.on(_without(runner, needless))
    if runner.role == "reference" and runner.profile:
        needed = replace(needed, profile=Profile())
    public = public_side(needed.side_for(case))
    needs = ["ops=LIBRARY" if key == "ops" else "KEY=VALUE" for key, _ in public.withheld]
    return PublicSetup(public.side, runner.about()["version"], needs)


def _script_tolerance(tolerance: Tolerance, failure: Failure) -> Tolerance:
    """Return repro.py's tolerance.

    It lies between rounding and the failure, so that a release with the fix passes even under TF32.
    """
    halfway = min(*LARGE_ERRORS, float(f"{failure.relative_error / 2:.1g}"))
    return tolerance._replace(share=max(tolerance.share, halfway)) if tolerance.share else tolerance


def _needless_settings(comparator: Comparator, case: Case, failure: Failure) -> list[SideSetting]:
    """Return the settings that may be the user's own text, and without which the repro fails as well."""
    in_doubt = [
        SideSetting(runner.role, setting)
        for runner in script_runners(comparator)
        for setting in runner.side.settings()
        if is_in_doubt(setting) and not _keeps_a_cache_off(runner.side, setting)
    ]

    def fails_with_only(kept: Sequence[SideSetting]) -> bool:
        dropped = [one for one in in_doubt if one not in kept]
        reference = comparator.reference and _with_none_inherited(comparator.reference, dropped)
        target = _with_none_inherited(comparator.target, dropped)
        try:
            trial = replace(comparator, reference=reference, target=target).trial(case)
        except SideCannotStart:
            return False
        return trial.failure is not None and trial.failure.same_as(failure)

    if not in_doubt or fails_with_only([]):
        return in_doubt
    needed = in_doubt if len(in_doubt) == 1 else smallest_subset(in_doubt, fails_with_only) or in_doubt
    return [one for one in in_doubt if one not in needed]


def _keeps_a_cache_off(side: Side, setting: Setting) -> bool:
    key, value = setting
    return not value and side_settings.is_for_one_model(side, key)


def _without(runner: Runner, dropped: Sequence[SideSetting]) -> Side:
    kept = [setting for setting in runner.side.settings() if SideSetting(runner.role, setting) not in dropped]
    return Side(runner.side.provider, check=runner.side.check).with_settings(kept)


def _with_none_inherited(runner: Runner, dropped: Sequence[SideSetting]) -> Runner:
    """Return the runner without the dropped settings, and with their variables unset.

    A variable that is merely left out would come back from the shell.
    """
    keys = [key for role, (key, _) in dropped if role == runner.role]
    unset = [(key, "") for key in keys if key.removeprefix("env.") in runtime_variables()]
    return runner.on(_without(runner, dropped).with_settings(unset))
