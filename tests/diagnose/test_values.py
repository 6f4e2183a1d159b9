"""Failures that depend on values survive with synthetic ones, or else nothing is shared."""

import itertools
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import reducer
from tests import support
from tests.support import assert_clean_repro, noise, parse, standin

PLAIN = "g (float[40,30] x) => (float[40,30] y) { y = Softsign (x) }"


def planted(value, scale=1.0):
    array = noise(40, 30) * np.float32(scale)
    array[17, 11] = value
    return array


@pytest.mark.parametrize(
    ("array", "when"),
    [
        (planted(7321.9), "x[0].max() > 5000 and np.median(x[0]) < 10"),
        (planted(3.1e-41), "((x[0] != 0) & (abs(x[0]) < 1e-38)).any()"),
        (planted(0.0), "(x[0] == 0).any()"),
        (planted(np.nan), "np.isnan(x[0]).any()"),
        (planted(-np.inf), "np.isneginf(x[0]).any()"),
        (noise(40, 30) + 1900, "x[0].min() > 1500 and x[0].std() < 5"),
        (noise(40, 30) * 1e-3, "abs(x[0]).max() < 0.01"),
    ],
    ids=["outlier", "denormal", "zero", "nan", "infinity", "large mean", "tiny"],
)
def test_hard_values_are_reached_synthetically(array, when):
    result = reducer.reduce(
        **support.write(parse(PLAIN), {"x": array}),
        target=standin(effect="crash" if "nan" in when else "wrong", when=when),
    )
    assert_clean_repro(result, ["Softsign"])
    (shared,) = support.arrays()
    assert shared.size <= 16
    assert not np.isin(shared[np.isfinite(shared) & (shared != 0)], array).any()


def test_overflow_inside_a_float16_kernel_is_a_bug_and_is_reached():
    model = parse("g (float16[8,64] x) => (float16[8,1] y) { y = ReduceMean <axes = [1]> (x) }")
    feed = {"x": (noise(8, 64) * 300 + 3000).astype(np.float16)}
    target = standin(op="ReduceMean", when="np.isinf(x[0].sum(-1, dtype=np.float32).astype(np.float16)).any()")
    assert_clean_repro(reducer.reduce(**support.write(model, feed), target=target), ["ReduceMean"])


def test_a_scalar_scale_and_a_zero_point_are_replaced():
    model = parse(
        "g (uint8[5,7] x) => (float[5,7] y) { y = DequantizeLinear (x, s, z) }", s=np.float32(0.00731), z=np.uint8(141)
    )
    target = standin(op="DequantizeLinear", when="x[1] < 0.02 and x[2] > 100")
    assert_clean_repro(reducer.reduce(**support.write(model), target=target), ["DequantizeLinear"])
    _, scale, zero_point = support.arrays()
    assert scale != np.float32(0.00731)
    assert zero_point != 141


def test_token_ids_stay_in_range():
    model = parse("g (int64[1,20] ids) => (float[1,20,8] y) { y = Gather (table, ids) }", table=noise(3000, 8))
    ids = np.random.default_rng(5).integers(300, 3000, (1, 20))
    result = reducer.reduce(**support.write(model, {"ids": ids}), target=standin(op="Gather", when="x[1].max() > 255"))
    assert_clean_repro(result, ["Gather"])
    shared, table = support.arrays()
    assert 255 < shared.max() < len(table) < 3000
    assert not np.isin(shared, ids).any()


def test_unequal_lengths_stay_consistent():
    model = parse("g (float[9,5,3] x, int64[5] n) => (float[9,5,3] y) { y = ReverseSequence (x, n) }")
    feed = {"x": noise(9, 5, 3), "n": np.array([9, 7, 9, 3, 6])}
    target = standin(op="ReverseSequence", when="x[1].max() == len(x[0]) and x[1].min() < len(x[0])")
    assert_clean_repro(reducer.reduce(**support.write(model, feed), target=target), ["ReverseSequence"])


def test_scatter_indices_get_no_collisions_of_our_making():
    model = parse("g (float[9,4] x, int64[6,1] at, float[6,4] u) => (float[9,4] y) { y = ScatterND (x, at, u) }")
    feed = {"x": noise(9, 4), "at": np.array([[8], [2], [5], [0], [7], [3]]), "u": noise(6, 4, seed=1)}
    assert_clean_repro(reducer.reduce(**support.write(model, feed), target=standin(op="ScatterND")), ["ScatterND"])
    indices = support.arrays()[1]
    assert np.unique(indices).size == indices.size


def ml_model(node, input_type, output_type, shape, version=3):
    ends = [
        helper.make_tensor_value_info(name, kind, dims)
        for name, kind, dims in (("x", input_type, shape), ("y", output_type, None))
    ]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", version)]
    return helper.make_model(helper.make_graph([node], "g", ends[:1], ends[1:]), ir_version=10, opset_imports=opsets)


def forest():
    lists = {
        "nodes_treeids": [0] * 5, "nodes_nodeids": [0, 1, 2, 3, 4], "nodes_featureids": [5, 2, 0, 0, 0],
        "nodes_modes": ["BRANCH_LEQ", "BRANCH_LEQ", "LEAF", "LEAF", "LEAF"], "nodes_values": [0.41372, -0.77319, 0, 0, 0],
        "nodes_truenodeids": [1, 3, 0, 0, 0], "nodes_falsenodeids": [2, 4, 0, 0, 0], "target_treeids": [0] * 3,
        "target_nodeids": [2, 3, 4], "target_ids": [0] * 3, "target_weights": [1.73119, -2.41871, 0.36217],
    }  # fmt: skip
    return helper.make_node("TreeEnsembleRegressor", ["x"], ["y"], domain="ai.onnx.ml", n_targets=1, **lists)


def linked_forest():
    floats = lambda *values: onnx.numpy_helper.from_array(np.array(values, np.float32))  # noqa: E731
    lists = {
        "tree_roots": [0], "nodes_featureids": [5, 2], "nodes_modes": onnx.numpy_helper.from_array(np.zeros(2, np.uint8)),
        "nodes_splits": floats(0.41372, -0.77319), "nodes_truenodeids": [1, 1], "nodes_trueleafs": [0, 1],
        "nodes_falsenodeids": [0, 2], "nodes_falseleafs": [1, 1], "leaf_targetids": [0, 0, 0],
        "leaf_weights": floats(1.73119, -2.41871, 0.36217),
    }  # fmt: skip
    return helper.make_node("TreeEnsemble", ["x"], ["y"], domain="ai.onnx.ml", n_targets=1, **lists)


@pytest.mark.parametrize(
    "node",
    [
        forest(),
        linked_forest(),
        helper.make_node(
            "LinearRegressor",
            ["x"],
            ["y"],
            domain="ai.onnx.ml",
            coefficients=[0.41372, *noise(6)],
            intercepts=[1.73119],
        ),
    ],
    ids=lambda node: node.op_type,
)
def test_trees_and_coefficients_are_replaced(node):
    model = ml_model(node, TensorProto.FLOAT, TensorProto.FLOAT, [8, 7], 5 if node.op_type == "TreeEnsemble" else 3)
    assert_clean_repro(reducer.reduce(**support.write(model), target=standin(op=node.op_type)), [node.op_type])
    shared = Path("repro.onnx").read_bytes()
    assert not any(np.float32(value).tobytes() in shared for value in (0.41372, 1.73119))
    features = [a.ints for a in onnx.load("repro.onnx").graph.node[0].attribute if a.name == "nodes_featureids"]
    assert 5 not in itertools.chain(*features)


def test_strings_are_replaced():
    words = ["nightjar", "kestrel", "harrier"]
    node = helper.make_node(
        "LabelEncoder", ["x"], ["y"], domain="ai.onnx.ml", keys_strings=words, values_floats=[0.413, 0.773, 1.731]
    )
    given = support.write(
        ml_model(node, TensorProto.STRING, TensorProto.FLOAT, [5]), {"x": np.array([*words, "osprey", "kestrel"])}
    )
    assert_clean_repro(reducer.reduce(**given, target=standin(op="LabelEncoder")), ["LabelEncoder"])
    shared = repr([onnx.load("repro.onnx").SerializeToString(), support.arrays(), Path("repro.md").read_text()])
    assert not any(word in shared for word in [*words, "osprey"])


class TestRealValues:
    @pytest.fixture
    def given(self):
        model = parse("g (float[40,30] x) => (float[40,30] y) { y = Mul (x, acme_gain) }", acme_gain=planted(0.7312345))
        return {**support.write(model), "target": standin(op="Mul", when="(x[1] == np.float32(0.7312345)).any()")}

    def test_are_not_shared_and_the_message_says_which(self, given):
        result = reducer.reduce(**given)
        assert result.exit_code == 3
        assert support.files() == ["private-repro.html", "private-repro.npz", "private-repro.onnx"]
        assert "1 of the values in 'acme_gain'" in result.summary

        resume = shlex.split(result.summary.rpartition("run: ")[2])
        assert resume[:4] == ["ortreduce", "private-repro.onnx", "--target", result.findings["target"]]
        assert "1 of the values in 'acme_gain'" in support.cli(*resume[1:]).stdout

    def test_are_as_few_as_can_be_and_announced_first_when_allowed(self, given):
        result = reducer.reduce(**given, allow_real_values=True)
        assert result.exit_code == 0
        assert np.isin(np.concatenate([a.ravel() for a in support.arrays()]), planted(0.7312345)).sum() == 1
        assert "1 real value" in result.summary.splitlines()[2]
        assert "1 real value" in Path("repro.md").read_text().partition("\n# ")[0]


def test_a_constant_that_a_formula_needs_stays_and_is_disclosed():
    model = parse("g (float[4,6] x) => (float[4,6] y) { y = Mul (x, k) }", k=np.float32(0.044715))
    result = reducer.reduce(**support.write(model), target=standin(op="Mul", when="x[1] == np.float32(0.044715)"))
    assert_clean_repro(result, ["Mul"])
    assert result.findings["disclosure"]["constants"] == ["0.044715"]
