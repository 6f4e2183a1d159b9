"""The worker: holds one session at a time, and answers the reducer's requests."""

from __future__ import annotations

import importlib
import os
import queue
import signal
import threading
from typing import Any

from . import wire
from .engines.session import BuildError, CannotStart, CannotTell, Crashed, ProgramFailed, Session
from .feeding import Feeder
from .lifetime import die_with_parent

VERBOSE = 0  # a log level
TINY_BYTES = 2000


class Worker:
    def __init__(self, engine: type[Session]) -> None:
        self.engine = engine
        self.feeder: Any = None

    def answer(self, request: dict[str, Any], arrays: list[Any]) -> tuple[dict[str, Any], list[Any]]:
        try:
            return self._do(request, arrays)
        except CannotStart as error:
            return {"cannot_start": error.cause, "advice": error.advice}, []
        except CannotTell as error:
            return {"cannot_tell": str(error)}, []
        except Crashed as error:
            return {"crashed": str(error)}, []
        except ProgramFailed as error:
            return {"program_failed": str(error), "printed": error.printed}, []
        except (Exception, SystemExit) as error:  # a PyTorch model's file is the user's code
            return {"error": str(error) or type(error).__name__, "in_build": isinstance(error, BuildError)}, []

    def _do(self, request: dict[str, Any], arrays: list[Any]) -> tuple[dict[str, Any], list[Any]]:
        if request["do"] == "run":
            given = iter(arrays)
            runs = self.feeder.run(
                [{name: next(given) for name in names} for names in request["feeds"]], request["state"]
            )
            return {"seconds": self.feeder.seconds}, [array for outputs in runs for array in outputs]
        if request["do"] == "ask":
            return self.feeder.session.ask(request, arrays)
        if request["do"] == "schemas":
            return {"schemas": self.engine.schemas(request["operators"])}, []
        if request["do"] == "start":
            self.engine.start(request["side"])
            return {}, []
        if request["do"] == "lacks":
            return {"lacks": self.engine.lacks(request["side"])}, []
        if request["do"] == "libraries":
            return {"libraries": self.engine.libraries(request["side"])}, []
        self.feeder = None
        if request["do"] == "release":
            return {}, []
        side, path = request["side"], request["path"]
        # Some engines tell where the nodes are only in their fullest log, which is too slow for most candidates.
        logs_placement = (bool(path) or arrays[0].nbytes < TINY_BYTES) and self.engine.logs_placement(side)
        session = self.engine(path or arrays[0].tobytes(), side, VERBOSE if logs_placement else request["log_level"])
        self.feeder = Feeder(session, side)
        return {"outputs": session.declared(), "placement": session.placement(), "logs_placement": logs_placement}, []


def listen(stream: Any, requests: queue.Queue[Any]) -> None:
    """Read in a thread of its own, to notice the reducer's death even in the middle of a run."""
    try:
        while True:
            requests.put(wire.receive(stream))
    finally:
        os._exit(0)


def serve(module: str, session_class: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    die_with_parent()
    # Move off the standard streams. ONNX Runtime prints notices on the output, and on Windows a library
    # cannot load while another thread is reading the input.
    incoming, channel = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    worker = Worker(getattr(importlib.import_module(f"{__package__}.engines.{module}"), session_class))
    about = worker.engine.about()
    channel.write(b"\n" + wire.GREETING)
    wire.send(channel, about)
    requests: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=listen, args=(incoming, requests), daemon=True).start()
    while True:
        wire.send(channel, *worker.answer(*requests.get()))
