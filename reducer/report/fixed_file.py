"""Write the file of --fix.

The file is private, appears whole or not at all, and replaces nothing but an earlier one of ours.
"""

import contextlib
import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from onnx import ModelProto

from ..errors import UsageError
from ..folders import DRAFT_PREFIX, private_folder
from ..model import graph, save
from .files import MARKER_REACH, has_marker

MARKER_KEY = "fixed by"


def data_path(path: Path) -> Path:
    """Return the path of the file that holds a large model's weights."""
    return path.with_name(path.name + ".data")


def part_paths(path: Path, count: int) -> list[Path]:
    """Return the paths of the files that take the place of one fixed model."""
    return [path.with_name(f"{path.stem}-part{number}.onnx") for number in range(1, count + 1)]


def check(path: Path, others: Iterable[Path]) -> None:
    """Refuse, before any work, a path that would cost the user a file. The run reads or writes the `others`."""
    if path.suffix != ".onnx":
        raise UsageError(f"--fix {path} must end in .onnx, as in fixed.onnx")
    ours = {os.path.realpath(path), os.path.realpath(data_path(path))}
    for other in others:
        if os.path.realpath(other) in ours or (path.exists() and os.path.exists(other) and path.samefile(other)):
            raise UsageError(f"--fix {path} would replace {other}, which this run uses; choose another --fix")
    for place in (path, *path.parent.glob(f"{glob.escape(path.stem)}-part[0-9]*.onnx")):
        _refuse_foreign(place)
    try:
        with drafting(path):
            pass
    except OSError as error:
        raise UsageError(f"cannot write to {path.parent} ({error.strerror}); choose another --fix") from None


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yield a path of the same name in a private folder, from where a rename is atomic."""
    with private_folder(path.parent, DRAFT_PREFIX) as folder:
        yield folder / path.name


def write(model: ModelProto, folder: Path, draft: Path) -> None:
    """Write the fixed model to `draft`, with our marker. `folder` holds the model's weight files.

    The model keeps its producer, so the marker is an entry of its metadata. Protobuf merges two messages that follow
    each other, which lets the marker stand at the file's start.
    """
    model = save.standing_alone(model, folder, data_path(draft))
    graph.retain(model.metadata_props, [entry.key != MARKER_KEY for entry in model.metadata_props])
    draft.write_bytes(_marker() + model.SerializeToString())


def publish(draft: Path, path: Path) -> tuple[Path, ...]:
    """Move the draft, and its weights if it has a file for them, into place. Return the new paths."""
    _refuse_foreign(path)
    path.unlink(missing_ok=True)  # an earlier model must never meet the new data
    data_path(path).unlink(missing_ok=True)
    places = {data_path(draft): data_path(path), draft: path}
    written = {source: place for source, place in places.items() if source.exists()}
    for source, place in written.items():
        source.chmod(0o600)
        source.replace(place)
    return tuple(sorted(written.values()))


def _marker() -> bytes:
    marked = ModelProto()
    marked.metadata_props.add(key=MARKER_KEY, value=save.MARKER)
    return marked.SerializeToString()


def _refuse_foreign(path: Path) -> None:
    data = data_path(path)
    if os.path.lexists(path) and not is_earlier_fix(path):
        raise UsageError(
            f"{path} exists, and is no earlier --fix or was changed since; move it or choose another --fix"
        )
    if os.path.lexists(data) and not (path.exists() and data.name.encode() in path.read_bytes()):
        raise UsageError(f"{data} exists, and is no earlier --fix; move it or choose another --fix")


def is_earlier_fix(path: Path) -> bool:
    """Return whether we have written this model. A tool that saves it again moves the marker away from the start."""
    if not path.is_file() or path.is_symlink():
        return False
    with path.open("rb") as file:
        start = file.read(MARKER_REACH)
    return start.startswith(_marker()[:1]) and MARKER_KEY.encode() in start and has_marker(path)
