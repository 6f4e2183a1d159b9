"""Run the written repro.py in a fresh process, as a maintainer would."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from . import background


@dataclass(frozen=True)
class Witness:
    """What the script's processes saw. A long-lived worker has held the user's weights, and a kernel that reads
    stale memory could hand those back as its result. These processes never had them.
    """

    expected: list[np.ndarray]  # the outputs of all runs, one after the other
    actual: list[np.ndarray]  # and so again for each session
    error: str


@contextlib.contextmanager
def running(files: Mapping[str, bytes], work: Path, arguments: Sequence[str]) -> Iterator[Callable[[], Witness | None]]:
    """Start the script on `files`, given by suffix. Yields a function that waits; it gives None without the failure."""
    folder = Path(tempfile.mkdtemp(dir=work))
    for suffix, content in files.items():
        (folder / f"repro{suffix}").write_bytes(content)
    environment = {**os.environ, "TMPDIR": str(folder)}
    words = [sys.executable, str(folder / "repro.py"), f"--results={folder}", *arguments]
    with (folder / "log").open("w+b") as log, background.started(words, environment, stdout=log) as child:

        def witness() -> Witness | None:
            status = child.wait()
            log.seek(0)
            if status != 1 or log.read().splitlines()[-1:] != [b"REPRODUCED"]:
                return None
            error = "".join(path.read_text("utf-8") for path in folder.glob("target/error"))
            return Witness(_outputs(folder / "reference"), _outputs(folder / "target"), error)

        yield witness


def _outputs(folder: Path) -> list[np.ndarray]:
    if not (folder / "outputs.npz").exists():
        return []
    with np.load(folder / "outputs.npz") as outputs:
        return list(outputs.values())
