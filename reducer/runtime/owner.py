"""Own the processes that a command starts, and all that those start in turn, so that none outlives the command.

A process group is not enough: a browser, `timeout` and a daemon each leave theirs. So every process that we start gets
a mark in its environment, which its descendants inherit. On Linux the mark is also stamped into a resource limit, for
the programs that clear their environment. This file also runs as a script, the guardian, which kills
the marked processes if the command itself is killed.

A family is a process that we started, with all its descendants. This module also handles the signals that ask a command
to end, and keeps its processes from writing core files.
"""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

FAMILIES = 1 << 24  # a mark's number is: the command's number * FAMILIES + the family's number
RLIMIT_LOCKS = 10  # as in standalone/processes.py, which the guardian cannot import
MOST_ROUNDS = 100  # killing is repeated, since a process can start another while it is being killed
SECONDS_BETWEEN_ROUNDS = 0.01

SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")  # each system has some of them

# This size is too small for any core file. Unlike 0, it also keeps Linux from piping the memory to a crash reporter.
NO_CORE_BYTES = 1


class Owner:
    """An Owner marks the processes that one command starts, and kills those that are left at its end."""

    def __init__(self) -> None:
        # The name is unique, and not just the value, since the user's program may run ortreduce too.
        number = 1 + int.from_bytes(os.urandom(4), "big")
        self._variable = f"ORTREDUCE_RUN_{number}"
        self._families = itertools.count(number * FAMILIES + 1)
        self._guardian: subprocess.Popen[bytes] | None = None

    def new_mark(self) -> dict[str, str]:
        """Return the variable to add to the environment of a process that is about to start."""
        self._guardian = self._guardian or subprocess.Popen(
            [sys.executable, __file__, self._variable],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # a signal to our whole group must leave the guardian alive
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        return {self._variable: str(next(self._families))}

    def close(self) -> None:
        """Kill every marked process that is left."""
        if self._guardian:
            kill_family({self._variable: ""})
        self.disown()

    def disown(self) -> None:
        """Let the marked processes live on."""
        guardian, self._guardian = self._guardian, None
        if guardian:
            guardian.communicate(b"spare them")


def family(mark: Mapping[str, str]) -> "list[psutil.Process]":
    """Return the processes with this mark, and their descendants. An empty value matches the variable's every value."""
    import psutil  # late, since the workers' start must not wait for it

    ((variable, value),) = mark.items()
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            stamped = process.rlimit(RLIMIT_LOCKS)[0] if sys.platform == "linux" else 0
            is_stamped = variable.endswith(f"_{stamped // FAMILIES}") and process.status() != psutil.STATUS_ZOMBIE
            held = str(stamped) if is_stamped else process.environ().get(variable)
            if held and value in ("", held):
                found += [process, *process.children(recursive=True)]
    return list(dict.fromkeys(found))


def send_to_family(mark: Mapping[str, str], signal_number: int) -> None:
    """Send a signal to the processes with this mark, and to their descendants."""
    import psutil

    for member in family(mark):
        with contextlib.suppress(psutil.Error, ValueError):  # Windows cannot send every signal
            member.send_signal(signal_number)


def kill_family(mark: Mapping[str, str]) -> None:
    """Kill the processes with this mark, and their descendants."""
    import psutil

    for _ in range(MOST_ROUNDS):
        members = family(mark)
        if not members:
            return
        for member in members:
            with contextlib.suppress(psutil.Error):
                member.kill()
        time.sleep(SECONDS_BETWEEN_ROUNDS)


if __name__ == "__main__":
    # However the command ends, the system closes its end of this pipe. It has written nothing only if it was killed.
    if not sys.stdin.buffer.read(1):
        kill_family({sys.argv[1]: ""})
    os._exit(0)


@contextlib.contextmanager
def handling_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Call the handler for each signal that asks the command to end and arrives during the block."""
    before = {number: signal.signal(number, handler) for number in _signals_to_heed()}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier or signal.SIG_DFL)


def _signals_to_heed() -> list[int]:
    """Return the signals that this thread may handle.

    A signal that is ignored, as under nohup, stays ignored. Ctrl-C is always handled.
    """
    if threading.current_thread() is not threading.main_thread():
        return []
    numbers = [getattr(signal, name) for name in SIGNALS if hasattr(signal, name)]
    return [number for number in numbers if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN]


@contextlib.contextmanager
def without_core_files() -> Iterator[None]:
    """Turn off core files for this process, and for the processes that it starts during the block.

    A core file is a process's memory, with the user's model in it. It would lie in their folder, under a name that does
    not mark it as private. Windows writes none unless an administrator asks for it.
    """
    if sys.platform == "win32":
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (NO_CORE_BYTES if hard else 0, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_CORE, (soft, hard))
