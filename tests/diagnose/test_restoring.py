"""A model with parts of its original is small, loads, and is right beyond the samples."""

import logging

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

import reducer
from tests.support import noise, parse


def fixed(original, converted, samples, **flags):
    for path, model in (("original.onnx", original), ("model.onnx", converted)):
        if model:
            onnx.save(model, path)
    result = reducer.reduce(
        "model.onnx", original="original.onnx", inputs=samples, target="cpu", fix="fixed.onnx", **flags
    )
    assert result.verdict == "conversion" and result.findings["fix"], result.summary
    return result


def error_on(feed, path="fixed.onnx"):
    right, got = (onnxruntime.InferenceSession(name).run(None, feed)[0] for name in ("original.onnx", path))
    return np.abs(right - got).max() / np.abs(right).max()


def quantize(model, **options):
    onnx.save(model, "original.onnx")
    logging.disable(logging.WARNING)
    quantization.quantize_dynamic("original.onnx", "model.onnx", weight_type=quantization.QuantType.QUInt8, **options)
    logging.disable(logging.NOTSET)


def with_a_huge_feature(product):
    gain = np.where(np.arange(64) == 9, 500, 1).astype(np.float32)
    text = f"g (float[N,64] x) => (float[N,64] y) {{ a = MatMul (x, u) s = Mul (a, gain) [hard] m = {product} y = Tanh (m) }}"
    return parse(text, u=noise(64, 64) / 8, gain=gain, w=noise(64, 64, seed=1) / 8 / gain[:, None], bias=noise(64))


def test_a_restored_weight_stays_in_8_bits_and_some_samples_stay_unseen():
    quantize(with_a_huge_feature("MatMul (s, w)"))
    result = fixed(None, None, [noise(8, 64, seed=seed) for seed in range(8)], metric="max:0.1")
    fix = result.findings["fix"]
    assert fix["bytes"] < 1.2 * fix["bytes_before"] and "2 of which the search never saw" in result.summary
    assert error_on({"x": noise(64, 64, seed=99)}) < 0.1


def test_two_samples_give_a_model_that_holds_on_other_inputs():
    """Its error differs much from one input to the next."""
    weights = {f"w{layer}": noise(32, 32, seed=layer) * 0.23 for layer in range(16)}
    for layer, weight in enumerate(weights.values()):
        weight[layer, 2 * layer] *= 25
    layers = " ".join(f"m{at} = MatMul (x{at}, w{at}) x{at + 1} = Tanh (m{at})" for at in range(16))
    quantize(parse(f"g (float[16,32] x0) => (float[16,32] x16) {{ {layers} }}", **weights))
    fixed(None, None, [noise(16, 32, seed=seed) for seed in (20, 21)], metric="max:0.15")
    assert sum(error_on({"x0": noise(16, 32, seed=seed)}) > 0.15 for seed in range(100, 132)) <= 3


def test_the_dynamic_quantizer_takes_the_list_for_a_gemm():
    model = with_a_huge_feature("Gemm (s, w, bias)")
    quantize(model)
    listed = fixed(None, None, noise(8, 64), metric="max:0.1").findings["conversion"]["original_nodes"]
    quantize(model, nodes_to_exclude=listed)
    assert error_on({"x": noise(8, 64)}, "model.onnx") < 0.1


def test_a_tied_weight_is_not_copied():
    text = "g (int64[3] ids) => (float[3,99] y) {{ e = Gather (table, ids) t = Transpose (table) y = {} }}"
    models = (parse(text.format(head), table=noise(99, 32)) for head in ("MatMul (e, t)", "Gemm <alpha = 2.0> (e, t)"))
    fix = fixed(*models, np.arange(3)).findings["fix"]
    assert fix["bytes"] < 1.2 * fix["bytes_before"]


@pytest.mark.parametrize(
    ("plain", "broken"),
    [
        ("k = Cast <to = 1> (keep) b = Mul (a, k)", "k = Cast <to = 1> (keep) [bad] b = Mul (a, k)"),
        ("b = Resize (a, , ones)", "[bad] b = Resize (a, , half_ones)"),
        ("b = Reshape (a, same)", "[bad] b = Reshape (a, other)"),
    ],
)
def test_a_model_that_does_not_load_or_run_is_repaired_at_one_node(plain, broken):
    ends = "g (float[N,4] x, int64[4] keep) => (float[N,4] y)"
    constants = {"ones": np.ones(2, np.float32), "half_ones": np.ones(2, np.float16), "same": [-1, 4], "other": [5, 4]}
    original = parse(f"{ends} {{ a = Sin (x) {plain} y = Exp (b) }}", **constants)
    body = f"h = Cast <to = 10> (x) a = Sin (h) {broken} e = Exp (b) y = Cast <to = 1> (e)"
    feed = {"x": noise(2, 4), "keep": np.arange(4) % 2}
    found = fixed(original, parse(f"{ends} {{ {body} }}", **constants), feed).findings
    assert found["nodes"] == ["bad"] and [cause["verdict"] for cause in found["causes"]] == ["conversion"]
    assert error_on(feed) < 0.01


def test_a_state_that_starts_at_zero():
    ends, w = "g (float[2,4] x, float[2,4] h) => (float[2,4] y)", noise(4, 4)
    original = parse(ends + " { p = MatMul (x, w) s = Add (p, h) y = Sin (s) }", w=w)
    fixed(original, parse(ends + " { f = Gemm (x, w, h) y = Cos (f) }", w=w), {"x": noise(2, 4), "h": np.zeros((2, 4))})
    assert error_on({"x": noise(2, 4), "h": noise(2, 4, seed=1)}) < 1e-5


def test_a_batch_that_the_conversion_has_opened():
    text = "g (float[{0},2,3] x) => (float[{0},6] y) {{ {1} = {2} (x) y = Reshape ({1}, flat) }}"
    fixed(
        parse(text.format(1, "a", "Sin"), flat=[1, 6]),
        parse(text.format("N", "b", "Cos"), flat=[-1, 6]),
        noise(1, 2, 3),
    )
    (result,) = onnxruntime.InferenceSession("fixed.onnx").run(None, {"x": noise(5, 2, 3)})
    np.testing.assert_allclose(result, np.sin(noise(5, 2, 3)).reshape(5, 6), atol=1e-6)


def test_a_function_whose_body_was_changed():
    text = """g (float[4] x) => (float[4] y) {{ n = Neg (x) [call] y = own.Step (n) }}
        <domain: "own", opset_import: ["" : 17]> Step (a) => (b) {{ b = {} (a) }}"""
    models = (parse(text.format(operator), domains={"own": 1}) for operator in ("Sin", "Cos"))
    assert fixed(*models, noise(4)).findings["nodes"] == ["call"]


@pytest.mark.parametrize("fed", [{}, {"heat": np.float32([3])}])
def test_an_input_with_a_default_can_still_be_given(fed):
    text = "g (float[4] x, float[1] heat) => (float[4] y) {{ y = {} (x, heat) }}"
    fixed(*(parse(text.format(operator), heat=np.float32([2])) for operator in ("Div", "Mul")), {"x": noise(4), **fed})
    assert error_on({"x": noise(4), "heat": np.float32([7])}) < 1e-6


def test_outputs_that_were_renamed_and_reordered():
    text = "g (float[8] x) => (float[8] {}, float[8] {}) {{ {} = Sin (x) {} = Exp (x) }}"
    original, model = parse(text.format(*"abab")), parse(text.format(*"pqqp"))
    result = reducer.compare(model, original=original, target="cpu")
    assert result.exit_code == 0 and "p with b" in result.summary


def test_what_the_original_had_already_loosens_no_limit():
    text = "g (float[4] x) => (float[4] y) { w = DequantizeLinear (codes, step) m = Mul (x, w) [gain] y = Mul (m, k) }"
    models = (parse(text, codes=np.int8([9, -7, 5, 3]), step=np.float32(0.1), k=np.float32(k)) for k in (1, 1.05))
    assert fixed(*models, noise(4)).findings["nodes"] == ["gain"]
