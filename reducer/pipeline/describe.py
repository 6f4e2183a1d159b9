"""Gather what may be said in public about a rebuilt case. The writers of shared files get this and nothing else."""

import math
from dataclasses import replace

from ..errors import SideCannotStart
from ..explain.findings import Explanation, PublicSetup, Repro
from ..model.case import Case
from ..oracle import triage
from ..oracle.failure import LARGE_SHARES, Failure
from ..oracle.trial import Trial
from ..privacy import clean, disclosure, receipt
from ..runtime import machine
from ..runtime.sides import runtime_variables
from ..runtime.verify import Witness
from ..runtime.worker_runner import SideRunner
from ..standalone.compare import Tolerance, difference, gist
from . import experiments, leaks
from .job import Bench

EXPECTED_FAILURES = 10  # repro.py tries a flaky failure often enough to expect so many


def describe(bench: Bench, case: Case, trial: Trial) -> Repro:
    job, oracle = bench.job, bench.oracle
    assert trial.failure and trial.actual
    text = gist(_cleaned(bench, trial.failure.text)) if trial.failure.kind == "error" else trial.failure.text
    failure, runners = replace(trial.failure, text=text), _runners(bench)
    needed = _needs_withheld(bench, case, trial.failure)
    setups = {role: _setup(runner, needed) for role, runner in runners.items()}
    rate = experiments.failure_rate(bench, case)
    facts = machine.describe(oracle.target.provider)
    if oracle.target.provider in ("cuda", "tensorrt"):
        facts["cuda"] = runners["target"].runtime["cuda"]
    return Repro(
        case,
        failure,
        sorted({provider for _, provider in trial.actual.placement or ()}),
        setups.get("reference"),
        setups.get("target"),
        _script_tolerance(oracle.tolerance, failure),
        timeout=job.options.timeout or triage.hang_after(oracle.target.provider)[0],
        sessions=max(oracle.repeat, math.ceil(EXPECTED_FAILURES * rate[1] / max(rate[0], 1))) if rate else 1,
        disclosure=disclosure.disclose(case, receipt.items(case)),
        machine=facts,
        explanation=Explanation(rate=rate),
    )


def as_witnessed(bench: Bench, repro: Repro, seen: Witness) -> Repro:
    """Add the results. Only those from the script's own processes may be published."""
    failure, outputs = repro.failure, repro.case.outputs
    first = failure.run * len(outputs) + (outputs.index(failure.output) if failure.output else 0)
    expected = seen.expected[first] if seen.expected else None
    sessions = seen.actual[first :: len(outputs) * len(repro.case.feeds)] if expected is not None else []
    actual = max(
        sessions, key=lambda array: difference(seen.expected[first], array, repro.tolerance).share, default=None
    )
    text = _cleaned(bench, seen.error) if seen.error else failure.text
    return replace(repro, failure=replace(failure, text=text), expected=expected, actual=actual)


def _cleaned(bench: Bench, text: str) -> str:
    return clean.clean_text(text, leaks.private_texts(bench.job), bench.job.options.forbid)


def script_arguments(bench: Bench, repro: Repro) -> list[str]:
    """What repro.py must be told, because it may not hold it."""
    options = bench.job.options
    if repro.target is None:
        return [f"--check={options.check}", *([f"--match={options.match}"] if options.match else [])]
    arguments = []
    for role, runner in _runners(bench).items():
        settings = list(clean.public_side(runner.side).withheld) if getattr(repro, role).needs else []
        settings += [("env.PYTHONPATH", "")] * bool(runner.side.release)
        arguments.append(f"--{role}-python={runner.interpreter}")
        arguments += [f"--{role}-set={key}={value}" for key, value in settings]
    return arguments


def _runners(bench: Bench) -> dict[str, SideRunner]:
    """The sides that repro.py runs. With the user's command there are none."""
    both = {"reference": bench.oracle.reference, "target": bench.target} if bench.target else {}
    return {role: runner for role, runner in both.items() if isinstance(runner, SideRunner)}


def _setup(runner: SideRunner, needs_withheld: bool) -> PublicSetup:
    public = clean.public_side(runner.side)
    needs = ["ops=LIBRARY" if key == "ops" else "KEY=VALUE" for key, _ in public.withheld if needs_withheld]
    return PublicSetup(public.side, runner.runtime["version"], needs)


def _script_tolerance(normal: Tolerance, failure: Failure) -> Tolerance:
    """Between rounding and the failure, so that a release with the fix passes even under TF32."""
    halfway = min(*LARGE_SHARES, float(f"{failure.share / 2:.1g}"))
    return normal._replace(share=max(normal.share, halfway)) if normal.share else normal


def _needs_withheld(bench: Bench, case: Case, failure: Failure) -> bool:
    """Whether the failure needs any of the settings that cannot be published."""
    without = {}
    for role, runner in _runners(bench).items():
        if keys := [key for key, _ in clean.public_side(runner.side).withheld]:
            unset = [(key, "") for key in keys if key.removeprefix("env.") in runtime_variables()]
            without[role] = runner.on(runner.side.without(keys).with_settings(unset))
    if not without:
        return False
    oracle = bench.oracle
    oracle = replace(
        oracle, reference=without.get("reference", oracle.reference), target=without.get("target", oracle.target)
    )
    try:
        found = oracle.observe(case).failure
    except SideCannotStart:
        return True
    return not (found and found.same_as(failure))
