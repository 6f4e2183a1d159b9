"""Convert between ONNX tensors and numpy arrays, whether their bytes lie in the model or in an external file."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import ModelProto, TensorProto, TensorShapeProto, TypeProto, ValueInfoProto, helper, numpy_helper

from ..mapping import file_bytes

Dims = Sequence[int | str | None]
HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def type_name(element_type: int) -> str:
    return TensorProto.DataType.Name(element_type).lower()


def parse_type(text: str) -> int:
    """Return the element type in a text such as "tensor(float)", or 0 for a sequence, a map or an optional."""
    name = text.removeprefix("tensor(").removesuffix(")").upper()
    return dict(TensorProto.DataType.items()).get(name, 0)


def is_float(element_type: int) -> bool:
    return "float" in type_name(element_type) or element_type == TensorProto.DOUBLE


def is_integer(element_type: int) -> bool:
    return "int" in type_name(element_type)


def numpy_type(element_type: int) -> np.dtype:
    return np.dtype(helper.tensor_dtype_to_np_dtype(element_type))


class Limits(NamedTuple):
    least: Any
    most: Any


def limits(element_type: int) -> Limits:
    """Return the least and the greatest finite value of a numeric type."""
    if is_float(element_type):
        found = ml_dtypes.finfo(numpy_type(element_type))
        return Limits(float(found.min), float(found.max))
    whole = ml_dtypes.iinfo(numpy_type(element_type))
    return Limits(int(whole.min), int(whole.max))


def byte_size(element_type: int, dims: Sequence[int]) -> int:
    """Return the number of bytes that ONNX needs for a tensor.

    Types of fewer than eight bits, such as int4 and float4e2m1, are packed, though numpy gives each a byte.
    """
    packed = re.match(r"(?:u?int|float)([246])(?!\d)", type_name(element_type))
    bits = int(packed[1]) if packed else 8 * numpy_type(element_type).itemsize
    return (math.prod(dims) * bits + 7) // 8


def portable(array: np.ndarray) -> np.ndarray:
    """Return the same values in a type that plain numpy can store.

    For example, bfloat16 becomes float32, int4 becomes int8, and objects become text.
    """
    if array.dtype == object:
        texts = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in array.flat]
        return np.array(texts, str).reshape(array.shape)
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.int8 if "int" in array.dtype.name else np.float32)


def convert(array: np.ndarray, element_type: int) -> np.ndarray:
    """Round an array to an element type, and return it in a type that plain numpy can store."""
    if element_type == TensorProto.STRING:
        return array.astype(str)
    with np.errstate(all="ignore"):
        return portable(array.astype(numpy_type(element_type)))


def to_tensor(name: str, array: np.ndarray, element_type: int) -> TensorProto:
    return numpy_helper.from_array(array.astype(numpy_type(element_type), copy=False), name)


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


class Extent(NamedTuple):
    """An extent says where an external tensor's bytes lie."""

    location: str
    offset: int
    length: int


def extent(tensor: TensorProto) -> Extent:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    length = int(entries.get("length") or byte_size(tensor.data_type, tensor.dims))
    return Extent(entries.get("location", ""), int(entries.get("offset") or 0), length)


def point_at(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    """Make the tensor refer to these bytes of an external file."""
    del tensor.external_data[:]
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def external_bytes(tensor: TensorProto, folder: Path) -> np.ndarray:
    location, offset, length = extent(tensor)
    return file_bytes(folder / location, offset, length)


def inline(tensor: TensorProto, folder: Path) -> None:
    """Load an external tensor's bytes into the tensor itself."""
    if is_external(tensor):
        tensor.raw_data = external_bytes(tensor, folder).tobytes()
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def to_array(tensor: TensorProto, folder: Path) -> np.ndarray:
    """Return the tensor's values; mapped, not read, where they are external."""
    if tensor.data_type == TensorProto.STRING:
        return portable(np.array(list(tensor.string_data), object).reshape(tuple(tensor.dims)))
    if is_external(tensor):
        data, dtype = external_bytes(tensor, folder), numpy_type(tensor.data_type)
        if data.size == math.prod(tensor.dims) * dtype.itemsize:
            return portable(np.asarray(data).view(dtype).reshape(tuple(tensor.dims)))
        tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes())
    return portable(numpy_helper.to_array(tensor))


def declared_dims(value: ValueInfoProto) -> list[int | str | None] | None:
    """Return the declared dimensions, each as a size, a name or None. Return None if even the rank is open."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [dim.dim_value if is_fixed(dim) else dim.dim_param or None for dim in value.type.tensor_type.shape.dim]


def is_fixed(dim: TensorShapeProto.Dimension) -> bool:
    """Return whether a dimension has a fixed size. Some exporters write -1 for an open size."""
    return dim.HasField("dim_value") and dim.dim_value >= 0


def common_dims(arrays: Sequence[np.ndarray]) -> list[int | None] | None:
    """Return the arrays' shape, with None for each size that differs. Return None if their ranks differ."""
    if len({array.ndim for array in arrays}) > 1:
        return None
    return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(array.shape for array in arrays))]


def innermost(declared: TypeProto) -> TypeProto.Tensor:
    """Return the tensor's type itself, or that of the tensors in a sequence, a map or an optional."""
    kind = declared.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return innermost(getattr(declared, kind).elem_type)
    return innermost(declared.map_type.value_type) if kind == "map_type" else declared.tensor_type


def loosen(value: ValueInfoProto) -> None:
    """Keep a declaration's type and rank, and leave its sizes open."""
    for dim in innermost(value.type).shape.dim:
        dim.Clear()


def is_all_nan(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and array.size > 0 and bool(np.isnan(array).all())


def find_constant(model: ModelProto, name: str) -> np.ndarray | None:
    """Return a small weight or Constant of the main graph, or None if there is none or a feed can override it."""
    if any(value.name == name for value in model.graph.input) and model.ir_version >= 4:
        return None
    nodes = (node for node in model.graph.node if node.op_type == "Constant" and name in node.output)
    found = [*(one for one in model.graph.initializer if one.name == name), *(node.attribute[0].t for node in nodes)]
    return numpy_helper.to_array(found[0]) if found and found[0].data_type and not is_external(found[0]) else None
