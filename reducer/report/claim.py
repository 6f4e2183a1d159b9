"""Keep two runs from writing the files of one --out at the same time."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from ..errors import UsageError


@contextlib.contextmanager
def claimed(out: Path) -> Iterator[None]:
    """The system holds the lock, so it ends with the process, however that ends."""
    path = out.parent / f".{out.name}.lock"
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise UsageError(f"cannot write to {out.parent} ({error.strerror}); choose another --out") from None
    if not _lock(descriptor) or not os.fstat(descriptor).st_nlink:  # its holder has just removed it
        os.close(descriptor)
        raise UsageError(f"another ortreduce is still writing {out}; wait for it, or choose another --out")
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows removes no open file
            path.unlink()
        os.close(descriptor)
        if sys.platform == "win32":
            with contextlib.suppress(OSError):
                path.unlink()


def _lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:  # a network drive without locks
        pass
    return True
