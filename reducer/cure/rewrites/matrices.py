"""Rewrite the Fourier transform as a product with its matrix, and a determinant as its formula."""

import math
from functools import partial

from .builder import FLOAT, INT64, Builder, Tensor
from .place import Nodes, Place

LENGTH, AXIS = 1, 2  # the operands of DFT
AXIS_IS_AN_OPERAND = 20  # from this opset on
MOST_ROWS = 4  # the formula of a determinant grows with the factorial of this
MOST_POINTS = 8192  # the matrices of a longer transform would take over half a gigabyte


def dft_by_matrix(place: Place) -> Nodes:
    """Multiply by matrices of cosines and sines. They are computed in the graph, so the length may be open."""
    dims = place.dims(0)
    if place.node.op_type != "DFT" or not dims or dims[-1] not in (1, 2):
        return None
    builder, rank = Builder(place), len(dims)
    if not place.has(AXIS):
        known = place.get("axis", -2 if place.opset >= AXIS_IS_AN_OPERAND else 1)
    elif (known := place.constant(AXIS)) is None:
        return builder.finish(
            _along_fed_axis(builder, builder.operand(AXIS).to(FLOAT).modulo(builder.constant(rank)), 0)
        )
    axis = int(known) % rank
    return builder.finish(_transform(builder, axis)) if (dims[axis] or 0) <= MOST_POINTS else None


def _along_fed_axis(builder: Builder, axis: Tensor, first: int) -> Tensor:
    """Choose by Ifs among the transforms along each axis from the `first` on."""
    along_first = partial(_transform, builder, first)
    if first == len(builder.place.dims(0) or ()) - 2:
        return along_first()
    return builder.branch(axis.equals(first), along_first, partial(_along_fed_axis, builder, axis, first + 1))


def _transform(builder: Builder, axis: int) -> Tensor:
    place, x = builder.place, builder.operand(0)
    dims = place.dims(0) or []
    last = len(dims) - 1
    is_inverse, is_one_sided = place.get("inverse"), place.get("onesided")
    gives_real = is_inverse and is_one_sided
    size = x.size(axis)
    length = (size - 1) * 2 if gives_real else size
    if place.has(LENGTH):
        length = builder.operand(LENGTH).to(FLOAT)
    half = (length / 2).apply("Floor") + 1
    rows, columns = (half if is_one_sided and not is_inverse else length).up_to(), size.up_to()
    # The remainder keeps the angles small, and so exact.
    turns = (rows.unsqueeze(1).to(INT64) * columns.to(INT64)).apply("Mod", length.to(INT64)).to(FLOAT) / length
    angles = turns * (2 * math.pi if is_inverse else -2 * math.pi)
    weights = (columns < (half if gives_real else length)).to(FLOAT)  # a longer signal is cut off
    if gives_real:  # each frequency stands for its mirror image too, unless it is its own
        weights = weights * (2 - (columns * 2).modulo(length).equals(0).to(FLOAT))
    if is_inverse:
        weights = weights / length
    order = [*(other for other in range(last) if other != axis), axis, last]
    moved = x.apply("Transpose", perm=order)
    by_cosines, by_sines = (
        (angles.apply(wave) * weights).to(x.element_type).apply("MatMul", moved) for wave in ("Cos", "Sin")
    )
    real, imaginary = by_cosines.take([0], last), by_sines.take([0], last)
    if dims[-1] == 2:
        real, imaginary = real - by_sines.take([1], last), imaginary + by_cosines.take([1], last)
    result = real if gives_real else real.apply("Concat", imaginary, axis=last)
    return result.apply("Transpose", perm=[order.index(other) for other in range(len(dims))])


def det_by_formula(place: Place) -> Nodes:
    """Expand the determinant of a small matrix along its rows."""
    dims = place.dims(0)
    if place.node.op_type != "Det" or not dims or not 0 < (dims[-1] or 0) <= MOST_ROWS:
        return None
    builder, size, row_axis = Builder(place), dims[-1] or 0, len(dims) - 2
    rows = [builder.operand(0).take(row, row_axis) for row in range(size)]
    entries = [[row.take(column, row_axis) for column in range(size)] for row in rows]

    def minor(columns: list[int]) -> Tensor:
        """Return the determinant of these columns in the last rows."""
        top = entries[size - len(columns)]
        if len(columns) == 1:
            return top[columns[0]]
        total, *terms = (top[column] * minor([other for other in columns if other != column]) for column in columns)
        for position, term in enumerate(terms):
            total = total + term if position % 2 else total - term
        return total

    return builder.finish(minor(list(range(size))))
