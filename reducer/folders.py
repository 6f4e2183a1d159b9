"""Manage the locks and private folders of a running command. The next command clears what a killed one left."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .errors import UsageError

DRAFT_PREFIX, WORK_PREFIX = "private-draft-", "ortreduce-"
LOCK_FILE, LOCKED = ".ortreduce.lock", b"locked"


@contextlib.contextmanager
def private_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """Yield a new folder that only the user can read, and remove it afterwards."""
    clear_abandoned(parent, prefix)
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    try:
        with (folder / LOCK_FILE).open("wb", buffering=0) as lock:
            with contextlib.suppress(OSError):  # a network drive may have no locks
                _lock(lock.fileno())
                lock.write(LOCKED)  # from now on, a free lock tells other commands that this one has died
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def clear_abandoned(parent: Path, prefix: str) -> None:
    """Remove the private folders whose commands were killed."""
    for path in parent.glob(f"{prefix}*/{LOCK_FILE}"):
        with contextlib.suppress(OSError):
            if path.stat().st_size == len(LOCKED):
                with path.open("r+b") as lock:
                    _lock(lock.fileno())
                shutil.rmtree(path.parent)


@contextlib.contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Keep other commands from writing the files of this --out until the block ends."""
    path = out.parent / f".{out.name}.lock"
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise UsageError(f"cannot write to {out.parent} ({error.strerror}); choose another --out") from None
    if _is_held_by_another(descriptor):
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


def _is_held_by_another(descriptor: int) -> bool:
    try:
        _lock(descriptor)
    except (BlockingIOError, PermissionError):
        return True
    except OSError:  # a network drive without locks
        pass
    return not os.fstat(descriptor).st_nlink  # its holder has just removed it


def _lock(descriptor: int) -> None:
    """Lock a file, or raise OSError. The system holds the lock, so it ends with the process, however that ends."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
