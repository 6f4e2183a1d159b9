"""Find the sizes with which a model was exported: those of its open input axes at which it runs."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

from onnx import NodeProto

from ..model import tensors
from ..model.case import Case, Feed
from ..oracle.comparator import Comparator

MOST_NUMBERS = 12
MOST_FROM_ERROR = 48
MOST_CHANGED_AXES = 3
STRIDES = (1, 2, 4, 8, 16, 32)
MISFIT = re.compile(r"Input shape:\{([\d,]+)\}, requested shape:\{([-\d,]+)\}")
Axes = Mapping[str, int]  # for each input, the axis that has one open size
Sizes = tuple[int, ...]  # one for each group of axes


def open_axes(case: Case) -> list[Axes]:
    """Return the open axes of the inputs, grouped by their name and their size in the feed, the first axes first."""
    groups: dict[object, dict[str, int]] = {}
    for value in case.model.graph.input:
        for axis, dim in enumerate(tensors.declared_dims(value) or () if value.name in case.feeds[0] else ()):
            if not isinstance(dim, int) and (size := case.feeds[0][value.name].shape[axis]):
                key = (size, dim if axis and dim else axis)
                groups.setdefault((key, axis) if value.name in groups.get(key, ()) else key, {})[value.name] = axis
    return sorted(groups.values(), key=lambda axes: max(axes.values()))


def is_batch(axes: Axes) -> bool:
    return not any(axes.values())


def size_along(feed: Feed, axes: Axes) -> int:
    return next(feed[name].shape[axis] for name, axis in axes.items())


def pick(feed: Feed, axes: Axes, positions: Sequence[int]) -> Feed:
    """Return the feed with only these positions along the axes. A position past the end starts again from the first."""
    return {**feed, **{name: feed[name].take(positions, axis, mode="wrap") for name, axis in axes.items()}}


def find_feeds_that_run(case: Case, error: str, comparator: Comparator) -> Iterator[Feed]:
    """Yield the case's one feed, on which the model has this error, at sizes at which it has none."""
    assert comparator.reference
    feed, groups, numbers = case.feeds[0], open_axes(case), _numbers_in_shapes(case)
    own = tuple(size_along(feed, axes) for axes in groups)
    likely = list(itertools.islice(_from_error(own, groups, numbers, error), MOST_FROM_ERROR))
    likely.sort(key=lambda sizes: sum(size not in numbers for size in sizes))  # an export writes its sizes down
    for sizes in dict.fromkeys([_with_one_row(own, groups), *likely, *_from_numbers(own, groups, numbers)]):
        resized = feed
        for axes, size in zip(groups, sizes):
            resized = pick(resized, axes, range(size))
        if any(outputs is not None for outputs in comparator.reference.run_each(case, [resized], comparator.timeout)):
            yield resized


def constant_sizes(node: NodeProto, case: Case) -> list[int]:
    """Return the constants in the shape that a Reshape or a Resize asks for."""
    position = {"Reshape": 1, "Resize": 3}.get(node.op_type, len(node.input))
    if position >= len(node.input):
        return []
    shape = node.input[position]
    maker = case.nodes[case.producers[shape]] if shape in case.producers else None
    pieces = maker.input if maker and maker.op_type == "Concat" else [shape]
    values = [tensors.find_constant(case.model, piece) for piece in pieces]
    return [int(size) for one in values if one is not None for size in one.flat]


def _numbers_in_shapes(case: Case) -> list[int]:
    """Return 1, and the most common numbers in the model's constant shapes."""
    numbers = Counter(size for node in case.nodes for size in constant_sizes(node, case) if size > 1)
    return [1, *(size for size, _ in numbers.most_common(MOST_NUMBERS))]


def _from_error(own: Sizes, groups: Sequence[Axes], numbers: Sequence[int], error: str) -> Iterator[Sizes]:
    """Yield the sizes that would give a failing Reshape as many elements as it asks for, the fewest changes first.

    A size inside the model is taken to be proportional to the input's, as it is behind a stride.
    """
    if not (misfit := MISFIT.search(error)):
        return
    given, asked = ([int(size) for size in shape.split(",")] for shape in misfit.groups())
    if not all(given):
        return
    ratios = {Fraction(wanted, had) for wanted in asked if wanted > 0 for had in given}
    needed = Fraction(math.prod(asked), math.prod(given)) if min(asked) > 0 else None
    if needed:  # one axis may have all of the change, or a height and a width the same part of it
        ratios |= {needed, Fraction(math.isqrt(needed.numerator), math.isqrt(needed.denominator))}
    strided = {number * stride for number in numbers for stride in STRIDES}
    choices = [
        sorted(
            {int(size * one) for one in ratios if (size * one).denominator == 1} | ({1} if is_batch(axes) else strided)
        )
        for size, axes in zip(own, groups)
    ]
    for count in range(1, MOST_CHANGED_AXES + 1):
        for changed in itertools.combinations(range(len(own)), count):
            product = needed and needed * math.prod(own[at] for at in changed)
            every = itertools.product(*(choices[at] for at in changed))
            fitting = [one for one in every if (math.prod(one) == product if needed else set(one) <= set(asked))]
            for sizes in sorted(fitting, key=lambda one: max(one) / min(one)):  # images are nearly square
                guess = tuple(dict(zip(changed, sizes)).get(at, size) for at, size in enumerate(own))
                yield from (guess, _with_one_row(guess, groups))


def _from_numbers(own: Sizes, groups: Sequence[Axes], numbers: Sequence[int]) -> Iterator[Sizes]:
    """Yield the sizes in which one axis has one of these numbers, and then those in which all but the batch have it."""
    for size in numbers:
        yield from ((*own[:at], size, *own[at + 1 :]) for at in range(len(own)))
    yield from (_with_one_row((size,) * len(own), groups) for size in numbers)


def _with_one_row(sizes: Sizes, groups: Sequence[Axes]) -> Sizes:
    return tuple(1 if is_batch(axes) else size for size, axes in zip(sizes, groups))
