"""The worker: holds one session at a time, and answers the reducer's requests."""

from __future__ import annotations

import os
import platform
import queue
import signal
import threading
from typing import Any

from . import wire
from .engines.onnx_runtime import (
    CannotStart,
    built_in_providers,
    import_runtime,
    installed_plugins,
    open_session,
    run_session,
    short_name,
)
from .lifetime import die_with_parent

# Idle threads that spin would take the cores from the other side. Neither key changes a result.
OWN_CONFIG = {"session.record_ep_graph_assignment_info": "1", "session.intra_op.allow_spinning": "0"}


def describe_runtime(ort: Any) -> dict[str, Any]:
    return {
        "version": ort.__version__,
        "cuda": getattr(ort, "cuda_version", None) or "",
        "python": platform.python_version(),
        "providers": list(built_in_providers()),
        "plugins": installed_plugins(),
    }


def describe_session(session: Any) -> dict[str, Any]:
    placement = None
    if hasattr(session, "get_provider_graph_assignment_info"):
        parts = session.get_provider_graph_assignment_info()
        placement = [(node.name, short_name(part.ep_name)) for part in parts for node in part.get_nodes()]
    return {"outputs": [(v.name, v.type, v.shape) for v in session.get_outputs()], "placement": placement}


def describe_schemas(ort: Any, wanted: list[str]) -> dict[str, Any]:
    """The operators that ONNX Runtime adds to ONNX."""
    found: dict[str, Any] = {}
    for schema in ort.capi._pybind_state.get_all_operator_schema():
        if f"{schema.domain}:{schema.name}" in wanted:
            entry = found.setdefault(f"{schema.domain}:{schema.name}", {"attributes": {}})
            entry["inputs"] = [operand.name for operand in schema.inputs]
            entry["attributes"].update({name: a.description for name, a in schema.attributes.items()})
    return found


class Worker:
    def __init__(self) -> None:
        self.ort = import_runtime()
        self.session: Any = None

    def answer(self, request: dict[str, Any], arrays: list[Any]) -> tuple[dict[str, Any], list[Any]]:
        if request["do"] == "run":
            return {}, run_session(self.session, dict(zip(request["names"], arrays)))
        if request["do"] == "schemas":
            return {"schemas": describe_schemas(self.ort, request["operators"])}, []
        self.session = None
        if request["do"] == "release":
            return {}, []
        side = {**request["side"], "config": {**OWN_CONFIG, **request["side"]["config"]}}
        self.session = open_session(request["path"] or arrays[0].tobytes(), side, request["log_level"])
        return describe_session(self.session), []


def listen(stream: Any, requests: queue.Queue[Any]) -> None:
    """Read in a thread of its own, to notice the reducer's death even in the middle of a run."""
    try:
        while True:
            requests.put(wire.receive(stream))
    finally:
        os._exit(0)


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    die_with_parent()
    # Move off the standard streams. ONNX Runtime prints notices on the output, and on Windows a library
    # cannot load while another thread is reading the input.
    incoming, channel = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    worker = Worker()
    channel.write(b"\n" + wire.GREETING)
    wire.send(channel, describe_runtime(worker.ort))
    requests: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=listen, args=(incoming, requests), daemon=True).start()
    while True:
        try:
            wire.send(channel, *worker.answer(*requests.get()))
        except CannotStart as error:
            wire.send(channel, {"cannot_start": str(error)})
        except Exception as error:
            wire.send(channel, {"error": str(error) or type(error).__name__})
