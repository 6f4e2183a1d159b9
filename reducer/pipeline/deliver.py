"""From the final case to published files: rebuild, explain, audit, verify."""

import math
from dataclasses import replace

from ..errors import SideCannotStart
from ..explain.findings import PublicSetup, Repro, Verdict
from ..model import cut, save
from ..model.case import Case
from ..oracle import triage
from ..oracle.failure import LARGE_SHARES, Failure
from ..oracle.oracle import Trial
from ..privacy import clean, disclosure, rebuild
from ..report import issue, page, script
from ..result import Result
from ..runtime import machine, verify
from ..runtime.runner import SideRunner
from ..runtime.sides import runtime_variables
from ..search.state import Lost, Search
from . import conclude, experiments, leaks
from .isolate import Progress
from .job import Bench

GITHUB_LIMIT_BYTES = 25_000_000
BUG = "A bug: the failure is still there in these nodes alone, on synthetic values"


def deliver(bench: Bench, search: Search, progress: Progress, notes: list[str]) -> Result:
    job, options = bench.job, bench.job.options
    sessions = bench.oracle.target.tally["sessions"]
    job.control.show("rebuild", search.best.node_count)
    declared = cut.declare_edges(search.best, bench.recorder.fetch)
    case = rebuild.rebuild(declared, options.allow_real_values, options.allow_custom_ops).case
    repro = _repro(bench, case, _still_failing(bench, case, search.failure))
    files = {".onnx": case.serialized, ".npz": save.npz_bytes(case.feeds), ".py": script.script(repro).encode()}

    # The script does not depend on the explanation, so it is verified meanwhile.
    with verify.running(files, job.pool.folder, _script_arguments(bench, repro)) as reproduced:
        job.control.show("explain")
        found = conclude.with_nodes(bench, progress, conclude.basics(bench, _verdict(bench, repro)), notes)
        found = replace(found, repro=repro, target_sessions=sessions)
        if not job.control.should_stop():
            found = experiments.explain(bench, progress, found)
        assert found.repro
        job.pool.stop_workers()
        job.control.show("audit")
        files[".md"] = issue.issue(found.repro).encode()
        files[".zip"] = save.zip_bytes({f"repro{suffix}": content for suffix, content in files.items()})
        named = {job.outputs.public(suffix).name: content for suffix, content in files.items()}
        leaks.refuse_leaks(job, named, case, progress.activations, repro.trial)
        job.control.show("verify")
        if not reproduced():
            raise Lost
    if len(files[".zip"]) > GITHUB_LIMIT_BYTES:
        found = replace(found, notes=[*found.notes, "The zip is larger than the 25 MB that GitHub takes."])
    with job.outputs.staging() as staged:
        for name, content in {**named, job.outputs.private(".html").name: page.page(found).encode()}.items():
            (staged / name).write_bytes(content)
        return conclude.result(job, found, job.outputs.publish(staged))


def _verdict(bench: Bench, repro: Repro) -> Verdict:
    if bench.oracle.user_set_bar and repro.failure.is_mismatch:
        small = "; at this size it may well be rounding" * (repro.failure.share < min(LARGE_SHARES))
        return Verdict("beyond_tolerance", f"The difference is beyond your --atol and --rtol{small}.")
    text = BUG.removesuffix(", on synthetic values") if repro.disclosure.real_values else BUG
    return Verdict("bug", text + (", and rounding does not explain it." if repro.failure.is_mismatch else "."))


def _still_failing(bench: Bench, case: Case, failure: Failure) -> Trial:
    for _ in range(1 if bench.oracle.repeat == 1 else 3):
        trial = bench.oracle.observe(case)
        if trial.failure and trial.failure.same_as(failure):
            return trial
    raise Lost


def _repro(bench: Bench, case: Case, trial: Trial) -> Repro:
    job, oracle, target = bench.job, bench.oracle, bench.target
    assert trial.failure and trial.actual
    reference = oracle.reference if target and isinstance(oracle.reference, SideRunner) else None
    needs_withheld = _needs_withheld(bench, case, trial.failure)

    def setup(runner: SideRunner | None) -> PublicSetup | None:
        if runner is None:
            return None
        public = clean.public_side(runner.side)
        return PublicSetup(
            public.side, runner.runtime["version"], len(public.withheld), needs_withheld and bool(public.withheld)
        )

    failure = replace(
        trial.failure, text=clean.clean_text(trial.failure.text, [*leaks.private_texts(job), *job.options.forbid])
    )
    # The script's bar lies between rounding and the failure, so that a fixed release passes even under TF32.
    share = oracle.tolerance.share and max(
        oracle.tolerance.share, min(min(LARGE_SHARES), float(f"{failure.share / 2:.1g}"))
    )
    rate = experiments.failure_rate(bench, case)
    sessions = (
        max(oracle.repeat, math.ceil(10 * rate[1] / max(rate[0], 1))) if rate and rate[0] < rate[1] else oracle.repeat
    )
    facts = machine.describe(oracle.target.provider)
    if target and target.provider in ("cuda", "tensorrt"):
        facts["cuda"] = target.runtime["cuda"]
    timeout = job.options.timeout or triage.hang_after(oracle.target.provider)[0]
    public_trial = replace(trial, failure=failure, actual=replace(trial.actual, fault=None, log=""))
    tolerance = oracle.tolerance._replace(share=share)._asdict()
    told = disclosure.disclose(case)
    repro = Repro(
        case, failure, public_trial, setup(reference), setup(target), tolerance, timeout, sessions, told, facts
    )
    return replace(repro, explanation=replace(repro.explanation, rate=rate))


def _needs_withheld(bench: Bench, case: Case, failure: Failure) -> bool:
    """Whether the failure needs any of the settings that cannot be published."""

    def public(runner: object) -> object:
        if not isinstance(runner, SideRunner):
            return runner
        keys = [key for key, _ in clean.public_side(runner.side).withheld]
        unset = [(key, "") for key in keys if key.removeprefix("env.") in runtime_variables()]
        return runner.on(runner.side.without(keys).with_settings(unset))

    oracle = replace(bench.oracle, reference=public(bench.oracle.reference), target=public(bench.oracle.target))  # type: ignore[arg-type]
    if oracle == bench.oracle:
        return False
    try:
        found = oracle.observe(case).failure
    except SideCannotStart:
        return True
    return not (found and found.same_as(failure))


def _script_arguments(bench: Bench, repro: Repro) -> list[str]:
    options = bench.job.options
    if repro.target is None:
        return [f"--check={options.check}", *([f"--match={options.match}"] if options.match else [])]
    arguments = []
    for role, runner, setup in (
        ("reference", bench.oracle.reference, repro.reference),
        ("target", bench.target, repro.target),
    ):
        if setup and isinstance(runner, SideRunner):
            settings = list(clean.public_side(runner.side).withheld) if setup.needs_withheld else []
            settings += [("env.PYTHONPATH", "")] * bool(runner.side.release)
            arguments += [
                f"--{role}-python={runner.interpreter}",
                *(f"--{role}-set={key}={value}" for key, value in settings),
            ]
    return arguments
