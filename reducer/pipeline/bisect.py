"""Find the first release of ONNX Runtime on which a repro fails."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from ..control import Control
from ..errors import SideCannotStart, UsageError
from ..explain import first_release
from ..options import NO_REFERENCE, Options
from ..oracle import triage
from ..oracle.failure import Failure
from ..privacy.clean import public_side
from ..report import script, summary
from ..report.files import OutputSet
from ..result import Result, Verdict, result_of
from ..runtime import defaults, releases
from ..runtime.pool import Pool
from ..runtime.sides import Side
from ..runtime.worker_runner import SideRunner
from ..standalone.compare import Tolerance, alike
from .job import make_oracle, prepare


def run(options: Options, pool: Pool, control: Control) -> Result:
    beside = options.model.with_suffix(".py")
    settings = script.read_settings(beside) if beside.exists() and options.target is None else {}
    if options.target is None and not settings.get("target"):
        raise UsageError(f"there is no {beside.name} with a target beside {options.model}; name one with --target")
    options = _completed(options, settings, pool)
    job = prepare(options, defaults.plan(options), pool, control, OutputSet(options.out))
    side = job.plan.targets[0]
    oracle = replace(make_oracle(job, side), timeout=options.timeout or triage.hang_after(side.provider)[0])
    assert isinstance(oracle.target, SideRunner)
    target = oracle.target
    if settings:
        oracle = replace(oracle, tolerance=Tolerance(**settings["tolerance"]), repeat=settings["sessions"])
        known_bad, reported = settings["target"]["seen_with"], (settings["failure"], settings["message"])
    elif found := oracle.check(job.case).failure:
        known_bad, reported = target.runtime["version"], (found.category, found.text)
    else:
        raise UsageError(
            f"the model does not fail on '{side}'; give a --target that fails, with ort=VERSION if need be"
        )

    def fails(release: str) -> bool | str:
        control.show(release)
        runner = target.on(replace(target.side, python="", release=release))
        try:
            trial = replace(oracle, target=runner).observe(job.case)
        except SideCannotStart as reason:
            return str(reason).partition("; ")[0]
        finally:
            pool.stop_workers(keep_role="reference")
        if trial.actual is None:
            raise UsageError("the reference cannot run the model; name another with --reference")
        if trial.failure and not _is_reported(trial.failure, *reported):
            return (
                "fails in another way: " + " ".join(trial.failure.text.split())[-120:]
                if trial.failure.text
                else "gives other results"
            )
        return "ran out of memory" if trial.actual.fault and not trial.failure else trial.failure is not None

    history = first_release.search(releases.available(side.facts.distribution), known_bad, fails)
    verdict = Verdict.BISECTED if history.first_bad else Verdict.AGREE
    return result_of(verdict, summary.history(history), findings=asdict(history))


def _completed(options: Options, settings: Mapping[str, Any], pool: Pool) -> Options:
    """Take the sides from the repro's script, and the inputs from the file beside it."""
    inputs = options.model.with_suffix(".npz")
    options = replace(options, inputs=options.inputs or [inputs] * inputs.exists())
    if not settings:
        return options
    reference = options.reference or (str(_side(settings["reference"])) if settings["reference"] else NO_REFERENCE)
    if settings["reference"] and not options.reference:
        release = settings["reference"]["seen_with"]
        installed = pool.process("reference", Side("cpu")).about["version"]
        reference += f",ort={release}" * (release not in (installed, settings["target"]["seen_with"]))
    return replace(options, reference=reference, target=str(_side(settings["target"])))


def _side(stored: Mapping[str, Any]) -> Side:
    """Only settings that we would have written: a repro from a stranger must not name a library or a path."""
    side = Side(
        stored["provider"],
        stored["opt"],
        "",
        "",
        stored["env"],
        stored["config"],
        stored["options"],
        tuple(stored["disable"]),
    )
    return public_side(side).side


def _is_reported(found: Failure, category: str, message: str) -> bool:
    return found.category == category and (category != "error" or alike(found.text, message))
