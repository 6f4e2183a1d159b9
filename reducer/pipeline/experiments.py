"""Run the experiments that maintainers would ask for."""

from collections.abc import Mapping
from dataclasses import replace

from ..errors import SideCannotStart
from ..explain import locate, opinion, twins, workaround
from ..explain.findings import Findings, Workaround
from ..model.case import Case
from ..oracle.trial import Status, Trial
from ..runtime.sides import Side, command_line
from .isolate import Progress
from .job import Bench

TWIN_SESSIONS = 20
COSTLY_TWIN_SESSIONS = {"crash": 6, "hang": 2, "check": 6, "tensorrt": 4}  # a restart, a timeout, a program, a build


def failure_rate(bench: Bench, case: Case) -> tuple[int, int] | None:
    if bench.oracle.repeat == 1:
        return None
    once, sessions = replace(bench.oracle, repeat=1), max(20, 2 * bench.oracle.repeat)
    return sum(once.observe(case).failure is not None for _ in range(sessions)), sessions


def explain(bench: Bench, progress: Progress, found: Findings, trial: Trial) -> Findings:
    assert found.repro
    repro, target = found.repro, bench.target
    oracle = replace(bench.oracle, tolerance=repro.tolerance)  # "passes" means what it does in repro.py
    budget = min(COSTLY_TWIN_SESSIONS.get(key, TWIN_SESSIONS) for key in (repro.failure.kind, oracle.target.provider))
    change = workaround.find(repro.case, oracle, target) if target else None
    if change and target:
        cured = bench.oracle.aimed_at(target.on(change.applied_to(target.side)))
        cures = workaround.cures_model(bench.triaged.case, bench.triaged.trial.expected, cured, bench.recorder.fetch)
        change = replace(change, cures_model=cures)
    explanation = replace(
        repro.explanation,
        workaround=change,
        twins=twins.twins(repro.case, repro.failure, oracle, budget),
        opinion=opinion.third_opinion(repro.case, trial, oracle.tolerance),
        fails_on_cuda=_fails_on_cuda(bench, repro.case),
    )
    whole, small = bench.triaged.case, progress.with_own_values or progress.best
    errors = progress.local_errors
    if repro.failure.is_mismatch and not errors:
        errors = locate.local_errors(whole, locate.fault_indices(whole, small), oracle, bench.recorder.fetch)
    profile = locate.profile(whole, errors, bench.job.original.names)
    command = _next_command(bench, change) if change and change.cures_model is False else ""
    return replace(found, repro=replace(repro, explanation=explanation), profile=profile, next_command=command)


def _fails_on_cuda(bench: Bench, case: Case) -> bool | None:
    if bench.target is None or bench.target.provider != "tensorrt":
        return None
    side = bench.target.side
    cuda = replace(side, provider="cuda", options={k: v for k, v in side.options.items() if k == "device_id"})
    try:
        trial = bench.oracle.aimed_at(bench.target.on(cuda)).check(case)
    except SideCannotStart:
        return None
    return None if trial.status is Status.UNKNOWN else not trial.passed


def _next_command(bench: Bench, change: Workaround) -> str:
    options, side = bench.job.options, bench.as_given or Side("cpu")
    words = ["ortreduce", str(options.model), "--target", str(change.applied_to(side).own_settings())]
    words += ["--out", str(options.out.with_name(f"{options.out.stem}-2.onnx"))]
    for flag in ("reference", "atol", "rtol", "timeout"):
        words += [f"--{flag}", str(getattr(options, flag))] * (getattr(options, flag) is not None)
    words += ["--repeat", str(options.repeat)] * (options.repeat > 1) + ["--seed", str(options.seed)] * bool(
        options.seed
    )
    for flag, values in (("--shape", options.shapes), ("--forbid", options.forbid)):
        words += [word for value in values for word in (flag, value)]
    specs = ["INPUTS.npz" if isinstance(spec, Mapping) else str(spec) for spec in options.inputs]
    return command_line([*words, *(["--inputs", *specs] if specs else [])])
