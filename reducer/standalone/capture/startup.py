"""Start a capture in a program that knows nothing of it, at the moment that it imports ONNX Runtime."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from typing import Any


class WaitForRuntime:
    """This import finder finds nothing itself, but starts the capture once the program has imported the runtime.

    If we imported the runtime ourselves, that would come before the program's own set-up.
    """

    def __init__(self, root: str, max_runs: int, our_prefix: str) -> None:
        self.root, self.max_runs = Path(root), max_runs
        self.python = "" if sys.prefix == our_prefix else sys.executable
        self.searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "onnxruntime" or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec:
            load = spec.loader.exec_module

            def load_and_capture(module: Any) -> None:
                load(module)
                self.capture(module)

            spec.loader.exec_module = load_and_capture
        return spec

    def capture(self, ort: Any) -> None:
        from .hooks import Capture

        Capture(ort, self.root, self.max_runs, self.python).start()


def install(root: str, max_runs: int, our_prefix: str) -> None:
    """Start the capture now if ONNX Runtime is imported already, and else as soon as it is."""
    waiting = WaitForRuntime(root, max_runs, our_prefix)
    if "onnxruntime" in sys.modules:
        waiting.capture(sys.modules["onnxruntime"])
    else:
        sys.meta_path.insert(0, waiting)
