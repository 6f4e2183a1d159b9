"""Start a Python process by forking a template, which is several times as fast as starting an interpreter.

`standalone/template.py` is the other end. The command's own process is never forked, since it holds the user's model.
"""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from ..standalone.processes import printed_text, stamp
from .owner import Owner

# Import `standalone` without the package around it, and leave the current folder off the path.
IMPORT_STANDALONE = (
    "import gc, sys; gc.set_threshold(50000); sys.path[:] = [sys.argv[1]] + [p for p in sys.path if p];"
    "import standalone; del sys.path[0];"
)
PACKAGE_FOLDER = str(Path(__file__).parents[1])
EXECUTABLE = b"\x7fELF"
NUMBER_BYTES = 32
SECONDS_TO_FORK = 30


class Order(NamedTuple):
    """An Order says what a new process is to run, as `python -c` would."""

    code: str
    arguments: Sequence[str]
    imports: Sequence[str]  # what the template imports first, so that later processes have it too
    mark: Mapping[str, str]
    variables: Mapping[str, str]  # those that no import reads, so they may differ from the template's


def can_fork(python: str) -> bool:
    """Return whether this interpreter can be a template. A script in its place may run Python in another system."""
    if sys.platform != "linux":  # Windows cannot fork, and macOS's system libraries do not survive it
        return False
    with contextlib.suppress(OSError), open(python, "rb") as file:
        return file.read(len(EXECUTABLE)) == EXECUTABLE
    return False


class Forked:
    """A Forked is a process that a template has made, with the part of Popen's interface that we use."""

    def __init__(self, template: "Template", line: socket.socket, stdin: IO[bytes], stdout: IO[bytes] | None) -> None:
        self.stdin, self.stdout = stdin, stdout
        self._template, self._line = template, line
        self._told: list[int] = []  # its number, and then its exit status
        self._lock = threading.Lock()

    @property
    def pid(self) -> int:
        self._listen(1, None)
        return self._told[0]

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)
            if not self._told and not self._has_news(SECONDS_TO_FORK) and not self._told:
                self._template.kill()  # it hangs in an import

    def poll(self) -> int | None:
        return self._told[1] if self._listen(2, 0) else None

    def wait(self, timeout: float | None = None) -> int:
        if not self._listen(2, timeout):
            raise subprocess.TimeoutExpired("python", timeout or 0)
        return self._told[1]

    def _has_news(self, timeout: float | None) -> bool:
        waiting = select.poll()
        waiting.register(self._line, select.POLLIN)
        return bool(waiting.poll(None if timeout is None else 1000 * timeout))

    def _listen(self, count: int, timeout: float | None) -> bool:
        """Wait until the template has told this many numbers, and return whether it has done so in time."""
        with self._lock:
            while len(self._told) < count:
                if not self._has_news(timeout):
                    return False
                said = b""
                with contextlib.suppress(ConnectionError):
                    said = self._line.recv(NUMBER_BYTES)
                self._told.append(int(said or -signal.SIGKILL))  # a template that is gone takes its processes along
            if len(self._told) == 2:
                self._line.close()
        return True


class Template:
    """A Template is our end of one template process."""

    def __init__(self, python: str, environment: Mapping[str, str], folder: Path, mark: dict[str, str]) -> None:
        self._log = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._orders, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._child = subprocess.Popen(
                [python, "-c", f"{IMPORT_STANDALONE}from standalone import template; template.serve()", PACKAGE_FOLDER],
                stdin=theirs.fileno(),
                stdout=self._log,
                stderr=self._log,
                env={**environment, **mark},
            )
        stamp(mark, self._child.pid)

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def fork(self, order: Order, log: IO[bytes], has_replies: bool) -> Forked:
        """Order a process, and return at once. It prints into the log, or with `has_replies` into a pipe."""
        line, their_line = socket.socketpair(type=socket.SOCK_SEQPACKET)
        their_input, our_input = os.pipe()
        our_output, their_output = os.pipe() if has_replies else (None, os.dup(log.fileno()))
        descriptors = [their_input, their_output, log.fileno(), their_line.fileno()]
        with their_line, contextlib.suppress(ConnectionError):  # the process then seems to have ended at once
            socket.send_fds(self._orders, [json.dumps(order._asdict()).encode()], descriptors)
        os.close(their_input)
        os.close(their_output)
        return Forked(
            self, line, os.fdopen(our_input, "wb"), None if our_output is None else os.fdopen(our_output, "rb")
        )

    def printed(self) -> str:
        return printed_text(os.pread(self._log.fileno(), 1 << 16, 0))

    def kill(self) -> None:
        self._child.kill()

    def close(self) -> None:
        self.kill()
        self._child.wait()
        self._orders.close()
        self._log.close()


class Templates:
    """Templates holds one command's templates, one for each interpreter and environment."""

    def __init__(self, folder: Path, owner: Owner) -> None:
        self._folder, self._owner = folder, owner
        self._started: dict[tuple[str, frozenset[tuple[str, str]]], Template] = {}
        self._lock = threading.Lock()

    def find(self, python: str, environment: Mapping[str, str]) -> Template | None:
        """Return the living template for this interpreter and environment, if there is one."""
        found = self._started.get((python, frozenset(environment.items())))
        return found if found and found.is_alive else None

    def get(self, python: str, environment: Mapping[str, str]) -> Template | None:
        """Return such a template, and start it if there was none yet. Return None where forking does not work."""
        key = python, frozenset(environment.items())
        with self._lock, contextlib.suppress(OSError):  # starting the worker itself will tell what is wrong
            if key not in self._started and can_fork(python):
                self._started[key] = Template(python, environment, self._folder, self._owner.new_mark())
                return self._started[key]
        return self.find(python, environment)

    def close(self) -> None:
        for template in self._started.values():
            template.close()
