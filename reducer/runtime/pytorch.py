"""Run the user's PyTorch model in a worker, whether it is a file or a module that the caller holds."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UsageError, last_words
from ..options import TorchModel
from ..standalone.processes import crash_name
from .pool import Pool
from .process import Ended
from .providers import TORCH
from .sides import Side

ROLE = "PyTorch"
RAN_HERE = "Your module cannot be copied to a worker ({}), so it ran in your own process."


class Answer(NamedTuple):
    """An Answer is the model's reply to one request."""

    fields: dict[str, Any]
    arrays: list[Any]

    @property
    def error(self) -> str:
        """This is the error that the user's code has raised, or how its process has ended. It is "" if all is well."""
        return self.fields.get("error", "")


class Module:
    """A Module answers requests about the user's PyTorch model. `standalone/engines/pytorch.py` defines them."""

    def __init__(self, source: TorchModel, pool: Pool) -> None:
        self.source, self._pool = source, pool
        self.notes: list[str] = []
        self._here: Any = None
        self._is_loaded = False
        self._recording: tuple[dict[str, Any], Sequence[Any]] | None = None

    @property
    def python(self) -> str:
        return self.source.python or sys.executable

    def ask(self, request: dict[str, Any], arrays: Sequence[Any] = ()) -> Answer:
        """Send a request, and return the answer. Raise UsageError if the model cannot be loaded.

        After a crash the model is loaded again, with the calls that it had recorded.
        """
        if not self._is_loaded:
            self._load()
            if self._recording:
                self.ask(*self._recording)
        if self._here:
            return self._ask_here(request, list(arrays))
        self._pool.process(ROLE, _side(self.source)).send({"do": "ask", **request}, arrays)
        answer = self._reply()
        if request["for"] == "calls":
            self._recording = None if answer.error else (request, arrays)
        return answer

    def _load(self) -> None:
        process = self._pool.process(ROLE, _side(self.source))
        error = "" if self._pool.claim_early(process) else start(self.source, self._pool)
        self._pool.claim_early(process)
        error = error or self._reply().error
        if error and self.source.path:
            raise UsageError(f"PyTorch cannot load {self.source} ({last_words(error)})")
        if error:
            self._load_here(error)
        self._is_loaded = True

    def _load_here(self, why: str) -> None:
        from ..standalone.engines.pytorch import PyTorch

        modes = [(one, one.training) for one in getattr(self.source.module, "modules", tuple)()]
        try:
            self._here = PyTorch(self.source.module, {})
        except TypeError as error:
            raise UsageError(f"PyTorch cannot load the original ({error})") from None
        self.notes.append(RAN_HERE.format(last_words(why)))

        def give_back() -> None:
            self._here.state.restore()
            for module, mode in modes:  # an outer module comes first, since its train() also sets those inside it
                if module.training != mode:
                    module.train(mode)

        self._pool.at_end(give_back)

    def _reply(self) -> Answer:
        try:
            return Answer(*self._pool.process(ROLE, _side(self.source)).reply(None))
        except Ended as ended:
            self._pool.stop_workers(only_role=ROLE)
            self._is_loaded = False
            return Answer({"error": f"it has ended with {crash_name(ended.status or 0)}", "crashed": True}, [])

    def _ask_here(self, request: dict[str, Any], arrays: list[Any]) -> Answer:
        try:
            return Answer(*self._here.ask(request, arrays))
        except Exception as error:
            return Answer({"error": str(error) or type(error).__name__}, [])


def start(source: TorchModel, pool: Pool) -> str:
    """Start the worker and have it load the model before we need it, since importing PyTorch takes seconds.

    Return why the caller's own module cannot be copied to the worker, or "" if all is well.
    """
    pool.process(ROLE, _side(source))
    path = source.path or pool.folder / "module.pt"
    error = "" if path.exists() else _save_copy(source.module, path)
    if not error:
        pool.load_early(ROLE, _side(source), path)
    return error


def _save_copy(module: Any, path: Path) -> str:
    try:
        from ..standalone.pytorch.loading import save_copy

        save_copy(module, path)
    except Exception as error:  # it may hold anything, such as a lock or an open file
        path.unlink(missing_ok=True)
        return str(error) or type(error).__name__
    return ""


def _side(source: TorchModel) -> Side:
    imports = "" if source.path else json.dumps([os.path.abspath(folder) for folder in sys.path])
    options = {"function": source.function, "imports": imports}
    return Side(TORCH, python=source.python, options=options, feeding={"build_only": "1"})
