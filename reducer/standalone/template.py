"""Be a template: a process that has imported an engine, never sees a model, and forks new processes on request.

An order comes over the socket that is the standard input. It holds some Python code with its arguments, and brings four
descriptors: the new process's standard streams, and a line to whoever has ordered it. On that line the template sends
the process's number, and later its exit status. If the other end hangs up, the template kills the process.

This runs on Linux only.
"""

from __future__ import annotations

import array
import contextlib
import importlib
import json
import os
import select
import signal
import socket
import sys
from typing import Any

from .processes import die_with_parent, stamp

ORDER_BYTES = 1 << 16
DESCRIPTORS = 4


class Template:
    """A Template holds the processes that it has forked, each with its line."""

    def __init__(self) -> None:
        self.orders = socket.socket(fileno=os.dup(0))
        self.woken, self.waker = socket.socketpair()
        self.lines: dict[int, socket.socket] = {}
        self.killed: set[int] = set()
        self.waker.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self.waker.fileno())

    def serve(self) -> dict[str, Any]:
        """Carry out orders until they end. This returns only in a forked process, with that process's order."""
        while True:
            living = {line: pid for pid, line in self.lines.items() if pid not in self.killed}
            ready = select.select([self.orders, self.woken, *living], [], [])[0]
            for pid in [living[line] for line in ready if line in living]:
                os.kill(pid, signal.SIGKILL)
                self.killed.add(pid)
            if self.woken in ready:
                self.woken.recv(ORDER_BYTES)
                self.report_endings()
            if self.orders in ready and (order := self.fork()):
                return order

    def fork(self) -> dict[str, Any] | None:
        """Take one order, and fork. Return the order in the new process, and None in the template."""
        descriptors = array.array("i")
        message, attached, _, _ = self.orders.recvmsg(
            ORDER_BYTES, socket.CMSG_SPACE(DESCRIPTORS * descriptors.itemsize)
        )
        if not message:
            os._exit(0)
        descriptors.frombytes(attached[0][2])
        *streams, line = descriptors
        order: dict[str, Any] = json.loads(message)
        for module in order["imports"]:
            with contextlib.suppress(Exception):  # the new process will say so
                importlib.import_module(module)
        pid = os.fork()
        self.lines[pid] = socket.socket(fileno=line)
        for number, stream in enumerate(streams):
            if not pid:
                os.dup2(stream, number)
            os.close(stream)
        if pid:
            tell(self.lines[pid], pid)
            return None
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for held in (self.orders, self.woken, self.waker, *self.lines.values()):
            held.close()
        return order

    def report_endings(self) -> None:
        for pid in list(self.lines):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self.killed.discard(pid)
                with self.lines.pop(pid) as line:
                    tell(line, -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status))


def tell(line: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):
        line.send(str(number).encode())


def serve() -> None:
    """Be a template. In each forked process, run its order as `python -c` would."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    die_with_parent()
    order = Template().serve()
    die_with_parent()
    stamp(order["mark"])
    os.environ.update(order["variables"])
    # A new process draws other random numbers than the last one did.
    if "onnxruntime" in sys.modules:
        sys.modules["onnxruntime"].set_seed(int.from_bytes(os.urandom(3), "big"))
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    sys.argv = ["-c", *order["arguments"]]
    exec(order["code"], {"__name__": "__main__"})
