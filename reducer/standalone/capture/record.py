"""The folder of one captured session: its model, its feeds, and the command that reduces it."""

from __future__ import annotations

import itertools
import threading
from pathlib import Path
from typing import Callable, Mapping

import numpy as np

from ..archive import save_arrays
from ..shell import command_line

COMMAND_FILE, DROPPED_FILE, MISSED_FILE = "command.txt", "dropped.txt", "missed.txt"
MODEL_FOLDER, WEIGHTS_FILE, MODEL_PATH_FILE = "model", "added-weights.npz", "model.txt"


class Record:
    """All is on disk before the runtime is called, so that it survives a crash."""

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
        self.model, self.side = model, side
        (self.folder / MODEL_PATH_FILE).write_text(str(model), "utf-8")
        self.write_command()

    def begin_run(self, read_feed: Callable[[], Mapping[str, np.ndarray]], through_binding: bool) -> Path | None:
        """The feed's file, if it is kept. `end_run` has to follow, even after an error."""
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
    """Whole or not at all."""
    draft = path.with_suffix(".part")
    save_arrays(arrays, draft)
    return draft.replace(path)


def note_missed(folder: Path, what: str) -> None:
    path, line = folder / MISSED_FILE, " ".join(what.split())
    if not path.exists() or line not in path.read_text("utf-8").splitlines():
        with path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")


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
