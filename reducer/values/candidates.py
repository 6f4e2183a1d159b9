"""List the recipes to try in place of a tensor, the plainest first.

This is the one place where the user's values influence synthetic values. They do so through a few statistics, each
rounded to a power of two, since the exact mean of a scalar would be its value.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from ..model import tensors
from ..model.case import Recipe
from .recipes import TEXTS

# Every list of recipes starts with these four, so each can be tried on all tensors at once.
PLAIN, SIGNED, NOISE, ALIKE = range(4)
SAMPLE = 1 << 16
LARGEST_EXPONENT = 1023


def recipes_for(array: np.ndarray, element_type: int, sizes: Collection[int], avoid_ties: bool) -> list[Recipe]:
    """Return the recipes to try in place of this array, the plainest first.

    `sizes` are the dimensions in the case, which lengths and indices must agree with.
    """
    if element_type == TensorProto.STRING:
        recipes = _texts(array, avoid_ties)
    elif tensors.is_float(element_type):
        recipes = _floats(array, element_type, avoid_ties)
    elif tensors.is_integer(element_type):
        recipes = _integers(array, element_type, sizes, avoid_ties)
    else:
        recipes = _flags(array, sizes)
    return [replace(recipe, rank=rank) for rank, recipe in enumerate(recipes)]


def plain_lists(array: np.ndarray) -> list[tuple[float, ...]]:
    """Return plain numbers to try for a list of sizes, bounds or scales, where random numbers rarely fit.

    A tuple of one number stands for all entries.
    """
    if array.dtype.kind == "f":
        return [(1.0,), (2.0,), (0.5,)]
    flattening = [(-1, *[1] * (array.size - 1))] if array.size > 1 else []
    return [(1,), (0,), (2,), (-1,), *flattening]


def specials(array: np.ndarray) -> tuple[float, ...]:
    """Return which of NaN and the two infinities the array has.

    They are our own constants and not copies, since a NaN's spare bits can hold a code.
    """
    others = array[~np.isfinite(array)]
    has = {-math.inf: (others < 0).any(), math.inf: (others > 0).any(), math.nan: np.isnan(others).any()}
    return tuple(number for number, found in has.items() if found)


def power_below(number: float) -> float:
    """Round a number towards zero to a power of two, and keep its sign."""
    return _power_of_two(number, 0)


def nearest_power(number: float) -> float:
    return _power_of_two(number, 0.5)


def power_above(number: float) -> float:
    return _power_of_two(number, 1)


def _power_of_two(number: float, shift: float) -> float:
    if not number:
        return 0.0
    exponent = min(math.floor(math.log2(abs(number)) + shift), LARGEST_EXPONENT)
    return math.copysign(2.0**exponent, number)


def resembling(finite: np.ndarray) -> Recipe:
    """Return a recipe for noise with the rough sign, offset and spread of these values. Outliers do not count."""
    stride = finite.size // SAMPLE
    if stride % 2 == 0:  # an even stride could stay in one column
        stride += 1
    quarters = finite.ravel()[::stride].astype(float) / 4  # so that the difference of two huge values is finite
    if not quarters.size:
        return Recipe("noise")
    below, middle, above = np.quantile(quarters, [0.16, 0.5, 0.84], method="nearest").tolist()
    spread = 4 * ((above - below) / 2)  # the standard deviation, if the values were normal
    if not spread:  # most of them are equal
        spread = 4 * float(np.abs(quarters - middle).mean())
    if not spread and finite.size == 1:  # a filled tensor stays filled, but a single number gets a spread
        spread = abs(middle) / 2
    offset = nearest_power(4 * middle) if abs(4 * middle) >= spread else 0.0
    low = 0 if finite.min() >= 0 else -math.inf
    high = 0 if finite.min() < 0 and finite.max() <= 0 else math.inf
    return Recipe("noise", low, high, offset, nearest_power(spread), statistics=("sign", "offset", "spread"))


def _with_statistic(recipe: Recipe, statistic: str, **changes: object) -> Recipe:
    """Return the recipe with these changes, and with a note of the statistic that they use."""
    return replace(recipe, statistics=(*recipe.statistics, statistic), **changes)  # type: ignore[arg-type]


def _floats(array: np.ndarray, element_type: int, avoid_ties: bool) -> Iterator[Recipe]:
    finite = array[np.isfinite(array)]
    alike = resembling(finite)
    positive = alike.low == 0
    sign = ("sign",) if positive else ()
    if avoid_ties and np.unique(array).size == array.size:  # a tie of ours could break another way on each side
        alike = _with_statistic(alike, "has no ties", pattern="fine", repeats=False)
        distinct = Recipe("whole", 1, distinct="all", statistics=("has no ties",))
        yield distinct
        yield _with_statistic(distinct, "sign", low=1 if positive else -(array.size // 2))
    else:
        yield Recipe("whole", 1, 4, varied=True)
        yield Recipe("whole", 1 if positive else -4, 4, seed=1, statistics=sign)
    yield Recipe(alike.pattern, alike.low if positive else -math.inf, repeats=alike.repeats, statistics=sign)

    special = specials(array)
    if special:
        alike = _with_statistic(alike, "has NaN or infinity", planted=special)
    yield alike
    fine = replace(alike, pattern="fine")
    yield fine
    for name, planted in _landmarks(finite, element_type):
        for every in (0, 3, 1):
            yield _with_statistic(alike, name, planted=(*special, *planted), plant_every=every)
    if special:
        yield replace(alike, plant_every=3)
        yield replace(alike, plant_every=1)
    for factor in (2, 0.5, 4):  # rounding to a power of two may have crossed the threshold that matters
        yield replace(fine, offset=fine.offset * factor, spread=fine.spread * factor)
        yield replace(fine, offset=fine.offset * factor) if fine.offset else replace(fine, seed=int(factor * 8))
    yield _with_statistic(alike, "has ties", planted=(alike.offset + alike.spread, alike.offset), plant_every=1)
    yield _with_statistic(fine, "order", order=1)
    for seed in range(2, 6):
        yield replace(fine if seed % 2 else alike, seed=seed)


def _landmarks(finite: np.ndarray, element_type: int) -> Iterator[tuple[str, tuple[float, ...]]]:
    """Yield special values that noise would miss, each with the name of its statistic."""
    nonzero = finite[finite != 0]
    if nonzero.size < finite.size:
        yield "has zeros", (0.0,)
        if np.signbit(finite[finite == 0]).any():
            yield "has negative zeros", (-0.0,)
    if nonzero.size:
        sizes = np.abs(nonzero)
        peak, least = float(nonzero[sizes.argmax()]), float(nonzero[sizes.argmin()])
        yield "peak", (float(np.clip(power_above(peak), *tensors.limits(element_type))),)
        yield "peak", (power_below(peak),)
        if abs(least) < 1e-4:
            yield "least size", (power_below(least),)
        if (nonzero % 1 == 0.5).any():
            yield "has halves", (0.5, 2.5, -1.5)


def _integers(array: np.ndarray, element_type: int, sizes: Collection[int], avoid_ties: bool) -> Iterator[Recipe]:
    least, most = int(array.min()), int(array.max())
    floor, ceiling = tensors.limits(element_type)
    ceiling = min(ceiling, 2**63 - 1)
    low = int(power_below(least)) if least < 0 else min(least, 1)
    high = int(power_below(most))
    inside = Recipe("whole", min(low, high), high, statistics=("range",))
    distinct = list(_without_collisions(array)) if avoid_ties else []
    if distinct:
        yield from (distinct[0], distinct[0], distinct[-1])
    else:
        yield _fitting_anywhere(array, sizes)
        yield replace(inside, low=min(max(inside.low, -4), 4), high=min(max(high, -4), 4), seed=1)
        yield inside
    order = _order(array)
    if most in sizes or most + 1 in sizes:  # a length, or the last index: it tells no more than the shapes do
        start = most if least == most else inside.low
        yield Recipe("whole", start, most, planted=(most, start), order=order, statistics=("a size", "order"))
    else:
        yield _with_statistic(inside, "order", planted=(high,), order=order)
    yield from distinct
    yield Recipe("count")
    yield Recipe("whole", 0, 1)
    yield resembling(array)
    if above := [size for size in sizes if size > most]:
        yield Recipe("whole", max(low, 0), min(above) - 1, planted=(min(above) - 1,), statistics=("a size",))
    wide = Recipe("whole", max(2 * low, floor) if low < 0 else low, min(2 * max(high, 0) + 1, ceiling))
    for seed in range(3):
        yield _with_statistic(wide, "range", seed=seed)
    for planted in ((wide.high,), (wide.low,), (wide.low, wide.high)):
        yield _with_statistic(wide, "range", planted=planted, plant_every=1)
    yield replace(inside, low=high)


def _fitting_anywhere(array: np.ndarray, sizes: Collection[int]) -> Recipe:
    """Return a recipe for integers that are valid as an index, a length or a divisor.

    It uses no statistic, since for a mask a statistic would reveal the values.
    """
    is_quantized = array.itemsize == 1
    last_indices = [] if is_quantized else [size - 1 for size in sizes if size > 1]
    return Recipe("whole", 1, min([4, *last_indices]))


def _order(array: np.ndarray) -> int:
    """Return 1 if the array rises along its last axis, -1 if it falls, and 0 otherwise."""
    if not array.ndim:
        return 0
    rises = np.diff(array.astype(float))
    if (rises >= 0).all():
        return 1
    return -1 if (rises <= 0).all() else 0


def _without_collisions(indices: np.ndarray) -> Iterator[Recipe]:
    """Yield recipes for indices that are distinct in the same way as these.

    Two writes to one place race on a GPU, which would be a failure of our own making.
    """
    recipe = Recipe("whole", statistics=("has no ties",))
    rows = indices.reshape(-1, indices.shape[-1] if indices.ndim else 1)
    if len(np.unique(rows, axis=0)) == len(rows) and np.unique(indices).size < indices.size:
        yield replace(recipe, distinct="rows", offset=int(np.ptp(rows, axis=0).argmax()))
    if np.unique(indices).size == indices.size:
        yield replace(recipe, distinct="all")
    for axis, size in enumerate(indices.shape):
        if size > 1 and np.diff(np.sort(indices, axis), axis=axis).all():
            yield replace(recipe, distinct=str(axis))


def _flags(array: np.ndarray, sizes: Collection[int]) -> Iterator[Recipe]:
    for seed, order in enumerate((0, 0, 1, -1)):
        yield Recipe("whole", 0, 1, seed=seed, order=order)
    yield Recipe("whole", 1, 1)
    yield Recipe("whole", 0, 0)
    count = int(array.sum())  # it may be exact only where a dimension tells it anyway
    yield Recipe("trues", offset=count if count in sizes else power_below(count), statistics=("how many are true",))


def _texts(array: np.ndarray, avoid_ties: bool) -> Iterator[Recipe]:
    for pattern in TEXTS:
        yield Recipe(pattern, 0, 3, spread=0, distinct="all" if avoid_ties else "")
    yield Recipe("word", 0, 3, spread=0, distinct="" if avoid_ties else "all")
    longest = power_above(max(map(len, array.flat)))
    yield Recipe("word", 0, 3, spread=longest, distinct="all", statistics=("length",))
