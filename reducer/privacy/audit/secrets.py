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
    """What may be there although the original has it too. The summary discloses all of it."""

    values: Sequence[np.ndarray] = ()  # well-known constants, and real values that the user allowed
    results: Sequence[np.ndarray] = ()  # computed from the shared model; they may be printed
    texts: Sequence[str] = field(default_factory=tuple)  # the runtime's operator docs, and names that the user allowed
