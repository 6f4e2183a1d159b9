"""Run a program on a model. As in `git bisect run`, status 0 is good, 125 is "cannot tell", and the rest fails."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ..archive import read_feeds
from ..lifetime import die_with_parent

GOOD, CANNOT_TELL, HANG = "exit status 0", "exit status 125", "timeout"


def split_command(command: str) -> list[str]:
    """Split at spaces outside quotes. On Windows a backslash is part of a path, not an escape."""
    return shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)


def write_raw(inputs: Path, folder: Path) -> None:
    """Headerless files, and `inputs.txt` with a line for each: file, type, shape and name, between tabs."""
    lines = []
    for index, (name, array) in enumerate(read_feeds(inputs)[0].items()):
        array.tofile(folder / f"{index}.bin")
        lines.append(f"{index}.bin\t{array.dtype}\t{'x'.join(map(str, array.shape))}\t{name}\n")
    (folder / "inputs.txt").write_bytes("".join(lines).encode())


def wait_for_program(words: list[str], log: Any, timeout: float | None) -> str:
    posix: dict[str, Any] = {} if os.name == "nt" else {"preexec_fn": die_with_parent, "start_new_session": True}
    child = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **posix)
    try:
        status = child.wait(timeout)
    except subprocess.TimeoutExpired:
        return HANG
    finally:
        if child.poll() is None:
            if sys.platform != "win32":
                os.killpg(child.pid, signal.SIGKILL)  # with whatever it started
            child.kill()
            child.wait()
    return f"signal {-status}" if status < 0 else f"exit status {status}"


def run_check(command: str, model: Path, inputs: Path, match: str | None, timeout: float | None) -> tuple[str, str]:
    """How the program ended, and what it printed."""
    with tempfile.TemporaryDirectory(dir=model.parent) as raw, tempfile.TemporaryFile(dir=raw) as log:
        if "{raw}" in command:
            write_raw(inputs, Path(raw))
        paths = {"model": str(model), "inputs": str(inputs), "raw": raw}
        words = [re.sub(r"\{(model|inputs|raw)\}", lambda m: paths[m[1]], word) for word in split_command(command)]
        ending = wait_for_program(words, log, timeout)
        log.seek(0)
        output = log.read().decode(errors="replace")
    return (CANNOT_TELL if ending != GOOD and match and not re.search(match, output) else ending), output


def replay_command(settings: dict[str, Any]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", required=True, help="a command with {model}, and {inputs} or {raw}")
    parser.add_argument("--match", help="count a failure only if the output matches this regular expression")
    parser.add_argument("--results", help=argparse.SUPPRESS)  # a program's output is private, so none is left there
    args = parser.parse_args()
    model, inputs = (Path(__file__).resolve().with_suffix(suffix) for suffix in (".onnx", ".npz"))
    try:
        for _ in range(settings["sessions"]):
            ending, output = run_check(args.check, model, inputs, args.match, settings["timeout"])
            if ending != GOOD:
                break
    except Exception as error:  # status 1 must only ever mean that the failure was seen
        print(f"CANNOT TELL: {error}")
        return 2
    print(f"{output}\nreported: {settings['message']}\nseen: {ending}")
    if ending == CANNOT_TELL:
        print("CANNOT TELL")
        return 2
    print("REPRODUCED" if ending == settings["message"] else "NOT REPRODUCED")
    return int(ending == settings["message"])
