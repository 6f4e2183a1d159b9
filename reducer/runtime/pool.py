"""The private work folder of one command, and its worker processes."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from . import releases, tensorrt
from .process import Process
from .sides import Side

Launch = tuple[str, str, tuple[tuple[str, str], ...]]  # role, interpreter, environment


class Pool:
    """Sides that differ only in session settings share a process, but the reference and the target never do."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="ortreduce-"))  # readable by the user alone
        self._current: dict[Launch, Process] = {}
        self._spare: dict[Launch, Process] = {}
        self._early: dict[Process, dict[str, Any]] = {}
        self._closed = False
        self.fresh_processes = False  # for failures that depend on what a process did before
        self.last_words: dict[str, str] = {}  # by role: the log of a worker that has just ended

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self.stop_workers()
        shutil.rmtree(self.folder, ignore_errors=True)

    def stop_workers(self, keep_role: str = "") -> None:
        doomed = [held.pop(key) for held in (self._current, self._spare) for key in list(held) if key[0] != keep_role]
        for process in doomed:
            process.kill()
        for process in doomed:
            process.close()

    def process(self, role: str, side: Side) -> Process:
        launch = self._launch(role, side)
        if launch not in self._current:
            self._current[launch] = self._start(launch)
        return self._current[launch]

    def replace(self, role: str, side: Side) -> None:
        """Drop a side's process. What failed once will fail again, so a spare starts up behind the next one."""
        launch = self._launch(role, side)
        if launch in self._current:
            self._current.pop(launch).close()
        self._current[launch] = self._spare.pop(launch) if launch in self._spare else self._start(launch)
        self._spare[launch] = self._start(launch)

    def load_request(self, side: Side, path: Path | None, log_level: int = 3) -> dict[str, Any]:
        session = tensorrt.with_timing_cache(side, self.folder).for_session()
        return {"do": "load", "side": session, "path": path and str(path), "log_level": log_level}

    def load_early(self, role: str, side: Side, path: Path) -> None:
        """Have the worker start on the user's file now; `claim_early` finds the reply waiting."""
        process = self.process(role, side)
        self._early[process] = self.load_request(side, path)
        process.send(self._early[process])

    def claim_early(self, process: Process) -> dict[str, Any] | None:
        return self._early.pop(process, None)

    def _launch(self, role: str, side: Side) -> Launch:
        env = dict(tensorrt.with_timing_cache(side, self.folder).env)
        if side.release:
            env.setdefault("PYTHONPATH", "")  # it could hold another release
        return role, releases.interpreter(side), tuple(sorted(env.items()))

    def _start(self, launch: Launch) -> Process:
        if self._closed:  # a thread that was waiting for a worker when the command ended
            raise RuntimeError("the pool is closed")
        return Process(launch[1], dict(launch[2]), self.folder)
