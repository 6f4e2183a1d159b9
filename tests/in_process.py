"""Workers in the test's own process, with the same engines and planted faults. Most of a small run is process starts.

The scripts of a repro are not run here: its files are judged as repro.py would judge them, and it gets no short script.
A test that is about processes or scripts is marked `processes`, and gets the real ones.
"""

import contextlib
import importlib
import io
import json
import os
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

from reducer.report.script import read_settings
from reducer.runtime import process, providers, witness
from reducer.standalone import replay, wire
from reducer.standalone.archive import read_feeds
from reducer.standalone.endings import printed_text
from reducer.standalone.engines import onnx_runtime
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
                copy = {"__name__": "a copy"}
                exec(STANDIN, copy)
            copy["PLAN"].update(plan)
            copy.update(hang=lambda: stop(None), die=lambda number: stop(-number))
            self._patches = copy["PATCHES"]
        module = importlib.import_module(f"reducer.standalone.engines.{engine.module}")
        self._worker = Worker(getattr(module, engine.session_class))
        with self._own_world():
            self.about = self._worker.engine.about()

    def send(self, request, arrays=()):
        self._pending.append(copied(request, arrays))

    def reply(self, timeout):
        try:
            with self._own_world():
                return copied(*self._worker.answer(*self._pending.pop(0)))
        except Stopped as stopped:
            raise process.Ended(stopped.args[0]) from None

    def new_log(self):
        log, self._log = self._log, b""
        return printed_text(log)

    def kill(self):
        self._worker.feeder = None

    close = kill

    @contextlib.contextmanager
    def _own_world(self):
        with ONE_AT_A_TIME, contextlib.ExitStack() as stack, tempfile.TemporaryFile() as log:
            if self._env:
                stack.enter_context(mock.patch.dict(os.environ, self._env))
                for name in [name for name, value in self._env.items() if not value]:
                    del os.environ[name]
            for patch in self._patches:
                stack.enter_context(mock.patch.object(*patch))
            onnx_runtime.built_in_providers.cache_clear()
            errors = os.dup(2)
            os.dup2(log.fileno(), 2)
            try:
                yield
            finally:
                os.dup2(errors, 2)
                os.close(errors)
                log.seek(0)
                self._log += log.read()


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
    return is_ours and engine in (providers.ONNX_RUNTIME, providers.ONNX_REFERENCE)


def start(python, engine, env, folder):
    return InProcess(python, engine, env) if can_run(python, engine) else process.Process(python, engine, env, folder)


def ending(side, python, sessions, state, folder):
    """What repro.py would see of one side."""
    engine = providers.provider(side["provider"]).engine
    worker, outputs = InProcess(python, engine, side["env"]), []
    side = {**side, "config": {**engine.worker_config, **side["config"]}}
    requests = [({"do": "load", "side": side, "path": str(folder / "repro.onnx"), "log_level": 3}, [])]
    feeds = read_feeds(folder / "repro.npz")
    requests.append(
        ({"do": "run", "feeds": [list(f) for f in feeds], "state": state}, [a for f in feeds for a in f.values()])
    )
    for request in requests * sessions:
        worker.send(*request)
        try:
            fields, arrays = worker.reply(None)
        except process.Ended as ended:
            return replay.Ending("hang" if ended.status is None else "crash", "", [])
        if "error" in fields:
            return replay.Ending("error", fields["error"], [])
        outputs += arrays
    return replay.Ending("outputs", "", outputs)


@contextlib.contextmanager
def witnessing(files, work, arguments, really=witness.running):
    folder = Path(tempfile.mkdtemp(dir=work))
    for suffix, content in files.items():
        (folder / f"repro{suffix}").write_bytes(content)
    settings, given = read_settings(folder / "repro.py"), [word.partition("=")[::2] for word in arguments]
    sides = {role: settings[role] for role in ("reference", "target") if settings[role]}
    pythons = {role: dict(given)[f"--{role}-python"] for role in sides}
    if not sides or not all(
        can_run(pythons[role], providers.provider(sides[role]["provider"]).engine) for role in sides
    ):
        with really(files, work, arguments) as wait:
            yield wait
        return
    for role, side in sides.items():
        for pair in (pair for flag, pair in given if flag == f"--{role}-set"):
            apply_setting(side, *pair.partition("=")[::2])

    def wait():
        expected = (
            ending(sides["reference"], pythons["reference"], 1, settings["state"], folder).outputs
            if "reference" in sides
            else []
        )
        actual = ending(sides["target"], pythons["target"], settings["sessions"], settings["state"], folder)
        with contextlib.redirect_stdout(None):
            shown = (
                replay.shows_mismatch(settings, expected, actual.outputs)
                if actual.kind == "outputs"
                else replay.shows_fault(settings, expected, actual)
            )
        return witness.Witness(expected, actual.outputs, actual.text) if shown else None

    yield wait


def install(monkeypatch):
    monkeypatch.setattr("reducer.runtime.pool.Process", start)
    monkeypatch.setattr("reducer.runtime.witness.running", witnessing)
    monkeypatch.setattr("reducer.runtime.snippet_run.running", lambda *given: contextlib.nullcontext(lambda: None))
