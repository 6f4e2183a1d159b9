"""Numbers that tell nothing about a model, since everybody uses them."""

import math

import numpy as np

PLAIN = (0, 1, -1, 2, 0.5)
# Fusions look for these: the terms of GELU, HardSwish and their like, and the limits that masks and clips use.
FORMULA_TERMS = (
    *(math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715, 0.044715 * math.sqrt(2 / math.pi), 1.702),
    *(math.pi, 2 * math.pi, math.e, math.log(2), math.log(10), 1 / 3, 1 / 6, 0.2, 127, 255, 1 / 255),
    *(65504, float(np.finfo(np.float32).max), math.inf),
)


def is_plain(array: np.ndarray) -> bool:
    """Whether the tensor is empty, or filled with one plain number."""
    if not array.size or array.dtype.kind == "U":
        return not array.size
    return array.flat[0] in PLAIN and bool((array == array.flat[0]).all())


def is_well_known(array: np.ndarray) -> bool:
    """Whether the tensor is one number out of a formula, a power of ten, or a whole number up to eight."""
    if array.size != 1 or array.dtype.kind not in "fiu":
        return False
    size = abs(float(array.flat[0]))
    decade = 10.0 ** round(math.log10(size)) if 0 < size < 1e300 else 0
    with np.errstate(over="ignore"):
        known = np.array([*FORMULA_TERMS, decade, *range(9)]).astype(array.dtype if array.dtype.kind == "f" else float)
    return bool(np.isclose(known, size, rtol=2e-7, atol=0).any())
