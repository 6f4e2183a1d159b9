"""--original, on what the real tools make."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnxruntime import quantization

import reducer
from corpus.network import Builder
from tests import support
from tests.support import noise, parse

WIDTH = 32
SAMPLES = [{"x": noise(2, 6, WIDTH, seed=seed)} for seed in range(3)]
SIDES = {"inputs": SAMPLES, "target": "cpu", "original": "original.onnx"}


def outlier(net, x):
    """One huge feature, which the product ignores. It sets the scale of all the others."""
    spike, weight = np.zeros(WIDTH, np.float32), net.normal(WIDTH, WIDTH, scale=WIDTH**-0.5)
    spike[0], weight[0] = 3000, 0
    return net.op("MatMul", net.op("Add", x, spike), weight)


def huge_row(net, x):
    """One huge row of weights, for a feature that is zero."""
    keep, weight = np.ones(WIDTH, np.float32), net.normal(WIDTH, WIDTH, scale=WIDTH**-0.5)
    keep[0], weight[0] = 0, 100
    return net.op("MatMul", net.op("Mul", x, keep), weight)


def huge_constant(net, x):
    """The converter clamps it."""
    return net.op("Mul", net.op("Div", net.op("Mul", x, np.float32(500)), np.float32(2e5)), np.float32(400))


def layer_norm(axis):
    def part(net, x):
        centred = net.op("Sub", x, net.op("ReduceMean", x, axes=[axis]))
        variance = net.op("ReduceMean", net.op("Pow", centred, np.float32(2)), axes=[axis])
        normed = net.op("Div", centred, net.op("Sqrt", net.op("Add", variance, np.float32(1e-5))))
        return net.op("Add", net.op("Mul", normed, 1 + net.normal(WIDTH, scale=0.1)), net.normal(WIDTH))

    return part


def write_original(part=None):
    """Returns the names of the part's nodes."""
    net, x, own = Builder(), "x", []
    for index in range(4):
        if index == 2 and part:
            before = len(net.nodes)
            x = part(net, x)
            own = [node.name for node in net.nodes[before:]]
        x = net.block(x, WIDTH)
    first, last = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", 6, WIDTH])] for name in ("x", x))
    graph = helper.make_graph(net.nodes, "net", first, last, net.weights)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), "original.onnx")
    return own


def dynamic(skip):
    quantization.quantize_dynamic(
        "original.onnx", "model.onnx", nodes_to_exclude=skip, weight_type=quantization.QuantType.QUInt8
    )


def static(form):
    class Reader(quantization.CalibrationDataReader):
        def __init__(self):
            self.samples = iter(SAMPLES)

        def get_next(self):
            return next(self.samples, None)

    unsigned = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QUInt8}
    return lambda skip: quantization.quantize_static(
        "original.onnx", "model.onnx", Reader(), form, nodes_to_exclude=skip, **unsigned
    )


def four_bits(skip):
    tool = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    quantizer = tool.MatMulNBitsQuantizer(onnx.load("original.onnx"), block_size=16, nodes_to_exclude=skip)
    quantizer.process()
    onnx.save(quantizer.model.model, "model.onnx")


def float16(skip):
    tool = pytest.importorskip("onnxruntime.transformers.float16")
    onnx.save(tool.convert_float_to_float16(onnx.load("original.onnx"), node_block_list=skip), "model.onnx")


def transformer_optimizer(skip):
    tool = pytest.importorskip("onnxruntime.transformers.optimizer")
    tool.optimize_model("original.onnx", "bert", opt_level=0).save_model_to_file("model.onnx")


def slim(skip):
    pytest.importorskip("onnxslim").slim("original.onnx", "model.onnx")


def error_of(path):
    sessions = [
        onnxruntime.InferenceSession(name, providers=["CPUExecutionProvider"]) for name in ("original.onnx", path)
    ]
    kind = np.float16 if "16" in sessions[1].get_inputs()[0].type else np.float32
    pairs = [(sessions[0].run(None, s)[0], sessions[1].run(None, {"x": s["x"].astype(kind)})[0]) for s in SAMPLES]
    return max(np.abs(right - got).max() / np.abs(right).max() for right, got in pairs)


QDQ, QOPERATOR = static(quantization.QuantFormat.QDQ), static(quantization.QuantFormat.QOperator)
# Each tool, a part that it breaks, its option for nodes to leave alone, and the error that is normal.
TOOLS = {
    "dynamic": (dynamic, outlier, "nodes_to_exclude", 0.15),
    "qdq": (QDQ, outlier, "nodes_to_exclude", 0.15),
    "qoperator": (QOPERATOR, outlier, "nodes_to_exclude", 0.15),
    "four_bits": (four_bits, huge_row, "nodes_to_exclude", 0.5),
    "float16": (float16, huge_constant, "node_block_list", 0.01),
    "transformer_optimizer": (transformer_optimizer, layer_norm(1), None, 0.001),
}


@pytest.mark.parametrize("convert", [*(tool[0] for tool in TOOLS.values()), slim], ids=[*TOOLS, "slim"])
def test_a_healthy_conversion_gets_its_error_and_no_blame(convert):
    write_original(layer_norm(-1))
    convert([])
    result = reducer.reduce("model.onnx", **SIDES)
    assert result.exit_code == 1 and result.verdict != "conversion", result.summary
    assert (result.verdict == "undecided") == (convert is four_bits)  # it changes labels
    assert result.findings["conversion"]["regions"] == []
    assert result.findings["conversion"]["share"] == pytest.approx(error_of("model.onnx"), rel=0.5, abs=2e-3)
    assert reducer.compare("model.onnx", **SIDES).exit_code == (2 if convert is four_bits else 0)


@pytest.mark.parametrize("name", TOOLS)
def test_a_broken_conversion_is_blamed_and_fixed_and_the_tool_takes_the_list(name):
    convert, part, option, normal = TOOLS[name]
    own = write_original(part)
    convert([])
    assert reducer.compare("model.onnx", **SIDES).exit_code == 1
    result = reducer.reduce("model.onnx", **SIDES, fix="fixed.onnx", metric=f"max:{normal}")
    found = result.findings["conversion"]
    assert (result.exit_code, result.verdict, found["option"]) == (1, "conversion", option), result.summary
    assert len(set(found["original_nodes"]) - set(own)) <= ("optimizer" in name), result.summary
    assert found["regions"][-1]["share"] <= normal and error_of("fixed.onnx") <= normal
    onnx.checker.check_model("fixed.onnx", full_check=True)
    assert found["original_nodes"][0] in Path("private-repro.html").read_text()
    if option:
        convert(found["original_nodes"])
        assert error_of("model.onnx") <= normal


@pytest.mark.parametrize("names", ["kept", "new", "shuffled"])
def test_a_spoiled_weight_in_a_slimmed_model_is_found_whatever_the_names(names):
    """No fault of onnxslim's is known to us, so one is put into its result."""
    own = write_original(huge_row)
    slim([])
    model = onnx.load("model.onnx")
    spoiled = next(node for node in model.graph.node if node.name == own[-1])
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == spoiled.input[1])
    weight.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weight), weight.name))
    inner = [name for node in model.graph.node[:-1] for name in node.output]
    others = {"kept": inner, "new": [f"t{n}" for n in range(len(inner))], "shuffled": inner[7:] + inner[:7]}[names]
    renamed = dict(zip(inner, others))
    for node in model.graph.node:
        node.input[:], node.output[:] = (
            [renamed.get(name, name) for name in side] for side in (node.input, node.output)
        )
    del model.graph.value_info[:]
    onnx.save(model, "model.onnx", save_as_external_data=True)
    result = reducer.reduce("model.onnx", **SIDES, fix="fixed.onnx")
    assert own[-1] in result.findings["nodes"] and len(result.findings["nodes"]) <= (1 if names == "kept" else 5)
    assert error_of("fixed.onnx") < 1e-4


def test_another_layout_is_matched_by_value():
    ends = "g (float[1,3,4,5] x) => (float[1,3,4,5] y)"
    onnx.save(parse(ends + " { a = Sin (x) [scale] b = Mul (a, k) y = Exp (b) }", k=np.float32(2)), "original.onnx")
    text = " { t = Transpose <perm = [0,2,3,1]> (x) u = Sin (t) [wrong] v = Add (u, k) w = Exp (v) y = Transpose <perm = [0,3,1,2]> (w) }"
    result = reducer.reduce(
        parse(ends + text, k=np.float32(2)), original="original.onnx", target="cpu", fix="fixed.onnx"
    )
    assert "wrong" in result.findings["nodes"] and "u" not in result.findings["nodes"]
    assert result.findings["fix"]["share"] < 1e-6


def test_a_fault_of_the_runtime_is_the_usual_reduction():
    given = support.real_bug(blocks=3)
    result = reducer.reduce(**given, original="model.onnx")
    support.assert_clean_repro(result, ["Transpose", "MatMul"])
    assert result.findings["conversion"]["share"] == 0


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [("h = Cast <to = 10> (x) [mixed] y = Add (x, h)", "inconsistent type"), ("[mixed] y = Add (x, gone)", "gone")],
)
def test_an_invalid_model_goes_to_the_converters_authors(nodes, reason):
    original, model = (parse(f"g (float[3] x) => (float[3] y) {{ {body} }}") for body in ("y = Add (x, x)", nodes))
    result = reducer.reduce(model, original=original, target="cpu")
    assert (result.exit_code, result.verdict, result.findings["nodes"]) == (1, "conversion", ["mixed"])
    assert reason in result.summary and "converter's authors" in result.summary


@pytest.mark.parametrize("fix", [None, "fixed.onnx"])
def test_an_invalid_original_is_not_blamed_on_the_conversion(fix):
    original = parse("g (float[4,6] x) => (float[4,6] y) { y = Add (x, gone) }")
    with pytest.raises(reducer.UsageError, match="gone"):
        reducer.reduce(support.SOFTSIGN, original=original, target="cpu", fix=fix)


def test_models_that_do_not_correspond():
    other = parse("g (float[4,6] x, int64[2] ids) => (float[4,6] y) { y = Neg (x) }")
    with pytest.raises(reducer.UsageError, match=r"do not correspond.*In the original: 'ids' is int64"):
        reducer.reduce(support.SOFTSIGN, original=other, target="cpu")
