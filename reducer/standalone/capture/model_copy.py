"""Keep a session's model, since the program may delete or replace its file."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import shutil
import tempfile
from pathlib import Path, PureWindowsPath
from typing import Any, Mapping

LARGE_BYTES = 1 << 30  # such a model stays where it is, unless that is a temporary folder
# A tensor's entry with the key "location", and its value's length. The program's interpreter may have no onnx.
LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")


def keep(model: Any, weights_folder: str, in_memory: Mapping[str, bytes], folder: Path) -> Path:
    """The path to run it from. `in_memory` has the weight files that the program has handed over as buffers."""
    if isinstance(model, bytes):
        name, home, locations = "model.onnx", Path(weights_folder), weight_files(model)
    else:
        path = Path(os.path.abspath(model))  # not resolved: the weights lie beside a link, and not beside its target
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            name, home, locations = path.name, path.parent, weight_files(content)  # engine caches go by the name
        files = [path, *(home / location for location in locations)]
        is_large = sum(file.stat().st_size for file in files if file.is_file()) > LARGE_BYTES
        if is_large and not in_memory and Path(tempfile.gettempdir()).resolve() not in home.resolve().parents:
            return path
    folder.mkdir()
    for location in locations:
        (folder / location).parent.mkdir(parents=True, exist_ok=True)
        if location in in_memory:
            (folder / location).write_bytes(in_memory[location])
        else:
            with contextlib.suppress(FileNotFoundError):  # the program may supply those weights one by one
                shutil.copyfile(home / location, folder / location)
    if isinstance(model, bytes):
        (folder / name).write_bytes(model)
    else:
        shutil.copyfile(home / name, folder / name)
    return folder / name


def weight_files(content: Any) -> set[str]:
    """Only those within the model's folder, as the runtime demands."""
    found = set()
    for match in LOCATION.finditer(content):
        length = sum((byte & 0x7F) << (7 * position) for position, byte in enumerate(match[1]))
        found.add(content[match.end() : match.end() + length].decode(errors="replace"))
    return {name for name in found if not PureWindowsPath(name).anchor and ".." not in PureWindowsPath(name).parts}
