"""What holds for any model: the commands agree, a printed cure works, and no fault hides another."""

import random

import numpy as np
import onnx
import onnx.reference
import pytest
from onnx import TensorProto, helper

import reducer
from corpus import bugs
from tests import support
from tests.support import noise, parse, standin

SMOOTH = ("Softsign", "Tanh", "Sin", "Atan", "Erf", "Asinh")
needs_the_fusion_bug = pytest.mark.skipif(
    not bugs.is_live("transposed_times_vector"), reason="the installed release has the fix"
)


def layers(seed, scale=1.0, fused_at=None):
    """Return a network with each smooth operator once, in an order that the seed sets."""
    operators = random.Random(seed).sample(SMOOTH, len(SMOOTH))
    lines, weights, value = [], {"k": np.float32(scale), "v": noise(6, seed=seed)}, "x"
    for at, operator in enumerate(operators):
        weights[f"w{at}"] = np.eye(6, dtype=np.float32) + 0.1 * noise(6, 6, seed=seed + at)
        lines.append(f"m{at} = MatMul ({value}, w{at}) [{operator}] a{at} = {operator} (m{at})")
        value = f"a{at}"
        if at == fused_at:
            lines.append(f"t = Transpose <perm = [1, 0]> ({value}) r = MatMul (t, v) s = Add ({value}, r)")
            value = "s"
    return parse(f"g (float[6,6] x) => (float[6,6] y) {{ {' '.join(lines)} y = Mul ({value}, k) }}", **weights)


def given(model, seed=0):
    return support.write(model, {"x": noise(6, 6, seed=seed + 100)})


@pytest.mark.parametrize("seed", range(8))
def test_compare_and_a_reduction_agree_on_whether_a_model_passes(seed):
    """The conversion's error and the runtime's are drawn around the limit, so that they pass it in every combination."""
    draw = random.Random(seed)
    onnx.save(layers(seed), "original.onnx")
    converted = layers(seed, scale=draw.choice([1.0, 1.035, 1.2]))
    target = standin(op=draw.choice(SMOOTH), gain=draw.choice([1.0, 1.04, 1.3]))
    flags = {**given(converted, seed), "original": "original.onnx", "target": target, "metric": "max:0.05"}
    assert reducer.reduce(**flags).findings["passes"] == (reducer.compare(**flags).exit_code == 0)


def test_two_errors_within_the_limit_are_not_right_together():
    text = "g (float[6,6] x) => (float[6,6] y) { s = Softsign (x) y = Mul (s, k) }"
    onnx.save(parse(text, k=np.float32(1)), "original.onnx")
    flags = {**given(parse(text, k=np.float32(1.04))), "original": "original.onnx", "metric": "max:0.05"}
    assert reducer.reduce(**flags, target="cpu").findings["passes"]
    assert not reducer.reduce(**flags, target=standin(gain=1.04)).findings["passes"]


@pytest.mark.parametrize("seed", range(6))
def test_two_planted_faults_are_both_found_in_any_order(seed):
    faulty = random.Random(seed + 50).sample(SMOOTH, 2)
    result = reducer.reduce(**given(layers(seed), seed), target=standin(op=" ".join(faulty), gain=1.2))
    assert sorted(cause["nodes"] for cause in result.findings["causes"]) == [[name] for name in sorted(faulty)]
    assert result.summary.splitlines()[0] == result.findings["answer"] and "1 more cause" in result.findings["answer"]


@needs_the_fusion_bug
@pytest.mark.parametrize("seed", range(3))
def test_the_lines_that_load_a_fix_work_as_printed(seed):
    flags = given(layers(seed, fused_at=2 * seed), seed)
    result, feed = reducer.reduce(**flags, target="cpu", fix="fixed.onnx"), dict(np.load("inputs.npz"))
    pasted = {}
    exec("\n".join(result.findings["fix"]["python"]), pasted)
    (truth,) = onnx.reference.ReferenceEvaluator("model.onnx").run(None, feed)
    np.testing.assert_allclose(pasted["session"].run(None, feed)[0], truth, atol=1e-4)
    assert "--fix" not in result.summary.partition("\nNext")[2]


@needs_the_fusion_bug
@pytest.mark.parametrize("seed", range(3))
def test_a_workaround_that_is_said_to_cure_the_model_does(seed):
    """The planted fault is there in every second case, and no setting cures it."""
    flags, target = given(layers(seed, fused_at=seed), seed), standin(gain=1.2) if seed % 2 else "cpu"
    workaround = reducer.reduce(**flags, target=target).findings["workaround"]
    is_right = reducer.compare(**flags, target=f"{target},{workaround['change']}").exit_code == 0
    assert workaround["cures_model"] == is_right == (target == "cpu")


def test_under_outputs_the_earlier_of_two_bugs_is_found():
    text = "[first] a = Softsign (x) [second] y = Tanh (a) z = Neg (x)"
    flags = given(parse(f"g (float[6,6] x) => (float[6,6] y, float[6,6] z) {{ {text} }}"))
    result = reducer.reduce(**flags, target=standin(op="Softsign Tanh", gain=1.2), outputs=["y"])
    assert sorted(cause["nodes"] for cause in result.findings["causes"]) == [["first"], ["second"]]


def test_a_weight_that_is_stored_in_16_bits_excuses_no_float32_node():
    text = "k = Cast <to = 1> (stored) a = Mul (x, k) [soft] y = Softsign (a)"
    model = parse(f"g (float[6,6] x) => (float[6,6] y) {{ {text} }}", stored=noise(6).astype(np.float16))
    assert reducer.reduce(**given(model), target=standin(gain=1.005)).findings["nodes"] == ["soft"]


def test_operands_that_an_outlier_wipes_out_in_8_bits_are_no_bug():
    codes = np.random.default_rng(0).integers(-8, 8, (64, 64))
    codes[3], x = 0, noise(6, 64)
    x[:, 3] = 200
    text = "w = DequantizeLinear <axis = 0, block_size = 32> (codes, scales) y = MatMul (x, w)"
    scales = np.full((2, 64), 0.02, np.float32)
    model = parse(f"g (float[6,64] x) => (float[6,64] y) {{ {text} }}", opset=21, ir_version=10, scales=scales)
    model.graph.initializer.append(helper.make_tensor("codes", TensorProto.INT4, [64, 64], codes.ravel().tolist()))
    result = reducer.reduce(**support.write(model, {"x": x}), target="cpu")
    assert result.exit_code == 1 and "accuracy_level" in result.findings["cure"]


def test_two_bugs_that_one_setting_cures_are_both_found():
    """Release 1.20.1 fuses a Pad wrongly into either kind of pooling."""
    text = """a = Pad (x, pads) [largest] y = MaxPool <kernel_shape = [3, 3]> (a) n = Neg (x)
        b = Pad (n, pads) [mean] z = AveragePool <kernel_shape = [3, 3]> (b)"""
    ends = "g (float[1,2,6,6] x) => (float[1,2,6,6] y, float[1,2,6,6] z)"
    model = parse(f"{ends} {{ {text} }}", pads=np.array([0, 0, 1, 1, 0, 0, 1, 1]))
    result = reducer.reduce(**support.write(model, {"x": noise(1, 2, 6, 6) - 2}), target="cpu,ort=1.20.1")
    assert sorted(cause["nodes"][-1] for cause in result.findings["causes"]) == ["largest", "mean"]


def test_a_few_labels_that_hold_do_not_save_scores_that_have_collapsed():
    text = "g (float[4,6] x) => (float[4,6] y) { a = Mul (x, k) h = Cast <to = 10> (a) c = Cast <to = 1> (h) y = Add (c, b) }"
    bias = np.array([0.6, 0, 0, 0, 0, 0], np.float32)
    plain = text.replace("h = Cast <to = 10> (a) c = Cast <to = 1> (h)", "c = Identity (a)")
    onnx.save(parse(plain, k=np.float32(1), b=bias), "original.onnx")
    flags = support.write(parse(text, k=np.float32(0.01), b=bias), {"x": -np.abs(noise(4, 6)) / 3 * (bias == 0)})
    assert reducer.reduce(**flags, original="original.onnx", target="cpu").verdict == "conversion"
