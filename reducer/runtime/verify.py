"""Run the written repro.py in a fresh process, as a maintainer would."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from .standalone.lifetime import die_with_parent


@contextlib.contextmanager
def running(files: Mapping[str, bytes], work: Path, arguments: Sequence[str]) -> Iterator[Callable[[], bool]]:
    """Start the script on `files`, given by suffix. Yields a function that waits, and says if it showed the failure."""
    folder = Path(tempfile.mkdtemp(dir=work))
    for suffix, content in files.items():
        (folder / f"repro{suffix}").write_bytes(content)
    environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ, "TMPDIR": str(folder)}
    with (folder / "log").open("w+b") as log:
        child = subprocess.Popen(
            [sys.executable, str(folder / "repro.py"), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,  # Ctrl-C is for us, and we may still want this result
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            preexec_fn=die_with_parent if sys.platform == "linux" else None,
        )

        def reproduced() -> bool:
            status = child.wait()
            log.seek(0)
            return status == 1 and log.read().splitlines()[-1:] == [b"REPRODUCED"]

        try:
            yield reproduced
        finally:
            child.kill()
            child.wait()
