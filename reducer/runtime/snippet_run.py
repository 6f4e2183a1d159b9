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
from . import background
from .sides import Side

LAUNCHER = """
import runpy, sys
sys.path.append(sys.argv[1])  # a side's interpreter may lack onnx; ours comes last, so that it hides no package
sys.modules["openvino.tools.ovc"] = None  # importing it would send telemetry
runpy.run_path("snippet.py")
"""


class Ending(NamedTuple):
    status: int
    printed: str


@contextlib.contextmanager
def running(text: str, side: Side, python: str, work: Path, timeout: float) -> Iterator[Callable[[], Ending | None]]:
    """Yields a function that waits for the script. It gives None if the script does not end."""
    folder = Path(tempfile.mkdtemp(dir=work))
    (folder / "snippet.py").write_text(text, "utf-8")
    unset = {*runtime_variables(), *(["PYTHONPATH"] if side.release else [])}  # the script has to set what it needs
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    environment |= {"ORT_DISABLE_TELEMETRY": "1", "POLYGRAPHY_AUTOINSTALL_DEPS": "0", "TMPDIR": str(folder)}
    words = [python, "-c", LAUNCHER, str(Path(onnx.__file__).parents[1])]
    with (folder / "log").open("w+b") as log, background.started(words, environment, folder, log, log) as child:

        def ending() -> Ending | None:
            try:
                status = child.wait(timeout)
            except subprocess.TimeoutExpired:
                return None
            log.seek(0)
            return Ending(status, log.read().decode(errors="replace"))

        yield ending
