"""Name the cause when the sides differ by rounding only, or not at all."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..model.case import Case
from ..model.names import Names
from ..oracle.oracle import Oracle
from ..oracle.trial import Trial
from ..result import Verdict
from ..rounding.judge import Rounding, RoundingJudge, widened
from ..runtime.outcome import Outcome
from ..runtime.sides import Side, runtime_variables
from ..standalone.compare import Tolerance, difference
from .findings import Conclusion

FLOAT32_NOISE = 1e-5  # below this share of an output's scale there is nothing to explain
Runs = Sequence[Sequence[np.ndarray]]


def largest_share(expected: Runs, actual: Runs) -> float:
    pairs = (pair for run in zip(expected, actual) for pair in zip(*run))
    return max((difference(wanted, got.astype(wanted.dtype), Tolerance()).share for wanted, got in pairs), default=0.0)


def measured(share: float) -> str:
    if not share:
        return "The outputs are identical"
    return f"The outputs differ by {share:.2g} of their scale" if np.isfinite(share) else "The outputs differ"


def small_difference(case: Case, trial: Trial, judge: RoundingJudge, target: Side) -> Conclusion:
    assert trial.expected and trial.actual
    count, oracle = len(case.feeds), judge.oracle
    expected, actual = trial.expected.runs[:count], trial.actual.runs[:count]
    share = largest_share(expected, actual)
    normal = (
        "within your --atol and --rtol"
        if oracle.user_set_bar
        else f"and up to {oracle.tolerance.share:g} is normal for these sides"
    )
    found = f"{measured(share)}, {normal}." if share else f"{measured(share)}."
    if share > FLOAT32_NOISE and (verdict := tf32(case, trial, oracle, target, found)):
        return verdict
    jitter = largest_share(actual[-1:], trial.actual.runs[count : count + 1])
    if jitter and jitter >= share / 4:
        text = (
            f"Run-to-run jitter, not a bug. {found} Two runs of the target on the same inputs differ by {jitter:.2g}."
        )
        return Conclusion(
            Verdict.JITTER, text, "Compare with a tolerance, or set SessionOptions.use_deterministic_compute."
        )
    if share > FLOAT32_NOISE and judge.in_16_bits(case):
        precise = judge.plain.run(widened(case), oracle.timeout)
        if not precise.fault:
            found += f" Against a float32 run the reference is off by {largest_share(precise.runs, expected):.2g}"
            found += f" and the target by {largest_share(precise.runs, actual):.2g}."
        return Conclusion(
            Verdict.FP16_ROUNDING, f"fp16 rounding, not a bug. {found}", "Run in float32 where you need more digits."
        )
    cure = "Float32 sums depend on their order, so 1e-7 is out of reach; --atol and --rtol set your own bar."
    return Conclusion(Verdict.AGREE, f"The sides agree. {found}", cure if share and not oracle.user_set_bar else "")


def tf32(case: Case, trial: Trial, oracle: Oracle, target: Side, found: str = "") -> Conclusion | None:
    """The verdict if the difference goes away with TF32 off."""
    exact = target.tf32_off
    if not (oracle.without_tf32 and exact and trial.expected and trial.actual):
        return None
    expected = Outcome(trial.expected.runs[: len(case.feeds)])
    outcome = oracle.without_tf32.run(case, oracle.timeout)
    before, after = (largest_share(expected.runs, side.runs) for side in (trial.actual, outcome))
    if not oracle.judge(case, expected, outcome).passed or not after < before / 8:
        return None
    key, value = exact
    cure = (
        f"Set the provider option {key}={value}."
        if key == "use_tf32"
        else f"Set {key.removeprefix('env.')}={value} in the environment."
    )
    text = f"TF32, not a bug. {found or measured(before) + '.'} With TF32 off the difference falls to {after:.2g}."
    return Conclusion(Verdict.TF32, text, cure)


def amplified(found: Rounding, case: Case, share: float, names: Names, half: bool) -> Conclusion:
    operators = {node.name: node.op_type for node in case.nodes}
    nodes = [names.restore(name) for name in found.nodes]
    node = f"'{nodes[0]}'" + (f" ({operators[found.nodes[0]]})" if found.nodes[0] in operators else "")
    kind, text, cure = {
        "random": (
            Verdict.AGREE,
            f"The sides agree once {node}, which is random, gives both the same numbers.",
            "Feed the noise as an input to get comparable runs.",
        ),
        "overflow": (
            Verdict.FP16_OVERFLOW,
            f"fp16 overflow, not a bug in the runtime. In a float32 run, {node} gives values past 65504.",
            f"Keep these nodes in float32: {', '.join(nodes[:12])}.",
        ),
        "quantized": (
            Verdict.AMPLIFIED,
            f"Quantization noise at {node}, not a bug. {measured(share)}; rounding its operand to 8 bits does as much.",
            "Set the config session.qdq_matmulnbits_accuracy_level=1, or accuracy_level=1 on MatMulNBits.",
        ),
        "flip": (
            Verdict.FLIP,
            f"Rounding that flips a tie or threshold at {node}, not a bug. {measured(share)}, but what goes "
            "into that node differs by rounding only.",
            "Compare the values before that node, or judge by your task's own metric.",
        ),
        "amplified": (
            Verdict.FP16_ROUNDING if half else Verdict.AMPLIFIED,
            f"Rounding that {node} amplifies, not a bug. {measured(share)}, but noise of the size of rounding "
            "moves the reference as far.",
            f"Keep that node and its operands in {'float32' if half else 'float64'}, or reformulate it.",
        ),
    }[found.cause]
    more = " Several more nodes do the same, and a bug could hide among them; --rtol reduces the difference itself."
    return Conclusion(kind, text + more * (not found.all_of_it), cure, nodes)


def with_observed(verdict: Conclusion, matches: Sequence[str], share: float) -> Conclusion:
    if matches:
        return replace(verdict, text=f"{verdict.text} Your program's outputs match the {' and the '.join(matches)}.")
    text = f"The fault is in your program. Its outputs match neither side (off by {share:.2g} of their scale)"
    cure = (
        "Check its preprocessing, and that it feeds exactly these inputs; reducer.capture() saves what it really feeds."
    )
    return Conclusion(Verdict.YOUR_PROGRAM, f"{text}. Between the sides: {verdict.text}", cure)


def not_tried(generated: bool, half: bool) -> list[str]:
    untried = ["your real inputs (give --inputs)"] * generated + ["fp16"] * (not half)
    variables = ", ".join(f"{name}={value}" for name, value in runtime_variables().items())
    return [
        f"Not tried: {', '.join([*untried, 'I/O binding', 'several threads'])}, and the C API (see --check).",
        f"Set in the environment: {variables}." if variables else "No ORT_* variable is set.",
    ]
