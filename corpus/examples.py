"""The models of docs/recipes.md. Each function writes its files into the current folder."""

import os
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from . import bugs, network

PROGRAMS = Path(__file__).with_name("programs")
HEADER = '<ir_version: 8, opset_import: ["" : 17]>\n'
ENCODER = """g (float[1,T,80] speech, int64[1] length, int64 offset) => (float[?,?,?,?] y)
    <int64[1] zero = {0}, int64[1] one = {1}, int64[4] shape = {1,-1,8,3}, float[4] scales = {1,2,2,1}> {
    end = Unsqueeze (offset, zero) frames = Slice (speech, end, length, one) h = MatMul (frames, w) t = Tanh (h)
    grid = Reshape (t, shape) y = Resize <mode = "linear"> (grid, "", scales) }"""
UNPOOLING = """g (float[1,2,H,W] image) => (float[?,?,?,?] y) <int64[2] two = {-1,2}, int64[4] four = {1,1,-1,2}> {
    c = Conv <pads = [1,1,1,1]> (image, w) r = Relu (c) p, i = MaxPool <kernel_shape = [2,2], strides = [2,2]> (r)
    u = MaxUnpool <kernel_shape = [2,2], strides = [2,2]> (p, i) rows = Reshape (u, two)
    normed = BatchNormalization (rows, a, a, a, a) y = Reshape (normed, four) }"""
DECODER = """g (int64[1,T] input_ids, float16[1,P,32] past) => (float16[1,T,50] logits, float16[1,?,32] present) {
    e = Gather (table, input_ids) k = MatMul (e, wk) present = Concat <axis = 1> (past, k)
    t = Transpose <perm = [0,2,1]> (present) s = MatMul (e, t) p = Softmax (s) v = MatMul (p, present)
    logits = MatMul (v, out) }"""
UPSAMPLING = """g (float[1,3,12,12] image) => (float[1,2,18,18] y) <float[4] scales = {1,1,1.5,1.5}> {
    c = Conv <pads = [1,1,1,1]> (image, w) r = Relu (c) large = Resize <nearest_mode = "ceil"> (r, "", scales)
    m = Conv (large, v) y = Sigmoid (m) }"""
NET = """\
import torch
from torch import nn


def build():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AvgPool2d(2, divisor_override=3), nn.Conv2d(8, 4, 3)
    return nn.Sequential(*layers).eval()
"""
RUN_MODEL = '''\
"""Like a C++ program, this reads raw files, and aborts on an exception."""
import os, sys
import numpy as np
import onnxruntime

model, raw = sys.argv[1:]
feed = {}
for line in open(os.path.join(raw, "inputs.txt")):
    file, kind, shape, name = line.rstrip("\\n").split("\\t")
    feed[name] = np.fromfile(os.path.join(raw, file), kind).reshape([int(n) for n in shape.split("x") if n])
try:
    onnxruntime.preload_dlls()
    onnxruntime.InferenceSession(model, providers=["CUDAExecutionProvider"], enable_fallback=False).run(None, feed)
except Exception as error:
    print("run_model:", error, flush=True)
    os.abort()
'''
GENERATE = """\
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("decoder.onnx", providers=["CPUExecutionProvider"])
past = np.zeros((1, 0, 32), np.float16)
for ids in ([3, 17, 5, 40], [9], [22]):
    _, past = session.run(None, {"input_ids": np.array([ids]), "past": past})
"""


def ocr() -> None:
    model, _ = network.hide([bugs.load("cuda_lstm_with_computed_bias").model], width=256)
    onnx.save(model, "ocr.onnx")


def pooling() -> None:
    model, feed = network.hide([bugs.load("pad_folded_into_average").model])
    onnx.save(model, "pooling.onnx")
    np.savez("inputs.npz", **feed)


def encoder() -> None:
    normal = network.Builder().normal
    onnx.save(_parsed(ENCODER, w=normal(80, 24, scale=0.1)), "encoder.onnx")
    normal(1, 515, 80).tofile("speech.bin")


def dilated() -> None:
    model, _ = network.hide([bugs.load("tensorrt_dilated_pooling").model], blocks=4)
    onnx.save(model, "dilated.onnx")


def unpool() -> None:
    normal = network.Builder().normal
    onnx.save(_parsed(UNPOOLING, w=normal(2, 2, 3, 3), a=np.abs(normal(2))), "unpool.onnx")
    Path("run_model.py").write_text(RUN_MODEL)


def detector() -> None:
    """The saved output is that of a program which divides the image by 255 once too often."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    model, feed = network.hide()
    ((name, image),) = feed.items()
    onnx.save(model, "detector.onnx")
    np.save("image.npy", image)
    session = onnxruntime.InferenceSession("detector.onnx", providers=["CPUExecutionProvider"])
    np.save("saved.npy", session.run(None, {name: image / 255})[0])


def decoder() -> None:
    normal = network.Builder().normal
    shapes = {"table": (50, 32), "wk": (32, 32), "out": (32, 50)}
    model = _parsed(DECODER, **{name: normal(*shape, scale=0.3).astype(np.float16) for name, shape in shapes.items()})
    Path("decoder.onnx.data").unlink(missing_ok=True)  # onnx would append to it
    onnx.save(model, "decoder.onnx", save_as_external_data=True, location="decoder.onnx.data")
    Path("generate.py").write_text(GENERATE)


def quantized() -> None:
    """One huge feature, which the next product ignores, sets the scale of all the others."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.quantization import quantize_dynamic

    net, width = network.Builder(), 32
    spike, weight = np.zeros(width, np.float32), net.normal(width, width, scale=width**-0.5)
    spike[0], weight[0] = 3000, 0
    y = net.block(net.op("MatMul", net.op("Add", net.block("x", width), spike), weight), width)
    first, last = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", width])] for name in ("x", y))
    graph = helper.make_graph(net.nodes, "net", first, last, net.weights)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), "fp32.onnx")
    quantize_dynamic("fp32.onnx", "int8.onnx")
    Path("samples").mkdir(exist_ok=True)
    for number in range(3):
        np.savez(f"samples/{number}.npz", x=net.normal(12, width))


def exported() -> None:
    import torch

    Path("net.py").write_text(NET)
    module = runpy.run_path("net.py")["build"]()
    torch.onnx.export(module, (torch.randn(1, 3, 16, 16),), "model.onnx", dynamo=False)


def browser() -> None:
    onnx.save(network.hide([bugs.load("web_dequantize_in_blocks").model], blocks=4)[0], "model.onnx")


def native() -> None:
    onnx.save(network.hide([bugs.load("transposed_times_vector").model])[0], "model.onnx")
    shutil.copy(PROGRAMS / "run_model.cpp", ".")


def opencv() -> None:
    normal = network.Builder().normal
    onnx.save(_parsed(UPSAMPLING, w=normal(4, 3, 3, 3), v=normal(2, 4, 1, 1)), "model.onnx")
    shutil.copy(PROGRAMS / "run_opencv.py", ".")


EXAMPLES = {
    make.__name__: make
    for make in (
        ocr,
        pooling,
        encoder,
        dilated,
        unpool,
        detector,
        decoder,
        quantized,
        exported,
        browser,
        native,
        opencv,
    )
}


def _parsed(text: str, **weights: np.ndarray) -> onnx.ModelProto:
    model = onnx.parser.parse_model(HEADER + text)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model
