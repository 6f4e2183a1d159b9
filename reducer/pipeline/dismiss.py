"""Verdicts that need no search, and remarks on the first runs."""

from dataclasses import replace

from ..explain import observed as observing
from ..explain import verdict
from ..explain.findings import Conclusion, Findings
from ..model.io import inputs
from ..model.io.inputs import Sample
from ..oracle import triage
from ..result import Verdict
from ..runtime import tensorrt
from ..runtime.sides import Side
from . import conclude
from .job import Bench, Job


def read_observed(job: Job) -> list[Sample]:
    return inputs.read_samples(job.options.observed, inputs.ports(job.original.as_written.graph.output), "output")


def without_search(bench: Bench) -> Conclusion | None:
    case, trial, side = bench.triaged.case, bench.triaged.trial, bench.as_given
    if side is None:
        return None if trial.failure else Conclusion(Verdict.AGREE, "The --check command exits 0 on the model.")
    if trial.failure is None:
        return verdict.small_difference(case, trial, bench.judge, side)
    if tensorrt.uses_engine_cache(side) and _passes_as_written(bench, tensorrt.without_engine_cache(side)):
        text = "A stale TensorRT engine, not a bug: with the engine cache off, the sides agree."
        where = ", ".join(tensorrt.variables(side)) if not side.options else "trt_engine_cache_enable"
        return Conclusion(
            Verdict.STALE_CACHE, text, f"Empty the cache folder whenever the model changes, or unset {where}."
        )
    return verdict.tf32(case, trial, bench.oracle, side) if trial.failure.is_mismatch else None


def findings(bench: Bench, reached: Conclusion, observed: list[Sample]) -> Findings:
    job, half = bench.job, bench.judge.in_16_bits(bench.job.case)
    if observed:
        reached = verdict.with_observed(reached, *_matching_sides(bench, observed))
    untried = verdict.not_tried(bool(job.generated), half) if bench.as_given else []
    return replace(conclude.basics(bench, reached), notes=[*_on_inputs(job), *untried])


def remarks(bench: Bench, observed: list[Sample]) -> list[str]:
    notes, side = _on_inputs(bench.job), bench.as_given
    if bench.triaged.varied:
        notes.append("Your inputs pass. The failure came with a variation of them, fed later to the same session.")
    if fault := bench.triaged.reference_fault:
        said = bench.job.original.names.quote(fault.text)
        notes.append(f"The reference cannot run the model either: {said}")
    if observed:
        matches, _ = _matching_sides(bench, observed)
        notes.append(
            f"Your program's outputs match {'the ' + ' and the '.join(matches) if matches else 'neither side'}."
        )
    if side and side.provider == "tensorrt" and (variables := tensorrt.variables(side)):
        unset = side.with_settings((f"env.{name}", "") for name in variables)
        effect = "TensorRT ignores them, since provider options are given"
        if not side.options:
            effect = f"the failure {'goes away' if _passes_as_written(bench, unset) else 'stays'} without them"
        notes.append(f"Set in the environment: {', '.join(variables)}; {effect}.")
    return notes


def _on_inputs(job: Job) -> list[str]:
    shapes = ", ".join(f"{name}{list(job.feeds[0][name].shape)}" for name in job.generated[:6])
    return [f"The inputs were generated: {shapes}{', ...' * (len(job.generated) > 6)}."] * bool(job.generated)


def _matching_sides(bench: Bench, observed: list[Sample]) -> tuple[list[str], float]:
    names = [value.name for value in bench.job.original.as_written.graph.output]
    return observing.matching_sides(observed, names, bench.triaged.trial, bench.oracle.tolerance)


def _passes_as_written(bench: Bench, side: Side) -> bool:
    assert bench.target
    job, runner = bench.job, bench.target.on(side)
    actual = triage.run_as_written(runner, job.original, job.feeds, bench.oracle.timeout)
    runner.release()
    return not bench.triaged.varied and bench.oracle.judge(job.case, bench.triaged.trial.expected, actual).passed
