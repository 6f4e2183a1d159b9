"""Define what the audit looks for and what it allows, and take each shared file apart into texts and arrays."""

import contextlib
import getpass
import io
import re
import socket
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ...mapping import file_bytes

SMALL = 4096  # elements; in a larger tensor any one value occurs by chance

READABLE_RUN = re.compile(rb"[ -~]{6,}")
SCANNED_BYTES = 1 << 20  # this much of a binary file is scanned for text; the rest is checked as numbers only
HEXADECIMAL = re.compile(r"hex:((?:[0-9a-f]{2})*)")
PAGE_MODEL = re.compile(r'MODEL = "hex:([0-9a-f]*)"')
PAGE_INPUT = re.compile(r'"(?!limit)(\w+)": \{"type": "(\w+)", "dims": [^"]*"data": "hex:([0-9a-f]*)"')
NO_TIME = (1980, 1, 1, 0, 0, 0)


@dataclass(frozen=True)
class Secrets:
    """This holds everything of the user's that must not be in a shared file."""

    model: ModelProto  # as the user wrote it
    folder: Path  # holds the model's external data
    feeds: Sequence[Mapping[str, np.ndarray]] = ()
    activations: Sequence[np.ndarray] = ()
    texts: Sequence[str] = ()  # paths, commands and settings from the command line
    forbidden: Sequence[str] = ()

    @cached_property
    def fields(self) -> "Fields":
        return read_fields(self.model, self.folder)

    @cached_property
    def words(self) -> dict[str, str]:
        """This maps each private text to a description of what it is."""
        found = dict.fromkeys(self._machine(), "this machine's path or name")
        found |= dict.fromkeys(self.texts, "the private setting")
        strings = (str(item) for _, array in self.arrays() if array.dtype.kind == "U" for item in array.flat)
        for text in {*self.fields.texts, *strings}:
            parts = re.findall(r"[^\s/\\]{8,}|(?<=/)[^\s/]{4,}(?=/)", text) if re.search(r"[\s/\\]", text) else []
            found |= dict.fromkeys([text, *text.splitlines(), *parts], "the original's name or text")
        return {text.strip(): what for text, what in found.items()}

    def holds(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the values that occur in the user's texts or small tensors."""
        if values.dtype.kind == "U":
            return np.array([value in self.words for value in values.tolist()], bool)
        pool, numbers = self.pool, as_floats(values)
        return pool[np.searchsorted(pool, numbers).clip(max=pool.size - 1)] == numbers

    @cached_property
    def pool(self) -> np.ndarray:
        """These are the numbers in the user's small tensors, sorted.

        NaN, which equals nothing, is added so that the array is never empty.
        """
        small = [as_floats(array) for _, array in self.arrays() if is_numeric(array) and array.size <= SMALL]
        return np.unique(np.concatenate([[np.nan], *small]))

    def arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        yield from (("input", array) for feed in self.feeds for array in feed.values())
        yield from (("weight", array) for _, array in self.fields.arrays)
        yield from (("activation", array) for array in self.activations)

    @staticmethod
    def _machine() -> Iterator[str]:
        yield from (str(Path.cwd()), str(Path.home()), socket.gethostname(), socket.gethostname().partition(".")[0])
        with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
            yield getpass.getuser()


@dataclass(frozen=True)
class Allowed:
    """This holds what may be in the shared files although the user's model has it too."""

    numbers: Mapping[str, np.ndarray] = field(default_factory=dict)  # by place, from the receipt
    printed: Sequence[np.ndarray] = ()  # the shared model's sizes, and results computed from it
    texts: Sequence[str] = ()  # the receipt's words, the runtime's operator docs, and names that the user allowed
    wording: Mapping[str, str] = field(default_factory=dict)  # the fixed text of each kind of report, by suffix
    message: str = ""  # the engine's error on the repro


def is_numeric(array: np.ndarray) -> bool:
    return array.size > 0 and array.dtype.kind not in "OSUbc"


def as_floats(array: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64).ravel()


@dataclass
class Fields:
    """This holds the texts, arrays and operators that were read from a model or an array file."""

    texts: list[str] = field(default_factory=list)
    arrays: list[tuple[str, np.ndarray]] = field(default_factory=list)  # each with a tensor's name, or OWNER.ATTRIBUTE
    operators: set[tuple[str, str]] = field(default_factory=set)
    has_unknown: bool = False


@dataclass
class Content:
    """This holds what was read from one file, or from one member of an archive."""

    where: str
    prose: str = ""  # text that may say anything but secrets
    payload: str = ""  # the readable runs in a binary file, most of which are there by chance
    fields: Fields = field(default_factory=Fields)  # texts here must each be neutral or public
    faults: list[str] = field(default_factory=list)


def unpack(where: str, data: bytes, folder: Path) -> Iterator[Content]:
    """Yield the content of a file, and of each file inside it."""
    suffix = Path(where).suffix
    if suffix == ".html":
        yield from _unpack_page(where, data.decode(errors="replace"), folder)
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
            yield from _unpack_members(content, zipfile.ZipFile(io.BytesIO(data)), folder)
    except (DecodeError, ValueError, KeyError, OSError, zipfile.BadZipFile):
        content.faults.append("bytes that cannot be read")


def _unpack_page(where: str, text: str, folder: Path) -> Iterator[Content]:
    """Yield the content of a web page, whose model and inputs are in hexadecimal.

    The results are in hexadecimal too, but other files also print them.
    """
    payload = b"\n".join(run for blob in HEXADECIMAL.findall(text) for run in READABLE_RUN.findall(bytes.fromhex(blob)))
    content = Content(where, HEXADECIMAL.sub("hex:", text), payload.decode())
    for name, kind, blob in PAGE_INPUT.findall(text):
        content.fields.arrays.append((name, np.frombuffer(bytes.fromhex(blob), kind)))
    yield content
    for blob in PAGE_MODEL.findall(text):
        yield from unpack(f"{where}/repro.onnx", bytes.fromhex(blob), folder)


def _unpack_members(content: Content, archive: zipfile.ZipFile, folder: Path) -> Iterator[Content]:
    content.prose += "\n" + archive.comment.decode(errors="replace")
    for member in archive.infolist():
        content.prose += f"\n{member.filename}"
        if member.date_time != NO_TIME or member.extra or member.comment:
            content.faults.append("a time stamp or other metadata")
        yield from unpack(f"{content.where}/{member.filename}", archive.read(member), folder)


def read_fields(model: ModelProto, folder: Path) -> "Fields":
    """Collect a model's texts, arrays and operators.

    This walks whatever fields are set, so that a field which ONNX adds later is read too.
    """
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
