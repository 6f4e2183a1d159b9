import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import reducer
from corpus import network
from reducer.explain.findings import Anonymized, Work
from reducer.privacy.receipt import Disclosure
from reducer.report import anonymized
from tests import support
from tests.diagnose.test_values import forest, ml_model
from tests.support import standin

HUB_MODELS = {
    "MiniLM": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "MiniLM int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "Piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}


def run(path, arrays):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {value.name: array for value, array in zip(session.get_inputs(), arrays)})


def test_keeps_the_graph_and_nothing_else():
    given = support.hidden(support.SOFTSIGN)
    done = support.cli("anonymize", "model.onnx", "--out", "public.onnx", "--inputs", "inputs.npz")
    assert done.returncode == 0, done.stderr
    assert "architecture remains visible" in done.stdout.splitlines()[0]
    assert support.operators("public.onnx") == support.operators(given["model"])
    assert not support.holds_text(network.SECRET, "public.onnx", "public.npz")
    for old, new in zip(onnx.load("model.onnx").graph.initializer, onnx.load("public.onnx").graph.initializer):
        before, after = numpy_helper.to_array(old), numpy_helper.to_array(new)
        assert (before.shape, before.dtype) == (after.shape, after.dtype)
        assert before.dtype.kind != "f" or not np.isin(after, before[before != 1]).any()
    (own,), (synthetic,) = (list(np.load(name).values()) for name in ("inputs.npz", "public.npz"))
    assert own.shape == synthetic.shape and not np.isin(synthetic, own).any()
    assert json.loads(Path("private-public.json").read_text())["names"]["x0"] == f"{network.SECRET}_features"


def test_it_comes_with_inputs_that_it_accepts():
    text = "g (int64[batch,length] ids) => (float[batch,length,8] y) { y = Gather (table, ids) }"
    result = reducer.anonymize(**support.write(support.parse(text, table=support.noise(30, 8))), out="public.onnx")
    assert [path.name for path in result.shareable] == ["public.npz", "public.onnx"]
    assert run("public.onnx", np.load("public.npz").values())[0].std() > 0


def test_a_forest_keeps_its_number_of_trees_and_nodes():
    node, copies = forest(), 37
    for attribute in (attribute for attribute in node.attribute if attribute.name != "n_targets"):
        values = helper.get_attribute_value(attribute) * copies
        if attribute.name.endswith("treeids"):
            values = np.repeat(range(copies), len(values) // copies).tolist()
        attribute.CopyFrom(helper.make_attribute(attribute.name, values))
    model = ml_model(node, onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT, [8, 7])
    result = reducer.anonymize(**support.write(model), out="public.onnx")
    (trees,) = (a.ints for a in onnx.load("public.onnx").graph.node[0].attribute if a.name == "nodes_treeids")
    assert (len(set(trees)), len(trees)) == (37, 37 * 5)
    assert "LEAF" not in result.summary and "one run takes" in result.summary


def test_another_speed_is_announced():
    def said(before, after):
        found = Anonymized(Disclosure([], [], [], [], [], 0, [], 0), [], Work(before, after, []), False, None)
        return anonymized.summary(found, [], Path(), Path(), [])

    assert "It is slower" in said(0.1, 0.3) and "It is faster" in said(0.3, 0.1)
    assert "profile" not in said(0.1, 0.12) + said(0.0002, 0.001)


def test_says_whether_the_failure_survived():
    assert reducer.anonymize(**support.real_bug(), out="public.onnx").findings["failure_survived"] is True
    model = support.parse("g (float[4] x) => (float[4] y) { y = Mul (x, k) }", k=np.float32(0.7312345))
    target = standin(op="Mul", when="x[1] == np.float32(0.7312345)")
    assert (
        reducer.anonymize(**support.write(model), out="public.onnx", target=target).findings["failure_survived"]
        is False
    )


def test_a_refusal_writes_nothing_and_names_an_earlier_model_as_such():
    given = {**support.hidden(), "out": "public.onnx"}
    assert reducer.anonymize(**given, forbid="tanh").exit_code == 3
    assert support.files("*public*") == []
    reducer.anonymize(**given)
    assert (
        "not checked that they are safe to post: public.npz, public.onnx"
        in reducer.anonymize(**given, forbid="tanh").summary
    )
    assert support.files("*public*") == ["private-public.html", "private-public.json", "public.npz", "public.onnx"]


def test_a_model_too_large_for_one_file(monkeypatch):
    monkeypatch.setattr("reducer.model.save.MAX_INLINE_BYTES", 1000)
    result = reducer.anonymize(**support.hidden(width=64), out="public.onnx")
    assert [path.name for path in result.shareable] == ["public.npz", "public.onnx", "public.onnx.data"]
    assert np.isfinite(run("public.onnx", np.load("inputs.npz").values())).all()


@pytest.mark.parametrize("name", HUB_MODELS)
def test_real_models_still_run_on_the_originals_inputs(name):
    hub = pytest.importorskip("huggingface_hub", reason="needs huggingface_hub to fetch the model")
    try:
        path = hub.hf_hub_download(*HUB_MODELS[name])
    except OSError:
        pytest.skip("cannot fetch the model")
    ids = np.random.default_rng(3).integers(3, 120, (1, 24))
    feed = {"input_ids": ids * 150, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    feed = (
        {"input": ids, "input_lengths": np.array([24]), "scales": np.float32([0.667, 1, 0.8])}
        if name == "Piper"
        else feed
    )
    result = reducer.anonymize(path, out="public.onnx", inputs=feed)
    assert result.exit_code == 0, result.summary
    assert support.operators("public.onnx") == support.operators(path)
    for arrays in (feed.values(), np.load("public.npz").values()):
        (output,) = run("public.onnx", arrays)
        assert np.isfinite(output).all() and output.std() > 0


@pytest.mark.parametrize("base", [1000, 4821000])
def test_fed_ids_with_a_base_begin_at_zero(base):
    text = "g (int64[8] ids) => (float[8,6] y) { rows = Sub (ids, base) y = Gather (table, rows) }"
    model = support.parse(text, base=np.array(base), table=support.noise(50, 6))
    result = reducer.anonymize(**support.write(model, {"ids": base + 6 * np.arange(8)}), out="public.onnx")
    assert result.exit_code == 0 and max(support.numbers("public")) < 50


def test_a_network_that_pools_before_its_scores_gives_more_than_one_label():
    text = """g (float[N,1,16,16] x) => (float[N,10] y) { c = Conv (x, kernel, shift) r = Relu (c) p = GlobalAveragePool (r)
        f = Flatten (p) y = Gemm (f, classes, bias) }"""
    shapes = {"kernel": (8, 1, 3, 3), "shift": (8,), "classes": (8, 10), "bias": (10,)}
    model = support.parse(text, **{name: support.noise(*shape) for name, shape in shapes.items()})
    reducer.anonymize(**support.write(model, {"x": support.noise(32, 1, 16, 16)}), out="public.onnx")
    session = onnxruntime.InferenceSession("public.onnx", providers=["CPUExecutionProvider"])
    assert len(set(session.run(None, dict(np.load("public.npz")))[0].argmax(1))) > 1
