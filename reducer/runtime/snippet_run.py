"""Run the short script of repro.md in an empty folder, as a maintainer who pasted it would."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import onnx

from ..standalone.settings import runtime_variables
from .background import Interpreter
from .runner import Runner


class Ending(NamedTuple):
    status: int
    printed: str


def interpreter_for(runner: Runner) -> Interpreter:
    """The script has to set what it needs, before it imports the engine. A side's interpreter may lack onnx."""
    side = runner.side
    unset = {*runtime_variables(), *(["PYTHONPATH"] if side.release else [])}
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    imports = ["numpy", "onnx.parser", *(() if side.env else side.engine.imports)]
    ours = str(Path(onnx.__file__).parents[1])
    return Interpreter.of(runner.python, {**environment, "POLYGRAPHY_AUTOINSTALL_DEPS": "0"}, imports, ours)


@contextlib.contextmanager
def running(text: str, runner: Runner, timeout: float) -> Iterator[Callable[[], Ending | None]]:
    """Yields a function that waits for the script. It gives None if the script does not end."""
    path = Path(tempfile.mkdtemp(dir=runner.pool.folder), "snippet.py")
    path.write_text(text, "utf-8")
    with contextlib.closing(runner.pool.script(interpreter_for(runner)).run(path, folder=path.parent)) as script:

        def ending() -> Ending | None:
            try:
                return Ending(script.child.wait(timeout), script.printed())
            except subprocess.TimeoutExpired:
                return None

        yield ending
