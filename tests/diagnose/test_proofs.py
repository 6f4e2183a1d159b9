"""Each verdict rests on an experiment, and the repro is the user's bug and a valid model."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import reducer
from corpus import bugs
from tests import support
from tests.support import SOFTSIGN, assert_clean_repro, noise, parse, standin

FUSED_WRONGLY = "t = Transpose <perm = [1,0]> (x) m = MatMul (t, v)"
LAYER_NORM = """t0 = ReduceMean <axes = [-1]> (x) t1 = Sub (x, t0) t2 = Pow (t1, two) t3 = ReduceMean <axes = [-1]> (t2)
    t4 = Add (t3, eps) t5 = Sqrt (t4) t6 = Div (t1, t5) t7 = Mul (t6, gain) n = Add (t7, bias)"""


def with_fusion_bug():
    return bugs.target_with_bug(bugs.load("transposed_times_vector"))


def test_one_flip_among_large_values_is_a_flip():
    weights = {"two": np.float32(2), "eps": np.float32(1e-5), "gain": noise(256) * 3000, "bias": noise(256, seed=2)}
    model = parse(
        f"g (float[64,256] x) => (int64[64,256] y) {{ {LAYER_NORM} [snap] f = Floor (n) y = Cast <to = 7> (f) }}",
        **weights,
    )
    result = reducer.reduce(
        **support.write(model, {"x": noise(64, 256, seed=1)}), target=standin(op="Div", gain=1 + 2**-23)
    )
    assert (result.verdict, result.findings["nodes"]) == ("flip", ["snap"])
    assert result.findings["cure"].startswith("Untried")


def test_rounding_in_one_sample_hides_no_bug_in_the_next_and_the_worst_is_named():
    model = parse(
        "g (float[400] a, float[6] b) => (float[400] y, float[6] z) { s = Softsign (a) big = Mul (s, k) y = Floor (big) z = Erf (b) }",
        k=np.float32(3e6),
    )
    support.write(model)
    for name, b in (("calm.npz", noise(6)), ("wild.npz", noise(6) + 100)):
        np.savez(name, a=noise(400), b=b)
    samples = ["calm.npz", "wild.npz"]
    result = reducer.reduce("model.onnx", inputs=samples, target=standin(op="Erf", when="x[0].min() > 50"))
    assert_clean_repro(result, ["Erf"])
    assert "Of your 2 samples, the worst is wild.npz." in result.findings["notes"]


def test_the_error_is_that_of_the_worst_sample():
    support.write(parse("g (float[2] x) => (float[2] y) { s = Softsign (x) y = Add (s, k) }", k=np.float32(1)))
    samples = [{"x": np.float32([0.01, 0.01])}, {"x": np.float32([9, 9])}]
    assert reducer.reduce("model.onnx", inputs=samples, target=standin()).findings["failure"]["run"] == 1


def test_a_bug_that_is_multiplied_by_zero_is_not_the_users():
    if not bugs.is_live("transposed_times_vector"):
        pytest.skip("needs two bugs in the installed release")
    text = f"g (float[6,5] x, float[5] zero, float[5] u) => (float[5] y) {{ {FUSED_WRONGLY} idle = Mul (m, zero) s = Softsign (u) y = Add (idle, s) }}"
    feed = {"x": noise(6, 5), "zero": np.zeros(5, np.float32), "u": noise(5)}
    assert_clean_repro(
        reducer.reduce(**support.write(parse(text, v=noise(6)), feed), target=standin(gain=1.1)), ["Softsign"]
    )


def test_a_mask_that_overflows_excuses_no_bug_behind_it():
    model = parse(
        "g (float16[4,6] x) => (float16[4,6] y) { s = Add (x, mask) y = Softmax (s) }",
        mask=np.float16([0] * 5 + [-65504]),
    )
    given = support.write(model, {"x": (noise(4, 6) * 2 - 20).astype(np.float16)})
    assert_clean_repro(reducer.reduce(**given, target=standin(op="Softmax")), ["Softmax"])


def test_large_boxes_hide_no_wrong_score():
    text = f"g (float[6,5] x) => (float[9] y) {{ {FUSED_WRONGLY} s = Sigmoid (m) y = Concat <axis = 0> (box, s) }}"
    model = parse(text, v=noise(6) / 3, box=np.float32([12, 40, 633, 480]))
    assert_clean_repro(reducer.reduce(**support.write(model), target=with_fusion_bug()), ["Transpose", "MatMul"])


def test_a_workaround_comes_with_the_error_that_it_leaves():
    model = parse(f"g (float[6,5] x) => (float[5] y) {{ {FUSED_WRONGLY} y = Sin (m) }}", v=noise(6))
    result = reducer.reduce(**support.write(model), target=with_fusion_bug())
    assert result.findings["workaround"]["share"] < 1e-5 < result.findings["failure"]["share"]
    assert "With it, the" in result.summary and "With it" not in Path("repro.md").read_text("utf-8")


def test_a_repro_from_a_long_loop_is_valid():
    text = """g (float[5] z) => (float[5] y) { y = Loop (n, go, z) <body = b (int64 i, bool k, float[5] sum) => (bool k2, float[5] o) {
        k2 = Identity (k) f = Cast <to = 1> (i) d = Sub (f, late) r = Relu (d) s = Softsign (r) o = Add (sum, s) }> }"""
    model = parse(text, n=np.int64(5000), go=True, late=np.float32(4989.5))
    assert_clean_repro(reducer.reduce(**support.write(model), target=standin()), ["Softsign"])
    onnx.checker.check_model("repro.onnx", full_check=True)


def test_the_repro_does_not_slip_to_a_bug_that_the_users_values_never_meet():
    """The user's bug needs the attribute. Another, with whole numbers, does not, and would give a smaller repro."""
    model = parse("g (float[4,6] x) => (float[4,6] y) { y = Elu <alpha = 0.37> (x) }")
    target = standin(op="Elu", when="len(session.nodes[0].attribute) > 0 or (x[0] % 1 == 0).all()")
    assert_clean_repro(reducer.reduce(**support.write(model), target=target), ["Elu"])
    assert [given.name for given in onnx.load("repro.onnx").graph.node[0].attribute] == ["alpha"]


def test_lengths_keep_to_their_operators_terms():
    text = """g (float[2,1,64] q, float[2,1,32] k, float[2,1,32] v, float[2,2,11,16] pk, float[2,2,11,16] pv, int32[2] lengths, int32 total) => (float[2,1,64] y) {
        y, nk, nv = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2> (q, k, v, pk, pv, lengths, total) }"""
    feed = {
        "q": noise(2, 1, 64),
        "k": noise(2, 1, 32),
        "v": noise(2, 1, 32),
        "pk": noise(2, 2, 11, 16),
        "pv": noise(2, 2, 11, 16),
    }
    feed |= {"lengths": np.int32([11, 8]), "total": np.int32(12)}
    given = support.write(parse(text, domains={"com.microsoft": 1}), feed)
    assert_clean_repro(reducer.reduce(**given, target=standin(op="GroupQueryAttention")), ["GroupQueryAttention"])
    operands, values = onnx.load("repro.onnx").graph.node[0].input, np.load("repro.npz")
    assert values[operands[6]] == values[operands[5]].max() + 1


def test_randomness_excuses_only_what_it_reaches():
    """The fault shows only while the random node is there, in an output that this node does not reach."""
    model = parse("g (float[50] x) => (float[50] y, float[50] r) { r = RandomUniformLike (x) y = Softsign (x) }")
    target = standin(when="session.model.graph.node[0].op_type == 'RandomUniformLike'")
    result = reducer.reduce(**support.write(model), target=target)
    assert (result.exit_code, result.verdict) == (3, "unexplained"), result.summary


class TestObservedOutputsThatMatchNeitherSide:
    def observed(self, right, **sides):
        given = support.write(SOFTSIGN, {"x": noise(4, 6)})
        np.save("seen.npy", noise(4, 6) / (1 + np.abs(noise(4, 6))) if right else noise(4, 6))
        return reducer.reduce(**given, observed="seen.npy", **sides)

    def test_the_evaluator_can_show_that_both_sides_are_wrong(self):
        wrong = standin()
        result = self.observed(right=True, reference=wrong, target=wrong)
        assert (result.exit_code, result.verdict) == (3, "unexplained")
        assert "--reference onnx-reference" in result.summary

    def test_else_the_causes_are_listed_and_nobody_is_accused(self):
        result = self.observed(right=False, target="cpu")
        assert result.verdict == "your_program" and "onnx.reference agrees with those two" in result.summary
        assert "quantizing" in result.summary and "fault" not in result.summary


def test_a_twin_that_passes_only_because_its_output_is_empty_is_left_out():
    text = """g (float[1,1,4,4] x) => (float[1,1,1,1] y) <float[1,4] rois = {0, 0, 2, 2}, int64[1] batch = {0}> {
        y = RoiAlign (x, rois, batch) }"""
    result = reducer.reduce(**support.write(parse(text), {"x": noise(1, 1, 4, 4)}), target=standin("RoiAlign"))
    assert result.verdict == "bug" and "output_height=0" not in result.summary + Path("repro.md").read_text()
