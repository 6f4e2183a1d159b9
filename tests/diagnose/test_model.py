"""The verdict `model`: a model that is itself at fault is repaired, and one that is not is never blamed."""

import numpy as np
import onnx
import onnxruntime
import pytest

import reducer
from reducer.model import versions
from tests import support
from tests.support import noise, parse, standin


def run(path, x):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x})[0]


def repair(model, x, **flags):
    result = reducer.reduce(**support.write(model, {"x": x}), **{"target": "cpu", "fix": "fixed.onnx"} | flags)
    return result, (result.exit_code, result.verdict, result.findings["nodes"])


def assert_rows_are_as_alone(shape, axis=0):
    onnx.checker.check_model("fixed.onnx", full_check=True)
    for count in (1, 2, 5):
        x = noise(count, *shape)
        alone = np.concatenate([run("model.onnx", row[None]) for row in x], axis)
        np.testing.assert_allclose(run("fixed.onnx", x), alone, atol=1e-5)


FROZEN = {
    "a constant shape": ("[place] y = Reshape (x, a)", {"a": [1, 3, 2, 4]}),
    "heads joined with the batch": (
        "[place] h = Reshape (x, a) s = Softmax <axis = 1> (h) y = Reshape (s, b)",
        {"a": [2, 3, 4], "b": [-1, 6, 4]},
    ),
    "rows that mix": (
        "[place] h = Reshape (x, a) s = Softmax <axis = 1> (h) y = Reshape (s, b)",
        {"a": [1, -1, 2], "b": [-1, 6, 4]},
    ),
    "a computed shape": (
        "size = Shape <start = 1> (x) shape = Concat <axis = 0> (a, size) [place] y = Reshape (x, shape)",
        {"a": [1]},
    ),
    "a class token": ("[place] y = Concat <axis = 1> (a, x)", {"a": noise(1, 1, 4)}),
    "a Resize": ('[place] r = Resize (x, "", "", a) y = Add (x, r)', {"a": [1, 6, 4]}),
}


@pytest.mark.parametrize("name", FROZEN)
def test_a_frozen_batch_is_opened(name):
    nodes, weights = FROZEN[name]
    rank = 4 if name == "a constant shape" else 3
    model = parse(f"g (float[N,6,4] x) => (float[{','.join('?' * rank)}] y) {{ {nodes} }}", **weights)
    result, found = repair(model, noise(3, 6, 4))
    assert found == (1, "model", ["place"]), result.summary
    assert "issues" not in result.summary and not support.files("repro.*")
    assert_rows_are_as_alone((6, 4))


def test_the_first_state_of_a_recurrent_layer_follows_the_batch():
    nodes = 't = Transpose <perm = [1,0,2]> (x) [place] all, y = GRU <hidden_size = 2> (t, w, r, "", "", h)'
    weights = {"w": noise(1, 6, 4), "r": noise(1, 6, 2), "h": noise(1, 1, 2)}
    _, found = repair(parse(f"g (float[N,6,4] x) => (float[1,1,2] y) {{ {nodes} }}", **weights), noise(3, 6, 4))
    assert found == (1, "model", ["place"])
    assert_rows_are_as_alone((6, 4), axis=1)


def test_a_frozen_length_is_opened():
    model = parse("g (float[1,T,4] x) => (float[1,T,2,2] y) { [place] y = Reshape (x, a) }", a=[1, 7, 2, 2])
    assert repair(model, noise(1, 5, 4))[1] == (1, "model", ["place"])
    assert run("fixed.onnx", noise(1, 9, 4)).shape == (1, 9, 2, 2)


def attention(batch, length):
    nodes = """t = Transpose <perm = [1,0,2]> (x) [place] h = Reshape (t, heads) u = Transpose <perm = [1,0,2]> (h)
        q = Reshape (u, apart) s = Softmax <axis = 2> (q) v = Transpose <perm = [2,0,1,3]> (s)
        rows = Reshape (v, flat) n = Neg (rows) y = Reshape (n, back)"""
    shapes = {"heads": [length, batch * 2, 4], "apart": [batch, 2, length, 4]}
    shapes |= {"flat": [length * batch, 8], "back": [length, batch, 8]}
    return parse(f"g (float[N,T,8] x) => (float[?,?,8] y) {{ {nodes} }}", **shapes), (batch, length, 8)


def upscaler(height, width):
    nodes = """p = MaxPool <kernel_shape = [2,2], strides = [2,2]> (x) [place] f = Reshape (p, flat) s = Softmax (f)
        g = Reshape (s, back) r = Resize (g, "", "", sizes) y = Add (x, r)"""
    shapes = {"flat": [1, 3, height * width // 4], "back": [1, 3, height // 2, width // 2]}
    model = parse(f"g (float[1,3,H,W] x) => (float[1,3,H,W] y) {{ {nodes} }}", sizes=[1, 3, height, width], **shapes)
    return model, (1, 3, height, width)


@pytest.mark.parametrize(
    ("export", "exported", "fed"),
    [
        (attention, (4, 4), (4, 11)),
        (attention, (2, 4), (4, 8)),
        (attention, (1, 6), (3, 5)),
        (upscaler, (12, 12), (20, 20)),
        (upscaler, (12, 14), (20, 18)),
    ],
)
def test_a_repair_equals_a_new_export_at_a_size_that_was_never_fed(export, exported, fed):
    assert repair(export(*exported)[0], noise(*export(*fed)[1]))[1][:2] == (1, "model")
    right, shape = export(6, 10)
    np.testing.assert_allclose(
        run("fixed.onnx", noise(*shape)), run(right.SerializeToString(), noise(*shape)), atol=1e-6
    )


def test_an_axis_that_a_reshape_splits_is_not_guessed():
    model = parse("g (float[T] x) => (float[?,?] y) { y = Reshape (x, a) }", a=[3, 4])
    result, (_, verdict, _) = repair(model, noise(24))
    assert verdict == "fails_on_both" and "Check your model and inputs" in result.summary


def test_an_assignment_to_a_slice_follows_the_batch():
    nodes = "[place] r = Reshape (x, a) s = Gather <axis = 1> (r, first) n = Neg (s) y = ScatterND (r, where, n)"
    model = parse(f"g (float[N,6,4] x) => (float[N,3,8] y) {{ {nodes} }}", a=[1, 3, 8], first=[0], where=[[[0, 0]]])
    assert repair(model, noise(3, 6, 4))[1][:2] == (1, "model")
    assert_rows_are_as_alone((6, 4))


@pytest.mark.parametrize("node", ["Reshape <allowzero = 0> (s, shape)", "Unsqueeze (s, axes)"])
def test_a_model_that_only_states_an_earlier_opset_keeps_the_meaning_of_its_nodes(node):
    text = f"g (float[2,3,4] x) => (float[1,2,3,4] y) {{ s = Softmax <axis = 1> (x) [place] y = {node} }}"
    stamped, right = (parse(text, opset, shape=[1, 2, 3, 4], axes=[0]) for opset in (11, 17))
    assert repair(stamped, noise(2, 3, 4))[1] == (1, "model", ["place"])
    np.testing.assert_allclose(run("fixed.onnx", noise(2, 3, 4)), run(right.SerializeToString(), noise(2, 3, 4)))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Softmax <axis = 0> (x)",
        "h = Reshape (x, a) s = Softmax <axis = 1> (h) y = Reshape (s, b)",  # the candidates are one sequence
    ],
)
def test_rows_that_rightly_depend_on_each_other_are_not_blamed(nodes):
    model = parse(f"g (float[N,4] x) => (float[N,4] y) {{ {nodes} }}", a=[1, -1, 4], b=[-1, 4])
    result, found = repair(model, noise(3, 4))
    assert found == (1, "agree", []) and result.findings["fix"] is None


def test_stale_shapes_that_an_optimizer_believes_are_the_models_fault():
    text = "g (float[N,4] x) => (float[?,4] y) <float[1,4] t> { [place] t = Tanh (x) s = Shape (t) y = ConstantOfShape (s) }"
    assert repair(parse(text), noise(3, 4))[1] == (1, "model", ["place"])
    assert run("fixed.onnx", noise(5, 4)).shape == (5, 4)


@pytest.mark.parametrize(
    ("node", "opset", "said"),
    [
        ("Neg <speed = 3> (x)", 17, "no opset has the attribute 'speed'"),
        ("Reshape <allowzero = 1> (negated, shape)", 12, "needs opset 14"),
        ("ReduceSum <axes = [0]> (negated)", 17, "is an operand"),
    ],
)
def test_an_attribute_that_does_not_fit_keeps_its_meaning(node, opset, said):
    text = f"g (float[1,4] x) => (float[1,4] y) {{ negated = Neg (x) [place] y = {node} }}"
    result, found = repair(parse(text, opset, shape=[1, 4]), noise(1, 4))
    assert found == (1, "model", ["place"]) and said in result.summary
    assert np.array_equal(run("fixed.onnx", noise(1, 4)), -noise(1, 4))


def test_a_model_that_is_too_new_for_a_release_is_converted_for_it():
    model = parse("g (float[N,4] x) => (float[N,4] y) { [place] g = Gelu (x) y = Softmax (g) }", 21, 10)
    result, found = repair(model, noise(3, 4), target="cpu,ort=1.16.3")
    assert found == (1, "model", ["place"]) and result.findings["fix"]["right"]
    fixed = onnx.load("fixed.onnx")
    assert (fixed.ir_version, versions.opset_of(fixed)) == (9, 19)
    np.testing.assert_allclose(run("fixed.onnx", noise(2, 4)), run("model.onnx", noise(2, 4)), atol=1e-6)


def test_only_the_operator_without_a_kernel_gets_another_type():
    text = "g (double[1,1,4] x) => (double[1,1,4] y) { [place] c = Conv (x, w) far = Add (c, big) y = Sub (far, big) }"
    assert repair(parse(text, w=np.full((1, 1, 1), 2.0), big=1e9), np.ones((1, 1, 4)))[1] == (1, "model", ["place"])
    assert run("fixed.onnx", np.ones((1, 1, 4))).tolist() == [[[2.0] * 4]]


def test_a_bug_behind_a_flaw_is_found_too_and_one_file_cures_both():
    model = parse("g (float[N,6] x) => (float[N,6] y) { r = Reshape (x, a) y = Softsign (r) }", 18, a=[1, 6])
    result, _ = repair(model, noise(3, 6), target=standin())
    assert [cause["verdict"] for cause in result.findings["causes"]] == ["bug", "model"]
    assert result.findings["fix"]["right"]
    assert_rows_are_as_alone((6,))


def test_where_no_repair_works_the_model_fails_on_both():
    model = parse("g (float[N,4] x) => (float[N,4] y) { y = Add (x, w) }", w=noise(2, 4))
    result, (_, verdict, _) = repair(model, noise(3, 4))
    assert verdict == "fails_on_both" and result.findings["fix"] is None


def test_a_value_that_a_converter_has_lost_is_computed_as_in_the_original():
    ports = "g (float[4] x) => (float[4] y)"
    onnx.save(parse(ports + "{ a = Mul (x, w) y = Neg (a) }", w=noise(4)), "original.onnx")
    _, found = repair(parse(ports + "{ [place] y = Neg (a) }"), noise(4), original="original.onnx")
    assert found == (1, "conversion", ["place"])
    assert np.array_equal(run("fixed.onnx", noise(4)), run("original.onnx", noise(4)))


def test_a_batch_that_comes_out_as_one_row_is_opened():
    nodes = "[place] r = Reshape (x, a) y = ReduceMax <axes = [2], keepdims = 0> (r)"
    model = parse(f"g (float[N,6,4] x) => (float[N,6] y) {{ {nodes} }}", a=[1, 6, -1])
    assert repair(model, noise(3, 6, 4))[1] == (1, "model", ["place"])
    assert_rows_are_as_alone((6, 4))


def test_a_mean_with_a_frozen_divisor_stays_a_mean():
    nodes = "[place] r = Reshape (x, a) s = ReduceSum (r, axes) y = Div (s, count)"
    model = parse(
        f"g (float[1,T,4] x) => (float[1,1,2,2] y) {{ {nodes} }}", a=[1, 7, 2, 2], axes=[1], count=np.float32(7)
    )
    assert repair(model, noise(1, 5, 4))[1][:2] == (1, "model")
    np.testing.assert_allclose(run("fixed.onnx", noise(1, 9, 4)).ravel(), noise(1, 9, 4).mean(1).ravel(), atol=1e-6)


def test_several_operators_without_a_kernel_are_repaired():
    text = "g (double[1,1,4] x) => (double[1,1,4] y) { a = Atan (x) y = Conv (a, w) }"
    result, found = repair(parse(text, w=np.full((1, 1, 1), 2.0)), np.ones((1, 1, 4)))
    assert found[:2] == (1, "model") and "2 nodes computed in float" in result.summary
    np.testing.assert_allclose(run("fixed.onnx", np.ones((1, 1, 4))), np.pi / 2, atol=1e-6)


def test_a_later_operator_that_reads_a_weight_is_replaced_by_its_definition():
    model = parse("g (float[N,4] x) => (float[N,4] y) { y = RMSNormalization (x, w) }", 23, 10, w=noise(4))
    earlier = versions.convert(model, 20)
    assert versions.opset_of(earlier) == 20
    x = noise(2, 4)
    np.testing.assert_allclose(run(earlier.SerializeToString(), x), run(model.SerializeToString(), x), atol=1e-6)


def test_a_width_that_was_fed_as_in_the_export_is_opened_too():
    model = parse("g (float[1,4,H,W] x) => (float[?,2,2,H,W] y) { y = Reshape (x, a) }", a=[-1, 2, 2, 6, 5])
    assert repair(model, noise(1, 4, 11, 5))[1][:2] == (1, "model")
    assert run("fixed.onnx", noise(1, 4, 3, 7)).shape == (1, 2, 2, 3, 7)
