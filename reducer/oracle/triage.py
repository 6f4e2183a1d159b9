"""The first runs: the user's own file on the target, just as their program would run it."""

import re
from dataclasses import dataclass, replace

from onnx import TensorProto

from ..errors import SideCannotStart, UsageError
from ..model.case import Case, Feed
from ..model.edit import retype
from ..model.io import generate, inputs
from ..model.io.load import Original
from ..runtime.outcome import Fault, Outcome, Runner
from ..runtime.worker_runner import SideRunner
from ..standalone.compare import Tolerance
from . import discontinuities
from .oracle import Oracle
from .trial import Trial

# As a share of an output's largest value. Healthy networks stay well below these; see docs/verdicts.md.
NORMAL_SHARE: dict[int, float] = {TensorProto.FLOAT: 1e-3, TensorProto.FLOAT16: 1e-2, TensorProto.BFLOAT16: 5e-2}
# A run has hung after so many seconds, plus so many times the reference's. GPUs compile kernels at first use.
HANG_AFTER = {"cpu": (10, 50), "tensorrt": (600, 1000)}
HANG_AFTER_ELSEWHERE = (60, 100)
HANG_AFTER_WITHOUT_REFERENCE = 600
UNLOADABLE = {
    r"is not a registered function/op|No Op registered": "name its library with ops=LIBRARY on both sides",
    r"opset \d+ is under development|Current official support for domain": "export it with an older opset",
    r"Unsupported model IR version": "save it with an older IR version, or upgrade ONNX Runtime",
}


@dataclass(frozen=True)
class Triaged:
    case: Case  # with the feeds up to the failing one
    oracle: Oracle
    trial: Trial
    reference_fault: Fault | None = None  # why there is no reference, if one was asked for
    varied: bool = False  # the failing feed is a variation of ours


def normal_tolerance(case: Case, half_side: bool) -> Tolerance:
    coarse = half_side or any(discontinuities.may_quantize_operand(case, node) for node in case.nodes)
    types = retype.element_types(case) | {TensorProto.FLOAT16 if coarse else TensorProto.FLOAT}
    return Tolerance(share=max(NORMAL_SHARE[found] for found in types if found in NORMAL_SHARE))


def run_as_written(runner: Runner, original: Original, feeds: list[Feed], timeout: float | None) -> Outcome:
    case = Case(original.as_written, tuple(feeds), original.folder)
    return runner.run(case, timeout, original.path if original.loads_from_path else None)


def triage(original: Original, case: Case, feeds: list[Feed], oracle: Oracle, as_given: Runner) -> Triaged:
    """`as_given` is the target with all the user's settings; the oracle's has those that suit any model."""
    expected = oracle.reference.run(case, reference_timeout(oracle.timeout)) if oracle.reference else None
    reference_fault = expected.fault if expected else None
    if oracle.reference and reference_fault:
        _refuse_if_not_a_failure(reference_fault, oracle.reference, "reference", original)
        oracle, expected = replace(oracle, reference=None), None
    oracle = replace(oracle, timeout=oracle.timeout or _timeout(oracle.target.provider, expected))

    for _ in range(oracle.repeat):
        actual = run_as_written(as_given, original, feeds, oracle.timeout)
        trial = _judge(case, oracle, expected, actual, original, as_given)
        if failure := trial.failure:
            break
    if not failure and isinstance(as_given, SideRunner):
        if expected is None and not actual.fault:
            raise UsageError(_nothing_to_compare(reference_fault, original))
        _prove_placement(as_given, actual)
        return _with_more_runs(original, case, feeds, oracle, as_given, trial)
    case = replace(case, feeds=case.feeds[: failure.run + 1]) if failure else case
    return Triaged(case, oracle, trial, reference_fault)


def reference_timeout(given: float | None) -> float:
    """For the reference's first run, which has nothing to be scaled from and may be far slower than the target's."""
    return 10 * (given or HANG_AFTER_WITHOUT_REFERENCE)


def hang_after(provider: str) -> tuple[float, float]:
    return HANG_AFTER.get(provider, HANG_AFTER_ELSEWHERE)


def _timeout(provider: str, expected: Outcome | None) -> float:
    base, factor = hang_after(provider)
    return base + factor * expected.seconds if expected else max(base, HANG_AFTER_WITHOUT_REFERENCE)


def _judge(
    case: Case, oracle: Oracle, expected: Outcome | None, actual: Outcome, original: Original, runner: Runner
) -> Trial:
    if actual.fault:
        _refuse_if_not_a_failure(actual.fault, runner, "target", original)
    return _without_placement(oracle.judge(case, expected, actual, forgive_flips=False))


def _without_placement(trial: Trial) -> Trial:
    """It has the user's names for the nodes, and the search has others."""
    return replace(trial, failure=replace(trial.failure, on_provider=None)) if trial.failure else trial


def _refuse_if_not_a_failure(fault: Fault, runner: Runner, role: str, original: Original) -> None:
    said = original.names.quote(fault.text)
    if fault.out_of_resources:
        raise UsageError(
            f"the {role} ran out of memory or disk, or was killed ({said}); free some, or use smaller inputs"
        )
    if fault.kind == "unknown":
        raise UsageError("the --check command exits 125 on the model, or fails without matching --match; check both")
    if fault.stage == "load" or fault.kind == "check":
        runner.prove_alive()
    for pattern, fix in UNLOADABLE.items() if role == "target" else ():
        if re.search(pattern, fault.text, re.IGNORECASE):
            raise UsageError(f"ONNX Runtime cannot load the model ({said}); {fix}")


def _nothing_to_compare(fault: Fault | None, original: Original) -> str:
    if fault is None:
        return "the target runs the model, and there is no reference to compare it with; name one with --reference"
    said = original.names.quote(fault.text)
    return (
        f"the target runs the model, but the reference does not ({said}); choose another --reference, or swap the sides"
    )


def _prove_placement(target: SideRunner, actual: Outcome) -> None:
    providers = {provider for _, provider in actual.placement or ()}
    if providers and target.provider not in providers:
        raise SideCannotStart(
            f"the target '{target.side}' took none of the model's nodes, which ran on {', '.join(sorted(providers))}; "
            "choose another --target"
        )


def _with_more_runs(
    original: Original, case: Case, feeds: list[Feed], oracle: Oracle, target: SideRunner, first: Trial
) -> Triaged:
    """Go on in the target's session: the last feed again, then with other values and shapes."""
    assert isinstance(oracle.reference, SideRunner) and first.expected and first.actual
    more, runs = [feeds[-1]], [*first.expected.runs, first.expected.runs[-1]]
    for variation in generate.variations(feeds[-1], inputs.ports(original.as_written.graph.input)):
        outcome = oracle.reference.resume(Outcome(), original.case([variation]).feeds, oracle.timeout)
        if not outcome.fault:  # else the model does not take it, or was too large to keep a session on each side
            more.append(variation)
            runs += outcome.runs
    expected = replace(first.expected, runs=runs)
    actual = target.resume(first.actual, more, oracle.timeout)
    longer = replace(original.case([*feeds, *more]), runtime_schemas=case.runtime_schemas)
    trial = _without_placement(oracle.judge(longer, expected, actual))
    if trial.failure is None:
        return Triaged(case, oracle, trial)
    longer = replace(longer, feeds=longer.feeds[: trial.failure.run + 1])
    return Triaged(longer, oracle, trial, varied=trial.failure.run > len(feeds))
