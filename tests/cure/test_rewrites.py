"""Each rewrite gives the same results as the node that it replaces, for any attributes that it accepts."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from reducer.cure import rewrites
from tests.support import noise

SIZES = st.integers(1, 9)
AUTO_PADS = st.sampled_from(["SAME_UPPER", "SAME_LOWER", "VALID"])


def pair(most, least=1):
    return st.lists(st.integers(least, most), min_size=2, max_size=2)


def model_of(op_type, shape, weights=(), opset=17, **attributes):
    tensors = [numpy_helper.from_array(array, f"w{number}") for number, array in enumerate(weights)]
    node = helper.make_node(op_type, ["x", *(tensor.name for tensor in tensors)], ["y"], **attributes)
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, dims) for name, dims in (("x", shape), ("y", None))]
    graph = helper.make_graph([node], "g", ends[:1], ends[1:], tensors)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])


@st.composite
def padded(draw):
    op_type, kernel = draw(st.sampled_from(["Conv", "ConvTranspose", "AveragePool", "MaxPool"])), draw(pair(4))
    strides = [draw(st.integers(1, width)) for width in kernel]
    weights = [noise(2, 2, *kernel)] if "Conv" in op_type else []
    shape = [1, 2, *draw(pair(11, least=4))]
    return model_of(op_type, shape, weights, kernel_shape=kernel, strides=strides, auto_pad=draw(AUTO_PADS))


@st.composite
def tiling_pools(draw):
    kernel = draw(st.lists(st.sampled_from([1, 3, 4, 6, 9]), min_size=2, max_size=2))
    shape = [1, 2, *(width + draw(st.integers(0, 12)) for width in kernel)]
    return model_of(draw(st.sampled_from(rewrites.windows.POOLS)), shape, kernel_shape=kernel, strides=kernel)


@st.composite
def averages(draw):
    pads = draw(st.lists(st.integers(0, 1), min_size=4, max_size=4))
    attributes = {"kernel_shape": draw(pair(3, least=2)), "strides": draw(pair(3)), "dilations": draw(pair(2))}
    return model_of(
        "AveragePool", [1, 3, 8, 7], opset=19, pads=pads, count_include_pad=draw(st.booleans()), **attributes
    )


@st.composite
def averages_with_ceil_mode(draw):
    kernel = draw(pair(4, least=2))
    pads = [draw(st.integers(0, width - 1)) for width in kernel * 2]
    attributes = {"kernel_shape": kernel, "strides": draw(pair(3)), "pads": pads}
    return model_of("AveragePool", [1, 2, *draw(pair(9, least=4))], ceil_mode=1, count_include_pad=1, **attributes)


@st.composite
def layer_norms(draw):
    shape, axis = draw(st.lists(st.integers(3, 6), min_size=3, max_size=3)), draw(st.integers(-3, 2))
    return model_of("LayerNormalization", shape, [noise(*shape[axis:])], draw(st.sampled_from([17, 18])), axis=axis)


@st.composite
def sums_of_exponentials(draw):
    shape, axes = draw(st.lists(SIZES, min_size=3, max_size=3)), sorted(draw(st.sets(st.integers(0, 2), min_size=1)))
    how = {"opset": 18, "weights": [np.array(axes)]} if draw(st.booleans()) else {"axes": axes}
    return model_of("ReduceLogSumExp", shape, keepdims=draw(st.booleans()), **how)


@st.composite
def activations(draw):
    op_type = draw(st.sampled_from(["Elu", "HardSigmoid", "LeakyRelu", "Selu", "Softmax", "LogSoftmax"]))
    shape = draw(st.lists(st.integers(0, 4), min_size=1, max_size=3))
    return model_of(op_type, shape, opset=draw(st.sampled_from([14, 18])))


MODELS = {
    rewrites.with_defaults: activations() | padded(),
    rewrites.with_pads: padded(),
    rewrites.apart_by_reshape: activations(),
    rewrites.apart_by_max: activations(),
    rewrites.as_two_pools: tiling_pools(),
    rewrites.as_conv: averages(),
    rewrites.padded_first: averages_with_ceil_mode(),
    rewrites.centred_first: layer_norms(),
    rewrites.largest_first: sums_of_exponentials(),
    rewrites.by_definition: activations() | layer_norms(),
}


def result_of(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, {"x": noise(*session.get_inputs()[0].shape)})[0]


@pytest.mark.parametrize("name", rewrites.REWRITES)
@settings(max_examples=60)
@given(data=st.data())
def test_the_results_stay_the_same(name, data):
    model = data.draw(MODELS[rewrites.REWRITES[name]])
    rewritten = onnx.ModelProto.FromString(model.SerializeToString())
    try:
        rewrites.apply(rewritten, {"y": name})
    except rewrites.CannotRewrite:
        assume(False)
    assert rewritten.graph.node != model.graph.node
    np.testing.assert_allclose(result_of(rewritten), result_of(model), atol=2e-5, rtol=1e-4, strict=True)
