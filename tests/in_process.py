"""Workers in the test's own process, with the same engines and planted faults. Most of a small run is process starts.

The scripts of a repro are not run here: its files are judged as repro.py would judge them, and it gets no short script.
A test that is about processes or scripts is marked `processes`, and gets the real ones.
"""

import contextlib
import copy
import functools
import importlib
import io
import json
import os
import sys
import tempfile
import threading
import warnings
from pathlib import Path
from unittest import mock

from reducer.runtime import process, providers, witness
from reducer.standalone import replay, wire
from reducer.standalone.archive import read_feeds
from reducer.standalone.engines import onnx_runtime
from reducer.standalone.processes import printed_text
from reducer.standalone.settings import apply_setting
from reducer.standalone.worker import Worker

ONE_AT_A_TIME = threading.RLock()  # the variables, the patches and the error stream belong to the whole process
STANDIN = compile(Path(__file__).with_name("standin.py").read_text(), "standin.py", "exec")


class Stopped(BaseException):
    """A planted crash or hang, which no engine may catch."""


def stop(status):
    raise Stopped(status)


class InProcess:
    """Stands in for `Process`."""

    def __init__(self, python, engine, env):
        self.python, self._env, self._patches, self._log, self._pending = python or sys.executable, env, [], b"", []
        if plan := planted_fault(self.python):
            with ONE_AT_A_TIME:
                module = {"__name__": "a copy"}
                exec(STANDIN, module)
            module["PLAN"].update(plan)
            module.update(hang=lambda: stop(None), die=lambda number: stop(-number))
            self._patches = module["PATCHES"]
        engines = importlib.import_module(f"reducer.standalone.engines.{engine.module}")
        self._worker = Worker(getattr(engines, engine.session_class))
        with self._own_world():
            self.about = self._worker.engine.about()

    def send(self, request, arrays=()):
        self._pending.append(copied(request, arrays))

    def reply(self, timeout, may_compile=False):
        try:
            with self._own_world():
                return copied(*self._worker.answer(*self._pending.pop(0)))
        except Stopped as stopped:
            raise process.Ended(stopped.args[0]) from None

    def warm_up(self, request, arrays=()):
        pass

    def has_warmed_up(self):
        return True

    def resident_bytes(self):
        return 0

    def new_log(self):
        log, self._log = self._log, b""
        return printed_text(log)

    def kill(self):
        self._worker.feeder = None

    close = kill

    @contextlib.contextmanager
    def _own_world(self):
        with ONE_AT_A_TIME, contextlib.ExitStack() as stack:
            if self._env:
                stack.enter_context(mock.patch.dict(os.environ, self._env))
                for name in [name for name, value in self._env.items() if not value]:
                    del os.environ[name]
            for patch in self._patches:
                stack.enter_context(mock.patch.object(*patch))
            onnx_runtime.built_in_providers.cache_clear()
            errors, log = os.dup(2), shared_log()
            start = log.seek(0, os.SEEK_END)
            os.dup2(log.fileno(), 2)
            try:
                yield
            finally:
                os.dup2(errors, 2)
                os.close(errors)
                log.seek(start)
                self._log += log.read()


@functools.cache
def shared_log():
    """One file for all requests, since making a file takes longer than most requests do."""
    return tempfile.TemporaryFile(buffering=0)


def copied(fields, arrays):
    stream = io.BytesIO()
    wire.send(stream, fields, arrays)
    stream.seek(0)
    return wire.receive(stream)


def planted_fault(python):
    plan = Path(python).parents[1] / "fault.json" if len(Path(python).parents) > 1 else Path()
    return json.loads(plan.read_text()) if plan.is_file() else None


def can_run(python, engine):
    is_ours = python in ("", sys.executable) or planted_fault(python)
    return is_ours and engine in (providers.ONNX_RUNTIME, providers.ONNX_REFERENCE, providers.PYTORCH)


def start(python, engine, env, *more):
    return InProcess(python, engine, env) if can_run(python, engine) else process.Process(python, engine, env, *more)


def ending(script, settings, role, runner, withheld):
    """What repro.py would see of one side."""
    side = copy.deepcopy(settings[role])
    for setting in withheld:
        apply_setting(side, *setting)
    side["config"] = {**runner.side.engine.worker_config, **side["config"]}
    worker, outputs, feeds = (
        InProcess(runner.python, runner.side.engine, side["env"]),
        [],
        read_feeds(script.with_suffix(".npz")),
    )
    load = {"do": "load", "side": side, "path": str(script.with_suffix(".onnx")), "log_level": 3}, []
    run = (
        {"do": "run", "feeds": list(map(list, feeds)), "state": settings["state"]},
        [array for feed in feeds for array in feed.values()],
    )
    for request in [load, run] * (settings["sessions"] if role == "target" else 1):
        worker.send(*request)
        try:
            fields, arrays = worker.reply(None)
        except process.Ended as ended:
            return replay.Ending("hang" if ended.status is None else "crash", "", [])
        if "error" in fields:
            return replay.Ending("error", fields["error"], [])
        outputs += arrays
    return replay.Ending("outputs", "", outputs)


def on_sides(script, settings, sides, judge, really=witness.on_sides):
    if not all(can_run(runner.python, runner.side.engine) for runner, _ in sides.values()):
        return really(script, settings, sides, judge)
    seen = {role: ending(script, settings, role, *side) for role, side in sides.items()}
    expected, target = seen["reference"].outputs if "reference" in seen else [], seen["target"]
    is_shown = judge(settings, expected * settings["sessions"], target)
    return contextlib.nullcontext(lambda: witness.Witness(expected, target.outputs, target.text) if is_shown else None)


def run_torch_script(text, *_):
    """What a repro for PyTorch prints."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as printed,
        contextlib.suppress(SystemExit),
        mock.patch("os._exit", sys.exit),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        exec(compile(text, "repro.py", "exec"), {"__name__": "__main__"})
    return printed.getvalue()


def install(monkeypatch):
    monkeypatch.setattr("reducer.runtime.witness.run_torch_script", run_torch_script)
    monkeypatch.setattr("reducer.repro.torch_script.prepare_interpreter", lambda *given: None)
    monkeypatch.setattr("reducer.runtime.pool.Process", start)
    monkeypatch.setattr("reducer.runtime.witness.on_sides", on_sides)
    monkeypatch.setattr("reducer.repro.make.prepare_interpreters", lambda run: None)
    monkeypatch.setattr("reducer.runtime.witness.run_snippet", lambda *given: contextlib.nullcontext(lambda: None))
