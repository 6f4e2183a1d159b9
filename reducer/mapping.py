"""Map files without running out of descriptors: each mapping holds one, and macOS allows 256."""

import os
import sys
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

SMALL_FILE_BYTES = 1 << 20

_mappings: WeakValueDictionary[object, np.ndarray] = WeakValueDictionary()


def file_bytes(path: Path, offset: int, length: int) -> np.ndarray:
    """Return a range of a file's bytes, from a memory mapping that all readers of the file share.

    The bytes are read instead if the file is small, or if too many files are mapped, as when each weight has a file of
    its own.
    """
    status = path.stat()
    version = (path.absolute(), status.st_ino, status.st_size, status.st_mtime_ns)
    mapping = _mappings.get(version)
    if mapping is None:
        if status.st_size < SMALL_FILE_BYTES or len(_mappings) >= _most_mappings():
            return np.fromfile(path, np.uint8, length, offset=offset)
        mapping = _mappings[version] = np.memmap(path, np.uint8, "r")
    return np.asarray(mapping[offset : offset + length])


def _most_mappings() -> int:
    if sys.platform == "win32":
        return sys.maxsize
    return os.sysconf("SC_OPEN_MAX") // 2
