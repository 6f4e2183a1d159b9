"""Element types that numpy lacks. They travel as float32 or int8, and are converted at the session's edge."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

# ONNX's number for the type, and its width in bits.
NARROW_TYPES = {
    "tensor(bfloat16)": (16, 16),
    "tensor(float8e4m3fn)": (17, 8),
    "tensor(float8e4m3fnuz)": (18, 8),
    "tensor(float8e5m2)": (19, 8),
    "tensor(float8e5m2fnuz)": (20, 8),
    "tensor(uint4)": (21, 4),
    "tensor(int4)": (22, 4),
}


def value_table(type_name: str) -> np.ndarray:
    """The number that each bit pattern stands for."""
    bits = np.arange(1 << NARROW_TYPES[type_name][1])
    if "bfloat" in type_name:
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if "int4" in type_name:
        return (bits if "uint" in type_name else (bits + 8) % 16 - 8).astype(np.int8)
    width, bias = (3, 7) if "e4m3" in type_name else (2, 15)
    exponent, fraction = (bits & 127) >> width, bits % (1 << width) / (1 << width)
    table = (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias - ("uz" in type_name))
    if "uz" in type_name:
        table[128] = np.nan
    elif "fn" in type_name:
        table[[127, 255]] = np.nan
    else:
        table[exponent == 31] = [np.inf, np.nan, np.nan, np.nan] * 2
    return np.where(bits > 127, -table, table).astype(np.float32)


def to_ort_value(ort: Any, array: np.ndarray, type_name: str) -> Any:
    if type_name not in NARROW_TYPES:
        return ort.OrtValue.ortvalue_from_numpy(array)
    number, width = NARROW_TYPES[type_name]
    table = value_table(type_name)
    order = np.argsort(table, kind="stable")
    bits = order[np.searchsorted(table[order], array.ravel()).clip(max=len(table) - 1)]
    if width == 4:
        bits = bits[::2] | np.append(bits, 0)[1::2] << 4
    packed = bits.astype(np.uint16 if width == 16 else np.uint8).tobytes()
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), number)
    ctypes.memmove(value.data_ptr(), packed, len(packed))
    return value


def from_ort_value(value: Any, type_name: str) -> np.ndarray:
    if type_name not in NARROW_TYPES:
        return value.numpy().copy()
    width, count = NARROW_TYPES[type_name][1], int(np.prod(value.shape()))
    packed = ctypes.string_at(value.data_ptr(), (count * width + 7) // 8)
    bits: Any = np.frombuffer(packed, np.uint16 if width == 16 else np.uint8)
    if width == 4:
        bits = np.stack([bits & 15, bits >> 4], axis=1).ravel()[:count]
    return value_table(type_name)[bits].reshape(value.shape())
