"""A model in ONNX's text syntax, for people to read."""

import math
import re

import onnx
from onnx import ModelProto, TensorProto, helper, numpy_helper

from ..model import graph

PRINTED_VALUES = 64
PRINTED_CHARACTERS = 16_000  # an issue holds 65,536
# ONNX's printer gives these as their bits, so that 3.0 in float16 reads 16896.
AS_BITS = re.compile(r"\b(b?float16|float[48]\w+|u?int4)(?:\[([\d,]*)\])? +(?:\w+ = +)?\{([-\d,]+)\}")


def readable(model: ModelProto) -> str:
    """Large weights are listed among the inputs, without their values."""
    model = graph.copy_of(model)
    large = [tensor for tensor in model.graph.initializer if math.prod(tensor.dims) > PRINTED_VALUES]
    model.graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in large)
    graph.retain(model.graph.initializer, [math.prod(t.dims) <= PRINTED_VALUES for t in model.graph.initializer])
    text = AS_BITS.sub(_with_numbers, _printed(model))
    return text if len(text) <= PRINTED_CHARACTERS else text[:PRINTED_CHARACTERS] + "\n..."


def without_weights(model: ModelProto) -> str | None:
    """For ONNX's parser. None if a tensor inside a node would show as its bits."""
    model = graph.copy_of(model)
    model.graph.ClearField("initializer")
    text = _printed(model)
    return None if AS_BITS.search(text) else text


def _printed(model: ModelProto) -> str:
    """The model loses its producer's name. Its header takes one line."""
    model.ClearField("producer_name")
    header, _, rest = onnx.printer.to_text(model).partition("\n>\n")
    return f"<{' '.join(header.removeprefix('<').split())}>\n{rest}".strip()


def _with_numbers(match: re.Match[str]) -> str:
    type_name, dims, bits = match.groups()
    tensor = TensorProto(
        data_type=TensorProto.DataType.Value(type_name.upper()),
        dims=[int(size) for size in re.findall(r"\d+", dims or "")],
        int32_data=[int(word) for word in bits.split(",")],
    )
    numbers = ",".join(str(float(f"{value:.5g}")) for value in numpy_helper.to_array(tensor).astype(float).flat)
    return f"{match[0].rpartition('{')[0]}{{{numbers}}}"
