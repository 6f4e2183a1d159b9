"""Take a file apart into its texts and arrays."""

import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ...mapping import file_bytes

READABLE_RUN = re.compile(rb"[ -~]{6,}")
SCANNED_BYTES = 1 << 20  # of a binary payload; beyond that it is checked as numbers only
HEXADECIMAL = re.compile(r"hex:((?:[0-9a-f]{2})*)")
PAGE_MODEL = re.compile(r'MODEL = "hex:([0-9a-f]*)"')
PAGE_INPUT = re.compile(r'"(?!limit)(\w+)": \{"type": "(\w+)", "dims": [^"]*"data": "hex:([0-9a-f]*)"')
NO_TIME = (1980, 1, 1, 0, 0, 0)


@dataclass
class Fields:
    texts: list[str] = field(default_factory=list)
    arrays: list[tuple[str, np.ndarray]] = field(default_factory=list)  # each with a tensor's name, or OWNER.ATTRIBUTE
    operators: set[tuple[str, str]] = field(default_factory=set)
    has_unknown: bool = False


@dataclass
class Content:
    where: str
    prose: str = ""  # text that may say anything but secrets
    payload: str = ""  # the readable runs in a binary file, most of which are there by chance
    fields: Fields = field(default_factory=Fields)  # texts here must each be neutral or public
    faults: list[str] = field(default_factory=list)


def unpack(where: str, data: bytes, folder: Path) -> Iterator[Content]:
    suffix = Path(where).suffix
    if suffix == ".html":
        yield from _page(where, data.decode(errors="replace"), folder)
        return
    if suffix not in (".onnx", ".npy", ".npz", ".zip"):
        yield Content(where, data.decode(errors="replace"))
        return
    content = Content(where, payload=b"\n".join(READABLE_RUN.findall(data[:SCANNED_BYTES])).decode())
    yield content
    try:
        if suffix == ".onnx":
            content.fields = read_fields(ModelProto.FromString(data), folder)
            if content.fields.has_unknown:
                content.faults.append("an unknown protobuf field")
        elif suffix == ".npy":
            array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
            content.fields.texts = [Path(where).stem, *(map(str, array.flat) if array.dtype.kind in "SU" else ())]
            content.fields.arrays = [(Path(where).stem, array)]
        else:
            yield from _members(content, zipfile.ZipFile(io.BytesIO(data)), folder)
    except (DecodeError, ValueError, KeyError, OSError, zipfile.BadZipFile):
        content.faults.append("bytes that cannot be read")


def _page(where: str, text: str, folder: Path) -> Iterator[Content]:
    """Its model and its inputs are in hexadecimal. So are the results, which are printed in other files too."""
    payload = b"\n".join(run for blob in HEXADECIMAL.findall(text) for run in READABLE_RUN.findall(bytes.fromhex(blob)))
    content = Content(where, HEXADECIMAL.sub("hex:", text), payload.decode())
    for name, kind, blob in PAGE_INPUT.findall(text):
        content.fields.arrays.append((name, np.frombuffer(bytes.fromhex(blob), kind)))
    yield content
    for blob in PAGE_MODEL.findall(text):
        yield from unpack(f"{where}/repro.onnx", bytes.fromhex(blob), folder)


def _members(content: Content, archive: zipfile.ZipFile, folder: Path) -> Iterator[Content]:
    content.prose += "\n" + archive.comment.decode(errors="replace")
    for member in archive.infolist():
        content.prose += f"\n{member.filename}"
        if member.date_time != NO_TIME or member.extra or member.comment:
            content.faults.append("a time stamp or other metadata")
        yield from unpack(f"{content.where}/{member.filename}", archive.read(member), folder)


def read_fields(model: ModelProto, folder: Path) -> Fields:
    """Walk whatever fields are set, so that one which ONNX adds later is read too."""
    found = Fields()
    waiting: list[tuple[Message, str]] = [(model, "")]  # each with the place that it lies in
    while waiting:
        message, place = waiting.pop()
        found.has_unknown |= len(UnknownFieldSet(message)) > 0
        if isinstance(message, TensorProto):
            found.arrays += [(message.name or place, array) for array in _values(message, folder)]
        elif isinstance(message, AttributeProto):
            place = f"{place}.{message.name}"
            found.arrays += [(place, array) for array in _literals(message)]
        elif isinstance(message, NodeProto | FunctionProto):
            place = message.name
        if isinstance(message, NodeProto):
            found.operators.add((message.domain, message.op_type))
        for descriptor, value in message.ListFields():
            if descriptor.type == descriptor.TYPE_MESSAGE:
                waiting += [(inner, place) for inner in ([value] if isinstance(value, Message) else value)]
            elif descriptor.type in (descriptor.TYPE_STRING, descriptor.TYPE_BYTES) and descriptor.name != "raw_data":
                items = [value] if isinstance(value, str | bytes) else value
                found.texts += [item if isinstance(item, str) else item.decode(errors="replace") for item in items]
    return found


def _literals(attribute: AttributeProto) -> Iterator[np.ndarray]:
    if attribute.floats or attribute.HasField("f"):
        yield np.array(attribute.floats or [attribute.f], np.float32)
    if attribute.ints or attribute.HasField("i"):
        yield np.array(attribute.ints or [attribute.i], np.int64)


def _values(tensor: TensorProto, folder: Path) -> Iterator[np.ndarray]:
    if tensor.data_type in (TensorProto.UNDEFINED, TensorProto.STRING):
        return
    if tensor.data_location != TensorProto.EXTERNAL:
        yield numpy_helper.to_array(tensor)
    else:
        entry = {pair.key: pair.value for pair in tensor.external_data}
        dtype, length = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type)), int(entry["length"])
        if length:
            flat = file_bytes(folder / entry["location"], int(entry["offset"]), length).view(dtype)
            yield flat.reshape(tuple(tensor.dims)) if flat.size == np.prod(tensor.dims) else flat
