"""Handle the element types that numpy lacks. They travel as float32 or int8, and are converted at the session."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np


class PackedType(NamedTuple):
    number: int  # ONNX's
    bits: int


PACKED_TYPES = {
    "tensor(bfloat16)": PackedType(16, 16),
    "tensor(float8e4m3fn)": PackedType(17, 8),
    "tensor(float8e4m3fnuz)": PackedType(18, 8),
    "tensor(float8e5m2)": PackedType(19, 8),
    "tensor(float8e5m2fnuz)": PackedType(20, 8),
    "tensor(uint4)": PackedType(21, 4),
    "tensor(int4)": PackedType(22, 4),
}


def value_table(type_name: str) -> np.ndarray:
    """The number that each bit pattern stands for."""
    patterns = np.arange(1 << PACKED_TYPES[type_name].bits)
    if "bfloat" in type_name:
        return (patterns.astype(np.uint32) << 16).view(np.float32)
    if "uint4" in type_name:
        return patterns.astype(np.int8)
    if "int4" in type_name:
        return np.where(patterns < 8, patterns, patterns - 16).astype(np.int8)
    return float8_table(type_name, patterns)


def float8_table(type_name: str, patterns: np.ndarray) -> np.ndarray:
    fraction_bits, bias = (3, 7) if "e4m3" in type_name else (2, 15)
    if "uz" in type_name:
        bias += 1
    exponent, fraction = np.divmod(patterns & 127, 1 << fraction_bits)
    leading_digit = np.where(exponent > 0, 1, 0)
    table = (leading_digit + fraction / (1 << fraction_bits)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    if "uz" in type_name:
        table[128] = np.nan
    elif "fn" in type_name:
        table[[127, 255]] = np.nan
    else:
        table[exponent == 31] = np.nan
        table[(exponent == 31) & (fraction == 0)] = np.inf
    return np.where(patterns > 127, -table, table).astype(np.float32)


def to_ort_value(ort: Any, array: np.ndarray, type_name: str) -> Any:
    if type_name not in PACKED_TYPES:
        return ort.OrtValue.ortvalue_from_numpy(array)
    number, bits = PACKED_TYPES[type_name]
    table = value_table(type_name)
    order = np.argsort(table, kind="stable")
    patterns = order[np.searchsorted(table[order], array.ravel()).clip(max=len(table) - 1)]
    if bits == 4:  # two to a byte, the first in its low half
        patterns = patterns[::2] | (np.append(patterns, 0)[1::2] << 4)
    packed = patterns.astype(np.uint16 if bits == 16 else np.uint8).tobytes()
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), number)
    ctypes.memmove(value.data_ptr(), packed, len(packed))
    return value


def from_ort_value(value: Any, type_name: str) -> np.ndarray:
    if type_name not in PACKED_TYPES:
        return value.numpy().copy()
    bits, count = PACKED_TYPES[type_name].bits, int(np.prod(value.shape()))
    packed = ctypes.string_at(value.data_ptr(), (count * bits + 7) // 8)
    patterns: Any = np.frombuffer(packed, np.uint16 if bits == 16 else np.uint8)
    if bits == 4:
        patterns = np.stack([patterns & 15, patterns >> 4], axis=1).ravel()[:count]
    return value_table(type_name)[patterns].reshape(value.shape())
