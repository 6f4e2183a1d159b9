from pathlib import Path

import numpy as np
import onnx
from hypothesis import given, settings
from hypothesis import strategies as st

from corpus import network
from reducer.errors import UsageError
from reducer.model import graph, load, save, tensors
from tests import support
from tests.diagnose.test_structures import container
from tests.support import noise, parse

SAMPLES = [network.hide([container(name)], blocks=2, width=33)[0].SerializeToString() for name in ("Loop", "function")]


def test_large_weights_become_references_wherever_they_lie():
    model = container("If")
    branch = model.graph.node[-1].attribute[0].g
    branch.initializer.append(onnx.numpy_helper.from_array(noise(40, 40), "inner"))
    model.graph.initializer.append(
        onnx.helper.make_tensor("listed", onnx.TensorProto.FLOAT, [50, 50], noise(2500, seed=1))
    )
    model.graph.node.append(
        onnx.helper.make_node("Constant", [], ["c"], value=onnx.numpy_helper.from_array(noise(60, 60)))
    )
    onnx.save(model, "model.onnx")
    stripped = load.parse_skeleton(Path("model.onnx").read_bytes(), "model.onnx")
    assert stripped.ByteSize() < 1000
    for ours, theirs in zip(graph.stored_tensors(stripped), graph.stored_tensors(model), strict=True):
        np.testing.assert_array_equal(tensors.to_array(ours, Path()), onnx.numpy_helper.to_array(theirs))


def test_a_sparse_weight_is_made_dense():
    model = parse("g (float[2,2] x) => (float[2,2] y) { y = Add (x, w) }")
    parts = onnx.numpy_helper.from_array(np.float32([7]), "w"), onnx.numpy_helper.from_array(np.array([2]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2, 2]))
    case, _ = support.as_case(model, {"x": noise(2, 2)})
    assert tensors.to_array(case.model.graph.initializer[0], Path()).tolist() == [[0, 0], [7, 0]]


def test_a_loaded_model_is_valid_and_has_no_name_of_the_users():
    Path("model.onnx").write_bytes(SAMPLES[1])
    file = load.load(Path("model.onnx"))
    save.write_model(file.neutral, file.folder, Path("neutral.onnx"))
    onnx.checker.check_model("neutral.onnx")
    assert not any(network.SECRET in str(node) for node in graph.all_nodes(file.neutral))


def loads_or_is_refused(content):
    Path("model.onnx").write_bytes(content)
    try:
        assert load.load(Path("model.onnx")).neutral.graph.output
    except UsageError as error:
        assert str(error)


@given(st.binary())
def test_any_bytes_load_or_are_refused(content):
    loads_or_is_refused(content)


@settings(max_examples=400)
@given(st.sampled_from(SAMPLES), st.integers(0, 3000), st.booleans(), st.binary(min_size=1, max_size=3), st.booleans())
def test_any_damage_loads_or_is_refused(sample, distance, from_end, damage, cut_off):
    at = len(sample) - distance // 4 if from_end else distance
    loads_or_is_refused(sample[:at] + damage + (b"" if cut_off else sample[at + len(damage) :]))


def test_attributes_that_no_body_reads_are_dropped():
    text = """g (float[2] x) => (float[2] y) { y = acme.Outer <slope = 0.3, label = "churn", passed = 0.437> (x) }
    <domain: "acme", opset_import: ["" : 17, "acme" : 1]>
    Outer <slope, label, passed> (a) => (b) { b = acme.Inner <k: float = @slope, idle: float = @passed> (a) }
    <domain: "acme", opset_import: ["" : 17]>
    Inner <k, idle, spare: float = 9.06> (a) => (b) { b = LeakyRelu <alpha: float = @k> (a) }"""
    case, names = support.as_case(support.parse(text, ir_version=9, domains={"acme": 1}), {"x": support.noise(2)})
    given = [names.restore(a.name) for node in graph.all_nodes(case.model) for a in node.attribute]
    declared = [names.restore(name) for function in case.model.functions for name in function.attribute]
    assert (given, declared) == (["slope", "k", "alpha"], ["slope", "k"])
    assert not any(function.attribute_proto for function in case.model.functions)


def test_the_size_counts_files_of_small_external_tensors_too():
    text = "g (float[2,40] x) => (float[2,40] y) { a = MatMul (x, large) y = Add (a, small) }"
    model = parse(text, large=noise(40, 40), small=noise(40))
    onnx.save(model, "model.onnx", save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0)
    assert sorted(path.name for path in Path().iterdir()) == ["large", "model.onnx", "small"]
    assert load.load(Path("model.onnx")).size == sum(path.stat().st_size for path in Path().iterdir())
