"""Rewrite pools and convolutions, whose windows and padding engines often get wrong."""

import math
from typing import Any

import numpy as np
from onnx import numpy_helper

from ...model import tensors
from .place import Nodes, Place

POOLS = ("AveragePool", "MaxPool")
PADS_ARE_AN_OPERAND = 11  # from this opset on


def with_pads(place: Place) -> Nodes:
    """Replace `auto_pad` by explicit `pads`."""
    mode = place.get("auto_pad", b"NOTSET").decode()
    if mode == "NOTSET" or place.node.op_type not in ("Conv", "ConvTranspose", *POOLS) or place.get("output_shape"):
        return None
    kernel: list[Any] = place.get("kernel_shape") or (place.dims(1) or [None] * 3)[2:]
    if None in kernel:
        return None
    ones, sizes = [1] * len(kernel), (place.dims(0) or [None] * (len(kernel) + 2))[2:]
    spans = [(width - 1) * step + 1 for width, step in zip(kernel, place.get("dilations", ones))]
    totals = []
    strides, output_padding = place.get("strides", ones), place.get("output_padding", [0] * 9)
    for span, stride, size, extra in zip(spans, strides, sizes, output_padding):
        if mode == "VALID":
            totals.append(0)
        elif place.node.op_type == "ConvTranspose":
            totals.append(span + extra - stride)
        elif stride == 1 or size is not None:
            totals.append(max(span - ((size or 0) % stride or stride), 0))
    if len(totals) < len(kernel) or min(totals) < 0:
        return None
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return [place.copy(auto_pad=None, pads=[*less, *more] if mode == "SAME_UPPER" else [*more, *less])]


def without_ceil_mode(place: Place) -> Nodes:
    """Give a pool more padding at the end, so that rounding down gives the windows that ceil_mode gives."""
    kernel = place.get("kernel_shape", [])
    if place.node.op_type not in POOLS or not place.get("ceil_mode") or place.text("auto_pad", "NOTSET") != "NOTSET":
        return None
    pads, ones = place.get("pads", [0] * 2 * len(kernel)), [1] * len(kernel)
    spans = [(width - 1) * step + 1 for width, step in zip(kernel, place.get("dilations", ones))]
    # No window may start in the padding at the end.
    ends = [
        min(end + stride, span) - 1 for end, stride, span in zip(pads[len(kernel) :], place.get("strides", ones), spans)
    ]
    if place.get("count_include_pad") and ends != pads[len(kernel) :]:
        return None
    return [place.copy(ceil_mode=None, pads=[*pads[: len(kernel)], *ends])]


def without_output_padding(place: Place) -> Nodes:
    """Let a ConvTranspose crop less at the end, in the place of adding to it."""
    added, pads = place.get("output_padding", []), place.get("pads", [])
    if place.node.op_type != "ConvTranspose" or not any(added) or not pads or place.get("output_shape"):
        return None
    ends = [end - extra for end, extra in zip(pads[len(added) :], added)]
    return [place.copy(output_padding=None, pads=[*pads[: len(added)], *ends])] if min(ends) >= 0 else None


def as_two_pools(place: Place) -> Nodes:
    """Split a pool whose windows tile the input into two pools, since kernels limit the size of a window."""
    kernel = place.get("kernel_shape", [])
    is_plain = not any(place.get("pads", [])) and set(place.get("dilations", [])) <= {1} and not place.get("ceil_mode")
    if place.node.op_type not in POOLS or len(place.node.output) > 1 or not is_plain:
        return None
    if place.get("strides") != kernel or place.get("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID"):
        return None
    inner = [max(n for n in range(1, math.isqrt(width) + 1) if width % n == 0) for width in kernel]
    outer = [width // part for width, part in zip(kernel, inner)]
    first = place.new(
        place.node.op_type, [place.node.input[0]], place.value("pooled"), kernel_shape=inner, strides=inner
    )
    second = place.copy(kernel_shape=outer, strides=outer)
    second.input[0] = first.output[0]
    return [first, second] if max(inner) > 1 else None


def as_conv(place: Place) -> Nodes:
    """Turn an AveragePool into a Conv of equal weights, as long as every window has the same number of terms."""
    if place.node.op_type != "AveragePool" or place.get("ceil_mode"):
        return None
    is_padded = any(place.get("pads", [])) or place.get("auto_pad", b"NOTSET").startswith(b"SAME")
    channels = (place.dims(0) or [None, None])[1]
    if channels is None or (is_padded and not place.get("count_include_pad")):
        return None
    kernel, element_type = place.get("kernel_shape"), place.types[place.node.input[0]].tensor_type.elem_type
    weights = tensors.to_tensor("", np.full((channels, 1, *kernel), 1 / math.prod(kernel)), element_type)
    conv = place.copy(ceil_mode=None, count_include_pad=None, group=channels)
    conv.op_type = "Conv"
    conv.input.append(place.value("weights"))
    return [place.new("Constant", [], conv.input[1], value=weights), conv]


def padded_first(place: Place) -> Nodes:
    """Pad the input of an average that counts its padding. With ceil_mode, engines disagree on what else it counts."""
    kernel = place.get("kernel_shape", [])
    if place.node.op_type != "AveragePool" or not (place.get("ceil_mode") and place.get("count_include_pad")):
        return None
    pads, strides = place.get("pads", [0] * 2 * len(kernel)), place.get("strides", [1] * len(kernel))
    before, after = pads[: len(kernel)], pads[len(kernel) :]
    sizes = (place.dims(0) or [None] * (len(kernel) + 2))[2:]
    if place.get("auto_pad", b"NOTSET") != b"NOTSET" or set(place.get("dilations", [])) - {1}:
        return None
    # A pool drops a last window that starts in its own padding, but not one that starts in the Pad's.
    if place.opset < PADS_ARE_AN_OPERAND or any(map(_may_start_in_padding, sizes, kernel, strides, before, after)):
        return None
    amounts = numpy_helper.from_array(np.array([0, 0, *before, 0, 0, *after], np.int64))
    listed = place.new("Constant", [], place.value("pads"), value=amounts)
    pool = place.copy(pads=None, count_include_pad=None)
    padding = place.new("Pad", [place.node.input[0], listed.output[0]], place.value("padded"))
    # The Max keeps an optimizer from folding the Pad back into the pool.
    apart = place.new("Max", [padding.output[0]] * 2, place.value("apart"))
    pool.input[0] = apart.output[0]
    return [listed, padding, apart, pool]


def _may_start_in_padding(size: int | None, width: int, stride: int, before: int, after: int) -> bool:
    """Return whether, along one axis and with ceil_mode, a pool's last window can start in the padding at the end."""
    if size is None or not after:
        return bool(after) and after + stride > width
    return math.ceil((before + size + after - width) / stride) * stride >= before + size
