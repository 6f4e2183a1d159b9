"""Write a case as files that stand alone. The same case gives the same bytes."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from onnx import ModelProto

from ..standalone.archive import member_name
from . import graph, load, tensors
from .case import Feed

# Marks our files, so that a later run knows what it may replace. The number is the format's version.
MARKER = "ortreduce format 1"
MAX_INLINE_BYTES = 1 << 30  # protobuf stops at 2 GB


def zip_bytes(members: Mapping[str, bytes], compress: bool = True) -> bytes:
    """Return an archive without time stamps or owners."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = MARKER.encode()
        for name, content in members.items():
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, 0o644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED)
    return buffer.getvalue()


def npz_bytes(feeds: Sequence[Feed], compress: bool = True) -> bytes:
    """Return the feeds as the bytes of an .npz file."""
    members = {}
    for run, feed in enumerate(feeds):
        for name, array in feed.items():
            buffer = io.BytesIO()
            np.save(buffer, array, allow_pickle=False)
            members[f"{member_name(run, name)}.npy"] = buffer.getvalue()
    return zip_bytes(members, compress)


def write_model(model: ModelProto, folder: Path, path: Path, data_path: Path | None = None) -> None:
    """Write the model with its weights to `path`, and mark the file as ours.

    `folder` holds the model's external weights. The weights of a very large model go to `data_path`, beside `path`.
    """
    model = standing_alone(model, folder, data_path or path.with_name(path.name + ".data"))
    model.producer_name = MARKER
    path.write_bytes(model.SerializeToString())


def standing_alone(model: ModelProto, folder: Path, data_path: Path) -> ModelProto:
    """Return a copy of the model that holds its weights. Very large weights are written to `data_path` instead."""
    model = graph.copy_of(model)
    weights = list(graph.stored_tensors(model))
    if sum(tensors.byte_size(tensor.data_type, tensor.dims) for tensor in weights) <= MAX_INLINE_BYTES:
        for tensor in weights:
            tensors.inline(tensor, folder)
    else:
        move_weights_out(model, folder, data_path)
    return model


def move_weights_out(model: ModelProto, folder: Path, path: Path) -> None:
    """Gather the large weights, from the model or from `folder`, in the file `path`."""
    with path.open("wb") as file:
        for tensor in graph.initializers(model):
            content = tensors.external_bytes(tensor, folder).data if tensors.is_external(tensor) else tensor.raw_data
            if len(content) >= load.LARGE_BYTES:
                tensors.point_at(tensor, path.name, file.tell(), len(content))
                tensor.ClearField("raw_data")
                file.write(content)


def locate_weights(model: ModelProto, folder: Path, above: Path) -> None:
    """Make the locations of the model's external weights, which lie in `folder`, relative to a folder above it."""
    for tensor in filter(tensors.is_external, graph.initializers(model)):
        location, offset, length = tensors.extent(tensor)
        tensors.point_at(tensor, (folder / location).relative_to(above).as_posix(), offset, length)
