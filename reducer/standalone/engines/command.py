"""Run a program on a model. As in `git bisect run`, status 0 is good, 125 is "cannot tell", and the rest fails."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from ..archive import read_feeds
from ..processes import exit_status, print_any_character, printed_text, process_tree
from .session import CannotStart

GOOD, CANNOT_TELL, HANG = "exit status 0", "exit status 125", "timeout"
LAST_LINES, ERROR_LINES = 40, 2
# A line of a traceback or of a stack dump only says where it was, and may show the program's own source.
NAMES_AN_ERROR = re.compile(
    r"^(?!\s+(File |at |raise |assert )).*(error|exception|assert|fail|what\(\)|panic)", re.IGNORECASE
)
PLACEHOLDER = re.compile(r"\{(model|inputs|raw|outputs)\}")
# Either a whole word in single quotes, or a run of escaped quotes, parts in double quotes, and other characters.
WINDOWS_WORD = re.compile(r"""'([^']*)'(?!\S)|((?:\\"|"(?:\\"|[^"])*"|[^\s"])+)""")


def split_command(command: str) -> list[str]:
    return split_as_windows(command) if os.name == "nt" else shlex.split(command)


def split_as_windows(command: str) -> list[str]:
    """Split at spaces outside quotes. A backslash is part of a path, and so is an apostrophe inside a word."""
    if WINDOWS_WORD.sub("", command).strip():
        raise ValueError("No closing quotation")
    words = []
    for in_single_quotes, other in WINDOWS_WORD.findall(command):
        unquoted = re.sub(r'(?<!\\)"', "", other).replace('\\"', '"')
        words.append(in_single_quotes or unquoted)
    return words


def write_raw(inputs: Path, folder: Path) -> None:
    """Headerless files, and `inputs.txt` with a line for each: file, type, shape and name, between tabs."""
    lines = []
    for index, (name, array) in enumerate(read_feeds(inputs)[0].items()):
        array.tofile(folder / f"{index}.bin")
        lines.append(f"{index}.bin\t{array.dtype}\t{'x'.join(map(str, array.shape))}\t{name}\n")
    (folder / "inputs.txt").write_bytes("".join(lines).encode())


def wait_for_program(words: list[str], log: Any, timeout: float | None, mark: dict[str, str] | None) -> str:
    with contextlib.ExitStack() as stack:
        try:
            child = stack.enter_context(process_tree(words, log, mark))
        except OSError as error:
            raise CannotStart(f"cannot start '{words[0]}' ({error.strerror}); no shell reads --check") from None
        try:
            return exit_status(child.wait(timeout))
        except subprocess.TimeoutExpired:
            return HANG


def run_check(
    command: str,
    model: Path,
    inputs: Path,
    match: str | None,
    timeout: float | None,
    outputs: Path | None = None,
    mark: dict[str, str] | None = None,
) -> tuple[str, str]:
    """Return how the program ended, and what it printed. `mark` is added to its environment."""
    with tempfile.TemporaryDirectory(dir=inputs.parent) as raw, tempfile.TemporaryFile(dir=raw) as log:
        if "{raw}" in command:
            write_raw(inputs, Path(raw))
        paths = {"{model}": str(model), "{inputs}": str(inputs), "{raw}": raw}
        paths["{outputs}"] = str(outputs or tempfile.mkdtemp(dir=raw))
        words = [PLACEHOLDER.sub(lambda found: paths[found.group()], word) for word in split_command(command)]
        ending = wait_for_program(words, log, timeout, mark)
        log.seek(0)
        output = printed_text(log.read())
    if ending != GOOD and match and not re.search(match, output):
        ending = CANNOT_TELL
    return ending, output


def error_lines(ending: str, output: str, match: str | None) -> str:
    """Return the last lines in which a program names its error. They tell errors apart, unless `match` does."""
    lines = [line.strip() for line in output.splitlines()[-LAST_LINES:] if NAMES_AN_ERROR.search(line)]
    return "" if match or ending == HANG else "\n".join(lines[-ERROR_LINES:])


def replay_command(settings: dict[str, Any]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", required=True, help="a command with {model}, and {inputs} or {raw}")
    parser.add_argument("--match", help="count a failure only if the output matches this regular expression")
    args = parser.parse_args()
    print_any_character()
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
    reproduced = ending == settings["message"]
    print("REPRODUCED" if reproduced else "NOT REPRODUCED")
    return 1 if reproduced else 0
