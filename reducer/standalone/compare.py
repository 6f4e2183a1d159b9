"""Say how two results differ."""

from __future__ import annotations

import difflib
import re
from typing import Any, NamedTuple

import numpy as np

DOMINANCE = 50  # how many times the size of the values around an element its tensor's largest may count for
SAMPLE = 1 << 16
LEAST_ROWS = 8
DEAD_COLUMN = 1e-5  # of the other values. Training leaves features of 1e-33, which are zero in all but name
# TensorRT names a fused layer after all that went into it, which changes with each cut.
LAYER_NAMES = re.compile(r"\{?ForeignNode\[.*\]\}?|PWN\(.*\)|\(Unnamed Layer\* \d+\)( \[[\w ]+\])?\S*|(?<=\d) \+ \S+")


class Tolerance(NamedTuple):
    """An element may be off by `share` of its scale, plus `atol`, plus `rtol` of itself. See `scales`."""

    share: float = 0.0
    atol: float = 0.0
    rtol: float = 0.0


class Difference(NamedTuple):
    kind: str  # "shape", "nonfinite", "values", or "" within the tolerance
    gap: float  # the largest absolute difference
    share: float  # the largest gap as a share of its element's scale
    wrong: np.ndarray  # which elements are beyond the tolerance


def with_keys(values: np.ndarray, keys: list[Any]) -> np.ndarray:
    """The values of a map, which are numbers like any others."""
    return values.view(np.dtype(values.dtype.str, metadata={"keys": keys})) if keys else values


def keys_of(values: np.ndarray) -> list[Any]:
    return values.dtype.metadata["keys"] if values.dtype.metadata else []


def difference(expected: np.ndarray, actual: np.ndarray, tolerance: Tolerance) -> Difference:
    has_other_keys = keys_of(expected) and keys_of(actual) and keys_of(expected) != keys_of(actual)
    if expected.shape != actual.shape or has_other_keys:
        return Difference("shape", np.inf, np.inf, np.ones(expected.shape, bool))
    unequal = np.asarray(expected != actual)
    if not unequal.any():
        return Difference("", 0.0, 0.0, unequal)
    if expected.dtype.kind not in "fiu":
        return Difference("values", 1.0, np.inf, unequal)
    with np.errstate(all="ignore"):
        exact = expected.dtype.kind != "f"
        wide = np.float64 if exact else np.promote_types(expected.dtype, np.float32)
        wanted, got = expected.astype(wide, copy=False), actual.astype(wide, copy=False)
        finite = np.isfinite(wanted)
        if not (finite.all() and np.isfinite(got).all()):
            broken = unequal & ~(finite & np.isfinite(got)) & ~(np.isnan(wanted) & np.isnan(got))
            if broken.any():
                return Difference("nonfinite", np.inf, np.inf, broken)
            wanted, got = np.where(finite, wanted, 0), np.where(finite, got, 0)
        # In place where it can be, since an output may be a large image.
        sizes, gaps = np.asarray(np.abs(wanted)), np.asarray(wanted - got)
        gap = float(np.abs(gaps, out=gaps).max())
        if exact and not tolerance.atol and not tolerance.rtol:
            return Difference("values", max(gap, 1.0), np.inf, unequal)
        # Numbers below a type's smallest normal one are no finer than that one is.
        scale = scales(sizes) if exact else np.maximum(scales(sizes), float(np.finfo(expected.dtype).tiny) / 4)
        limit = tolerance.share * scale + tolerance.atol
        wrong = np.asarray(gaps > (limit + tolerance.rtol * sizes if tolerance.rtol else limit))
        share = float(np.divide(gaps, scale, out=gaps, where=gaps > 0).max())
    return Difference("values" if wrong.any() else "", gap, share, wrong)


def scales(sizes: np.ndarray) -> np.ndarray:
    """What each element's error is measured by: the tensor's largest value, unless that dwarfs the element's kind.

    Beside box coordinates of 600, a score of 0.5 is measured by 25. Its kind is its own size or, if that is more, the
    lower quarter of the tensor's sizes, or the largest in its column if that is less.
    """
    largest = sizes.max()
    sample = sizes.ravel()[:: 2 * (sizes.size // SAMPLE) + 1]  # an odd stride visits every column
    nonzero = np.sort(sample[sample > 0])
    if not nonzero.size:
        return np.asarray(largest)
    typical = nonzero[nonzero.size // 4]
    if sizes.ndim > 1 and sizes.size >= LEAST_ROWS * sizes.shape[-1]:
        columns = sizes.reshape(-1, sizes.shape[-1]).max(axis=0)
        typical = np.where(columns > typical * DEAD_COLUMN, np.minimum(columns, typical), typical)
    if DOMINANCE * float(np.min(typical)) >= largest:
        return np.asarray(largest)
    with np.errstate(over="ignore"):
        return np.minimum(largest, DOMINANCE * np.maximum(sizes, typical))


def gist(message: str) -> str:
    """An error message without its names, numbers and paths."""
    message = LAYER_NAMES.sub(" ", message)
    message = re.sub(r"""'[^'\s]*'|"[^"\n]*"|<\w+>|hostname=\S*|\S*([/\\]|\.(cc|cpp|cu|h)\b)\S*""", " ", message)
    return " ".join(word for word in re.findall(r"\w+", message) if not re.search(r"\d", word))


def alike(first: str, second: str) -> bool:
    """Whether two messages tell of one error, though builds and ways of loading word it a little differently."""
    shorter, longer = sorted((gist(first).split(), gist(second).split()), key=len)
    blocks = difflib.SequenceMatcher(None, shorter, longer, autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks) >= 0.8 * len(shorter)


def show(array: np.ndarray) -> str:
    text = np.array2string(array, threshold=48, edgeitems=3, formatter={"float_kind": lambda value: f"{value:.5g}"})
    return "\n".join([f"{array.dtype}{list(array.shape)}", *filter(None, text.splitlines())])
