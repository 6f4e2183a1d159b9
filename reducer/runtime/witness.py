"""Have the written repro.py run each side in a new process, and judge the results as it does."""

import contextlib
import copy
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..standalone import replay
from .background import Interpreter, Script
from .pool import Pool
from .providers import Setting
from .runner import Runner
from .sides import Check, from_session


class Witness(NamedTuple):
    """What the script's processes saw. A long-lived worker has held the user's weights, and a kernel that reads
    stale memory could hand those back as its result. These processes never had them.
    """

    expected: Sequence[np.ndarray] = ()  # the outputs of all runs, one after the other
    actual: Sequence[np.ndarray] = ()  # and so again for each session
    error: str = ""


class ScriptSide(NamedTuple):
    runner: Runner
    withheld: Sequence[Setting]  # what repro.py must be told, since it may not hold it


Waiter = Callable[[], Witness | None]  # gives None without the failure


def interpreter_for(runner: Runner, environment: Mapping[str, str] = os.environ) -> Interpreter:
    hidden = {"PYTHONPATH": ""} if runner.side.release else {}  # it could hold another release
    return Interpreter.of(runner.python, {**environment, **hidden}, ["numpy", *runner.side.engine.imports])


def written(files: Mapping[str, bytes], pool: Pool) -> Path:
    """The path of repro.py. `files` go by suffix."""
    folder = Path(tempfile.mkdtemp(dir=pool.folder))
    for suffix, content in files.items():
        (folder / f"repro{suffix}").write_bytes(content)
    return folder / "repro.py"


@contextlib.contextmanager
def on_sides(script: Path, settings: dict[str, Any], sides: Mapping[str, ScriptSide]) -> Iterator[Waiter]:
    """`settings` are the script's own, and `sides` go by role."""
    with contextlib.ExitStack() as processes:

        def start(role: str) -> Callable[[], replay.Ending]:
            runner, withheld = sides[role]
            folder = Path(tempfile.mkdtemp(dir=script.parent), role)
            to_copies = runner.pool.caches.redirections(from_session(settings[role]).with_settings(withheld))
            pairs = [f"{key}={value}" for key, value in (*withheld, *to_copies)]
            words, environment = replay.child_for(role, copy.deepcopy(settings), pairs, folder)
            started = runner.pool.script(interpreter_for(runner, environment)).run(script, words)
            processes.callback(started.close)
            timeout = settings["timeout"] * settings["sessions"] if role == "target" else None
            return lambda: replay.finish_side(started.child, folder, timeout)

        endings = {role: start(role) for role in sides}

        def witness() -> Witness | None:
            reference = endings["reference"]() if "reference" in endings else replay.Ending("outputs", "", [])
            tries = 1 + (replay.RETRIES_IF_FLAKY if settings["sessions"] > 1 else 0)
            for attempt in range(tries if reference.kind == "outputs" else 0):
                target = start("target")() if attempt else endings["target"]()
                if replay.is_reported_failure(settings, reference.outputs, target):
                    return Witness(reference.outputs, target.outputs, target.text if target.kind == "error" else "")
            return None

        yield witness


@contextlib.contextmanager
def with_command(script: Path, check: Check, pool: Pool) -> Iterator[Waiter]:
    """The program's output is private, so none of it is taken."""
    words = [f"--check={check.command}", *([f"--match={check.match}"] if check.match else [])]
    with contextlib.closing(pool.script(Interpreter.of(sys.executable, os.environ, [])).run(script, words)) as started:
        yield lambda: Witness() if _has_reproduced(started) else None


def _has_reproduced(started: Script) -> bool:
    return started.child.wait() == 1 and started.printed().splitlines()[-1:] == ["REPRODUCED"]
