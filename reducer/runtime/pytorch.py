"""Run the user's PyTorch model: in a worker if it is a file, and in this process if the caller already holds it."""

from collections.abc import Sequence
from typing import Any

from ..errors import UsageError, last_words
from ..options import TorchModel
from ..standalone.processes import crash_name
from .pool import Pool
from .process import Ended
from .providers import TORCH
from .sides import Side

ROLE = "PyTorch"


class Module:
    """A Module answers requests about the user's PyTorch model, wherever that model runs."""

    def __init__(self, source: TorchModel, pool: Pool) -> None:
        self.source, self._pool = source, pool
        self._here: Any = None

    def ask(self, request: dict[str, Any], arrays: Sequence[Any] = ()) -> tuple[dict[str, Any], list[Any]]:
        """Send a request to the model, and return the reply's fields and arrays.

        `standalone/engines/pytorch.py` defines the requests. An error in the user's code becomes a UsageError.
        """
        if self.source.path is None:
            return self._ask_here(request, list(arrays))
        process = self._pool.process(ROLE, _side(self.source))
        if self._pool.claim_early(process):
            self._reply("load")
        process.send({"do": "ask", **request}, arrays)
        return self._reply("run")

    def _reply(self, verb: str) -> tuple[dict[str, Any], list[Any]]:
        try:
            fields, arrays = self._pool.process(ROLE, _side(self.source)).reply(None)
        except Ended as ended:
            fields, arrays = {"error": f"it has ended with {crash_name(ended.status or 0)}"}, []
        if "error" in fields:
            raise self._cannot(verb, fields["error"])
        return fields, arrays

    def _ask_here(self, request: dict[str, Any], arrays: list[Any]) -> tuple[dict[str, Any], list[Any]]:
        from ..standalone.engines.pytorch import PyTorch

        try:
            self._here = self._here or PyTorch(self.source.module, {})
            return self._here.ask(request, arrays)
        except Exception as error:
            raise self._cannot("run", str(error)) from None

    def _cannot(self, verb: str, said: str) -> UsageError:
        inputs = "; it gets the ONNX model's inputs by keyword if it has their names, and else in order"
        return UsageError(f"PyTorch cannot {verb} {self.source} ({last_words(said)}){inputs if verb == 'run' else ''}")


def start(source: TorchModel, pool: Pool) -> None:
    """Start the worker and have it load the model before we need it, since importing PyTorch takes seconds."""
    if source.path:
        pool.load_early(ROLE, _side(source), source.path)


def _side(source: TorchModel) -> Side:
    return Side(TORCH, python=source.python, options={"function": source.function}, feeding={"build_only": "1"})
