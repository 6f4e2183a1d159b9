"""Models of every build reduce: bodies, functions, sequences, narrow types, external data."""

import os
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import reducer
from corpus import bugs, network
from tests import support
from tests.support import assert_clean_repro, hidden, noise, parse, standin

IN_IF = """part (float[4,6] x) => (float[4,6] y) <float bar = {-1000}> {
    total = ReduceSum <keepdims = 0> (x)
    go = Greater (total, bar)
    y = If (go) <then_branch = a () => (float[4,6] p) { e = Exp (x) s = Softsign (e) p = Neg (s) },
                 else_branch = b () => (float[4,6] q) { r = Abs (x) q = Sqrt (r) }>
}"""
IN_LOOP = """part (float[4,6] x) => (float[4,6] y) <int64 trips = {3}, bool go = {1}> {
    y = Loop (trips, go, x) <body = b (int64 i, bool c, float[4,6] state) => (bool more, float[4,6] next) {
        more = Identity (c) e = Add (state, x) s = Softsign (e) next = Cos (s) }>
}"""
IN_SCAN = """part (float[6] start, float[4,6] x) => (float[6] y, float[4,6] all) {
    y, all = Scan <num_scan_inputs = 1, body = b (float[6] state, float[6] row) => (float[6] next, float[6] seen) {
        e = Add (state, row) next = Softsign (e) seen = Neg (e) }> (start, x)
}"""
IN_FUNCTION = """part (float[4,6] x) => (float[4,6] y) { y = acme_nightjar.SecretSquash <secret_slope = 0.2137> (x) }
<domain: "acme_nightjar", opset_import: ["" : 17]>
SecretSquash <secret_slope> (given) => (made) {
    shift = Constant <value = float[1] {0.61803}> ()
    moved = Add (given, shift)
    bent = LeakyRelu <alpha: float = @secret_slope> (moved)
    made = Softsign (bent)
}"""
CONTAINERS = {"If": IN_IF, "Loop": IN_LOOP, "Scan": IN_SCAN, "function": IN_FUNCTION}


def container(name):
    return parse(CONTAINERS[name], domains={network.SECRET: 1} if name == "function" else {})


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_fault_is_lifted_out_of_its_container(name):
    assert_clean_repro(reducer.reduce(**hidden(container(name)), target=standin()), ["Softsign"])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("If", ["If", "Softsign"]),
        ("Loop", ["Loop", "Softsign"]),
        ("Scan", ["Scan", "Softsign"]),
        ("function", ["f0", "Softsign"]),
    ],
)
def test_a_container_that_the_fault_needs_stays_and_is_emptied(name, expected):
    assert_clean_repro(reducer.reduce(**hidden(container(name)), target=standin(when="not in_main")), expected)
    assert b"Secret" not in Path("repro.onnx").read_bytes()


def test_a_real_error_is_the_same_one_outside_its_body():
    part = parse("""part (float[4,6] x, float[4,6] u) => (float[4,6] y) <float bar = {-1000}> {
        total = ReduceSum <keepdims = 0> (x)
        go = Greater (total, bar)
        y = If (go) <then_branch = a () => (float[4,6] p) <float one = {1}> { k = Identity (x) r = Div (one, u) p = Mul (k, r) },
                     else_branch = b () => (float[4,6] q) { q = Abs (x) }>
    }""")
    target = bugs.target_with_bug(bugs.load("reciprocal_times_identity"))
    assert_clean_repro(reducer.reduce(**hidden(part), target=target), ["Identity", "Div", "Mul"])


def test_one_of_several_outputs_and_a_sequence():
    part = parse("""part (float[4,6] x) => (float[2,6] y) <int64 first = {0}, int64 two = {2}> {
        a, b = Split (x)
        both = SequenceConstruct (a, b)
        one = SequenceAt (both, first)
        y = Add (one, b)
    }""")
    result = reducer.reduce(**hidden(part), target=standin(op="SequenceAt"))
    assert_clean_repro(result, ["SequenceConstruct", "SequenceAt"])


def test_a_contrib_operator_keeps_its_name_and_attributes():
    part = parse(
        "part (float[4,6] x) => (float[6,6] y) { y = com.microsoft.FusedMatMul <transA = 1, alpha = 0.3719> (x, w) }",
        domains={"com.microsoft": 1},
        w=noise(4, 6),
    )
    target = standin(op="FusedMatMul", when="any(a.name == 'transA' for a in session.nodes[0].attribute)")
    assert_clean_repro(reducer.reduce(**hidden(part), target=target), ["FusedMatMul"])
    assert [attribute.name for attribute in onnx.load("repro.onnx").graph.node[0].attribute] == ["transA"]


def test_a_fault_that_needs_a_constant_where_the_model_computes_one():
    part = parse("part (float[4,6] x) => (float[4,6] y) { n = Neg (w) y = Pow (n, x) }", w=-np.abs(noise(4, 6)))
    when = "session.nodes[0].input[0] not in [i.name for i in session.model.graph.input]"
    assert_clean_repro(reducer.reduce(**hidden(part), target=standin(op="Pow", when=when)), ["Pow"])


def test_a_fault_that_needs_open_shapes_keeps_them_under_neutral_names():
    when = "any(not isinstance(d, int) for i in session.get_inputs() for d in i.shape)"
    result = reducer.reduce(**hidden(blocks=8), target=standin(op="Tanh", when=when))
    assert_clean_repro(result, ["Tanh"])
    assert onnx.load("repro.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_param == "d0"


def test_a_real_bug_in_a_float16_model():
    part = parse(
        """part (float[6,5] x) => (float[5] y) { h = Cast <to = 10> (x) s = Softsign (h) y2 = Cast <to = 1> (s)
        y = ReduceSum <keepdims = 0> (y2, axes) }""",
        axes=[0],
    )
    assert_clean_repro(reducer.reduce(**hidden(part), target=standin()), ["Softsign"])
    assert support.arrays()[0].dtype == np.float16


@pytest.mark.parametrize("element_type", [TensorProto.INT4, TensorProto.FLOAT8E5M2])
def test_inputs_of_a_type_that_numpy_lacks(element_type):
    text = f"""part (float[4,6] x) => (float[4,6] y) <float s = {{0.1173}}> {{
        q = QuantizeLinear <output_dtype = {element_type}> (x, s) y = DequantizeLinear (q, s) }}"""
    given = support.write(parse(text, opset=21, ir_version=10), {"x": noise(4, 6)})
    result = reducer.reduce(**given, target=standin(op="DequantizeLinear") + ",opt=none")
    assert_clean_repro(result, ["DequantizeLinear"])
    assert onnx.load("repro.onnx").graph.input[0].type.tensor_type.elem_type == element_type


@pytest.mark.parametrize("linked", [False, pytest.param(True, marks=support.posix_only)])
def test_external_data_also_behind_links(linked):
    given = support.real_bug(width=64)
    Path("store").mkdir()
    onnx.save(
        onnx.load("model.onnx"), "store/model.onnx", save_as_external_data=True, location="w.bin", size_threshold=0
    )
    if linked:
        Path("view").mkdir()
        for name in ("model.onnx", "w.bin"):
            os.rename(f"store/{name}", f"store/blob-{name[0]}")
            Path("view", name).symlink_to(f"../store/blob-{name[0]}")
    onnx_path = "view/model.onnx" if linked else "store/model.onnx"
    assert_clean_repro(reducer.reduce(**{**given, "model": onnx_path}), ["Transpose", "MatMul"])


def test_an_old_model_with_weights_as_inputs_constant_nodes_and_nodes_out_of_order():
    model = parse(
        "g (float[4,6] x, float[6] w) => (float[4,6] y) { y = Softsign (s) s = Add (m, k) m = Mul (x, w) }",
        9,
        3,
        w=noise(6),
    )
    model.graph.node.append(
        helper.make_node("Constant", [], ["k"], value=onnx.numpy_helper.from_array(noise(6, seed=1)))
    )
    assert_clean_repro(reducer.reduce(**support.write(model), target=standin()), ["Softsign"])


def test_a_large_matmul_comes_out_with_a_handful_of_values():
    model = parse(
        "g (float[1531,389] x) => (float[1531,77] y) { m = MatMul (x, w) y = Add (m, b) }",
        w=noise(389, 77),
        b=noise(77),
    )
    assert_clean_repro(reducer.reduce(**support.write(model), target=standin(op="MatMul")), ["MatMul"])
    assert sum(array.size for array in support.arrays()) == 8


def test_a_reference_that_does_not_check_shapes_gets_no_invalid_repro():
    """Release 1.20.1 takes LSTM weights that are too short, and reads past their end."""
    weights = {"w": noise(1, 48, 10), "r": noise(1, 48, 12)}
    model = parse("g (float[7,3,10] x) => (float[7,1,3,12] y) { y = LSTM <hidden_size = 12> (x, w, r) }", **weights)
    check = f"{shlex.quote(sys.executable)} -S -c \"import sys; sys.exit(b'LSTM' in open(sys.argv[1], 'rb').read())\" {{model}}"
    assert_clean_repro(reducer.reduce(**support.write(model), reference="cpu,ort=1.20.1", check=check), ["LSTM"])
    assert [array.shape for array in support.arrays()] == [(2, 2, 2), (1, 8, 2), (1, 8, 2)]


def test_sizes_tied_to_attributes_and_shape_operands_shrink_together():
    model = parse(
        "g (float[7,3,10] x) => (float[7,1,3,12] y) { y = LSTM <hidden_size = 12> (x, w, r, b) }",
        w=noise(1, 48, 10),
        r=noise(1, 48, 12),
        b=noise(1, 96),
    )
    assert_clean_repro(reducer.reduce(**support.write(model), target=standin(op="LSTM")), ["LSTM"])
    assert max(size for array in support.arrays() for size in array.shape) == 8
    model = parse("g (float[5,384] x) => (float[5,12,32] y) { y = Reshape (x, heads) }", heads=[5, 12, 32])
    assert_clean_repro(reducer.reduce(**support.write(model), target=standin(op="Reshape")), ["Reshape"])
    assert support.arrays()[0].shape == (2, 2)


@pytest.mark.parametrize(
    ("when", "rows"), [("len(x[0]) >= 65536", 65536), ("len(x[0]) > 1000", 1001), ("len(x[0]) % 8 == 0", 8)]
)
def test_a_size_boundary_is_found_and_reported(when, rows):
    given = support.write(parse("g (float[70000,5] x) => (float[70000,5] y) { y = Softsign (x) }"))
    assert_clean_repro(reducer.reduce(**given, target=standin(when=when)), ["Softsign"])
    assert support.arrays()[0].shape[0] == rows
    assert support.arrays()[0].shape[1] <= 4
    assert f"passes with size {rows - 1} in place of {rows}" in Path("repro.md").read_text()
    assert Path("repro.zip").stat().st_size < 50_000


@support.posix_only
@pytest.mark.parametrize("one_file", [True, False])
def test_many_weights_fit_in_few_open_files(one_file):
    import resource

    body = " ".join(f"h{i + 1} = Add (h{i}, w{i})" for i in range(300))
    weights = {f"w{i}": noise(32, 40, seed=i) for i in range(300)}
    model = parse(f"g (float[32,40] h0) => (float[32,40] y) {{ {body} y = Softsign (h300) }}", **weights)
    onnx.save(model, "model.onnx", save_as_external_data=not one_file, all_tensors_to_one_file=False)
    for words in (["model.onnx", "--target", standin()], ["anonymize", "model.onnx", "--out", "public.onnx"]):
        done = support.cli(*words, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)))
        assert done.returncode == 0, done.stderr
