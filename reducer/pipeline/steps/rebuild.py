"""Build the repro anew, and gather what may be said of it in public. The writers of shared files get nothing else."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ...errors import Lost, SideCannotStart
from ...explain.findings import Explanation, PublicSetup, Rate, Repro
from ...model.case import Case
from ...model.edit import cut
from ...model.edit.cut import Fetch
from ...model.io import save
from ...options import Options
from ...oracle.failure import LARGE_SHARES, Failure
from ...oracle.oracle import Oracle
from ...oracle.trial import Trial
from ...privacy import disclosure, receipt
from ...privacy import rebuild as builder
from ...privacy.clean import public_side
from ...privacy.rebuild import Rebuilt
from ...report import script
from ...runtime import machine
from ...runtime.profiles import Profile
from ...runtime.runner import Runner
from ...search.state import Found
from ...standalone.compare import Tolerance, gist
from ...standalone.settings import runtime_variables

EXPECTED_FAILURES = 10  # repro.py tries a flaky failure often enough to expect so many
LEAST_SESSIONS_FOR_RATE = 20
NOT_ONCE_REBUILT = (
    "the reduced case fails, but not once it is built anew from the fields that may be shared. If the failure comes "
    "and goes, pass --repeat 20; else it depends on a name or on metadata"
)


@dataclass(frozen=True)
class Draft:
    rebuilt: Rebuilt
    repro: Repro
    trial: Trial  # of the repro
    files: dict[str, bytes]  # by suffix


def rebuild(found: Found, oracle: Oracle, fetch: Fetch, clean: Callable[[str], str], options: Options) -> Draft:
    """`clean` takes what is private out of a message."""
    declared = cut.declare_edges(found.case, fetch)
    rebuilt = builder.rebuild(declared, options.allow_real_values, options.allow_custom_ops)
    files = {".onnx": rebuilt.case.serialized, ".npz": save.npz_bytes(rebuilt.case.feeds)}
    case = receipt.read_back(rebuilt.case, files[".onnx"], files[".npz"])
    oracle = _without_needless_profile(oracle, case, found.failure)
    trial = _still_failing(oracle, case, found.failure)
    repro = _describe(case, trial, oracle, clean, options.timeout)
    return Draft(rebuilt, repro, trial, {**files, ".py": script.script(repro).encode()})


def script_runners(oracle: Oracle) -> list[Runner]:
    """The sides that repro.py runs itself. A command is its own judge, so with one there are none."""
    if not oracle.target.side.engine.has_sessions:
        return []
    return [oracle.reference, oracle.target] if oracle.reference else [oracle.target]


def _without_needless_profile(oracle: Oracle, case: Case, failure: Failure) -> Oracle:
    """The ranges of the user's shape profile are published only if the failure needs them."""
    narrow = replace(oracle, target=replace(oracle.target, profile=Profile()))
    if oracle.target.profile is None or narrow.target.side_for(case) == oracle.target.side_for(case):
        return oracle
    found = narrow.observe(case).failure
    return narrow if found and found.same_as(failure) else oracle


def _still_failing(oracle: Oracle, case: Case, failure: Failure) -> Trial:
    for _ in range(1 if oracle.repeat == 1 else 3):
        trial = oracle.observe(case)
        if trial.failure and trial.failure.same_as(failure):
            return trial
    raise Lost(NOT_ONCE_REBUILT)


def _describe(case: Case, trial: Trial, oracle: Oracle, clean: Callable[[str], str], timeout: float | None) -> Repro:
    assert trial.failure and trial.actual
    failure, provider = trial.failure, oracle.target.side.facts
    needs_withheld = _needs_withheld(oracle, case, failure)
    setups = {runner.role: _setup(runner, case, needs_withheld) for runner in script_runners(oracle)}
    rate, sessions = _failure_rate(oracle, case), 1
    if rate:
        sessions = max(oracle.repeat, math.ceil(EXPECTED_FAILURES * rate.sessions / max(rate.failed, 1)))
    return Repro(
        case,
        replace(failure, text=gist(clean(failure.text))) if failure.kind == "error" else failure,
        trial.actual.providers,
        setups.get("reference"),
        setups.get("target"),
        _script_tolerance(oracle.tolerance, failure),
        timeout=timeout or provider.patience.seconds,
        sessions=sessions,
        disclosure=disclosure.disclose(case, receipt.items(case)),
        machine=machine.describe(provider, oracle.target.about(), oracle.target.libraries()),
        explanation=Explanation(rate=rate),
    )


def _failure_rate(oracle: Oracle, case: Case) -> Rate | None:
    if oracle.repeat == 1:
        return None
    once, sessions = replace(oracle, repeat=1), max(LEAST_SESSIONS_FOR_RATE, 2 * oracle.repeat)
    failures = [once.observe(case).failure for _ in range(sessions)]
    return Rate(sessions - failures.count(None), sessions)


def _setup(runner: Runner, case: Case, needs_withheld: bool) -> PublicSetup:
    if runner.role == "reference" and runner.profile:
        runner = replace(runner, profile=Profile())
    public = public_side(runner.side_for(case))
    needs = ["ops=LIBRARY" if key == "ops" else "KEY=VALUE" for key, _ in public.withheld]
    return PublicSetup(public.side, runner.about()["version"], needs if needs_withheld else [])


def _script_tolerance(normal: Tolerance, failure: Failure) -> Tolerance:
    """Between rounding and the failure, so that a release with the fix passes even under TF32."""
    halfway = min(*LARGE_SHARES, float(f"{failure.share / 2:.1g}"))
    return normal._replace(share=max(normal.share, halfway)) if normal.share else normal


def _needs_withheld(oracle: Oracle, case: Case, failure: Failure) -> bool:
    """Whether the failure needs any of the settings that cannot be published."""
    if not any(public_side(runner.side).withheld for runner in script_runners(oracle)):
        return False
    reference = oracle.reference and _without_withheld(oracle.reference)
    try:
        found = replace(oracle, reference=reference, target=_without_withheld(oracle.target)).observe(case).failure
    except SideCannotStart:
        return True
    return not (found and found.same_as(failure))


def _without_withheld(runner: Runner) -> Runner:
    keys = [key for key, _ in public_side(runner.side).withheld]
    inherited = [(key, "") for key in keys if key.removeprefix("env.") in runtime_variables()]
    return runner.on(runner.side.without(keys).with_settings(inherited))
