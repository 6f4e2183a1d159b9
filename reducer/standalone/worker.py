"""A worker holds one session at a time, and answers the reducer's requests.

`Feeder` feeds the session in the way that a side asks for: not at all, one feed after the other, or from several
threads.
"""

from __future__ import annotations

import importlib
import os
import queue
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from . import gauges, wire
from .compare import Tolerance, difference
from .engines.session import BuildError, Caller, CannotStart, CannotTell, Crashed, Feed, ProgramFailed, Session
from .processes import die_with_parent
from .state import next_state, with_state

VERBOSE = 0  # a log level
TINY_BYTES = 2000

# Each thread calls so often, unless that takes too long. A race seldom shows in one call.
ROUNDS, SECONDS_FOR_ROUNDS = 32, 2


class Worker:
    """A Worker carries out the reducer's requests with one engine."""

    def __init__(self, engine: type[Session]) -> None:
        self.engine = engine
        self.feeder: Any = None
        self.feeds: list[Feed] = []  # those that are measured, which stay from request to request
        self.calls: list[Any] = []
        self.memory: Any = None

    def answer(self, request: dict[str, Any], arrays: list[Any]) -> tuple[dict[str, Any], list[Any]]:
        """Carry out a request, and return the reply's fields and arrays. An error becomes a reply too."""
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
        """Carry out the request that the field "do" names. The last case, "load", opens a new session."""
        if request["do"] == "run":
            given = iter(arrays)
            runs = self.feeder.run(
                [{name: next(given) for name in names} for names in request["feeds"]], request["state"]
            )
            return {"seconds": self.feeder.seconds}, [array for outputs in runs for array in outputs]
        if request["do"] == "measure":
            return self._measure(request, arrays), []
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
        self.feeder, self.calls = None, []
        if request["do"] == "release":
            return {}, []
        side, path = request["side"], request["path"]
        for name, value in request.get("variables", {}).items():
            os.environ.setdefault(name, value)
        # Some engines tell where the nodes are only in their fullest log, which is too slow for most candidates.
        logs_placement = (bool(path) or arrays[0].nbytes < TINY_BYTES) and self.engine.logs_placement(side)
        started = time.perf_counter()
        session = self.engine(path or arrays[0].tobytes(), side, VERBOSE if logs_placement else request["log_level"])
        told = {"logs_placement": logs_placement, "seconds": time.perf_counter() - started}
        self.feeder = Feeder(session, side)
        return {"outputs": session.declared(), "placement": session.placement(), **told}, []

    def _measure(self, request: dict[str, Any], arrays: list[Any]) -> dict[str, Any]:
        """Carry out the step that the field "step" names. "hold" comes before the session is opened."""
        if request["step"] == "hold":
            given = iter(arrays)
            self.feeder, self.calls = None, []
            self.feeds = [{name: next(given) for name in names} for names in request["feeds"]]
            self.memory = gauges.MemoryGauge(request["device"]) if request["with_memory"] else None
            return {}
        session = self.feeder.session
        self.calls = self.calls or gauges.calls_of(session, self.feeds, request["is_resident"])
        if request["step"] == "memory":
            return {"bytes": self.memory.over_runs(self.calls, request["seconds"])}
        seconds = gauges.best_seconds(self.calls, request["seconds"])
        gauges.wait_until_quiet()
        return {"seconds": seconds, "profile": session.session.end_profiling() if request["step"] == "profile" else ""}


def listen(stream: Any, requests: queue.Queue[Any]) -> None:
    """Put each request into the queue, and end the process when the stream ends.

    This runs in a thread of its own, to notice the reducer's death even in the middle of a run.
    """
    try:
        while True:
            requests.put(wire.receive(stream))
    finally:
        os._exit(0)


def serve(module: str, session_class: str) -> None:
    """Be a worker: import the engine, greet the reducer, and answer its requests until it goes away."""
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


class Feeder:
    def __init__(self, session: Session, side: dict[str, Any]) -> None:
        feeding = side["feeding"]
        threads = 0 if feeding.get("build_only") == "1" else int(feeding.get("threads", 1))
        self.session = session
        self.callers = [session.caller() for _ in range(threads)]
        self.carried: Feed = {}
        self.seconds = 0.0  # of the last run that had the session to itself

    def run(self, feeds: list[Feed], state: dict[str, int]) -> list[list[np.ndarray]]:
        """The outputs of each feed. Of a feed's many results from threads, the one that strays furthest is given.

        `state` names the inputs that get an output of the last run, each with that output's position.
        """
        if not self.callers:
            return [[] for _ in feeds]
        with self.session.watching():
            crowded = self.run_at_once(feeds) if len(self.callers) > 1 else [[] for _ in feeds]
            return [self.run_alone(feed, state, results) for feed, results in zip(feeds, crowded)]

    def run_alone(self, feed: Feed, state: dict[str, int], crowded: list[list[np.ndarray]]) -> list[np.ndarray]:
        fed = with_state(feed, self.carried)
        started = time.perf_counter()
        alone = self.callers[0](fed)
        self.seconds = time.perf_counter() - started
        self.carried = next_state(fed, alone, state)
        return max(crowded, key=lambda outputs: distance(alone, outputs), default=alone)

    def run_at_once(self, feeds: list[Feed]) -> list[list[list[np.ndarray]]]:
        """For each feed, its first result and the one that is furthest from that."""
        kept: list[list[list[np.ndarray]]] = [[] for _ in feeds]
        start, lock = threading.Barrier(len(self.callers)), threading.Lock()

        def keep_calling(number: int, caller: Caller) -> None:
            start.wait()
            deadline = time.monotonic() + SECONDS_FOR_ROUNDS
            for turn in range(max(ROUNDS, len(feeds))):
                if turn >= len(feeds) and time.monotonic() > deadline:
                    return
                position = (number + turn) % len(feeds)  # so that neighbouring threads have different inputs
                outputs = caller(feeds[position])
                with lock:
                    first, *others = [*kept[position], outputs]
                    kept[position] = [first, max([first, *others], key=lambda other: distance(first, other))]

        with ThreadPoolExecutor(len(self.callers)) as threads:
            list(threads.map(keep_calling, range(len(self.callers)), self.callers))
        return kept


def distance(first: list[np.ndarray], second: list[np.ndarray]) -> float:
    return max((difference(one, other, Tolerance()).share for one, other in zip(first, second)), default=0.0)
