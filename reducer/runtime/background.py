"""Run a script that we wrote while other work goes on."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from ..standalone.lifetime import die_with_parent


@contextlib.contextmanager
def started(
    words: Sequence[str],
    environment: Mapping[str, str],
    cwd: Path | None = None,
    stdout: IO[bytes] | int = subprocess.DEVNULL,
    stderr: IO[bytes] | int = subprocess.DEVNULL,
) -> Iterator["subprocess.Popen[bytes]"]:
    """The process is killed at the end of the block."""
    child = subprocess.Popen(
        words,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        env={"OPENBLAS_NUM_THREADS": "1", **environment},
        start_new_session=True,  # Ctrl-C is for us, and we may still want this result
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        preexec_fn=die_with_parent if sys.platform == "linux" else None,
    )
    try:
        yield child
    finally:
        child.kill()
        child.wait()
