"""Save what a Python program really feeds to ONNX Runtime, and with which settings."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from .. import standalone
from ..errors import UsageError
from ..folders import WORK_PREFIX, private_folder
from ..standalone.capture.hooks import Capture
from ..standalone.capture.record import (
    COMMAND_FILE,
    DROPPED_FILE,
    MISSED_FILE,
    MODEL_PATH_FILE,
    WEIGHTS_FILE,
    note_missed,
)
from ..standalone.processes import command_line, stamp
from .owner import Owner, family, handling_signals, kill_family, send_to_family

POLL_SECONDS = 0.05
SECONDS_TO_END = 3  # for a program to clean up after SIGTERM, before it is killed

# Python runs this as it starts. It loads our package under a name of its own, and then any module of this name
# that it hides.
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
    """A Captured describes one saved session: the command that reduces it, and what was left out."""

    command: str
    kept: int  # the number of runs whose feeds were saved
    dropped: int  # the number of runs beyond max_runs
    missed: list[str]  # the ways in which the command differs from what the program did


@contextlib.contextmanager
def capture(folder: str | os.PathLike[str] = "private-capture", max_runs: int = 16) -> Iterator[list[str]]:
    """Save the settings and first feeds of each session made inside the block.

    Yields a list that, after the block, holds one command line for each session. Everything is on disk before the
    runtime is called, so it survives a crash.
    """
    import onnxruntime

    root = _make_empty_folder(folder)
    hooks = Capture(onnxruntime, root, max_runs)
    commands: list[str] = []
    hooks.start()
    try:
        yield commands
    finally:
        hooks.stop()
        _complete_models(root)
        commands += [session.command for session in sessions_in(root)]
        print(report(sessions_in(root), uncaptured_in(root), "max_runs={}"), file=sys.stderr)


def run_program(words: Sequence[str], folder: str | os.PathLike[str], max_runs: int, quiet: bool) -> int:
    """Run a program, capture it and the Python processes that it starts, and return its exit status.

    With `quiet`, the program's standard output goes to standard error.
    """
    root = _make_empty_folder(folder)
    with private_folder(Path(tempfile.gettempdir()), WORK_PREFIX) as site, contextlib.closing(Owner()) as owner:
        text = SITECUSTOMIZE.format(package=standalone.__file__, root=str(root), max_runs=max_runs, prefix=sys.prefix)
        (site / "sitecustomize.py").write_text(text)
        path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        mark = owner.new_mark()
        signals: list[int] = []
        with handling_signals(lambda number, _: signals.append(number)):
            try:
                environment = {**os.environ, "PYTHONPATH": path, **mark}
                program = subprocess.Popen(
                    words,
                    env=environment,
                    stdout=2 if quiet else None,
                    preexec_fn=partial(stamp, mark) if sys.platform == "linux" else None,
                )
            except OSError as error:
                raise UsageError(f"cannot start '{words[0]}' ({error.strerror}); no shell reads the command") from None
            _wait_for(program, mark, signals)
        if not signals:  # a server that the program has left running on purpose is not ours to end
            owner.disown()
    _complete_models(root)
    return program.returncode


def _wait_for(program: subprocess.Popen[bytes], mark: Mapping[str, str], signals: Sequence[int]) -> None:
    """Wait until the program ends, or until `signals` gets one that asks us to end. Then end the program.

    Ctrl-C is no such signal: it reaches the program too, which decides what it means.
    """
    while not (endings := [number for number in signals if number != signal.SIGINT]):
        with contextlib.suppress(subprocess.TimeoutExpired):
            program.wait(POLL_SECONDS)
            return
    send_to_family(mark, endings[0])
    deadline = time.monotonic() + SECONDS_TO_END
    while family(mark) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    kill_family(mark)
    program.kill()
    program.wait()


def sessions_in(root: Path) -> list[Captured]:
    """Return the sessions that are saved in a capture's folder, in the order in which they were made."""
    found = []
    for path in sorted(root.glob(f"session*/{COMMAND_FILE}"), key=lambda path: (len(path.parent.name), path)):
        counted = path.with_name(DROPPED_FILE)
        dropped = int(counted.read_text() or 1) if counted.exists() else 0  # a crash may have left the file empty
        kept = len(list(path.parent.glob("run*.npz")))
        found.append(Captured(path.read_text("utf-8").strip(), kept, dropped, _missed_in(path.parent)))
    return found


def uncaptured_in(root: Path) -> list[str]:
    """Return the notes on what was missed, for the sessions that have no command."""
    folders = [root, *(folder for folder in sorted(root.glob("session*")) if not (folder / COMMAND_FILE).exists())]
    return list(dict.fromkeys(line for folder in folders for line in _missed_in(folder)))


def report(sessions: Sequence[Captured], uncaptured: Sequence[str], keep_more: str) -> str:
    """Return the text that lists each session's command, with comments on what was missed.

    `keep_more` is the option with which the user asks for more runs. It has `{}` in the place of their number.
    """
    lines = [f"# {line}" for line in uncaptured]
    for command, kept, dropped, missed in sessions:
        lines += [command, *(f"# {line}" for line in missed)]
        if dropped:
            lines.append(
                f"# That session ran {kept + dropped} times. The first {kept} were kept and {dropped} dropped; "
                f"{keep_more.format(kept + dropped)} keeps them all."
            )
    return "\n".join(lines)


def _missed_in(folder: Path) -> list[str]:
    return (folder / MISSED_FILE).read_text("utf-8").splitlines() if (folder / MISSED_FILE).exists() else []


def _complete_models(root: Path) -> None:
    """Put the weights that the program added into the copies of its models, and --state into their commands.

    This is done afterwards since it takes onnx, which the program's interpreter may lack.
    """
    for noted in root.glob(f"session*/{MODEL_PATH_FILE}"):
        model, weights = Path(noted.read_text("utf-8")), noted.with_name(WEIGHTS_FILE)
        if not model.is_file():
            note_missed(noted.parent, "The model was too large to copy, and the program has removed it.")
        elif weights.exists() and (trouble := _insert_weights(model, weights, root)):
            note_missed(noted.parent, f"The model lacks the weights in {weights}, which the program added: {trouble}.")
        if model.is_file():
            _add_state(model, noted.parent)


def _add_state(path: Path, folder: Path) -> None:
    """Add --state to a session's command if its runs were the steps of a decoder, or else mention the flag."""
    import numpy as np

    from ..model import load, state

    command, runs = folder / COMMAND_FILE, sorted(folder.glob("run*.npz"), key=lambda run: int(run.stem[3:]))
    if len(runs) < 2 or not command.exists():
        return
    try:
        main = load.parse(path).graph
        likely = state.likely(main)
    except UsageError:  # the command will say what is wrong with the model
        return
    flags = command_line([word for spec in state.as_specs(likely, main) for word in ("--state", spec)])
    sizes = []
    for run in runs if likely else ():
        with np.load(run) as feed:
            sizes.append(sum(feed[name].size for name in likely if name in feed))
    words = command.read_text("utf-8").strip()
    # A cache grows with each step, and is empty again for a new text.
    is_one_after_another = any(sizes) and all(after > before or not after for before, after in pairwise(sizes))
    if is_one_after_another and ",threads=" not in words:
        command.write_text(f"{words} {flags}\n", "utf-8")
    elif likely:
        note_missed(folder, f"If each run got its state from the run before, add: {flags}")


def _insert_weights(path: Path, weights: Path, root: Path) -> str:
    """Write the added weights into the model's file. Return "" on success, or else the reason for the failure."""
    import numpy as np
    import onnx
    from google.protobuf.message import Error

    from ..model import graph, tensors

    if not path.is_relative_to(root):
        return "it was too large to copy"
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
        with np.load(weights) as added:
            for tensor in (tensor for tensor in graph.initializers(model) if tensor.name in added):
                tensor.CopyFrom(tensors.to_tensor(tensor.name, added[tensor.name], tensor.data_type))
        path.write_bytes(model.SerializeToString())
    except (Error, OSError, ValueError) as error:
        return str(error)
    return ""


def _make_empty_folder(folder: str | os.PathLike[str]) -> Path:
    """Make an empty folder that only the user can read, even if it existed before, and return its path."""
    root = Path(folder).resolve()
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        if any(root.iterdir()):
            raise UsageError(f"{root} is not empty; remove it or name another folder")
        root.chmod(0o700)
    except OSError as error:
        raise UsageError(f"cannot make the private folder {root} ({error.strerror}); name another") from None
    return root
