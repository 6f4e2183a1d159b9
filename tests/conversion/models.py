"""Small originals, their conversions, and the steps that lead from two models to their regions."""

import logging
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from reducer.conversion import match, pair
from reducer.conversion.restore import Regions
from reducer.model import load
from tests.support import noise, parse

FEED = {"x": noise(16, 32, seed=9)}
WEIGHTS = {"u": noise(32, 32, seed=1) / 6, "w": noise(32, 32, seed=2) / 6}


def layers(names="abc", **changed):
    """Two products, each with a function behind it. Keyword arguments replace weights."""
    a, b, c = names
    nodes = f"[first] {a} = MatMul (x, u) [sine] {b} = Sin ({a}) [second] {c} = MatMul ({b}, w) [last] y = Cos ({c})"
    return parse(f"g (float[16,32] x) => (float[16,32] y) {{ {nodes} }}", **WEIGHTS | changed)


def layers_in_float16():
    nodes = "h = Cast <to = 10> (x) a = MatMul (h, u) b = Sin (a) c = MatMul (b, w) d = Cos (c) y = Cast <to = 1> (d)"
    halves = {name: weight.astype(np.float16) for name, weight in WEIGHTS.items()}
    return parse(f"g (float[16,32] x) => (float[16,32] y) {{ {nodes} }}", **halves)


def in_both_layouts(gain=1):
    """A model with channels first, its conversion that works with channels last, and a feed."""
    ports = "g (float[1,3,4,5] x) => (float[1,3,4,5] y)"
    original = parse(ports + "{ a = Sin (x) b = Mul (a, gain) y = Cos (b) }", gain=np.float32(3))
    nodes = "t = Transpose <perm = [0,2,3,1]> (x) p = Sin (t) q = Mul (p, gain) r = Cos (q) y = Transpose <perm = [0,3,1,2]> (r)"
    return original, parse(f"{ports} {{ {nodes} }}", gain=np.float32(3 * gain)), {"x": noise(1, 3, 4, 5) * 2}


def quantized(model, form):
    """The model from ONNX Runtime's quantizer. The form is "dynamic", "QDQ" or "QOperator"."""
    onnx.save(model, "float.onnx")
    types = {"weight_type": quantization.QuantType.QUInt8, "op_types_to_quantize": ["MatMul"]}
    logging.disable(logging.WARNING)
    try:
        if form == "dynamic":
            quantization.quantize_dynamic("float.onnx", "quantized.onnx", **types)
        else:
            feeds = iter([FEED])
            reader = SimpleNamespace(get_next=lambda: next(feeds, None))
            types |= {"activation_type": quantization.QuantType.QUInt8, "quant_format": quantization.QuantFormat[form]}
            quantization.quantize_static("float.onnx", "quantized.onnx", reader, **types)
    finally:
        logging.disable(logging.NOTSET)
    return onnx.load("quantized.onnx")


def loaded(model, name):
    onnx.save(model, name)
    return load.load(Path(name))


def linked(comparator, original, converted, feed=FEED):
    """Both files and their link."""
    theirs, ours = loaded(original, "original.onnx"), loaded(converted, "converted.onnx")
    return theirs, ours, pair.link_ports(theirs, SimpleNamespace(file=ours, feeds=[feed]), comparator)


def paired(comparator, original, converted, feed=FEED):
    return pair.make_pair(*linked(comparator, original, converted, feed), [feed])


def regions_of(comparator, original, converted, feed=FEED, near=0.05):
    both = paired(comparator, original, converted, feed)
    return Regions(both, match.match_tensors(both, comparator.fetch, near))


def of_original(names):
    """The names that these tensors of the original have in a pair."""
    return [f"{name}_original" for name in names]


def output_of(model, feed=FEED):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])
    return session.run(None, feed)[0]
