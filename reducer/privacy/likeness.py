"""How closely a model with other values behaves like the original."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..runtime.outcome import Outcome


class Unlikeness(NamedTuple):
    """Less is better, and the earlier fields weigh more."""

    broken: bool  # it fails, or gives NaN or infinity where the original does not
    other_shapes: int = 0  # how many outputs have one
    lifeless: int = 0  # how many are empty or constant where the original's are not
    size_gap: float = 0.0  # by how many doublings their sizes differ


ALIKE = Unlikeness(broken=False)


def unlikeness(before: Sequence[Sequence[np.ndarray]], after: Outcome) -> Unlikeness:
    pairs = [pair for runs in zip(before, after.runs) for pair in zip(*runs)]
    if after.fault or any(_is_finite(old) and not _is_finite(new) for old, new in pairs):
        return Unlikeness(broken=True)
    return Unlikeness(
        broken=False,
        other_shapes=sum(old.shape != new.shape for old, new in pairs),
        lifeless=sum((old.size > 0 and not new.size) or (_varies(old) and not _varies(new)) for old, new in pairs),
        size_gap=sum(abs(math.log2((1 + new.size) / (1 + old.size))) for old, new in pairs),
    )


def _is_finite(array: np.ndarray) -> bool:
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


def _varies(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and array.size > 1 and bool((array != array.flat[0]).any())
