"""Start and watch child processes: the workers, and the interpreters that run the scripts which we wrote.

This module imports nothing heavy, so workers start while the reducer is still importing.
"""

import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from ..errors import SideCannotStart
from ..standalone import wire
from ..standalone.processes import die_with_parent, printed_text, stamp
from .forking import IMPORT_STANDALONE, PACKAGE_FOLDER, Forked, Order, Templates
from .owner import Owner, kill_family
from .providers import Engine

BOOTSTRAP = f"{IMPORT_STANDALONE}from standalone import worker; worker.serve(*sys.argv[2:])"
SECONDS_TO_START = 120
WATCH_SECONDS = 0.1
IDLE_SECONDS = 10  # a worker that is late, and computes nothing for this long, has hung
BUSY_FRACTION = 0.03  # a busy worker uses more than this fraction of one core; a driver's own threads use less
LOG_TAIL_BYTES = 1 << 20
PIPE_BYTES = 1 << 20

TEMPORARY_FOLDER_VARIABLES = ("TMPDIR", "TEMP", "TMP")
LAUNCHER = """
import gc, importlib, json, os, runpy, sys
gc.set_threshold(50000)
sys.path[:] = [path for path in sys.path if path] + sys.argv[1:2]
sys.modules["openvino.tools.ovc"] = None  # importing it would send telemetry
for module in sys.argv[2:]:
    try:
        importlib.import_module(module)
    except Exception:
        pass  # the script will say so
folder, *sys.argv = json.loads(sys.stdin.readline())
os.chdir(folder)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Ended(Exception):
    """This is raised when the worker is gone. `status` is None if we stopped it for taking too long."""

    def __init__(self, status: int | None) -> None:
        self.status = status


class _Wait(NamedTuple):
    deadline: float
    may_compile: bool


def environment_of(variables: Mapping[str, str]) -> dict[str, str]:
    """Return these variables with our own. One with an empty value is left out."""
    # numpy only moves bytes in a worker, and starting its thread pool would double the time of its import.
    found = {"OPENBLAS_NUM_THREADS": "1", **variables, "ORT_DISABLE_TELEMETRY": "1", "POLYGRAPHY_AUTOINSTALL_DEPS": "0"}
    return {name: value for name, value in found.items() if value}


class Process:
    """A Process is one worker, with the pipes for its requests and replies, its log and a watchdog.

    Given `templates`, it is forked where that works.
    """

    def __init__(
        self,
        python: str,
        engine: Engine,
        env: Mapping[str, str],
        folder: Path,
        owner: Owner,
        templates: Templates | None = None,
    ) -> None:
        self.python = python or sys.executable
        self._engine = engine
        self._log = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._log_read = 0
        self._about: dict[str, Any] = {}
        self._is_warming_up = False
        self._mark = owner.new_mark()
        environment = environment_of({**os.environ, **env})
        arguments = [PACKAGE_FOLDER, engine.module, engine.session_class]
        self._template = templates.get(self.python, environment) if templates and engine.in_template else None
        self._child: subprocess.Popen[bytes] | Forked
        if self._template:
            imports = ["standalone.worker", f"standalone.engines.{engine.module}", *engine.in_template]
            order = Order(BOOTSTRAP, arguments, imports, self._mark, self._mark)
            self._child = self._template.fork(order, self._log, has_replies=True)
        else:
            self._child = self._start(arguments, environment)
        self._requests, self._replies = cast(IO[bytes], self._child.stdin), cast(IO[bytes], self._child.stdout)
        _widen(self._requests, self._replies)
        self._wait = _Wait(math.inf, False)
        self._was_late, self._closed = False, threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def _start(self, arguments: Sequence[str], environment: Mapping[str, str]) -> "subprocess.Popen[bytes]":
        try:
            child = subprocess.Popen(
                [self.python, "-c", BOOTSTRAP, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env={**environment, **self._mark},
            )
        except OSError as error:
            self._log.close()
            raise SideCannotStart(f"cannot start {self.python} ({error.strerror}); check python=") from None
        stamp(self._mark, child.pid)
        return child

    @property
    def about(self) -> dict[str, Any]:
        """This holds the versions and providers in the worker's interpreter. It waits for the worker to start."""
        if not self._about:
            try:
                with self._watched(SECONDS_TO_START):
                    while self._replies.readline() not in (wire.GREETING, b""):
                        pass  # whatever the interpreter printed as it started
                    self._about = wire.receive(self._replies)[0]
            except Ended:
                printed = self.new_log() or (self._template.printed() if self._template else "")
                cause = (printed.strip().splitlines() or ["it ended without a word"])[-1]
                needs = " and ".join(["numpy", *self._engine.packages])
                label = self._engine.label
                raise SideCannotStart(f"{self.python} cannot run {label} ({cause}); it needs {needs}") from None
        return self._about

    def send(self, request: dict[str, Any], arrays: Sequence[Any] = ()) -> None:
        with contextlib.suppress(OSError):  # the reply, or its absence, tells the rest
            wire.send(self._requests, request, arrays)

    def warm_up(self, request: dict[str, Any], arrays: Sequence[Any] = ()) -> None:
        """Send a request that only makes later ones quick. Call `has_warmed_up` before the next one."""
        self._is_warming_up = True
        self.send(request, arrays)

    def has_warmed_up(self) -> bool:
        """Wait for the end of any warm-up, and return whether the worker has come through it."""
        if not self._is_warming_up:
            return True
        self._is_warming_up = False
        try:
            fields, _ = self.reply(SECONDS_TO_START)
        except (Ended, SideCannotStart):
            return False
        self.new_log()
        return not fields.keys() & {"error", "crashed", "cannot_start", "cannot_tell"}

    def resident_bytes(self) -> int:
        """Return the memory that the worker and its descendants hold."""
        return int(_sum_over_family(self._child.pid, lambda member: member.memory_info().rss))

    def reply(self, timeout: float | None, may_compile: bool = False) -> tuple[dict[str, Any], list[Any]]:
        """Wait for the worker's next reply, and return its fields and arrays. Raise Ended if the worker is gone.

        With `may_compile`, the time is only up once the worker has also stopped computing.
        """
        assert self.about  # the greeting comes before any reply
        with self._watched(timeout, may_compile):
            return wire.receive(self._replies)

    def new_log(self) -> str:
        """Return what the worker has printed since the last call.

        The worker writes at our position in the file, so we leave that position at the end.
        """
        end = self._log.seek(0, os.SEEK_END)
        self._log.seek(max(self._log_read, end - LOG_TAIL_BYTES))
        self._log_read = end
        return printed_text(self._log.read())

    def kill(self) -> None:
        if self._engine.starts_processes:  # searching for descendants is slow, which adds up over many crashes
            kill_family(self._mark)
        self._child.kill()

    def close(self) -> None:
        self._closed.set()
        self.kill()
        self._child.wait()
        for stream in (self._requests, self._replies, self._log):
            with contextlib.suppress(OSError):
                stream.close()

    @contextlib.contextmanager
    def _watched(self, timeout: float | None, may_compile: bool = False) -> Iterator[None]:
        """Set a deadline for the reads in the block, and raise Ended if the worker ends.

        Pipes have no portable timeout, so a watchdog kills the worker, which ends the read.
        """
        self._wait = _Wait(time.monotonic() + timeout if timeout else math.inf, may_compile)
        try:
            yield
        except EOFError:
            status = self._child.wait()
            raise Ended(None if self._was_late else status) from None
        finally:
            self._wait = _Wait(math.inf, False)

    def _watch(self) -> None:
        """Kill the worker when it misses a deadline.

        One thread does this for the worker's whole life, since a search waits for thousands of replies.
        """
        while not self._closed.wait(WATCH_SECONDS):
            wait = self._wait
            if time.monotonic() > wait.deadline and not (wait.may_compile and self._goes_on(wait)):
                self._was_late = True
                self.kill()

    def _goes_on(self, wait: _Wait) -> bool:
        """Return whether the worker answers, or computes in one of the next few seconds."""
        for _ in range(IDLE_SECONDS):
            before = _seconds_computed(self._child.pid)
            if self._closed.wait(1) or self._wait is not wait:
                return True
            if _seconds_computed(self._child.pid) - before > BUSY_FRACTION:
                return True
        return False


def _widen(*pipes: IO[bytes]) -> None:
    """Give pipes a larger buffer where the system allows it, so that a large tensor takes fewer turns to pass."""
    if sys.platform == "linux":
        import fcntl

        for pipe in pipes:
            with contextlib.suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, PIPE_BYTES)


def _seconds_computed(pid: int) -> float:
    """Return the CPU time that a process and its children have used."""
    return _sum_over_family(pid, lambda member: sum(member.cpu_times()[:4]))  # also of children that have ended


def _sum_over_family(pid: int, figure: Callable[[Any], float]) -> float:
    """Add up a figure over a process and its descendants.

    A compiler or a browser may be a child, and on Windows so is a virtual environment's real interpreter.
    """
    import psutil

    try:
        return sum(map(figure, [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]))
    except (psutil.Error, ValueError):
        return 0


class Interpreter(NamedTuple):
    """An Interpreter says how to start Python for a script: which one, with which variables and imports."""

    python: str
    environment: tuple[tuple[str, str], ...]
    imports: tuple[str, ...] = ()  # the modules that the script will need
    last_path: str = ""  # a folder of packages that hides none of the interpreter's own
    may_be_forked: bool = False  # if a template has the same environment

    @staticmethod
    def of(python: str, environment: Mapping[str, str], imports: Sequence[str], last_path: str = "") -> "Interpreter":
        return Interpreter(python, tuple(environment_of(environment).items()), tuple(imports), last_path)


class Script:
    """A Script is a new interpreter that waits to be told which of our scripts to run.

    It can start before the script exists. Starting Python and importing an engine takes longer than a repro's run does,
    and a core is idle during a search.
    """

    def __init__(self, interpreter: Interpreter, folder: Path, mark: Mapping[str, str], templates: Templates) -> None:
        self._log = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        arguments = [interpreter.last_path or str(folder / "none"), *interpreter.imports]
        environment = dict(interpreter.environment)
        variables = {**dict.fromkeys(TEMPORARY_FOLDER_VARIABLES, str(folder)), **mark}
        self.child: Any  # a Popen, or what stands in for one
        if interpreter.may_be_forked and (template := templates.find(interpreter.python, environment)):
            order = Order(LAUNCHER, arguments, interpreter.imports, mark, variables)
            self.child = template.fork(order, self._log, has_replies=False)
            return
        self.child = subprocess.Popen(
            [interpreter.python, "-c", LAUNCHER, *arguments],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env={**environment, **variables},
            start_new_session=True,  # Ctrl-C is for us, and we may still want this result
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            preexec_fn=die_with_parent if sys.platform == "linux" else None,
        )
        stamp(dict(mark), self.child.pid)

    def run(self, path: Path, arguments: Sequence[str] = (), folder: Path = Path()) -> "Script":
        """Tell the process to run the script at `path` in `folder`, and return without waiting."""
        assert self.child.stdin
        with contextlib.suppress(OSError), self.child.stdin as orders:  # if it has ended, its exit status says why
            orders.write(json.dumps([str(folder), str(path), *arguments]).encode() + b"\n")
        return self

    def printed(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def close(self) -> None:
        self.child.kill()
        self.child.wait()
        for stream in filter(None, (self.child.stdin, self._log)):
            with contextlib.suppress(OSError):
                stream.close()
