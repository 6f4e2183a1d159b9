"""Each measurement, just inside and just outside its boundary. The CPU is real, and the target's error is given."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from reducer.oracle.comparator import Comparator
from reducer.oracle.failure import Status
from reducer.oracle.recording import Recorder
from reducer.rounding import causes, number_types, step_functions
from reducer.rounding.causes import Cause
from reducer.runtime.runner import Runner
from reducer.runtime.sides import Side
from tests import support
from tests.support import noise, parse


@dataclass
class Off:
    """A target that gives the CPU's outputs after `error(output)`."""

    cpu: Runner
    error: object
    side: Side = Side("cpu")  # noqa: RUF009
    role, lowered, profile, fresh_process = "target", "", None, False

    def on(self, side):
        return replace(self, side=side)

    def run(self, case, timeout):
        right = self.cpu.run(case, timeout)
        runs = [[self.error(output).astype(output.dtype) for output in run] for run in right.runs]
        return replace(right, runs=runs, placement=None)


@pytest.fixture
def off_by(cpu):
    def off_by(error, text, feed, **weights):
        case, _ = support.as_case(parse(text, **weights), feed)
        tolerance = number_types.tolerance_by_types(case, lowered="")
        return Comparator(
            cpu, Off(cpu, error), Recorder([cpu], Path(), 60), tolerance, 60, 1, step_functions.is_flip
        ), case

    return off_by


def cause_in_nodes(run, case):
    trial = run.trial(case)
    assert trial.failure
    found = causes.find_in_nodes(run, case, trial)
    return found and found.cause


@pytest.mark.parametrize(("kind", "limit"), [("float", 1e-3), ("float16", 1e-2)])
@pytest.mark.parametrize(("of_the_limit", "status"), [(0.8, Status.PASSED), (1.2, Status.FAILED)])
def test_what_is_normal(off_by, kind, limit, of_the_limit, status):
    feed = {"x": noise(50).astype(np.float32 if kind == "float" else np.float16)}
    run, case = off_by(
        lambda y: y * (1 + of_the_limit * limit), f"g ({kind}[50] x) => ({kind}[50] y) {{ y = Neg (x) }}", feed
    )
    assert run.trial(case).status is status


@pytest.mark.parametrize(("error", "cause"), [(0.005, Cause.AMPLIFIED), (0.015, None)])
def test_cancellation_excuses_what_noise_on_its_operands_can_do(off_by, error, cause):
    """A millionth of 1000, up or down on each operand, moves the difference by 0.0016. The margin is five times."""
    feed = {"a": noise(200) / 9 + 1000, "b": noise(200, seed=1) / 9 + 1000}
    text = "g (float[200] a, float[200] b) => (float[200] y) { y = Sub (a, b) }"
    assert cause_in_nodes(*off_by(lambda y: y + error, text, feed)) is cause


@pytest.mark.parametrize("terms", [1024, 3072])
def test_a_sum_that_is_kept_in_float16_is_rounding_and_three_percent_is_not(off_by, terms):
    x, w = noise(16, terms).astype(np.float16), (noise(terms, 64, seed=1) / 50).astype(np.float16)
    x[:, 3] = 48  # an outlier, after which each step rounds coarsely
    summed = np.zeros((16, 64), np.float16)
    for term in range(terms):
        summed += x[:, term, None] * w[term]
    text = f"g (float16[16,{terms}] x) => (float16[16,64] y) {{ y = MatMul (x, w) }}"
    assert cause_in_nodes(*off_by(lambda y: summed, text, {"x": x}, w=w)) is Cause.AMPLIFIED
    assert cause_in_nodes(*off_by(lambda y: y * 1.03, text, {"x": x}, w=w)) is None


@pytest.mark.parametrize(("steps", "cause"), [(2, Cause.FLIP), (6, None)])
def test_a_quantizer_excuses_a_step_or_two_and_not_many(off_by, steps, cause):
    text = "g (float[200] x) => (int8[200] y) { s = Sin (x) y = QuantizeLinear (s, step, zero) }"
    run, case = off_by(
        lambda y: y + steps * (np.arange(200) < 9), text, {"x": noise(200)}, step=np.float32(0.01), zero=np.int8(0)
    )
    assert cause_in_nodes(run, case) is cause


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
def test_flips(off_by, nodes, count, by, status):
    text = f"g (float[100] x) => (float[100] y) {{ {nodes} }}"
    run, case = off_by(lambda y: np.where(np.arange(100) < count, y + by, y), text, {"x": noise(100)})
    assert run.trial(case).status is status


@pytest.mark.parametrize(("largest", "overflows"), [(255.875, False), (256, True)])
def test_overflow_begins_where_float16_ends(off_by, largest, overflows):
    text = "g (float16[2] x) => (float16[2] y) { s = Mul (x, x) y = Sqrt (s) }"
    run, case = off_by(lambda y: y * (2 if y.itemsize == 2 else 1), text, {"x": np.float16([3, largest])})
    found = causes.find_in_subgraph(run, case, case)
    assert (found is not None and found.cause is Cause.OVERFLOW) == overflows


@pytest.mark.parametrize(("in_float32", "cause"), [(1.0, Cause.HALF_PRECISION), (1.05, None)])
def test_rounding_has_built_up_only_if_float32_is_right(off_by, in_float32, cause):
    text = "g (float16[9] x) => (float16[9] y) { y = Neg (x) }"
    run, case = off_by(lambda y: y * (1.05 if y.itemsize == 2 else in_float32), text, {"x": np.float16(noise(9))})
    found = causes.name_large_difference(run, case, run.trial(case), [], [])
    assert (found and found.cause) is cause


def test_noise_spares_the_sizes_that_a_model_computes(off_by):
    text = """g (float[N] x) => (float[N] y) <float big = {1e6}> {
        shape = Shape (x) real = Cast <to = 1> (shape) size = Cast <to = 7> (real) same = Reshape (x, size)
        high = Add (same, big) y = Sub (high, big) }"""
    assert cause_in_nodes(*off_by(lambda y: y + 0.1, text, {"x": noise(9)})) is not None


def test_rounding_that_builds_up_is_blamed_on_no_node(off_by):
    text = "g (float[9] x) => (float[9] y) <float big = {1e6}> { high = Add (x, big) y = Sub (high, big) }"
    run, case = off_by(lambda y: y + 0.1, text, {"x": noise(9)})
    found = causes.name_large_difference(run, case, run.trial(case), [], [])
    assert (found.cause, found.nodes) == (Cause.AMPLIFIED, ())


def test_a_race_on_the_cpu_is_not_taken_for_the_effect_of_noise(off_by, cpu):
    losses = np.random.default_rng(0)
    racing = Off(cpu, lambda y: y * losses.uniform(0.5, 0.8))
    run, case = off_by(lambda y: y * 0.7, "g (float[9] x) => (float[9] y) { y = Sin (x) }", {"x": noise(9)})
    assert cause_in_nodes(replace(run, recorder=Recorder([racing], Path(), 60)), case) is None


@pytest.mark.parametrize("slow_from", [0, 1000], ids=["a session for each draw", "one session"])
@pytest.mark.parametrize(("error", "cause"), [(1e-4, Cause.AMPLIFIED), (0.5, None)])
def test_noise_in_a_large_case_gives_one_verdict_however_long_a_run_takes(off_by, monkeypatch, slow_from, error, cause):
    monkeypatch.setattr("reducer.runtime.runner.SLOW_RUN_SECONDS", slow_from)
    text = "g (float[70000] x) => (float[70000] y) { a = Add (x, far) y = Sub (a, far) }"
    feed, wrong = {"x": noise(70000) / 100}, noise(70000, seed=1) * error
    run, case = off_by(lambda y: y + wrong, text, feed, far=np.float32(1000))
    assert cause_in_nodes(run, case) is cause


@pytest.mark.parametrize(("gain", "cause"), [(2.5, Cause.AMPLIFIED), (0.5, None)], ids=["chaotic", "calm"])
def test_a_loop_that_scrambles_any_rounding_is_no_bug(off_by, gain, cause):
    body = "b (int64 i, bool c, float[200,32] v) => (bool d, float[200,32] u) { d = Identity (c) m = MatMul (v, w) u = Sin (m) }"
    text = f"g (float[200,32] x) => (float[200,32] y) {{ h = Loop (n, go, x) <body = {body}> y = Add (h, faint) }}"
    weights = {"n": 200, "go": True, "w": noise(32, 32) * gain / 32**0.5, "faint": noise(200, 32, seed=1) / 100}
    run, case = off_by(lambda y: np.roll(y, 1, axis=0), text, {"x": noise(200, 32)}, **weights)
    assert cause_in_nodes(run, case) is cause


@pytest.mark.parametrize(("error", "cause", "draws"), [(0.1, Cause.AMPLIFIED, 8), (2, None, 28), (200, None, 4)])
def test_a_slow_case_gets_all_draws_only_where_they_might_matter(off_by, monkeypatch, error, cause, draws):
    monkeypatch.setattr("reducer.runtime.runner.SLOW_RUN_SECONDS", 0)
    drawn, with_noise = [], causes.noise._with_noise
    monkeypatch.setattr(causes.noise, "_with_noise", lambda *given: drawn.append(1) or with_noise(*given))
    text = "g (float[9] x) => (float[9] y) <float big = {1e5}> { high = Add (x, big) y = Sub (high, big) }"
    assert cause_in_nodes(*off_by(lambda y: y + error, text, {"x": noise(9)})) is cause
    assert len(drawn) == draws


def test_a_step_on_whole_numbers_is_not_said_to_flip(off_by):
    text = """g (float[N] x) => (float[N] y) <float big = {1e6}> {
        shape = Shape (x) size = Cast <to = 7> (shape) same = Reshape (x, size)
        high = Add (same, big) y = Sub (high, big) }"""
    run, case = off_by(lambda y: y + 0.1, text, {"x": noise(9)})
    assert causes.name_large_difference(run, case, run.trial(case), [], []).cause is Cause.AMPLIFIED
