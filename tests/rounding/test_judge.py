"""Each measurement, just inside and just outside its boundary. The CPU is real, and the target's error is given."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from reducer.errors import OutOfTime
from reducer.oracle.recording import Recorder
from reducer.oracle.run import Oracle
from reducer.oracle.trial import Status
from reducer.rounding import number_types, step_functions
from reducer.rounding.causes import Cause
from reducer.rounding.judge import RoundingJudge
from reducer.runtime.choose_runner import runner_for
from reducer.runtime.pool import Pool
from reducer.runtime.runner import Runner
from reducer.runtime.sides import Side
from tests import support
from tests.support import noise, parse


@dataclass
class Off:
    """A target that gives the CPU's outputs after `error(output, side)`."""

    cpu: Runner
    side: Side
    error: object

    def on(self, side):
        return replace(self, side=side)

    def run(self, case, timeout):
        right = self.cpu.run(case, timeout)
        runs = [[self.error(output, self.side).astype(output.dtype) for output in run] for run in right.runs]
        return replace(right, runs=runs, placement=None)


@pytest.fixture(scope="module")
def cpu():
    with Pool() as pool:
        yield runner_for(Side("cpu", "none"), "reference", pool)


@pytest.fixture
def judged(cpu):
    def judged(text, feed, error, provider="cpu"):
        case, _ = support.as_case(parse(text), feed)
        target, tolerance = Off(cpu, Side(provider), error), number_types.normal_tolerance(case, lowered="")
        oracle = Oracle(cpu, target, tolerance, 60, excuses=step_functions.is_flip)
        return case, RoundingJudge(oracle, Recorder([cpu], Path(), 60), lowered="")

    return judged


@pytest.mark.parametrize(("kind", "bar"), [("float", 1e-3), ("float16", 1e-2)])
@pytest.mark.parametrize(("of_the_bar", "status"), [(0.8, Status.PASSED), (1.2, Status.FAILED)])
def test_what_is_normal(judged, kind, bar, of_the_bar, status):
    feed = {"x": noise(50).astype(np.float32 if kind == "float" else np.float16)}
    case, judge = judged(
        f"g ({kind}[50] x) => ({kind}[50] y) {{ y = Neg (x) }}", feed, lambda y, _: y * (1 + of_the_bar * bar)
    )
    assert judge.test(case).status is status


@pytest.mark.parametrize(("error", "cause"), [(0.006, Cause.AMPLIFIED), (0.015, None)])
def test_cancellation_excuses_what_noise_on_its_operands_can_do(judged, error, cause):
    """A millionth of 1000, up or down on each operand, spreads the difference over 0.003. The margin is three times."""
    feed = {"a": noise(200) / 9 + 1000, "b": noise(200, seed=1) / 9 + 1000}
    case, judge = judged(
        "g (float[200] a, float[200] b) => (float[200] y) { y = Sub (a, b) }", feed, lambda y, _: y + error
    )
    trial = judge.test(case)
    assert trial.status is Status.FAILED
    found = judge.cause(case, trial)
    assert (found and found.cause) is cause


@pytest.mark.parametrize(
    ("nodes", "count", "by", "status"),
    [
        ("s = Sin (x) y = Floor (s)", 2, 1, Status.PASSED),
        ("s = Sin (x) y = Floor (s)", 3, 1, Status.FAILED),
        ("s = Sin (x) y = Floor (s)", 1, 2, Status.FAILED),
        ("y = Floor (x)", 1, 1, Status.FAILED),
    ],
    ids=["two in a hundred", "three in a hundred", "two steps", "the same input on both sides"],
)
def test_flips(judged, nodes, count, by, status):
    def flipped(y, _):
        return np.where(np.arange(100) < count, y + by, y)

    case, judge = judged(f"g (float[100] x) => (float[100] y) {{ {nodes} }}", {"x": noise(100)}, flipped)
    assert judge.test(case).status is status


@pytest.mark.parametrize(("largest", "overflows"), [(255.875, False), (256, True)])
def test_overflow_begins_where_float16_ends(judged, largest, overflows):
    text = "g (float16[2] x) => (float16[2] y) { s = Mul (x, x) y = Sqrt (s) }"
    case, judge = judged(text, {"x": np.float16([3, largest])}, lambda y, _: y * (2 if y.itemsize == 2 else 1))
    found = judge.cause_of_part(case, case)
    assert (found is not None and found.cause is Cause.OVERFLOW) == overflows


@pytest.mark.parametrize(("in_float32", "cause"), [(1.0, Cause.HALF_PRECISION), (1.05, None)])
def test_rounding_has_built_up_only_if_float32_is_right(judged, in_float32, cause):
    def error(y, _):
        return y * (1.05 if y.itemsize == 2 else in_float32)

    case, judge = judged("g (float16[9] x) => (float16[9] y) { y = Neg (x) }", {"x": np.float16(noise(9))}, error)
    found = judge.cause_of_build_up(case, case)
    assert (found and found.cause) is cause


def with_time_for_float32_alone(judged, in_float32):
    """The target has one run in float32 left, and none in float16."""
    errors = [in_float32]

    def error(y, _):
        if y.itemsize == 2 or not errors:
            raise OutOfTime
        return y * errors.pop()

    return judged("g (float16[9] x) => (float16[9] y) { y = Neg (x) }", {"x": np.float16(noise(9))}, error)


def test_what_float32_has_shown_stands_when_the_time_is_up(judged):
    case, judge = with_time_for_float32_alone(judged, 1.0)
    assert judge.cause_of_build_up(case, case).cause is Cause.HALF_PRECISION
    assert judge.test_in_float32(replace(case)).passed


def test_nothing_is_excused_for_want_of_time(judged):
    case, judge = with_time_for_float32_alone(judged, 1.05)
    with pytest.raises(OutOfTime):
        judge.cause_of_build_up(case, case)


def test_noise_spares_the_sizes_that_a_model_computes(judged):
    text = """g (float[N] x) => (float[N] y) <float big = {1e6}> {
        shape = Shape (x) real = Cast <to = 1> (shape) size = Cast <to = 7> (real) same = Reshape (x, size)
        high = Add (same, big) y = Sub (high, big) }"""
    case, judge = judged(text, {"x": noise(9)}, lambda y, _: y + 0.1)
    assert judge.cause(case, judge.test(case)) is not None


def test_rounding_that_builds_up_is_blamed_on_no_node(judged):
    text = "g (float[9] x) => (float[9] y) <float big = {1e6}> { high = Add (x, big) y = Sub (high, big) }"
    case, judge = judged(text, {"x": noise(9)}, lambda y, _: y + 0.1)
    found = judge.cause_of_build_up(case, case)
    assert (found.cause, found.nodes) == (Cause.AMPLIFIED, ())


@pytest.mark.parametrize("races", [3, 999])
def test_a_race_on_the_cpu_is_not_taken_for_the_effect_of_noise(judged, cpu, races):
    losses = iter(np.random.default_rng(0).uniform(0.5, 0.8, races))
    racing = Off(cpu, cpu.side, lambda y, _: y * next(losses, 1))
    case, judge = judged("g (float[9] x) => (float[9] y) { y = Sin (x) }", {"x": noise(9)}, lambda y, _: y * 0.7)
    judge = replace(judge, recorder=Recorder([racing], Path(), 60))
    trial = judge.test(case)
    assert trial.failure and judge.cause(case, trial) is None


@pytest.mark.parametrize(("left", "cause"), [(1e-5, Cause.TF32), (2e-4, None)])
def test_tf32_is_the_cause_only_if_the_difference_falls_far_without_it(judged, left, cause):
    def error(y, side):
        return y * (1 + (left if side.options.get("use_tf32") == "0" else 8e-4))

    case, judge = judged("g (float[9,9] x) => (float[9,9] y) { y = MatMul (x, x) }", {"x": noise(9, 9)}, error, "cuda")
    found = judge.cause_of_small(case, judge.oracle.observe(case))
    assert (found and found.cause) is cause


@pytest.mark.parametrize(("share", "status"), [(0.09, Status.PASSED), (0.11, Status.FAILED)])
def test_a_candidate_that_fails_only_with_tf32_counts_if_it_is_far_off(judged, share, status):
    def error(y, side):
        return y if side.options else y * (1 + share)

    case, judge = judged("g (float[9,9] x) => (float[9,9] y) { y = MatMul (x, x) }", {"x": noise(9, 9)}, error, "cuda")
    assert judge.test(case).status is status
