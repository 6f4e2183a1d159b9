"""Write the folder of one captured session: its model, its feeds, and the command that reduces it."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os
import re
import shutil
import tempfile
import threading
from pathlib import Path, PureWindowsPath
from typing import Any, Callable, Mapping

import numpy as np

from ..archive import save_arrays
from ..processes import command_line

COMMAND_FILE, DROPPED_FILE, MISSED_FILE = "command.txt", "dropped.txt", "missed.txt"
MODEL_FOLDER, WEIGHTS_FILE, MODEL_PATH_FILE = "model", "added-weights.npz", "model.txt"

LARGE_BYTES = 1 << 30  # a larger model stays where it is, unless that is a temporary folder
# This matches a tensor's entry "location" and the length of its value in the model's bytes.
# The model is not parsed, since the program's interpreter may have no onnx.
LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")


class Record:
    """A Record writes one session's folder. All is on disk before the runtime is called, so it survives a crash."""

    def __init__(self, root: Path, max_runs: int) -> None:
        self.folder, self.max_runs = new_folder(root), max_runs
        self.model: Path | None = None
        self.side = ""
        self.feeding: dict[str, str] = {}
        self.feeds: list[Path] = []
        self.numbers = itertools.count()
        self.dropped = self.running = 0
        self.lock = threading.Lock()

    def describe(self, model: Path, side: str) -> None:
        """Set the session's model and side, and write its command."""
        self.model, self.side = model, side
        (self.folder / MODEL_PATH_FILE).write_text(str(model), "utf-8")
        self.write_command()

    def begin_run(self, read_feed: Callable[[], Mapping[str, np.ndarray]], through_binding: bool) -> Path | None:
        """Note that a run begins, and save its feed. Return the feed's file, or None if enough are kept already.

        `end_run` has to follow, even after an error.
        """
        with self.lock:
            before, path = dict(self.feeding), None
            self.running += 1
            if through_binding:
                self.feeding["io"] = "binding"
            if self.running > int(self.feeding.get("threads", 1)):
                self.feeding["threads"] = str(self.running)
            if len(self.feeds) < self.max_runs:
                path = save(read_feed(), self.folder / f"run{next(self.numbers)}.npz")
                self.feeds.append(path)
            else:
                self.dropped += 1
                (self.folder / DROPPED_FILE).write_text(str(self.dropped))
            if path or before != self.feeding:
                self.write_command()
            return path

    def end_run(self) -> None:
        with self.lock:
            self.running -= 1

    def forget(self, feed: Path) -> None:
        with self.lock:
            self.feeds.remove(feed)
            self.write_command()
            feed.unlink()

    def write_command(self) -> None:
        side = ",".join([self.side, *(f"{key}={value}" for key, value in self.feeding.items())])
        words = ["ortreduce", str(self.model), "--target", side]
        if self.feeds:
            words += ["--inputs", *map(str, self.feeds)]
        (self.folder / COMMAND_FILE).write_text(command_line(words) + "\n", "utf-8")


def save(arrays: Mapping[str, np.ndarray], path: Path) -> Path:
    """Write arrays into a file that appears whole or not at all, and return its path."""
    draft = path.with_suffix(".part")
    save_arrays(arrays, draft)
    return draft.replace(path)


def note_missed(folder: Path, what: str) -> None:
    """Add a line to the folder's list of what the capture has missed, unless that line is there already."""
    path, line = folder / MISSED_FILE, " ".join(what.split())
    if not path.exists() or line not in path.read_text("utf-8").splitlines():
        with path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")


def new_folder(root: Path) -> Path:
    """Make the next free folder sessionN. Several processes of one program may ask at once."""
    folders = (root / f"session{number}" for number in itertools.count())
    while True:
        folder = next(folders)
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder


def keep(model: Any, weights_folder: str, in_memory: Mapping[str, bytes], folder: Path) -> Path:
    """Copy a session's model and weights into `folder`, and return the path to run it from.

    The copy is needed since the program may delete or replace its file. `in_memory` has the weight files that the
    program has handed over as buffers.
    """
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
    """Return the weight files that a model's bytes name, but only those within its folder, as the runtime demands."""
    found = set()
    for match in LOCATION.finditer(content):
        length = sum((byte & 0x7F) << (7 * position) for position, byte in enumerate(match[1]))
        found.add(content[match.end() : match.end() + length].decode(errors="replace"))
    return {name for name in found if not PureWindowsPath(name).anchor and ".." not in PureWindowsPath(name).parts}
