"""Rewrite operators that pick and blend elements as Gathers, whose positions are computed in the graph.

Every engine has Gather, and the positions follow ONNX's formulas, whichever modes the engine knows itself.
"""

import itertools
from typing import NamedTuple

from ...model import tensors
from .builder import FLOAT, INT64, LEAST_OPSET, Builder, Tensor
from .place import Nodes, Place

NEAREST = {  # the number to add, and how to round the sum
    "round_prefer_floor": (-0.5, "Ceil"),
    "round_prefer_ceil": (0.5, "Floor"),
    "floor": (0, "Floor"),
    "ceil": (0, "Ceil"),
}
ROI, SCALES, SIZES = 1, 2, 3  # the operands of Resize


class Axis(NamedTuple):
    """This holds the sizes of one axis of a Resize, each as a scalar in the graph."""

    before: Tensor
    after: Tensor
    scale: Tensor
    start: Tensor | None  # of the region that is cropped, from 0 to 1
    end: Tensor | None


def resize_by_gather(place: Place) -> Nodes:
    """Resize one axis after the other. Each new element is a weighted sum of the old ones near its position."""
    dims = place.dims(0)
    if place.node.op_type != "Resize" or place.opset < LEAST_OPSET or not dims:
        return None
    is_nearest = place.text("mode", "nearest") == "nearest"
    if not is_nearest and not tensors.is_float(place.element_type(0)):
        return None
    builder = Builder(place)
    result = builder.operand(0)
    for axis, sizes in _resized_axes(builder, len(dims)).items():
        positions = _source_positions(sizes, place.text("coordinate_transformation_mode", "half_pixel"))
        later_axes = len(dims) - axis - 1
        if is_nearest:
            shift, rounding = NEAREST[place.text("nearest_mode", "round_prefer_floor")]
            result = result.take((positions + shift).apply(rounding).clip(0, sizes.before - 1), axis)
        else:
            result = _blend(result, axis, later_axes, positions, sizes)
        if sizes.start:
            is_outside = ((positions < 0) | (positions > sizes.before - 1)).with_trailing_axes(1, later_axes)
            result = is_outside.choose(place.get("extrapolation_value", 0.0), result)
    return builder.finish(result)


def _resized_axes(builder: Builder, rank: int) -> dict[int, Axis]:
    """Return the axes of a Resize with their sizes, except those that are known to stay as they are."""
    place, x = builder.place, builder.operand(0)
    axes = [axis % rank for axis in place.get("axes", range(rank))]
    before = x.shape().take(axes).to(FLOAT)
    policy = place.text("keep_aspect_ratio_policy", "stretch")
    if not place.has(SIZES):
        scales = builder.operand(SCALES)
        after = (before * scales).apply("Floor")
    elif policy == "stretch":
        after = builder.operand(SIZES).to(FLOAT)
        scales = after / before
    else:
        ratios = builder.operand(SIZES).to(FLOAT) / before
        scales = ratios.apply("ReduceMin" if policy == "not_larger" else "ReduceMax")
        scales = scales.apply("Expand", before.shape())
        after = (before * scales + 0.5).apply("Floor")
    crops = place.text("coordinate_transformation_mode", "") == "tf_crop_and_resize"
    known = None if crops or place.has(SIZES) else place.constant(SCALES)
    found = {}
    for at, axis in enumerate(axes):
        if known is None or known[at] != 1:
            start, end = (builder.operand(ROI).to(FLOAT).take(at + skip) if crops else None for skip in (0, len(axes)))
            found[axis] = Axis(before.take(at), after.take(at), scales.take(at), start, end)
    return found


def _source_positions(axis: Axis, mode: str) -> Tensor:
    """Return where each new element lies among the old ones."""
    index, is_single = axis.after.up_to(), axis.after < 2
    last_old, last_new = axis.before - 1, (axis.after - 1).apply("Max", 1)
    if axis.start and axis.end:
        spread = axis.start * last_old + index * (axis.end - axis.start) * last_old / last_new
        return is_single.choose((axis.start + axis.end) * 0.5 * last_old, spread)
    if mode == "align_corners":
        return index * last_old / last_new
    if mode == "asymmetric":
        return index / axis.scale
    if mode == "tf_half_pixel_for_nn":
        return (index + 0.5) / axis.scale
    centred = (index + 0.5) / axis.scale - 0.5
    if mode == "half_pixel_symmetric":
        return centred + axis.before / 2 * (1 - axis.after / (axis.scale * axis.before))
    return is_single.choose(0, centred) if mode == "pytorch_half_pixel" else centred


def _blend(x: Tensor, axis: int, later_axes: int, positions: Tensor, sizes: Axis) -> Tensor:
    """Interpolate along one axis, linearly or cubically. With antialias, a smaller scale blends more elements."""
    builder, place = x.builder, x.builder.place
    is_cubic = place.text("mode", "") == "cubic"
    squeeze = sizes.scale.apply("Min", 1) if place.get("antialias") else builder.constant(1)
    reach = (builder.constant(2 if is_cubic else 1) / squeeze).apply("Ceil")
    taps = positions.apply("Floor").unsqueeze(1) + ((reach * 2).up_to() - reach + 1)
    distances = ((taps - positions.unsqueeze(1)) * squeeze).apply("Abs")
    weights = _cubic(distances, place.get("cubic_coeff_a", -0.75)) if is_cubic else (1 - distances).apply("Max", 0)
    if place.get("exclude_outside"):
        weights = ((taps < 0) | (taps > sizes.before - 1)).choose(0, weights)
    weights = (weights / weights.sum(1, keepdims=True)).with_trailing_axes(2, later_axes)
    return _weighted(x.take(taps.clip(0, sizes.before - 1), axis), weights).sum(axis + 1)


def _cubic(distance: Tensor, slope: float) -> Tensor:
    near = (distance * (slope + 2) - (slope + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * slope
    return (distance < 1).choose(near, (distance > 2).choose(0, far))


def _weighted(values: Tensor, weights: Tensor) -> Tensor:
    """Return the products, in which a weight of zero gives zero even for an infinite value."""
    return weights.equals(0).choose(0, values * weights.to(values.element_type))


def grid_sample_by_gather(place: Place) -> Nodes:
    """Sample a picture or a volume at the corners around each point of the grid, and blend them."""
    dims, mode = place.dims(0), place.text("mode", "linear")
    if place.node.op_type != "GridSample" or not dims or "cubic" in mode or not tensors.is_float(place.element_type(0)):
        return None
    builder, axes = Builder(place), range(2, len(dims))
    x, grid = builder.operand(0), builder.operand(1).to(FLOAT)
    batch, channels = x.size(0), x.size(1)
    new_sizes = grid.shape().take([axis - 1 for axis in axes])
    count = new_sizes.to(FLOAT).apply("ReduceProd", keepdims=0)
    flat = x.reshape(
        builder.stack([batch, channels, x.shape().take(list(axes)).to(FLOAT).apply("ReduceProd", keepdims=0)])
    )
    points = grid.reshape(builder.stack([batch, builder.constant(1), count, builder.constant(len(axes))]))
    # The grid names the last axis first.
    along_axes = [_corners(points.take(len(dims) - 1 - axis, 3), x.size(axis), mode) for axis in axes]
    terms = []
    for corner in itertools.product(*along_axes):
        index, weight = builder.constant(0, INT64), builder.constant(1)
        for axis, (position, factor) in zip(axes, corner):
            index, weight = index * x.size(axis).to(INT64) + position.to(INT64), weight * factor
        for_channels = index.apply("Expand", builder.stack([batch, channels, count]).to(INT64))
        terms.append(_weighted(flat.apply("GatherElements", for_channels, axis=2), weight))
    shape = x.shape().take([0, 1]).apply("Concat", new_sizes, axis=0)
    return builder.finish(sum(terms[1:], terms[0]).reshape(shape))


def _corners(coordinate: Tensor, size: Tensor, mode: str) -> list[tuple[Tensor, Tensor]]:
    """Return the positions around each point along one axis, each with its weight. Outside, the weight is zero."""
    place, last = size.builder.place, size - 1
    margin = 0 if place.get("align_corners") else 0.5
    span = last + 2 * margin
    position = (coordinate + 1) / 2 * span
    padding = place.text("padding_mode", "zeros")
    if padding == "reflection":
        position = _reflect(position, span)
    position = position - margin if padding == "zeros" else (position - margin).clip(0, last)
    if mode == "nearest":
        corners = [(position.apply("Round"), size.builder.constant(1))]
    else:
        low = position.apply("Floor")
        corners = [(low, 1 - (position - low)), (low + 1, position - low)]
    return [(at.clip(0, last), ((at < 0) | (at > last)).choose(0, weight)) for at, weight in corners]


def _reflect(position: Tensor, span: Tensor) -> Tensor:
    """Fold positions into the range from 0 to `span`, as between two mirrors."""
    period = (span * 2).apply("Max", 1)
    folded = position.modulo(period)
    return folded.apply("Min", period - folded)


def pad_by_gather(place: Place) -> Nodes:
    """Pad with the input's own elements by looking them up, one axis after the other."""
    dims, mode = place.dims(0), place.text("mode", "constant")
    if place.node.op_type != "Pad" or place.opset < LEAST_OPSET or not dims or mode == "constant" or place.has(3):
        return None
    builder, known = Builder(place), place.constant(1)
    result, pads = builder.operand(0), builder.operand(1).to(FLOAT)
    for axis in range(len(dims)):
        if known is not None and not known[axis :: len(dims)].any():
            continue
        before, after, size = pads.take(axis), pads.take(axis + len(dims)), result.size(axis)
        kept = size + before.apply("Min", 0) + after.apply("Min", 0)  # a negative pad crops first
        index = (size + before + after).up_to() - before.apply("Max", 0)
        if mode == "wrap":
            index = index.modulo(kept)
        else:
            index = _reflect(index, kept - 1) if mode == "reflect" else index.clip(0, kept - 1)
        result = result.take(index - before.apply("Min", 0), axis)
    return builder.finish(result)


def cropped_first(place: Place) -> Nodes:
    """Let a Slice do what the negative pads of a Pad do."""
    dims, known = place.dims(0), place.constant(1) if place.has(1) else None
    if place.node.op_type != "Pad" or place.opset < LEAST_OPSET or not dims or place.has(3):
        return None
    if known is not None and known.min() >= 0:
        return None
    builder, axes = Builder(place), range(len(dims))
    x, pads = builder.operand(0), builder.operand(1).to(FLOAT)
    crops = pads.apply("Min", 0).to(INT64)
    cropped = x.apply("Slice", -crops.take(list(axes)), x.shape() + crops.take([axis + len(dims) for axis in axes]))
    pad = place.copy()
    pad.input[:2] = cropped.name, pads.apply("Max", 0).to(INT64).name
    return [*builder.nodes, pad]


def tile_by_gather(place: Place) -> Nodes:
    """Repeat the input by looking its elements up, one axis after the other."""
    dims = place.dims(0)
    if place.node.op_type != "Tile" or place.opset < LEAST_OPSET or not dims:
        return None
    builder = Builder(place)
    result, repeats = builder.operand(0), builder.operand(1).to(FLOAT)
    for axis in range(len(dims)):
        size = result.size(axis)
        result = result.take((size * repeats.take(axis)).up_to().modulo(size), axis)
    return builder.finish(result)
