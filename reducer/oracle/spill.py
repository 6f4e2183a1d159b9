"""Keep arrays on disk, in few files, since each mapped file is held open and macOS allows 256."""

import tempfile
from pathlib import Path
from typing import IO

import numpy as np

FILE_BYTES = 256 << 20
ALIGNMENT = 64


class Spill:
    """The files have no name, so each is gone with the last of its arrays, even after a kill."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._mapping = np.zeros(0, np.uint8)
        self._used = 0

    def __del__(self) -> None:
        self._close()

    def store(self, array: np.ndarray) -> np.ndarray:
        if self._file is None or self._used + array.nbytes > self._mapping.size:
            self._file = self._next_file(max(FILE_BYTES, array.nbytes))
        start = self._used
        self._file.seek(start)
        self._file.write(array.data)  # not through the mapping, where a full disk would be a crash
        self._file.flush()
        self._used += array.nbytes + -array.nbytes % ALIGNMENT
        return self._mapping[start : start + array.nbytes].view(array.dtype).reshape(array.shape)

    def _next_file(self, size: int) -> IO[bytes]:
        self._close()
        file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        file.truncate(size)
        self._mapping, self._used = np.asarray(np.memmap(file, np.uint8, "r")), 0
        return file

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()
