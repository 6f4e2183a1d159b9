"""Keep the private work folder and the worker processes of one command, and count and time its sessions."""

import contextlib
import tempfile
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import OutOfTime, SideCannotStart, UsageError
from ..folders import WORK_PREFIX, private_folder
from . import releases, room, side_settings
from .forking import Templates
from .owner import Owner
from .process import TEMPORARY_FOLDER_VARIABLES, Interpreter, Process, Script
from .providers import WEB, Setting
from .sides import Side

ERRORS_ONLY = 3  # a log level

QUICK_SECONDS = 0.5  # a session is quick if it takes less time than this
# Quick sessions may go on for this many seconds past the time limit, which is mostly enough to deliver a repro.
OVERTIME_IF_QUICK = 5
LATEST_SESSIONS = 5
BYTES_OF_A_SPARE = 1 << 30  # with CUDA's libraries

WarmUp = tuple[dict[str, Any], Sequence[Any]]  # a request and its arrays


class Launch(NamedTuple):
    """A Launch says how a worker is started. Sides with the same Launch share a process.

    The role is a part of it, so the reference and the target never share one.
    """

    role: str
    python: str
    engine: str
    env: tuple[tuple[str, str], ...]
    kept_device: tuple[Setting, ...]


class Pool:
    """A Pool starts one command's workers and scripts on demand, and removes them and its work folder at the end.

    A lane's pool forks from the templates of the command's `main` pool.
    """

    def __init__(self, has_timeout: bool = False, main: "Pool | None" = None) -> None:
        self.has_timeout = has_timeout  # the user gave --timeout, which holds even for a process that is computing
        self.meter = Meter()
        self._cleanup = contextlib.ExitStack()
        try:
            self.folder = self._cleanup.enter_context(private_folder(Path(tempfile.gettempdir()), WORK_PREFIX))
        except OSError:
            raise UsageError(
                "no temporary folder can be written, as when the disk is full; free some space, or set TMPDIR"
            ) from None
        self.owner = self._cleanup.enter_context(contextlib.closing(Owner()))
        self._is_lane = main is not None
        self._templates: Templates = main._templates if main else Templates(self.folder, self.owner)
        if main is None:
            self._cleanup.callback(self._templates.close)
        # One thread for the whole command, because Linux ties a worker's life to the thread that started it.
        self.beside = ThreadPoolExecutor(1, "ortreduce-reference")
        self._cleanup.callback(self.beside.shutdown, wait=False)
        self.caches = side_settings.PrivateCaches(self.folder)
        self._current: dict[Launch, Process] = {}
        self._spares: defaultdict[Launch, list[Process]] = defaultdict(list)
        self._never_forked: set[Launch] = set()
        self._early: dict[Process, dict[str, Any]] = {}
        self._last_words: dict[str, str] = {}  # by role: the log of a worker that has just ended
        self._waiting: list[tuple[Interpreter, Script]] = []
        self._scripts: list[Script] = []
        self._closed = False
        self._lock = threading.RLock()  # a lane is closed by another thread than the one that starts its workers

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        with self._cleanup:
            self.stop_workers()
            for script in self._scripts:
                script.close()

    def at_end(self, action: Callable[[], None]) -> None:
        """Have this done when the command ends, however it ends."""
        self._cleanup.callback(action)

    def stop_workers(self, keep_role: str = "", only_role: str = "") -> None:
        """Stop all workers, or all but those of `keep_role`, or only those of `only_role`."""
        doomed = []
        with self._lock:
            for launch in list(self._current):
                if launch.role != keep_role and only_role in ("", launch.role):
                    doomed += [self._current.pop(launch), *self._spares.pop(launch, ())]
        for process in doomed:  # all at once, since each takes a while to die
            process.kill()
        for process in doomed:
            process.close()

    def process(self, role: str, side: Side) -> Process:
        """Return the worker for this role and side, and start it if there is none."""
        launch = self._launch(role, side)
        with self._lock:
            if launch not in self._current:
                self._current[launch] = self._start(launch, side)
            process = self._current[launch]
        if process.has_warmed_up():
            return process
        process.close()
        with self._lock:
            self._current[launch] = self._start(launch, side)
            return self._current[launch]

    def replace(self, role: str, side: Side, warm_up: WarmUp | None = None) -> None:
        """Replace a side's worker with a new one.

        What failed once will fail again, so a spare worker starts too, to be ready for the next replacement. A side
        that needs a `warm_up`, or may not be forked, takes longer to start than to fail. It gets as many spares as
        there is room for.
        """
        launch = self._launch(role, side)
        is_slow_to_start = warm_up is not None or launch in self._never_forked
        warm_up = None if launch in self._never_forked else warm_up
        with self._lock:
            if dropped := self._current.pop(launch, None):
                self._last_words[role] = dropped.new_log()
                dropped.close()
            spares = self._spares[launch]
            wanted = 2
            if is_slow_to_start and not self._is_lane and room.by_cores(side) > 1:
                wanted = max(wanted, 1 + min(room.by_cores(side), room.by_memory(side, BYTES_OF_A_SPARE)))
            while len(spares) < wanted:
                spares.append(self._start(launch, side))
                if warm_up:
                    spares[-1].warm_up(*warm_up)
            self._current[launch] = spares.pop(0)

    def never_fork(self, role: str, side: Side) -> None:
        """Have each worker of a side be a new interpreter that has run nothing, from now on."""
        launch = self._launch(role, side)
        if launch not in self._never_forked:
            self._never_forked.add(launch)
            for forked in filter(None, (self._current.pop(launch, None), *self._spares.pop(launch, ()))):
                forked.close()

    def bytes_of_largest_worker(self) -> int:
        return max((process.resident_bytes() for process in list(self._current.values())), default=0)

    def prepare(self, interpreter: Interpreter) -> None:
        """Start an interpreter now for a script that will come."""
        self._scripts.append(Script(interpreter, self.folder, self.owner.new_mark(), self._templates))
        self._waiting.append((interpreter, self._scripts[-1]))

    def script(self, interpreter: Interpreter) -> Script:
        """Return a process of this interpreter that has run nothing yet."""
        if all(waiting != interpreter for waiting, _ in self._waiting):
            self.prepare(interpreter)
        position = [waiting for waiting, _ in self._waiting].index(interpreter)
        return self._waiting.pop(position)[1]

    def new_log(self, role: str, side: Side) -> str:
        """Return what the side's worker, and one that it has replaced, have printed since the last call."""
        return self._last_words.pop(role, "") + self.process(role, side).new_log()

    def wait_for_starts(self) -> None:
        """Wait until every worker has started, so that none of them takes a core from a measurement."""
        for process in (*self._current.values(), *(one for spares in self._spares.values() for one in spares)):
            with contextlib.suppress(SideCannotStart):  # whoever needs that worker will be told
                _ = process.about

    def load_request(self, side: Side, path: Path | None, log_level: int = ERRORS_ONLY) -> dict[str, Any]:
        """Return the request that makes a worker open a session. Without `path`, the model's bytes go with it."""
        session = self.caches.applied(side).with_settings([*_kept_device(side), *private_options(side)]).for_session()
        session["folder"] = str(self.folder)
        session["config"] = {**side.engine.worker_config, **session["config"]}
        return {"do": "load", "side": session, "path": path and str(path), "log_level": log_level}

    def start_request(self, side: Side) -> dict[str, Any]:
        """Return the request that makes a worker start its engine, such as a browser, without a model."""
        return {**self.load_request(side, None), "do": "start"}

    def load_early(self, role: str, side: Side, path: Path) -> None:
        """Have the worker load the user's file, or start its browser, now. The reply is read after `claim_early`."""
        process = self.process(role, side)
        self._early[process] = self.start_request(side) if side.provider == WEB else self.load_request(side, path)
        process.send(self._early[process])

    def claim_early(self, process: Process) -> dict[str, Any] | None:
        """Return and forget the early request whose reply is still unread, or None if there is none."""
        return self._early.pop(process, None)

    def _launch(self, role: str, side: Side) -> Launch:
        env = dict(self.caches.applied(side).env)
        if side.provider == WEB:  # a browser that is killed leaves its profile behind
            env |= dict.fromkeys(TEMPORARY_FOLDER_VARIABLES, str(self.folder))
        if side.release:
            env.setdefault("PYTHONPATH", "")  # it could hold another release
            # A release is installed without bytecode, since compiling all of it takes many times as long as that.
            env.setdefault("PYTHONDONTWRITEBYTECODE", "")
        return Launch(
            role, releases.interpreter(side), side.engine.module, tuple(sorted(env.items())), _kept_device(side)
        )

    def _start(self, launch: Launch, side: Side) -> Process:
        if self._closed:  # a thread that was waiting for a worker when the command ended
            raise RuntimeError("the pool is closed")
        templates = None if launch in self._never_forked else self._templates
        return Process(launch.python, side.engine, dict(launch.env), self.folder, self.owner, templates)


def private_options(side: Side) -> list[Setting]:
    """Return the options that the engine needs, but that neither the user nor a report would show as settings."""
    if side.check:
        return [("check", side.check.command), *([("match", side.check.match)] if side.check.match else [])]
    return [("package", str(releases.web_package(side)))] if side.provider == WEB else []


def _kept_device(side: Side) -> tuple[Setting, ...]:
    """Return the setting that keeps the device open between sessions, if the side can use it.

    It is not used with options of the user's: some belong to the device, and would stay with it.
    """
    keep, is_plain = side.facts.keep_device, set(side.options.items()) <= set(side.facts.switches)
    return (keep,) if keep and is_plain else ()


class Meter:
    """A Meter counts and times the sessions of one command, and refuses new ones once its time is up."""

    def __init__(self) -> None:
        self.sessions = 0  # of all sides, since a conversion is searched on the reference
        self.builds = 0  # the number of engines built; a session can build several, or none
        self.busy_since: float | None = None  # the start of the session that the target is in
        self.last_seconds = 0.0  # of the last session
        self.target_seconds: deque[float] = deque(maxlen=LATEST_SESSIONS)  # of the target's last few
        self.reference_seconds = 0.0  # of the last session of any other side
        self._longest = 0.0
        self._overtime = 0.0
        self._seconds_late: Callable[[], float] = lambda: 0.0

    def enforce(self, seconds_late: Callable[[], float]) -> None:
        """Enforce the time limit from now on. `seconds_late` returns the time that has passed since the limit."""
        self._seconds_late = seconds_late

    def relax(self) -> None:
        """Stop enforcing the time limit, for the few sessions that a report needs in any case."""
        self._seconds_late, self._overtime = lambda: 0.0, 0.0

    def refuse_if_late(self) -> None:
        """Raise OutOfTime if sessions have run for too long past the time limit.

        A session that starts within one session's time of the limit ends within two.
        """
        is_quick = not self.target_seconds or self.target_seconds[-1] < QUICK_SECONDS
        allowed = max(self._longest, OVERTIME_IF_QUICK if is_quick else 0)
        if self._overtime > allowed:
            raise OutOfTime

    @contextlib.contextmanager
    def session(self, is_target: bool, builds: int) -> Iterator[None]:
        """Count and time the block as one session, or raise OutOfTime if it is too late to start one."""
        self.refuse_if_late()
        started = time.monotonic()
        self.busy_since = started if is_target else self.busy_since
        yield
        self.sessions += 1
        self.builds += builds
        seconds = self.last_seconds = time.monotonic() - started
        self._overtime += min(seconds, self._seconds_late())
        self._longest = max(self._longest, seconds)
        if is_target:
            self.busy_since = None
            self.target_seconds.append(seconds)
        else:
            self.reference_seconds = seconds
