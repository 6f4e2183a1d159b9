"""Numbers that tell nothing about a model, since everybody uses them."""

import math
from functools import cache

import numpy as np
from onnx import TensorProto, helper

from ..model import tensors

PLAIN = (0, 1, -1, 2, 0.5)
SMALL = 8
OPEN_END = 2**31 - 1  # with this, or a wider type's limit, exporters say "to the end" in a Slice
# Fusions look for these: the terms of GELU, HardSwish and their like.
FORMULA_TERMS = (
    *(math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715, 0.044715 * math.sqrt(2 / math.pi), 1.702),
    *(math.pi, 2 * math.pi, math.e, math.log(2), math.log(10), 1 / 3, 1 / 6, 0.2, 1 / 255),
)
AS_TYPED = 5e-6  # people write a formula's terms with six digits
FLOAT_TYPES = (TensorProto.DOUBLE, TensorProto.FLOAT, *tensors.HALF_TYPES)


def is_plain(array: np.ndarray) -> bool:
    """Whether the tensor is empty, or filled with one plain number."""
    return not array.size or (array.dtype.kind != "U" and is_plain_number(array.flat[0]) and _is_filled(array))


def is_plain_number(number: float) -> bool:
    return number in PLAIN and (number != 0 or not np.signbit(number))


def is_public(array: np.ndarray) -> bool:
    """Whether the tensor is filled with one number that everybody uses, or with its negative."""
    if not array.size or array.dtype.kind not in "fiub":
        return False
    size = abs(array.flat[0].item())
    return _is_public_size(size) and _is_filled(array)


def is_open_end(number: float) -> bool:
    return abs(number) >= OPEN_END and abs(number) in _limits()


def _is_filled(array: np.ndarray) -> bool:
    """A pruned weight keeps its sign as that of a zero, which `==` does not see."""
    first = array.flat[0]
    return bool((array == first).all()) and (first != 0 or not np.signbit(array).any())


def _is_public_size(size: float) -> bool:
    if size in range(SMALL + 1) or size in _limits():
        return True
    if isinstance(size, int):
        return size.bit_count() == 1 or str(size).rstrip("0") == "1"
    near_a_term = any(math.isclose(size, term, rel_tol=AS_TYPED) for term in FORMULA_TERMS)
    return math.frexp(size)[0] == 0.5 or size in _rounded_constants() or near_a_term


@cache
def _limits() -> frozenset[float]:
    numeric = [kind for kind in helper.get_all_tensor_dtypes() if tensors.is_float(kind) or tensors.is_integer(kind)]
    return frozenset([math.inf, *(abs(limit) for kind in numeric for limit in tensors.limits(kind))])


@cache
def _rounded_constants() -> frozenset[float]:
    """The powers of ten and the formulas' terms, as each float type holds them."""
    exact = np.array([*(float(f"1e{power}") for power in range(-308, 309)), *FORMULA_TERMS])
    rounded = np.concatenate([tensors.convert(exact, kind).astype(float) for kind in FLOAT_TYPES])
    return frozenset(rounded[np.isfinite(rounded)].tolist())
