"""What the audit looks for."""

import contextlib
import getpass
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from onnx import ModelProto

from .contents import Fields, read_fields

SMALL = 4096  # elements; in a larger tensor any one value occurs by chance


@dataclass(frozen=True)
class Secrets:
    model: ModelProto  # as the user wrote it
    folder: Path  # of its external data
    feeds: Sequence[Mapping[str, np.ndarray]] = ()
    activations: Sequence[np.ndarray] = ()
    texts: Sequence[str] = ()  # paths, commands and settings from the command line
    forbidden: Sequence[str] = ()

    @cached_property
    def fields(self) -> Fields:
        return read_fields(self.model, self.folder)

    @cached_property
    def words(self) -> dict[str, str]:
        """Each private text, and what it is."""
        found = dict.fromkeys(self._machine(), "this machine's path or name")
        found |= dict.fromkeys(self.texts, "the private setting")
        strings = (str(item) for _, array in self.arrays() if array.dtype.kind == "U" for item in array.flat)
        for text in {*self.fields.texts, *strings}:
            parts = re.findall(r"[^\s/\\]{8,}|(?<=/)[^\s/]{4,}(?=/)", text) if re.search(r"[\s/\\]", text) else []
            found |= dict.fromkeys([text, *text.splitlines(), *parts], "the original's name or text")
        return {text.strip(): what for text, what in found.items()}

    def holds(self, values: np.ndarray) -> np.ndarray:
        """Which of these are in one of the original's texts or small tensors."""
        if values.dtype.kind == "U":
            return np.array([value in self.words for value in values.tolist()], bool)
        pool, numbers = self.pool, as_floats(values)
        return pool[np.searchsorted(pool, numbers).clip(max=pool.size - 1)] == numbers

    @cached_property
    def pool(self) -> np.ndarray:
        """The numbers in the original's small tensors, sorted. NaN, which equals nothing, keeps it from being empty."""
        small = [as_floats(array) for _, array in self.arrays() if is_numeric(array) and array.size <= SMALL]
        return np.unique(np.concatenate([[np.nan], *small]))

    def arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        yield from (("input", array) for feed in self.feeds for array in feed.values())
        yield from (("weight", array) for _, array in self.fields.arrays)
        yield from (("activation", array) for array in self.activations)

    @staticmethod
    def _machine() -> Iterator[str]:
        yield from (str(Path.cwd()), str(Path.home()), socket.gethostname(), socket.gethostname().partition(".")[0])
        with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
            yield getpass.getuser()


@dataclass(frozen=True)
class Allowed:
    """What may be there although the original has it too."""

    numbers: Mapping[str, np.ndarray] = field(default_factory=dict)  # by place, from the receipt
    printed: Sequence[np.ndarray] = ()  # the shared model's sizes, and results computed from it
    texts: Sequence[str] = ()  # the receipt's words, the runtime's operator docs, and names that the user allowed
    wording: Mapping[str, str] = field(default_factory=dict)  # the fixed text of each kind of report, by suffix
    message: str = ""  # the engine's error on the repro


def is_numeric(array: np.ndarray) -> bool:
    return array.size > 0 and array.dtype.kind not in "OSUbc"


def as_floats(array: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64).ravel()
