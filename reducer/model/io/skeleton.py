"""Parse a model file without its large weights, which become references into that file.

Protobuf can only parse a message whole, so this walks the wire format down to the tensors and rewrites it first.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from .. import tensors

# Smaller tensors stay inline: ONNX Runtime cannot infer shapes from an external operand.
LARGE_BYTES = 4096
MAX_DEPTH = 96  # protobuf's own parser stops at 100
VARINT, LENGTH_DELIMITED = 0, 2
FIXED_WIDTHS = {1: 8, 5: 4}
LEADS_TO_WEIGHTS = {"graph", "node", "attribute", "g", "graphs", "t", "initializer"}
# Packed floats and doubles have the layout of raw data.
FLAT_PAYLOADS = {"raw_data", "float_data", "double_data"}


def parse(data: Any, location: str) -> ModelProto:
    """`data` holds the bytes of the file `location`. Raises DecodeError for anything but a model."""
    return ModelProto.FromString(_strip(data, 0, len(data), ModelProto.DESCRIPTOR, location, 0))


def _varint(data: Any, at: int, end: int) -> tuple[int, int]:
    """The number that starts there, and where it ends."""
    value = 0
    for index in range(at, min(at + 10, end)):
        value |= (data[index] & 127) << 7 * (index - at)
        if data[index] < 128:
            return value, index + 1
    raise DecodeError("the file ends in the middle of a field")


def _encode(value: int) -> bytes:
    """Seven bits to a byte, the lowest first. A set high bit says that more follow."""
    if value < 128:
        return bytes([value])
    return bytes([value & 127 | 128]) + _encode(value >> 7)


class _Field(NamedTuple):
    number: int
    start: int
    payload: int  # where its content starts
    stop: int


def _large_fields(data: Any, at: int, end: int) -> Iterator[_Field]:
    """Those that could hold a large weight."""
    while at < end:
        start = at
        tag, at = _varint(data, at, end)
        number, wire_type = divmod(tag, 8)
        if wire_type == LENGTH_DELIMITED:
            length, at = _varint(data, at, end)
        elif wire_type == VARINT:
            _, after = _varint(data, at, end)
            length = after - at
        elif wire_type in FIXED_WIDTHS:
            length = FIXED_WIDTHS[wire_type]
        else:
            raise DecodeError("this is not protobuf")
        if at + length > end:
            raise DecodeError("the file ends in the middle of a field")
        if length >= LARGE_BYTES:
            yield _Field(number, start, at, at + length)
        at += length


def _strip(data: Any, at: int, end: int, message: Descriptor | Any, location: str, depth: int) -> bytes:
    if depth > MAX_DEPTH:
        raise DecodeError("its bodies are nested too deep")
    pieces = []
    large = list(_large_fields(data, at, end))
    for number, start, payload, stop in large:
        field = message.fields_by_number.get(number)
        if field and field.name in LEADS_TO_WEIGHTS:
            inner = _strip(data, payload, stop, field.message_type, location, depth + 1)
            pieces += [data[at:start], _encode(number << 3 | LENGTH_DELIMITED), _encode(len(inner)), inner]
            at = stop
        elif field and field.name in FLAT_PAYLOADS and len(large) == 1:
            reference = TensorProto()
            tensors.point_at(reference, location, payload, stop - payload)
            return bytes(data[at:start]) + bytes(data[stop:end]) + reference.SerializeToString()
    return b"".join([*pieces, data[at:end]])
