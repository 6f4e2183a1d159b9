"""Load the user's model as a skeleton with neutral names, or say in one line what is wrong with the file.

A skeleton is the model without its large weights, which become references into the files that hold them.
"""

import graphlib
import mmap
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from ..errors import UsageError
from . import edits, graph, tensors
from .case import Case, Feed, read_marks
from .names import Names, modules_by_node, neutralize

MAX_NESTING = 24
LFS_POINTER = b"version https://git-lfs"
# Matches a model in ONNX's text syntax, protobuf's text format or JSON.
# A binary model starts with a field's number.
TEXT_MODEL = re.compile(rb"(\xef\xbb\xbf)?\s*(#.*\s+)*(<\s*)?(\{\s*\")?(ir_?[vV]ersion|producer|graph)")

# Smaller tensors stay inline: ONNX Runtime cannot infer shapes from an external operand.
LARGE_BYTES = 4096
MAX_DEPTH = 96  # protobuf's own parser stops at 100
VARINT, LENGTH_DELIMITED = 0, 2
FIXED_WIDTHS = {1: 8, 5: 4}
LEADS_TO_WEIGHTS = {"graph", "node", "attribute", "g", "graphs", "t", "initializer"}
# Packed floats and doubles have the layout of raw data.
FLAT_PAYLOADS = {"raw_data", "float_data", "double_data"}


class OtherFormat(NamedTuple):
    """This is a file format that users pass by mistake, with the bytes that identify it."""

    offset: int
    magic: bytes
    complaint: str


OTHER_FORMATS = [
    OtherFormat(0, LFS_POINTER, "is a Git LFS pointer, not the model; run `git lfs pull`"),
    OtherFormat(0, b"PK\x03\x04", "is a zip archive, such as a PyTorch .pt file; export it with torch.onnx.export"),
    OtherFormat(0, b"\x80", "is a pickle, such as a PyTorch .pt file; export it with torch.onnx.export"),
    OtherFormat(4, b"ORTM", "is in the .ort format; pass the .onnx file that it was converted from"),
]


@dataclass(frozen=True)
class ModelFile:
    """A model file holds the user's model, both as written and with neutral names. Everything here is private."""

    path: Path
    as_written: ModelProto  # with the user's names and metadata; large weights are references into `folder`
    neutral: ModelProto
    names: Names
    folder: Path
    # False if ONNX Runtime would refuse the file's layout: data behind symbolic links, or external shape operands.
    loads_from_path: bool
    weight_paths: Sequence[Path]  # all files with its external data, also those whose small tensors are now inline
    state: Mapping[str, str] = field(default_factory=dict)  # as in `Case.state`, but with the user's names

    @property
    def inputs(self) -> dict[str, str]:
        """This maps the user's name for each input to its neutral name."""
        return {self.names.originals[value.name]: value.name for value in self.neutral.graph.input}

    @property
    def size(self) -> int:
        """This is the model's size in bytes, including its weights, which may lie in the same file."""
        return sum(path.stat().st_size for path in {path.resolve() for path in (self.path, *self.weight_paths)})

    def case(self, feeds: list[Feed]) -> Case:
        """Return the case of the neutral model for `feeds`, which use the user's names.

        A fed weight becomes an input.
        """
        inputs, model = self.inputs, graph.copy_of(self.neutral)
        renamed = tuple({inputs[name]: array for name, array in feed.items()} for feed in feeds)
        graph.retain(model.graph.initializer, [tensor.name not in renamed[0] for tensor in model.graph.initializer])
        outputs = dict(zip(graph.output_names(self.as_written.graph), graph.output_names(model.graph)))
        state = {inputs[name]: outputs[output] for name, output in self.state.items()}
        return read_marks(Case(model, renamed, self.folder, fed=frozenset(renamed[0]), state=state))

    def as_written_case(self, feeds: Sequence[Feed]) -> Case:
        """Return a case with the user's own names. It may only be run, since its names need not be unique."""
        return Case(self.as_written, tuple(feeds), self.folder, state=self.state)

    def edited(self, model: ModelProto) -> "ModelFile":
        """Return this file as if it held another model, which has the same external weights."""
        neutral, names = _make_neutral(model, self.folder)
        return replace(self, as_written=model, neutral=neutral, names=names, loads_from_path=False)

    @property
    def loadable_path(self) -> Path | None:
        """This is the model's path, or None if ONNX Runtime would refuse the file's layout."""
        return self.path if self.loads_from_path else None


def load(path: Path, mended: ModelProto | None = None) -> ModelFile:
    """Read, check and normalize the user's model. Raise UsageError if it is not valid.

    `mended` is an edit of what `parse` gives for this path, and takes its place.
    """
    written = graph.copy_of(mended) if mended else parse(path)
    _check_nesting(written)
    try:
        folder, linked = _resolve_weights(written, path)
        external = list(filter(tensors.is_external, graph.stored_tensors(written)))
        files = sorted({folder / tensors.extent(tensor).location for tensor in external})
        small = [tensor for tensor in external if tensors.extent(tensor).length < LARGE_BYTES]
        for tensor in small:
            tensors.inline(tensor, folder)
        model, names = _make_neutral(written, folder)
    except (ValueError, KeyError, IndexError, TypeError) as error:
        raise UsageError(f"{path} is not a valid ONNX model ({error}); export it again") from None
    has_external_shapes = any(tensor.data_type == TensorProto.INT64 for tensor in small)
    loads_from_path = not (linked or has_external_shapes or mended)
    return ModelFile(path, written, model, names, folder, loads_from_path, files)


def _make_neutral(written: ModelProto, folder: Path) -> tuple[ModelProto, Names]:
    """Return a normalized copy of the model with neutral names, and the way back to the user's."""
    model = graph.copy_of(written)
    edits.gather_constants(model)
    inline_attributes(model, folder)
    edits.drop_weight_inputs(model)
    names = neutralize(model)
    names.modules.update(modules_by_node(written))
    for scope in graph.scopes(model):
        edits.sort_nodes(scope)
    graph.drop_unread_attributes(model)
    return model, names


def parse(path: Path) -> ModelProto:
    """Parse a file into a skeleton. Raise UsageError if it is not a binary ONNX model."""
    if not path.is_file():
        raise UsageError(f"{path} is not a file; pass the path of an .onnx model")
    if not path.stat().st_size:
        raise UsageError(f"{path} is empty; copy or export the model again")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for offset, magic, complaint in OTHER_FORMATS:
            if data[offset : offset + len(magic)] == magic:
                raise UsageError(f"{path} {complaint}")
        if TEXT_MODEL.match(data[:4096]):
            raise UsageError(
                f"{path} is a model as text; make a binary one with onnx.save(onnx.load(...), 'model.onnx')"
            )
        try:
            model = parse_skeleton(data, path.name)
        except DecodeError as error:
            cause = f"cut off, nested more than {MAX_NESTING} deep, or no ONNX model ({error})"
            raise UsageError(f"{path} is {cause}; copy or export it again") from None
    if not model.graph.output or not model.opset_import:
        raise UsageError(f"{path} has no outputs or no opset, so it is cut off or no ONNX model; export it again")
    return model


def _check_nesting(model: ModelProto) -> None:
    def depth(scope: graph.Scope) -> int:
        return max((1 + depth(body) for node in scope.node for body in graph.bodies(node)), default=0)

    if max(map(depth, graph.roots(model))) > MAX_NESTING:
        raise UsageError(f"the model's bodies are nested past the limit of {MAX_NESTING} levels")
    calls = {
        (f.domain, f.name, f.overload): {(n.domain, n.op_type, n.overload) for s in graph.nested(f) for n in s.node}
        for f in model.functions
    }
    try:
        graphlib.TopologicalSorter(calls).prepare()
    except graphlib.CycleError:
        raise UsageError("the model's functions call each other without end; export it again") from None


def _resolve_weights(model: ModelProto, path: Path) -> tuple[Path, bool]:
    """Point external tensors at their real files. Return their common folder, and whether any file was a link."""
    for tensor in graph.stored_tensors(model):
        edits.refuse_if_huge(tensor.name, tensor.data_type, list(tensor.dims))
    external = list(filter(tensors.is_external, graph.stored_tensors(model)))
    locations = {tensors.extent(tensor).location for tensor in external}
    files = {location: _weight_file(path, location) for location in locations}
    folder = Path(os.path.commonpath([file.parent for file in files.values()] or [path.resolve().parent]))
    sizes = {location: file.stat().st_size for location, file in files.items()}
    relative = {location: file.relative_to(folder).as_posix() for location, file in files.items()}
    for tensor in external:
        location, offset, length = tensors.extent(tensor)
        is_in_file = offset >= 0 and offset + length <= sizes[location]
        if not is_in_file or length != tensors.byte_size(tensor.data_type, tensor.dims):
            raise UsageError(f"{files[location]} is cut off: it lacks data of '{tensor.name}'; copy it again")
        tensors.point_at(tensor, relative[location], offset, length)
    home = path.parent.resolve()
    return folder, any(file != home / location for location, file in files.items() if location != path.name)


def _weight_file(model: Path, location: str) -> Path:
    parts = PureWindowsPath(location)  # knows both kinds of separator
    if parts.anchor or ".." in parts.parts:
        raise UsageError(f"the model's external data '{location}' lies outside its folder; save it beside the model")
    if not (model.parent / location).is_file():
        raise UsageError(f"the model's external data '{location}' is missing; put it in {model.parent.resolve()}")
    with (model.parent / location).open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise UsageError(f"the model's external data '{location}' is a Git LFS pointer; run `git lfs pull`")
    return (model.parent / location).resolve()


def inline_attributes(model: ModelProto, folder: Path) -> None:
    """Load the external tensors in attributes into the model, so that only initializers stay external."""
    for node in graph.all_nodes(model):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                tensors.inline(attribute.t, folder)


def parse_skeleton(data: Any, location: str) -> ModelProto:
    """Parse a model file without its large weights, which become references into that file.

    `data` holds the bytes of the file `location`. Anything but a model raises DecodeError.

    Protobuf can only parse a message whole, so this walks the wire format down to the tensors and rewrites it first.
    """
    return ModelProto.FromString(_strip_weights(data, 0, len(data), ModelProto.DESCRIPTOR, location, 0))


def _read_varint(data: Any, at: int, end: int) -> tuple[int, int]:
    """Return the varint that starts at `at`, and the position after it."""
    value = 0
    for index in range(at, min(at + 10, end)):
        value |= (data[index] & 127) << 7 * (index - at)
        if data[index] < 128:
            return value, index + 1
    raise DecodeError("the file ends in the middle of a field")


def _encode_varint(value: int) -> bytes:
    """Encode a varint: seven bits to a byte, the lowest first. A set high bit says that more bytes follow."""
    if value < 128:
        return bytes([value])
    return bytes([value & 127 | 128]) + _encode_varint(value >> 7)


class _Field(NamedTuple):
    number: int
    start: int
    payload: int  # where its content starts
    stop: int


def _large_fields(data: Any, at: int, end: int) -> Iterator[_Field]:
    """Yield the fields of a message that are long enough to hold a large weight."""
    while at < end:
        start = at
        tag, at = _read_varint(data, at, end)
        number, wire_type = divmod(tag, 8)
        if wire_type == LENGTH_DELIMITED:
            length, at = _read_varint(data, at, end)
        elif wire_type == VARINT:
            _, after = _read_varint(data, at, end)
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


def _strip_weights(data: Any, at: int, end: int, message: Descriptor | Any, location: str, depth: int) -> bytes:
    """Return the bytes of a message, with each large weight replaced by a reference into the file."""
    if depth > MAX_DEPTH:
        raise DecodeError("its bodies are nested too deep")
    pieces = []
    large = list(_large_fields(data, at, end))
    for number, start, payload, stop in large:
        field = message.fields_by_number.get(number)
        if field and field.name in LEADS_TO_WEIGHTS:
            inner = _strip_weights(data, payload, stop, field.message_type, location, depth + 1)
            pieces += [
                data[at:start],
                _encode_varint(number << 3 | LENGTH_DELIMITED),
                _encode_varint(len(inner)),
                inner,
            ]
            at = stop
        elif field and field.name in FLAT_PAYLOADS and len(large) == 1:
            reference = TensorProto()
            tensors.point_at(reference, location, payload, stop - payload)
            return bytes(data[at:start]) + bytes(data[stop:end]) + reference.SerializeToString()
    return b"".join([*pieces, data[at:end]])
