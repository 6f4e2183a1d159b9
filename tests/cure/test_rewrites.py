"""Each rewrite gives the same results as the node that it replaces, for any attributes that it accepts."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from reducer.cure import rewrites
from tests.support import noise, parse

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


@st.composite
def pools_with_ceil_mode(draw):
    kernel, op_type = draw(pair(4, least=2)), draw(st.sampled_from(rewrites.windows.POOLS))
    pads = [draw(st.integers(0, width - 1)) for width in kernel * 2]
    attributes = {"kernel_shape": kernel, "strides": draw(pair(3)), "pads": pads, "ceil_mode": 1}
    return model_of(op_type, [1, 2, *draw(pair(9, least=4))], opset=22, **attributes)


@st.composite
def convolutions_with_output_padding(draw):
    attributes = {"strides": [3, 3], "pads": [*draw(pair(2, 0)), *draw(pair(2))], "output_padding": draw(pair(1, 0))}
    return model_of("ConvTranspose", [1, 2, *draw(pair(5, least=2))], [noise(2, 2, 3, 3)], **attributes)


def perhaps_fed(draw, model):
    """The model, in which the weights may also be inputs, so that a rewrite cannot know their values."""
    if draw(st.booleans()):
        model.graph.input.extend(
            helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in model.graph.initializer
        )
    return model


@st.composite
def unsqueezes(draw):
    shape, count = draw(st.lists(st.integers(0, 3), max_size=3)), draw(st.integers(1, 3))
    axes = draw(st.permutations(range(len(shape) + count)))[:count]
    return model_of("Unsqueeze", shape, [np.array(axes) - draw(st.sampled_from([0, len(shape) + count]))])


@st.composite
def pads(draw, modes):
    amounts = np.array(draw(st.lists(st.integers(-1, 2), min_size=4, max_size=4)))
    model = model_of("Pad", draw(pair(7, least=5)), [amounts], opset=19, mode=draw(st.sampled_from(modes)))
    return perhaps_fed(draw, model)


@st.composite
def tiles(draw):
    return model_of("Tile", draw(pair(4)), [np.array(draw(pair(3)))], opset=draw(st.sampled_from([11, 17])))


@st.composite
def resizes(draw):
    mode = draw(st.sampled_from(["nearest", "linear", "cubic"]))
    places = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    attributes = {"mode": mode, "coordinate_transformation_mode": draw(st.sampled_from(places))}
    if mode == "nearest":
        attributes["nearest_mode"] = draw(st.sampled_from(list(rewrites.sampling.NEAREST)))
    elif draw(st.booleans()):
        attributes |= {"antialias": 1, "coordinate_transformation_mode": "half_pixel"}
    scales = np.float32([1, 1, *(draw(st.sampled_from([0.5, 0.75, 2, 2.5])) for _ in "hw")])
    model = model_of("Resize", [1, 2, *draw(pair(9, least=4))], [np.float32([]), scales], opset=19, **attributes)
    return perhaps_fed(draw, model)


@st.composite
def grid_samples(draw):
    sizes = draw(st.lists(st.integers(2, 4), min_size=2, max_size=3))
    attributes = {
        "mode": draw(st.sampled_from(["linear", "nearest"])),
        "padding_mode": draw(st.sampled_from(["zeros", "border", "reflection"])),
        "align_corners": draw(st.booleans()),
    }
    return model_of("GridSample", [2, 3, *sizes], [noise(2, *reversed(sizes), len(sizes))], opset=20, **attributes)


@st.composite
def transforms(draw):
    is_inverse, is_one_sided = draw(st.booleans()), draw(st.booleans())
    parts = draw(st.integers(1, 2)) if not is_one_sided else 2 if is_inverse else 1
    # ONNX Runtime's inverse of a one-sided spectrum is right only at the length that the spectrum has come from.
    lengths = st.integers(8, 9) if is_inverse and is_one_sided else st.integers(4, 9)
    operands = [np.array(draw(lengths)), np.array(draw(st.sampled_from([1, 2, -2])))]
    model = model_of("DFT", [2, 5, 5, parts], operands, 20, inverse=is_inverse, onesided=is_one_sided)
    return perhaps_fed(draw, model)


def on_booleans(node):
    return parse(f"g (float[3,3] x) => (bool[?,?] y) {{ b = Greater (x, zero) y = {node} }}", zero=np.float32(0))


MODELS = {
    rewrites.booleans_as_floats: st.sampled_from(["Trilu (b)", "Transpose (b)", "Equal (b, b)"]).map(on_booleans),
    rewrites.without_ceil_mode: pools_with_ceil_mode(),
    rewrites.without_output_padding: convolutions_with_output_padding(),
    rewrites.softplus_from_zero: st.just(model_of("Softplus", [3, 4])),
    rewrites.prelu_by_relus: st.just(model_of("PRelu", [2, 3, 4], [noise(3, 1)])),
    rewrites.unsqueeze_by_reshape: unsqueezes(),
    rewrites.cropped_first: pads(["constant", "edge"]),
    rewrites.pad_by_gather: pads(["edge", "reflect", "wrap"]),
    rewrites.tile_by_gather: tiles(),
    rewrites.resize_by_gather: resizes(),
    rewrites.grid_sample_by_gather: grid_samples(),
    rewrites.dft_by_matrix: transforms(),
    rewrites.det_by_formula: st.integers(1, 4).map(lambda size: model_of("Det", [3, size, size])),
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
    return session.run(None, {"x": np.asarray(noise(*session.get_inputs()[0].shape))})[0]


@pytest.mark.parametrize("name", rewrites.REWRITES)
@settings(max_examples=40)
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
