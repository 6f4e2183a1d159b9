"""Each exported node is traced to the PyTorch modules that it came from. These tests need no PyTorch."""

import pytest
from onnx import helper

from reducer.export.calls import Calls, scopes_of

# Each call's module and the call that it lies in. The list `blocks` is never called, and `act` is called twice.
MODULES = [("", None), ("blocks.0", 0), ("blocks.0.fc", 1), ("act", 0), ("act", 0), ("head_1", 0)]
CALLS = Calls(
    [
        {"name": name, "kind": "Module", "parent": parent, "inputs": [at], "outputs": [at + 10]}
        for at, (name, parent) in enumerate(MODULES)
    ]
)


def traced(name):
    return helper.make_node("Relu", ["x"], ["y"], name)


def from_dynamo(*modules):
    node = traced("node_relu")
    node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(["", *modules, "relu"]))
    return node


def scopes(nodes):
    """The modules around each node, without the model itself, and whether the node is astray."""
    found = scopes_of(nodes, CALLS)
    assert all("" in scope.modules for scope in found)
    return [(sorted(scope.modules - {""}), scope.is_astray) for scope in found]


@pytest.mark.parametrize(
    ("name", "modules", "is_astray"),
    [
        ("/Add", [], False),
        ("/blocks.0/Add", ["blocks.0"], False),
        ("/blocks.0/fc/Gemm", ["blocks.0", "blocks.0.fc"], False),
        ("/act_1/Relu", ["act"], False),
        ("/head_1/Gemm", ["head_1"], False),
        ("/blocks.0/dropout/Mul", ["blocks.0"], True),
    ],
)
def test_the_name_of_a_traced_node_tells_its_modules(name, modules, is_astray):
    assert scopes([traced(name)]) == [(modules, is_astray)]


def test_the_note_on_a_node_from_dynamo_tells_its_modules():
    nodes = [from_dynamo("blocks.0", "blocks.0.fc"), from_dynamo("blocks.0", "blocks.0.dropout"), from_dynamo()]
    assert scopes(nodes) == [(["blocks.0", "blocks.0.fc"], False), (["blocks.0"], True), ([], False)]


@pytest.mark.parametrize(
    "nodes",
    [
        [traced("/model/blocks.0/fc/Gemm"), traced("/model/act/Relu")],
        [from_dynamo("model", "model.blocks.0", "model.blocks.0.fc"), from_dynamo("model", "model.act")],
    ],
    ids=["traced", "dynamo"],
)
def test_a_wrapper_around_the_exported_model_is_skipped(nodes):
    assert scopes(nodes) == [(["blocks.0", "blocks.0.fc"], False), (["act"], False)]


def test_a_node_without_a_scope_belongs_to_the_model():
    assert scopes([from_dynamo("act"), traced("Relu_7")]) == [(["act"], False), ([], False)]


def test_a_call_holds_the_tensors_of_the_calls_inside_it():
    assert list(CALLS.around(2)) == [2, 1, 0]
    assert CALLS.tensors_within[1] == {1, 11, 2, 12}
    assert CALLS.by_module["act"] == [3, 4]
