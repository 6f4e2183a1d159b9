"""Run a script that we wrote, in a new interpreter that can start before the script exists.

Starting one and importing its engine takes longer than a repro's run does, and a core is idle during a search.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..standalone.lifetime import die_with_parent, stamp

TEMPORARY_FOLDER_VARIABLES = ("TMPDIR", "TEMP", "TMP")
LAUNCHER = """
import gc, importlib, json, os, runpy, sys
gc.set_threshold(50000)
sys.path[:] = [path for path in sys.path if path] + sys.argv[1:2]
sys.modules["openvino.tools.ovc"] = None  # importing it would send telemetry
for module in sys.argv[2:]:
    try:
        importlib.import_module(module)
    except Exception:
        pass  # the script will say so
folder, *sys.argv = json.loads(sys.stdin.readline())
os.chdir(folder)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Interpreter(NamedTuple):
    python: str
    environment: tuple[tuple[str, str], ...]
    imports: tuple[str, ...] = ()  # what the script will need
    last_path: str = ""  # a folder of packages that hides none of the interpreter's own

    @staticmethod
    def of(python: str, environment: Mapping[str, str], imports: Sequence[str], last_path: str = "") -> "Interpreter":
        variables = {"OPENBLAS_NUM_THREADS": "1", **environment, "ORT_DISABLE_TELEMETRY": "1"}
        return Interpreter(
            python, tuple((name, value) for name, value in variables.items() if value), tuple(imports), last_path
        )


class Script:
    """A process that waits to be told its script."""

    def __init__(self, interpreter: Interpreter, folder: Path, mark: Mapping[str, str]) -> None:
        self._log = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.child = subprocess.Popen(
            [interpreter.python, "-c", LAUNCHER, interpreter.last_path or str(folder / "none"), *interpreter.imports],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env={**dict(interpreter.environment), **dict.fromkeys(TEMPORARY_FOLDER_VARIABLES, str(folder)), **mark},
            start_new_session=True,  # Ctrl-C is for us, and we may still want this result
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            preexec_fn=die_with_parent if sys.platform == "linux" else None,
        )
        stamp(dict(mark), self.child.pid)

    def run(self, path: Path, arguments: Sequence[str] = (), folder: Path = Path()) -> "Script":
        assert self.child.stdin
        with contextlib.suppress(OSError), self.child.stdin as orders:  # its status tells the rest
            orders.write(json.dumps([str(folder), str(path), *arguments]).encode() + b"\n")
        return self

    def printed(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def close(self) -> None:
        self.child.kill()
        self.child.wait()
        for stream in filter(None, (self.child.stdin, self._log)):
            with contextlib.suppress(OSError):
                stream.close()
