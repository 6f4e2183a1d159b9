"""Compare the outputs that the user's own program saved with those of each side.

Where they match neither side, the program may prepare its inputs wrongly. The usual mistakes are listed here too.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..model import tensors
from ..oracle.failure import Trial
from ..runtime.runner import Runs
from ..standalone.compare import Difference, Tolerance, difference

Observed = Sequence[Mapping[str, np.ndarray]]

# The mean and the spread of each colour. The first three are for values from 0 to 1.
NORMALIZATIONS = {
    "ImageNet's mean and spread": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "CLIP's mean and spread": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    "a mean and a spread of 0.5": ((0.5,) * 3, (0.5,) * 3),
    "Caffe's mean for blue, green, red": ((103.939, 116.779, 123.68), (1,) * 3),
    "Caffe's mean for red, green, blue": ((123.68, 116.779, 103.939), (1,) * 3),
}
CHANNELS = (3, 1, 4)


class Match(NamedTuple):
    """A match says which sides give the outputs that the user's program has saved."""

    roles: list[str]  # of the sides that the observed outputs match
    relative_error: float  # how far they are from the nearer side

    @property
    def in_words(self) -> str:
        return " and ".join(f"the {role}" for role in self.roles) or "neither the reference nor the target"


def matching_sides(observed: Observed, outputs: Sequence[str], trial: Trial, tolerance: Tolerance) -> Match:
    roles, relative_errors = [], []
    for role, outcome in trial.outcomes.items():
        found = list(_differences(observed, outputs, outcome.runs, tolerance))
        if not found:
            continue
        relative_errors.append(max(one.share for one in found))
        if not any(one.kind for one in found):
            roles.append(role)
    return Match(roles, min(relative_errors, default=np.inf))


def _differences(observed: Observed, outputs: Sequence[str], runs: Runs, tolerance: Tolerance) -> Iterator[Difference]:
    for sample, run in zip(observed, runs):
        for name, saved in sample.items():
            wanted = run[outputs.index(name)]
            shaped = saved.reshape(wanted.shape) if saved.size == wanted.size else saved  # a raw file has no shape
            yield difference(wanted, shaped, tolerance)


class InputChange(NamedTuple):
    """An input change is one of the usual mistakes in preparing an input."""

    kind: str  # as JSON has it
    in_words: str  # to follow "Your program feeds 'image'"
    apply: Callable[[np.ndarray], np.ndarray]


Changes = tuple[InputChange, ...]


def alone_then_in_pairs(shape: tuple[int, ...]) -> Iterator[list[Changes]]:
    """Yield a list of the single changes for an input of this shape, and then a list of their pairs.

    Both orders of a pair are listed, since most changes do not commute.
    """
    single = list(_changes_for_shape(shape))
    yield [(change,) for change in single]
    yield [pair for pair in itertools.permutations(single, 2) if pair[0].kind != pair[1].kind]


def apply_changes(changes: Changes, array: np.ndarray, element_type: int) -> np.ndarray:
    changed = array.astype(np.float64)
    for change in changes:
        changed = change.apply(changed)
    return tensors.convert(np.ascontiguousarray(changed), element_type)


def _changes_for_shape(shape: tuple[int, ...]) -> Iterator[InputChange]:
    yield InputChange("scale", "with values 255 times as large, as from 0 to 255", lambda array: array * 255)
    yield InputChange("scale", "divided by 255", lambda array: array / 255)
    if len(shape) < 3:
        return
    axis = next((axis for count in CHANNELS for axis in (-3, -1) if shape[axis] == count), -3)
    if shape[axis] in (3, 4):
        yield InputChange("channels_reversed", "as blue, green, red", partial(_reverse_channels, axis))
    for name, (mean, spread) in NORMALIZATIONS.items():
        if shape[axis] == 3 or (shape[axis] == 1 and len(set(mean)) == 1):
            statistics = [np.reshape(one[: shape[axis]], (-1, *[1] * (-1 - axis))) for one in (mean, spread)]
            yield InputChange("normalized", f"normalized by {name}", partial(_normalize, *statistics))
            yield InputChange("normalized", f"without being normalized by {name}", partial(_denormalize, *statistics))
    own, other = ("first", "last") if axis == -3 else ("last", "first")
    yield InputChange("layout", f"with its channels {other}, and not {own}", partial(_in_other_layout, axis))
    yield InputChange(
        "layout", f"with its channels {own}, where your sample has them {other}", partial(_from_other_layout, axis)
    )
    plane = (-2, -1) if axis == -3 else (-3, -2)
    yield InputChange("transposed", "with height and width swapped", lambda array: array.swapaxes(*plane))
    if shape[plane[0]] != shape[plane[1]]:
        words = "column by column, with height and width swapped"
        yield InputChange("transposed", words, lambda array: array.swapaxes(*plane).reshape(array.shape))


def _reverse_channels(axis: int, array: np.ndarray) -> np.ndarray:
    return array.take([2, 1, 0, 3][: array.shape[axis]], axis)


def _normalize(mean: np.ndarray, spread: np.ndarray, array: np.ndarray) -> np.ndarray:
    return (array - mean) / spread


def _denormalize(mean: np.ndarray, spread: np.ndarray, array: np.ndarray) -> np.ndarray:
    return array * spread + mean


def _in_other_layout(axis: int, array: np.ndarray) -> np.ndarray:
    """Return what the model reads if the buffer has the channels at the other end."""
    return np.moveaxis(array, axis, -4 - axis).reshape(array.shape)


def _from_other_layout(axis: int, array: np.ndarray) -> np.ndarray:
    """Undo `_in_other_layout`, for a sample that has the mistake itself."""
    return np.moveaxis(array.reshape(np.moveaxis(array, axis, -4 - axis).shape), -4 - axis, axis)
