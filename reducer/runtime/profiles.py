"""Carry the user's shape profile, which tells TensorRT the range of each open size, over to cases with other inputs.

A profile names inputs, and a cut has new ones. So ranges go by what was fed. If `ids` was fed as 3x17 within 1x1 to
8x512, then an edge that is fed as 3x17x64, with two open sizes, gets 1x1x64 to 8x512x64. An open size that is neither 3
nor 17 gets just the sizes that it is fed.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..errors import UsageError
from ..model import tensors
from ..model.case import Case
from ..model.names import Names
from .sides import Side

Shape = tuple[int, ...]
ENTRY = re.compile(r"\s*'?(.+?)'?\s*:\s*(-?\d{1,18}(?:[xX]-?\d{1,18})*)\s*")
MOST_SIZES = 8  # an integer input with at most this many values may be a shape


class Range(NamedTuple):
    """A Range holds the smallest, the usual and the largest shape of one input."""

    least: Shape
    usual: Shape
    most: Shape

    def holds(self, shape: Shape) -> bool:
        within = all(low <= size <= high for low, size, high in zip(self.least, shape, self.most))
        return within and len(shape) == len(self.least)


@dataclass(frozen=True)
class Profile:
    """A Profile holds the user's ranges, by what was fed. An empty one gives each input just the shapes it is fed."""

    by_shape: Mapping[Shape, Range] = field(default_factory=dict)
    by_values: Mapping[Shape, Range] = field(default_factory=dict)  # for inputs whose values are a shape
    computed: Mapping[str, Range] = field(default_factory=dict)  # the inputs of a provider's later partitions


def is_given(side: Side) -> bool:
    """Return whether the side's options hold a shape profile."""
    return any(map(side.option, side.facts.profile_keys))


def builds_for(side: Side, case: Case) -> int:
    """Return how many engines the side builds to run this case.

    Without a profile, each shape outside the range of the earlier ones makes the provider build again.
    """
    if not side.facts.builds or is_given(side) or side.engine.builds_for_feeds or side.build_only:
        return int(side.facts.builds)
    fed = [tuple(size for array in feed.values() for size in array.shape) for feed in case.feeds]
    builds, seen = 1, None
    for sizes in fed:
        builds += seen is not None and not seen.holds(sizes)
        seen = _around([seen.least, seen.most, sizes] if seen else [sizes], sizes)
    return builds


def read(side: Side, case: Case, names: Names) -> Profile | None:
    """Return the side's profile for the user's whole model, or None. Raise UsageError if a sample does not fit."""
    if not is_given(side):
        return None
    values = {names.restore(name): name for name in (*case.producers, *case.feeds[0])}
    open_inputs = _open_inputs(case)
    by_shape: dict[Shape, Range] = {}
    by_values: dict[Shape, Range] = {}
    computed: dict[str, Range] = {}
    for users_name, given in parse(side).items():
        name = values.get(users_name)
        if name is None:
            raise UsageError(f"the shape profile names '{users_name}', which the model lacks; correct it")
        if name in open_inputs:
            for shape in (feed[name].shape for feed in case.feeds):
                if not given.holds(shape):
                    raise UsageError(
                        f"'{users_name}' is fed as {_text(shape)}, outside its profile of {_text(given.least)} to "
                        f"{_text(given.most)}; widen the profile, or give --inputs or --shape within it"
                    )
                by_shape[shape] = given
        elif name in case.feeds[0]:
            by_values |= {_as_shape(feed[name]): given for feed in case.feeds if _as_shape(feed[name])}
        else:
            computed[name] = given
    return Profile(by_shape, by_values, computed)


def parse(side: Side) -> dict[str, Range]:
    """Return the range of each input that the side's options name."""
    least, usual, most = (_entries(key, side.option(key)) for key in side.facts.profile_keys)
    if not least.keys() == usual.keys() == most.keys():
        raise UsageError(f"{', '.join(side.facts.profile_keys)} must all be given, and name the same inputs")
    ranges = {}
    for name in least:
        if len({len(shape) for shape in (*least[name], *usual[name], *most[name])}) > 1:
            raise UsageError(f"the shape profile gives '{name}' shapes of different ranks; correct it")
        ranges[name] = _around(
            [*least[name], *most[name]], usual[name][0]
        )  # a name repeats if there are several profiles
    return ranges


def applied(side: Side, profile: Profile, case: Case) -> Side:
    """Return the side with a profile for this case, unless it has its own."""
    if is_given(side):
        return side
    ranges = {name: given for name, given in profile.computed.items() if name in case.producers}
    open_inputs = _open_inputs(case)
    for name, array in case.feeds[0].items() if case.feeds else ():
        if name in open_inputs:
            ranges[name] = _range_for([feed[name].shape for feed in case.feeds], open_inputs[name], profile)
        elif _as_shape(array) in profile.by_values:
            ranges[name] = profile.by_values[_as_shape(array)]
    if not ranges:
        return side
    texts = [",".join(f"{name}:{_text(found[part])}" for name, found in ranges.items()) for part in range(3)]
    return side.with_settings([side.spelled(key, text) for key, text in zip(side.facts.profile_keys, texts)])


def _range_for(fed: Sequence[Shape], declared: tensors.Dims, profile: Profile) -> Range:
    """Return the range for an input that is fed these shapes. Each open size gets the user's range for it."""
    known = profile.by_shape.get(fed[0])
    least, usual, most = list(fed[0]), list(fed[0]), list(fed[0])
    for axis, (size, dim) in enumerate(zip(fed[0], declared)):
        if isinstance(dim, int):
            continue
        if known:
            least[axis], usual[axis], most[axis] = (shape[axis] for shape in known)
        else:
            least[axis], usual[axis], most[axis] = _range_of_size(size, profile)
    return _around([*fed, tuple(least), tuple(most)], tuple(usual))


def _range_of_size(size: int, profile: Profile) -> tuple[int, int, int]:
    """Return the smallest, usual and largest value of the first ranged axis that was fed with this size."""
    for shape, (least, usual, most) in profile.by_shape.items():
        for axis in range(len(shape)):
            if shape[axis] == size and least[axis] < most[axis]:
                return least[axis], usual[axis], most[axis]
    return size, size, size


def _around(shapes: Sequence[Shape], usual: Shape) -> Range:
    """Return the smallest range that holds all these shapes."""
    return Range(tuple(map(min, zip(*shapes))), usual, tuple(map(max, zip(*shapes))))


def _entries(key: str, text: str) -> dict[str, list[Shape]]:
    """Parse a text such as `ids:1x8,mask:1x8` into the shapes of each name."""
    found: dict[str, list[Shape]] = {}
    for part in filter(str.strip, text.split(",")):
        entry = ENTRY.fullmatch(part)
        if entry is None:
            raise UsageError(f"cannot read '{part}' in {key}; write it as NAME:1x3x224x224,OTHER:1x8")
        found.setdefault(entry[1], []).append(tuple(map(int, entry[2].lower().split("x"))))
    return found


def _open_inputs(case: Case) -> dict[str, tensors.Dims]:
    declared = {value.name: tensors.declared_dims(value) or [] for value in case.model.graph.input}
    return {name: dims for name, dims in declared.items() if not all(isinstance(dim, int) for dim in dims)}


def _as_shape(array: np.ndarray) -> Shape:
    """Return the array's values as a shape, or () if they cannot be one."""
    return tuple(array.ravel().tolist()) if array.dtype.kind == "i" and array.size <= MOST_SIZES else ()


def _text(shape: Shape) -> str:
    return "x".join(map(str, shape))
