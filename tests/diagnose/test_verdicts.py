"""Healthy models are exit 1, with the cause and the cure. Every test here runs the real runtime."""

import ml_dtypes
import numpy as np
import pytest

import reducer
from corpus import bugs
from tests import support
from tests.support import SOFTSIGN, assert_clean_repro, hidden, noise, parse, standin

# The optimizer folds the Mul into the Conv's weights, which rounds differently.
FOLDED = "c = Conv (x, w) m = Mul (c, k)"
IMAGE = "float[1,8,24,24]"


def folded(rest, output=IMAGE, **weights):
    model = parse(
        f"g ({IMAGE} x) => ({output} y) {{ {FOLDED} {rest} }}", w=noise(8, 8, 1, 1), k=np.float32(0.7319), **weights
    )
    return support.write(model, {"x": noise(1, 8, 24, 24, seed=1)})


def assert_dismissed(result, verdict):
    assert (result.exit_code, result.verdict) == (1, verdict), result.summary
    assert support.files() == ["private-repro.html"]


def test_the_sides_agree_and_the_user_learns_what_was_not_tried(monkeypatch):
    monkeypatch.setenv("ORT_SOMETHING", "1")
    result = reducer.reduce(**{**folded("y = Relu (m)"), "inputs": []}, target="cpu")
    assert_dismissed(result, "agree")
    for phrase in (
        "inputs were generated",
        "the tolerance is 0.1%",
        "your real inputs",
        "I/O binding",
        "ORT_SOMETHING=1",
    ):
        assert phrase in result.summary


def test_a_flipped_threshold_names_its_node():
    result = reducer.reduce(
        **folded("big = Mul (m, n) [snap] f = Floor (big) y = Sin (f)", n=np.float32(30000)), target="cpu"
    )
    assert_dismissed(result, "flip")
    assert result.findings["nodes"] == ["snap"]


def test_cancellation_names_its_node():
    rest = "again = Conv (x2, w) sum = Mul (k2, again) [cancel] y = Sub (m, sum)"
    model = parse(
        f"g ({IMAGE} x, {IMAGE} x2, float k2) => ({IMAGE} y) {{ {FOLDED} {rest} }}",
        w=noise(8, 8, 1, 1),
        k=np.float32(0.7319),
    )
    image = noise(1, 8, 24, 24, seed=1)
    result = reducer.reduce(**support.write(model, {"x": image, "x2": image, "k2": np.float32(0.7319)}), target="cpu")
    assert_dismissed(result, "amplified")
    assert result.findings["nodes"] == ["cancel"]


def test_a_real_bug_behind_an_amplifier_still_reduces():
    rest = "big = Mul (m, n) f = Sin (big) s = Softsign (x) y = Add (f, s)"
    result = reducer.reduce(**folded(rest, n=np.float32(3e6)), target=standin())
    assert_clean_repro(result, ["Softsign"])


@pytest.mark.parametrize(("gain", "verdict"), [(1.0008, "agree"), (1.0015, "bug")])
def test_a_fault_on_either_side_of_the_bar(gain, verdict):
    assert reducer.reduce(**support.write(SOFTSIGN), target=standin(gain=gain)).verdict == verdict


def test_random_operators_are_no_failure_and_hide_none():
    part = parse("part (float[4,6] x) => (float[4,6] y) { r = RandomNormalLike (x) s = Softsign (r) y = Add (x, s) }")
    assert_dismissed(reducer.reduce(**hidden(part), target="cpu"), "agree")
    assert_clean_repro(reducer.reduce(**hidden(part), target=standin()), ["Softsign"])


def assert_rounding_is_dismissed(given, rounding_op, gain):
    """Some processors give the same bits at every optimization level, so one operator is made to round differently."""
    assert reducer.reduce(**given, target="cpu").exit_code == 1
    result = reducer.reduce(**given, target=standin(op=rounding_op, gain=gain))
    assert (result.exit_code, result.verdict) == (1, "flip"), result.summary


def quantized_layers(count=12):
    layer = "q{n}, s{n}, z{n} = DynamicQuantizeLinear (v{m}) i{n} = MatMulInteger (q{n}, w, z{n}) f{n} = Cast <to = 1> (i{n}) k{n} = Mul (s{n}, scale) g{n} = Mul (f{n}, k{n}) v{n} = LayerNormalization (g{n}, gamma)"
    body = " ".join(layer.format(n=n + 1, m=n) for n in range(count))
    weights = {"w": (noise(64, 64) * 20).astype(np.int8), "scale": np.float32(0.0113), "gamma": noise(64, seed=2)}
    return f"g (float[4096,64] x) => (float[4096,64] y) {{ v0 = Identity (x) {body} y = Softsign (v{count}) }}", weights


def test_an_int8_model_is_healthy_and_a_bug_in_it_still_reduces():
    text, weights = quantized_layers()
    given = support.write(parse(text, **weights), {"x": noise(4096, 64, seed=3)})
    assert_rounding_is_dismissed(given, "LayerNormalization", 1 + 2**-22)
    assert_clean_repro(reducer.reduce(**given, target=standin()), ["Softsign"])


@pytest.mark.parametrize("activations", ["QInt8", "QUInt8"])
def test_a_statically_quantized_model_is_healthy_and_a_bug_in_it_still_reduces(activations):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        left = iter([{"x": noise(1, 8, 24, 24, seed=1)}])

        def get_next(self):
            return next(self.left, None)

    layers = " ".join(f"c{n} = Conv (v{n}, w{n}, b{n}) t{n} = Tanh (c{n}) v{n + 1} = Add (t{n}, one)" for n in range(8))
    weights = {f"w{n}": noise(8, 8, 1, 1, seed=n) / 2 for n in range(8)} | {f"b{n}": noise(8, seed=n) for n in range(8)}
    model = parse(
        f"g ({IMAGE} x) => ({IMAGE} y) {{ v0 = Relu (x) {layers} y = Softsign (v8) }}", one=np.float32(1), **weights
    )
    given = support.write(model, {"x": noise(1, 8, 24, 24, seed=1)})
    quantization.quantize_static(  # with the full range, a processor without VNNI saturates, which is no rounding
        "model.onnx", "model.onnx", Samples(), activation_type=quantization.QuantType[activations], reduce_range=True
    )
    assert_rounding_is_dismissed(given, "Conv", 1.0005)  # a tenth of a step at most, as in a fused integer kernel
    assert_clean_repro(reducer.reduce(**given, target=standin()), ["Softsign"])


def test_activations_that_the_runtime_rounds_to_8_bits_are_no_bug():
    layer = "d{n} = DequantizeLinear <axis = 0, block_size = 32> (w, s) m{n} = MatMul (v{m}, d{n}) v{n} = Sin (m{n})"
    body = " ".join(layer.format(n=n + 1, m=n) for n in range(3))
    weights = {"w": (noise(64, 64) * 3).clip(-8, 7).astype(ml_dtypes.int4), "s": np.full((2, 64), 0.11, np.float32)}
    model = parse(f"g (float[8,64] v0) => (float[8,64] v3) {{ {body} }}", 21, 10, **weights)
    assert reducer.reduce(**support.write(model), target="cpu").exit_code == 1


def test_float16_rounding():
    half = IMAGE.replace("float", "float16")
    model = parse(
        f"g ({half} x) => ({half} y) {{ {FOLDED} y = Relu (m) }}",
        w=noise(8, 8, 1, 1).astype(np.float16),
        k=np.float16(0.7319),
    )
    result = reducer.reduce(**support.write(model), target="cpu")
    assert_dismissed(result, "fp16_rounding")
    assert "Against a float32 run" in result.summary


@support.needs_openvino
@pytest.mark.processes
def test_float16_overflow_names_the_nodes_to_keep_in_float32():
    """The CPU computes the whole chain in float32. OpenVINO stores the square as float16."""
    text = "g (float16[4,6] x) => (float16[4,6] y) { [square] s = Mul (x, x) t = Transpose (s) u = Transpose (t) y = Sqrt (u) }"
    given = support.write(parse(text), {"x": (noise(4, 6) * 50 + 400).astype(np.float16)})
    result = reducer.reduce(**given, target="openvino")
    assert_dismissed(result, "fp16_overflow")
    assert "Keep these nodes in float32: square" in result.summary


def test_jitter():
    assert_dismissed(reducer.reduce(**hidden(SOFTSIGN), target=standin(effect="jitter")), "jitter")


def test_the_users_own_bar_is_what_gets_reduced():
    result = reducer.reduce(**folded("y = Relu (m)"), target="cpu", atol=1e-7)
    assert result.verdict == "beyond_tolerance"
    assert result.exit_code == 0
    assert "Conv" in support.operators()
    assert support.run_script("repro.py") == (1, "REPRODUCED")


def test_a_third_opinion_can_blame_the_reference():
    bug = bugs.load("transposed_times_vector")
    result = reducer.reduce(**hidden(bug.model), reference=bugs.target_with_bug(bug), target="cpu,opt=none")
    assert_clean_repro(result, bug.repro)
    assert result.findings["third_opinion"] == "target"


def test_twins_and_other_places():
    part = parse(
        'part (float[1,1,4,6] x) => (float[1,1,8,12] y) { y = Resize <mode = "cubic"> (x, "", s) }',
        18,
        s=np.float32([1, 1, 2, 2]),
    )
    when = "any(a.s == b'cubic' for a in session.nodes[0].attribute) and x[0].dtype == np.float32"
    result = reducer.reduce(**hidden(part, part), target=standin(op="Resize", when=when))
    assert_clean_repro(result, ["Resize"])
    twins = {twin["change"]: twin["passes"] for twin in result.findings["twins"]}
    assert twins["with mode=linear on Resize"]
    assert not twins["with antialias=1 on Resize"]
    assert len(result.findings["same_pattern"]) == 1
    assert result.findings["same_pattern"] != result.findings["nodes"]


def test_the_lines_to_paste_work():
    import onnxruntime

    if not bugs.is_live("transposed_times_vector"):
        pytest.skip("the lines run in this process, whose release has the fix")
    lines = reducer.reduce(**support.real_bug()).findings["workaround"]["python"]
    options, feed = onnxruntime.SessionOptions(), dict(np.load("inputs.npz"))
    scope = {
        "onnxruntime": onnxruntime,
        "model": "model.onnx",
        "options": options,
        "providers": ["CPUExecutionProvider"],
    }
    cured = eval(lines[-1], scope).run(None, feed)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    right = onnxruntime.InferenceSession("model.onnx", options, scope["providers"]).run(None, feed)
    np.testing.assert_allclose(cured, right, atol=1e-3)


def test_the_step_that_flips_is_named_and_not_the_last_one():
    # The faint error arises far before the step, so no subgraph holds both.
    chain = " ".join(f"a{at + 1} = Neg (a{at})" for at in range(40))
    text = f"""g (float[64] x) => (float[64] y) {{ a0 = Softsign (x) {chain} [flips] g = Greater (a40, limit)
        w = Where (g, x, limit) z = Sin (x) [calm] r = Floor (z) y = Add (w, r) }}"""
    x = noise(64)
    x[5] = 1
    given = support.write(parse(text, limit=np.float32(0.5)), {"x": x})
    result = reducer.reduce(**given, target=standin(gain=1 + 3e-7))
    assert (result.verdict, result.findings["nodes"]) == ("flip", ["flips"]), result.summary


def test_a_step_inside_a_body_is_a_flip_too():
    text = """g (float[64] x, bool c) => (int64[1,?] y) { s = Softsign (x) t = Sub (s, limit)
        y = If (c) <then_branch = a () => (int64[1,?] u) { r = Relu (t) u = NonZero (r) }, else_branch = b () => (int64[1,?] v) { v = NonZero (t) }> }"""
    x = noise(64)
    x[5] = 1
    given = support.write(parse(text, limit=np.float32(0.5)), {"x": x, "c": np.array(True)})
    result = reducer.reduce(**given, target=standin(gain=1 + 3e-7))
    assert (result.verdict, result.findings["target_sessions"] <= 5) == ("flip", True), result.summary
