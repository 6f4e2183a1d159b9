"""--fix writes the user's own model, changed as little as it takes to be right on the target."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import reducer
from corpus import bugs
from reducer.cure.change import Change
from tests import support
from tests.support import SOFTSIGN, hidden, noise, parse, standin

HALF_ONLY = "x[0].dtype == np.float16"


def plain_run(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, dict(np.load("inputs.npz")))


def assert_still_the_users_model():
    original, fixed = onnx.load("model.onnx"), onnx.load("fixed.onnx")
    assert (fixed.graph.input, fixed.graph.output) == (original.graph.input, original.graph.output)
    assert (fixed.producer_name, fixed.doc_string) == (original.producer_name, original.doc_string)
    np.testing.assert_allclose(plain_run("fixed.onnx"), plain_run("model.onnx"), atol=5e-3)


def test_a_rewrite_that_needs_no_setting_and_the_lines_that_load_it():
    if not bugs.is_live("transposed_times_vector"):
        pytest.skip("the lines run in this process, whose release has the fix")
    result = reducer.reduce(**support.real_bug(), fix="fixed.onnx")
    fix = result.findings["fix"]
    assert (result.exit_code, fix["side"], len(fix["nodes"])) == (0, "cpu,opt=all", 1)
    assert result.findings["workaround"]["change"] == "disable=MatmulTransposeFusion"
    assert fix["share"] < 1e-3 < fix["share_before"] and Path("fixed.onnx") in result.private
    assert_still_the_users_model()
    scope = {"onnxruntime": onnxruntime, "providers": ["CPUExecutionProvider"]}
    exec("\n".join(fix["python"]), scope)
    np.testing.assert_allclose(
        scope["session"].run(None, dict(np.load("inputs.npz"))), plain_run("model.onnx"), atol=1e-3
    )


def test_two_bugs_are_both_cured_and_both_named():
    error, mismatch = bugs.load("reciprocal_times_identity"), bugs.load("transposed_times_vector")
    both_live = bugs.is_live(error.name) and bugs.is_live(mismatch.name)
    target = "cpu" if both_live else f"cpu,ort={error.last_release}"
    fix = reducer.reduce(**hidden(mismatch.model, error.model), target=target, fix="fixed.onnx").findings["fix"]
    assert "disable" not in fix["side"] and len(fix["nodes"]) == 2 and fix["seconds_before"] is None


def test_the_fewest_nodes_in_float32():
    text = "g (float16[4,6] x) => (float16[4,6] y) { [a] e = Exp (x) [soft] s = Softsign (e) [b] y = Tanh (s) }"
    given = support.write(parse(text), {"x": noise(4, 6).astype(np.float16)})
    result = reducer.reduce(**given, target=standin(when=HALF_ONLY) + ",opt=none", fix="fixed.onnx")
    assert result.findings["fix"]["nodes"] == ["soft"] and "node_block_list=['soft']" in result.summary
    assert support.operators("fixed.onnx") == ["Exp", "Cast", "Softsign", "Cast", "Tanh"]
    assert_still_the_users_model()


def test_a_value_between_two_widened_nodes_stays_in_float32():
    model = parse("g (float16[2] x) => (float16[2] y) <float16[2] s> { s = Mul (x, x) y = Sqrt (s) }")
    model, _ = Change(in_float32=("s", "y")).on_model(model, Path(), dict.fromkeys("xsy", onnx.TensorProto.FLOAT16))
    onnx.checker.check_model(model, full_check=True)
    assert [node.op_type for node in model.graph.node] == ["Cast", "Mul", "Sqrt", "Cast"]


def test_the_fewest_nodes_on_the_cpu():
    text = "g (float[4,6] x) => (float[4,6] y) { [first] a = Softsign (x) [t] b = Tanh (a) [first_1] y = Softsign (b) }"
    target = standin(provider="cuda", when="not all(map(session.is_on_cpu, session.nodes))")
    fix = reducer.reduce(**support.write(parse(text), {"x": noise(4, 6)}), target=target, fix="fixed.onnx").findings[
        "fix"
    ]
    assert fix["nodes"] == ["first", "first_1"]
    assert fix["side"].endswith("config.session.name_based_layer_assignment=cpu(_on_cpu,first_1)")
    assert "use_tf32" not in fix["side"]
    assert [node.name for node in onnx.load("fixed.onnx").graph.node] == ["first_on_cpu", "t", "first_1"]


def test_where_tf32_spoils_the_model_too_it_is_switched_off_and_the_matmuls_stay():
    has_bug = "not all(map(session.is_on_cpu, session.nodes))"
    multiplies = "any(node.op_type == 'MatMul' and not session.is_on_cpu(node) for node in session.model.graph.node)"
    target = standin(provider="cuda", when=f"{has_bug} or (session.options.get('use_tf32') != '0' and {multiplies})")
    fix = reducer.reduce(**hidden(SOFTSIGN, blocks=3), target=target, fix="fixed.onnx").findings["fix"]
    (moved,) = fix["nodes"]
    assert "Softsign" in moved and "use_tf32=0" in fix["side"]
    pasted = ["import onnxruntime", *fix["python"], "assert session.options == {'use_tf32': '0'}"]
    assert subprocess.run([support.interpreter_of(target), "-c", "\n".join(pasted)]).returncode == 0


def test_a_cure_that_passed_by_luck_gives_way_to_a_larger_one():
    text = "g (float[4,6] x) => (float[4,6] y) { [a] s = Softsign (x) [b] t = Softsign (s) [c] y = Softsign (t) }"
    moved = "sum(map(session.is_on_cpu, session.nodes))"
    target = standin(provider="cuda", when=f"{moved} < (3 if sessions_made == 1 else 2)")
    result = reducer.reduce(**support.write(parse(text), {"x": noise(4, 6)}), target=target, fix="fixed.onnx")
    assert result.findings["fix"]["nodes"] == ["a", "b", "c"]


def test_on_the_cpu_an_operators_definition_takes_its_place():
    defined = parse("part (float[4,6] x) => (float[4,6] y) { y = Softsign (x) }", opset=18)
    fix = reducer.reduce(**hidden(defined), target=standin(), fix="fixed.onnx").findings["fix"]
    assert len(fix["nodes"]) == 1 and "Softsign" not in support.operators("fixed.onnx")
    assert_still_the_users_model()


def test_a_model_too_large_for_one_file_and_a_second_run(monkeypatch):
    monkeypatch.setattr("reducer.model.save.MAX_INLINE_BYTES", 1000)
    given = support.real_bug(width=64)
    for _ in range(2):
        result = reducer.reduce(**given, fix="fixed.onnx")
        assert [path.name for path in result.private[1:]] == ["fixed.onnx", "fixed.onnx.data"]
    assert_still_the_users_model()


@pytest.mark.parametrize(("op", "said"), [("Tanh", "no setting, and no nodes"), ("Absent", "already passes")])
def test_without_a_cure_nothing_is_written(op, said):
    result = reducer.reduce(**hidden(blocks=3), target=standin(op=op), fix="fixed.onnx")
    assert result.findings["fix"] is None and said in result.summary and support.files("*fixed*") == []


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("model.onnx", "this run uses"),
        ("repro.onnx", "this run uses"),
        ("mine.onnx", "no earlier --fix"),
        ("fixed", "must end in"),
    ],
)
def test_it_replaces_nothing_of_the_users(path, cause):
    Path("mine.onnx").write_bytes(b"mine")
    with pytest.raises(reducer.UsageError, match=cause):
        reducer.reduce(**support.write(SOFTSIGN), target="cpu", fix=path)
