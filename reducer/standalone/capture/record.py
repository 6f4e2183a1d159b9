"""The folder of one captured session: its model, its feeds, and the command that reduces it."""

from __future__ import annotations

import itertools
import os
import threading
import zipfile
from pathlib import Path
from typing import Any, Callable, Mapping

import numpy as np

from ..shell import command_line

COMMAND_FILE, DROPPED_FILE = "command.txt", "dropped.txt"


class Record:
    """All is on disk before the runtime is called, so that it survives a crash."""

    def __init__(self, root: Path, model: Any, max_runs: int) -> None:
        self.folder = new_folder(root)
        self.model = self.folder / "model.onnx" if isinstance(model, bytes) else Path(os.fspath(model)).resolve()
        if isinstance(model, bytes):
            self.model.write_bytes(model)
        self.max_runs = max_runs
        self.provider = ""
        self.settings: list[tuple[str, str]] = []
        self.feeding: dict[str, str] = {}
        self.feeds: list[Path] = []
        self.dropped = self.running = 0
        self.lock = threading.Lock()

    def describe(self, provider: str, settings: list[tuple[str, str]]) -> None:
        self.provider, self.settings = provider, settings
        self.write_command()

    def begin_run(self, read_feed: Callable[[], Mapping[str, np.ndarray]], through_binding: bool) -> None:
        with self.lock:
            before = (len(self.feeds), dict(self.feeding))
            self.running += 1
            if through_binding:
                self.feeding["io"] = "binding"
            if self.running > int(self.feeding.get("threads", 1)):
                self.feeding["threads"] = str(self.running)
            if len(self.feeds) < self.max_runs:
                self.save(read_feed())
            else:
                self.dropped += 1
                (self.folder / DROPPED_FILE).write_text(str(self.dropped))
            if before != (len(self.feeds), self.feeding):
                self.write_command()

    def end_run(self) -> None:
        with self.lock:
            self.running -= 1

    def save(self, feed: Mapping[str, np.ndarray]) -> None:
        path = self.folder / f"run{len(self.feeds)}.npz"
        with zipfile.ZipFile(path, "w") as archive:  # savez would refuse an input that is called "file"
            for name, array in feed.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    plain = array.astype(str) if array.dtype == object else array
                    np.lib.format.write_array(member, plain, allow_pickle=False)
        self.feeds.append(path)

    def write_command(self) -> None:
        settings = [f"{key}={value}" for key, value in (*self.settings, *self.feeding.items())]
        words = ["ortreduce", str(self.model), "--target", ",".join([self.provider, *settings])]
        if self.feeds:
            words += ["--inputs", *map(str, self.feeds)]
        (self.folder / COMMAND_FILE).write_text(command_line(words) + "\n", "utf-8")


def new_folder(root: Path) -> Path:
    """Several processes of one program may ask at once."""
    folders = (root / f"session{number}" for number in itertools.count())
    while True:
        folder = next(folders)
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder
