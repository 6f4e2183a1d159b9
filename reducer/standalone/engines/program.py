"""Run a model with the user's own program, which takes one sample and writes its outputs into a folder."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ..archive import save_arrays
from .command import CANNOT_TELL, GOOD, error_lines, run_check
from .onnx_runtime import OnnxRuntime
from .session import CannotStart, CannotTell, Feed, ProgramFailed, Session

ON_CPU = {"provider": "cpu", "opt": "none", "options": {}, "config": {}, "disable": [], "ops": [], "feeding": {}}


class Program(Session):
    """A headerless file has the type and the shape that ONNX Runtime's CPU gives that output."""

    def __init__(self, model: str | bytes, side: dict[str, Any], log_level: int = 3) -> None:
        if "check" not in side["options"]:
            raise CannotStart("no program is named", 'add --check "PROGRAM {model} {inputs} {outputs}"')
        self.options, self.home = side["options"], tempfile.TemporaryDirectory(dir=side.get("folder"))
        self.model = Path(model if isinstance(model, str) else Path(self.home.name, "model.onnx")).resolve()
        if isinstance(model, bytes):
            self.model.write_bytes(model)
        self.count = side.get("outputs")
        self.on_cpu: OnnxRuntime | None = None

    @staticmethod
    def about() -> dict[str, Any]:
        return {"version": ""}

    def run(self, feed: Feed) -> list[np.ndarray]:
        with tempfile.TemporaryDirectory(dir=self.home.name) as folder:
            inputs, outputs = Path(folder, "inputs.npz"), Path(folder, "outputs")
            outputs.mkdir()
            save_arrays(feed, inputs)
            ending, printed = run_check(
                self.options["check"], self.model, inputs, self.options.get("match"), None, outputs
            )
            if ending == CANNOT_TELL:
                raise CannotTell("it exits 125 on the model, or fails without matching --match")
            if ending != GOOD:
                raise ProgramFailed(ending, error_lines(ending, printed, self.options.get("match")))
            count = self.count or len(self.layouts(feed))
            if all((outputs / f"{position}.npy").exists() for position in range(count)):
                return [self.read(outputs, position, None) for position in range(count)]
            return [self.read(outputs, position, like) for position, like in enumerate(self.layouts(feed))]

    def layouts(self, feed: Feed) -> list[np.ndarray]:
        try:
            self.on_cpu = self.on_cpu or OnnxRuntime(str(self.model), ON_CPU)
            return self.on_cpu.run(feed)
        except Exception as error:
            raise CannotTell(f"the outputs' shapes are not known, so it must write .npy files: {error}") from None

    @staticmethod
    def read(folder: Path, position: int, like: np.ndarray | None) -> np.ndarray:
        with_header, bare = folder / f"{position}.npy", folder / f"{position}.bin"
        if with_header.exists():
            try:
                with with_header.open("rb") as file:
                    return np.lib.format.read_array(file, allow_pickle=False)
            except (ValueError, EOFError) as error:
                raise CannotTell(f"it has written a {with_header.name} that cannot be read: {error}") from None
        if like is None or not bare.exists():
            raise CannotTell(f"it has written neither {bare.name} nor {with_header.name} into {{outputs}}")
        if bare.stat().st_size != like.nbytes:
            needed = f"{like.dtype}{list(like.shape)} needs {like.nbytes}"
            raise CannotTell(f"it has written {bare.stat().st_size} bytes to {bare.name}, where {needed}")
        return np.fromfile(bare, like.dtype).reshape(like.shape)
