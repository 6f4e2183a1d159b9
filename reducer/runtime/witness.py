"""Run the scripts that will be shared in new processes, to see that they show the failure.

The written repro.py runs each side, and the results are judged as it judges them. The short script of repro.md runs in
an empty folder, as it would for a maintainer who pasted it.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from ..standalone import replay
from ..standalone.engines import web
from ..standalone.settings import runtime_variables
from . import releases
from .pool import Pool, private_options
from .process import Interpreter, Script
from .providers import Setting
from .runner import Runner
from .sides import Check, from_session

TORCH_SCRIPT_SECONDS = 300


class Witness(NamedTuple):
    """A Witness holds what the script's processes saw.

    A long-lived worker has held the user's weights, and a kernel that reads stale memory could hand those back as its
    result. These processes never had them.
    """

    expected: Sequence[np.ndarray] = ()  # the outputs of all runs, one after the other
    actual: Sequence[np.ndarray] = ()  # the same for the target, repeated for each session
    error: str = ""


class ScriptSide(NamedTuple):
    """A ScriptSide holds what repro.py needs to run one side on this machine."""

    runner: Runner
    withheld: Sequence[Setting]  # private settings, which repro.py must not hold and so gets as arguments


Waiter = Callable[[], Witness | None]  # waits for the script, and gives None if it does not show the failure
Judge = Callable[[dict[str, Any], list[np.ndarray], replay.Ending], bool]


def interpreter_for(runner: Runner, environment: Mapping[str, str] = os.environ) -> Interpreter:
    """Return how to start the Python in which repro.py runs the runner's side."""
    hidden = {"PYTHONPATH": ""} if runner.side.release else {}  # it could hold another release
    return Interpreter.of(runner.python, {**environment, **hidden}, ["numpy", *runner.side.engine.imports])


def written(files: Mapping[str, bytes], pool: Pool) -> Path:
    """Write a repro's files, given by suffix, into a new private folder, and return the path of repro.py."""
    folder = Path(tempfile.mkdtemp(dir=pool.folder))
    for suffix, content in files.items():
        (folder / f"repro{suffix}").write_bytes(content)
    return folder / "repro.py"


@contextlib.contextmanager
def on_sides(script: Path, settings: dict[str, Any], sides: Mapping[str, ScriptSide], judge: Judge) -> Iterator[Waiter]:
    """Start repro.py on each side, and yield a function that waits for the results and judges them.

    `settings` and `judge` are the script's own, and the keys of `sides` are roles.
    """
    with contextlib.ExitStack() as processes:

        def start(role: str) -> Callable[[], replay.Ending]:
            runner, withheld = sides[role]
            folder = tempfile.mkdtemp(dir=script.parent)
            to_copies = runner.pool.caches.redirections(from_session(settings[role]).with_settings(withheld))
            pairs = [f"{key}={value}" for key, value in (*withheld, *to_copies, *private_options(runner.side))]
            words, environment = replay.child_for(role, settings, pairs, folder)
            started = runner.pool.script(interpreter_for(runner, environment)).run(script, words)
            processes.callback(started.close)
            timeout = settings["timeout"] * settings["sessions"] if role == "target" else None
            return lambda: replay.ending_of(started.child, folder, timeout)

        endings = {role: start(role) for role in sides}

        def witness() -> Witness | None:
            reference = endings["reference"]() if "reference" in endings else replay.Ending("outputs", "", [])
            for attempt in range(settings["processes"] if reference.kind == "outputs" else 0):
                target = start("target")() if attempt else endings["target"]()
                if judge(settings, reference.outputs * settings["sessions"], target):
                    return Witness(reference.outputs, target.outputs, target.text if target.kind == "error" else "")
            return None

        yield witness


def run_whole_script(script: Path, settings: dict[str, Any], sides: Mapping[str, ScriptSide], pool: Pool) -> str:
    """Run repro.py as a maintainer would, with each side's interpreter, and return what it has printed."""
    words = []
    for role, (runner, withheld) in sides.items():
        to_copies = pool.caches.redirections(from_session(settings[role]).with_settings(withheld))
        words += [f"--{role}-python={runner.python}"]
        words += [f"--{role}-set={key}={value}" for key, value in (*withheld, *to_copies)]
        words += [f"--{role}-set=env.PYTHONPATH="] if runner.side.release else []  # it could hold another release
    with contextlib.closing(pool.script(Interpreter.of(sys.executable, os.environ, [])).run(script, words)) as started:
        started.child.wait()
        return started.printed()


@contextlib.contextmanager
def with_command(script: Path, check: Check, pool: Pool) -> Iterator[Waiter]:
    """Start repro.py with the user's command, and yield a function that waits for it.

    The program's output is private, so the Witness holds none of it.
    """
    words = [f"--check={check.command}", *([f"--match={check.match}"] if check.match else [])]
    with contextlib.closing(pool.script(Interpreter.of(sys.executable, os.environ, [])).run(script, words)) as started:
        yield lambda: Witness() if _has_reproduced(started) else None


def _has_reproduced(started: Script) -> bool:
    return started.child.wait() == 1 and started.printed().splitlines()[-1:] == ["REPRODUCED"]


@contextlib.contextmanager
def in_browser(script: Path, target: ScriptSide, expected: Sequence[np.ndarray]) -> Iterator[Waiter]:
    """Start repro.py, which opens repro.html in a new browser, and yield a function that waits for it.

    The page gets our copy of the release in the place of the one on the web.
    """
    runner, shown = target.runner, script.with_name("shown.json")
    words = [f"--package={releases.web_package(runner.side)}", f"--save={shown}"]
    words += [f"--browser={runner.side.option('browser')}"] if runner.side.option("browser") else []
    with contextlib.closing(runner.pool.script(interpreter_for(runner)).run(script, words)) as started:

        def witness() -> Witness | None:
            if not _has_reproduced(started):
                return None
            seen = json.loads(shown.read_text("utf-8"))
            actual = [web.from_page(one, bytes.fromhex(one["data"])) for one in seen.get("outputs", ())]
            return Witness(expected, actual, seen.get("error", ""))

        yield witness


class SnippetEnding(NamedTuple):
    """A SnippetEnding holds the exit status and the output of the short script in repro.md."""

    status: int
    printed: str


def snippet_interpreter(runner: Runner) -> Interpreter:
    """Return how to start the Python that runs the short script.

    The runtime's variables are unset, since the script has to set what it needs before it imports the engine. A side's
    interpreter may lack onnx, so ours comes last on its path.
    """
    side = runner.side
    unset = {*runtime_variables(), *(["PYTHONPATH"] if side.release else [])}
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    imports = ["numpy", "onnx.parser", *(() if side.env else side.engine.imports)]
    ours = str(Path(onnx.__file__).parents[1])
    may_be_forked = bool(side.engine.in_template) and not side.env and not runner.fresh_process
    return Interpreter.of(runner.python, environment, imports, ours)._replace(may_be_forked=may_be_forked)


def run_torch_script(text: str, python: str, is_dynamo: bool, pool: Pool) -> str:
    """Run a repro for PyTorch alone in a folder, and return what it has printed by its end or by the time limit."""
    path = written({".py": text.encode()}, pool)
    with contextlib.closing(pool.script(torch_interpreter(python, is_dynamo)).run(path, folder=path.parent)) as script:
        with contextlib.suppress(subprocess.TimeoutExpired):
            script.child.wait(TORCH_SCRIPT_SECONDS)
        return script.printed().replace("\r\n", "\n")


def torch_interpreter(python: str, is_dynamo: bool) -> Interpreter:
    """Return how to start the Python that runs a PyTorch script. It may lack ONNX Runtime, so ours comes last."""
    imports = [
        "torch",
        "onnxruntime",
        *(["torch._dynamo", "torch.onnx._internal.exporter._compat"] if is_dynamo else []),
    ]
    environment = {name: value for name, value in os.environ.items() if name not in runtime_variables()}
    return Interpreter.of(
        python, {**environment, "PYTHONIOENCODING": "utf-8"}, imports, str(Path(onnx.__file__).parents[1])
    )


@contextlib.contextmanager
def run_snippet(text: str, runner: Runner, timeout: float) -> Iterator[Callable[[], SnippetEnding | None]]:
    """Start the short script, and yield a function that waits for it and gives None if it does not end in time."""
    path = Path(tempfile.mkdtemp(dir=runner.pool.folder), "snippet.py")
    path.write_text(text, "utf-8")
    with contextlib.closing(runner.pool.script(snippet_interpreter(runner)).run(path, folder=path.parent)) as script:

        def ending() -> SnippetEnding | None:
            try:
                return SnippetEnding(script.child.wait(timeout), script.printed())
            except subprocess.TimeoutExpired:
                return None

        yield ending
