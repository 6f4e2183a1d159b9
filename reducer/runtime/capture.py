"""Save what a Python program really feeds to ONNX Runtime, and with which settings."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .. import standalone
from ..errors import UsageError
from ..standalone.capture.hooks import Capture
from ..standalone.capture.record import COMMAND_FILE, DROPPED_FILE

# Python runs this as it starts. It loads our package under a name of its own, and then any module that it has hidden.
SITECUSTOMIZE = """
import importlib, importlib.util, os, sys
spec = importlib.util.spec_from_file_location("_ortreduce_standalone", {package!a})
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
importlib.import_module(spec.name + ".capture.startup").install({root!a}, {max_runs}, {prefix!a})
sys.path.remove(os.path.dirname(__file__))
del sys.modules["sitecustomize"]
import sitecustomize
"""


class Captured(NamedTuple):
    command: str
    kept: int  # runs
    dropped: int


@contextlib.contextmanager
def capture(folder: str | os.PathLike[str] = "private-capture", max_runs: int = 16) -> Iterator[list[str]]:
    """Save the settings and first feeds of each session made inside the block.

    Yields a list that, after the block, holds one command line for each session. Everything is on disk before the
    runtime is called, so it survives a crash.
    """
    import onnxruntime

    root = _empty_folder(folder)
    hooks = Capture(onnxruntime, root, max_runs)
    commands: list[str] = []
    hooks.start()
    try:
        yield commands
    finally:
        hooks.stop()
        commands += [session.command for session in sessions_in(root)]
        print(report(sessions_in(root), "max_runs={}"), file=sys.stderr)


def run_program(words: Sequence[str], folder: str | os.PathLike[str], max_runs: int, quiet: bool) -> int:
    """Capture a program and the Python processes that it starts. `quiet` keeps it off standard output."""
    root = _empty_folder(folder)
    with tempfile.TemporaryDirectory(prefix="ortreduce-") as site:
        text = SITECUSTOMIZE.format(package=standalone.__file__, root=str(root), max_runs=max_runs, prefix=sys.prefix)
        Path(site, "sitecustomize.py").write_text(text)
        path = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
        try:
            program = subprocess.Popen(words, env={**os.environ, "PYTHONPATH": path}, stdout=2 if quiet else None)
        except OSError as error:
            raise UsageError(f"cannot start '{words[0]}' ({error.strerror}); no shell reads the command") from None
        while program.poll() is None:
            with contextlib.suppress(KeyboardInterrupt):  # it reaches the program too, and is how a server is ended
                program.wait()
    return program.returncode


def sessions_in(root: Path) -> list[Captured]:
    found = []
    for path in sorted(root.glob(f"session*/{COMMAND_FILE}"), key=lambda path: (len(path.parent.name), path)):
        counted = path.with_name(DROPPED_FILE)
        dropped = int(counted.read_text() or 1) if counted.exists() else 0  # a crash may have left it empty
        found.append(Captured(path.read_text("utf-8").strip(), len(list(path.parent.glob("run*.npz"))), dropped))
    return found


def report(sessions: Sequence[Captured], keep_more: str) -> str:
    """`keep_more` is how the user asks for `{}` runs."""
    lines = []
    for command, kept, dropped in sessions:
        lines.append(command)
        if dropped:
            lines.append(
                f"# That session ran {kept + dropped} times. The first {kept} were kept and {dropped} dropped; "
                f"{keep_more.format(kept + dropped)} keeps them all."
            )
    return "\n".join(lines)


def _empty_folder(folder: str | os.PathLike[str]) -> Path:
    """For the user alone, even if it was there before."""
    root = Path(folder).resolve()
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        if any(root.iterdir()):
            raise UsageError(f"{root} is not empty; remove it or name another folder")
        root.chmod(0o700)
    except OSError as error:
        raise UsageError(f"cannot make the private folder {root} ({error.strerror}); name another") from None
    return root
