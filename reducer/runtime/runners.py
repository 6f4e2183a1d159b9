"""Implement Runner in two ways: with a worker process that holds the side's engine, and with the user's command."""

import contextlib
import os
import re
import shutil
import time
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from ..errors import SideCannotStart, last_words
from ..model import cut, edits, save
from ..model.case import Case, Feed
from ..model.graph import Schema
from ..standalone.engines import command
from ..standalone.engines.session import CannotStart, outline
from ..standalone.processes import crash_name
from ..standalone.settings import short_name
from . import providers, releases, side_settings
from .owner import kill_family
from .pool import ERRORS_ONLY, Pool, WarmUp
from .process import Ended, Process
from .providers import QUIET
from .releases import version_key
from .runner import LARGE_MODEL_BYTES, Fault, Outcome, Runner, trivial_case
from .sides import Check, Side, suggest

FIRST_TO_MAP_WEIGHTS = (1, 21)
WEIGHTS_FOLDER = "config.session.model_external_initializers_file_folder_path"
PROBE_SECONDS = 300
MISSING_LIBRARY = re.compile(r"[\w.+-]+: cannot open shared object file|\"[\w.-]+\.dll\" which is missing")
LOGGED_PLACEMENT = re.compile(r"placed on \[(\w+)\]\. Number of nodes: (\d+)")
NAMES_AN_OPTION = re.compile(r"\b(options?|property)\b", re.IGNORECASE)  # not "SessionOptions"


class Reply(NamedTuple):
    """A Reply is a worker's answer to one request: a fault, or else fields and arrays."""

    fault: Fault | None
    fields: dict[str, Any]
    arrays: list[np.ndarray]


@dataclass(frozen=True)
class WorkerRunner(Runner):
    """A WorkerRunner runs cases in a worker process, which holds the side's engine."""

    def _run(self, case: Case, timeout: float | None, path: Path | None) -> Outcome:
        outcome = self._run_once(case, timeout, path)
        return self._run_once(case, timeout, path) if self.is_in_doubt(outcome) else outcome

    def _run_once(self, case: Case, timeout: float | None, path: Path | None) -> Outcome:
        started = time.perf_counter()
        loaded = self.open(case, timeout, path)
        if loaded.fault:
            return loaded
        outcome = self.resume(loaded, case.feeds, timeout)
        if path is None and case.external_bytes > LARGE_MODEL_BYTES:
            self.release()
        return replace(outcome, seconds=time.perf_counter() - started)

    def open(self, case: Case, timeout: float | None, path: Path | None) -> Outcome:
        if self.fresh_process:
            self.pool.never_fork(self.role, self.side)
            self._replace_worker()
        reply = self._load(case, timeout, path)
        if reply.fault:
            return Outcome(fault=reply.fault, log=self._verbose_log())
        declared, placement = reply.fields["outputs"], reply.fields["placement"]
        counts = Counter(provider for _, provider in placement or ())
        if reply.fields["logs_placement"]:
            logged = LOGGED_PLACEMENT.findall(self._process.new_log())
            counts = Counter({self._provider_called(short_name(name)): int(count) for name, count in logged})
        return Outcome(
            seconds=reply.fields["seconds"],
            declared=declared,
            placement=placement,
            node_counts=counts,
            log=self._verbose_log(),
            state=case.state_positions,
        )

    def resume(self, before: Outcome, feeds: Iterable[Feed], timeout: float | None) -> Outcome:
        feeds, outcome = list(feeds), before
        is_concurrent = bool(feeds) and self.side.threads > 1
        batches = [feeds] if is_concurrent else [[feed] for feed in feeds]
        for together in batches:
            reply = self._feed(together, before.state, timeout)
            if reply.fault:
                if reply.fault.kind == "error" and self._is_poisoned():
                    self._replace_worker()
                return replace(outcome, fault=reply.fault)
            count = len(reply.arrays) // len(together)
            runs = [reply.arrays[run * count : (run + 1) * count] for run in range(len(together))]
            outcome = replace(outcome, runs=[*outcome.runs, *runs], last_run_seconds=reply.fields["seconds"])
        return outcome

    def measure(
        self, request: Mapping[str, Any], feeds: Sequence[Feed], timeout: float | None
    ) -> dict[str, Any] | Fault:
        arrays = [array for feed in feeds for array in feed.values()]
        reply = self._ask({"do": "measure", "feeds": [list(feed) for feed in feeds], **request}, arrays, timeout)
        return replace(reply.fault, stage="run") if reply.fault else reply.fields

    def release(self) -> None:
        self._ask({"do": "release"}, [], None)

    def prove_alive(self, timeout: float | None) -> None:
        patience = max(timeout or 0, PROBE_SECONDS)
        if fault := self.on(side_settings.for_any_model(self.side)).run(trivial_case(), patience).fault:
            trivial = f"even a trivial model gives {fault.text}" if self.side.check else fault.text
            raise self._cannot_start(trivial, "it must run any model that it is given" if self.side.check else "")

    def about(self) -> dict[str, Any]:
        if self.side.provider == providers.WEB:  # one browser serves any release
            return {"version": releases.web_version(self.side)}
        return self._process.about

    def libraries(self) -> dict[str, str]:
        reply = self._ask({**self.pool.load_request(self.side, None), "do": "libraries"}, [], None)
        return {name: version for name, version in reply.fields.get("libraries", {}).items() if version}

    def schemas(self, operators: Iterable[str]) -> dict[str, Schema]:
        reply = self._ask({"do": "schemas", "operators": list(operators)}, [], None)
        return {key: Schema(**found) for key, found in reply.fields.get("schemas", {}).items()}

    @property
    def python(self) -> str:
        return self._process.python

    @property
    def _process(self) -> Process:
        return self.pool.process(self.role, self.side)

    def _provider_called(self, name: str) -> str:
        """Return our name for a provider that the engine's log names."""
        return self.side.provider if name in self.side.facts.logged_as else name

    def _verbose_log(self) -> str:
        """Return what the engine printed since the last call, if this runner asks for more than errors."""
        return self.pool.new_log(self.role, self.side) if self.log_level < ERRORS_ONLY else ""

    def _load(self, case: Case, timeout: float | None, path: Path | None) -> Reply:
        """Have the worker open a session for the case, unless an early request has already opened the same one."""
        if self.side.provider == providers.WEB:
            self._start_browser()
        engine = self.side.engine
        early = self.pool.claim_early(self._process)
        reply = None
        with contextlib.suppress(SideCannotStart):  # the early request may be for another side; this one follows
            reply = self._receive("load", timeout) if early else None
        if lacking := self._lacking_type(case):
            return Reply(Fault("unknown", "load", f"it holds {lacking}, which this device lacks"), {}, [])
        if engine.takes_one_file and case.external_bytes <= save.MAX_INLINE_BYTES:
            case, path = _with_weights_inside(case), None
        if reply and early == self.pool.load_request(self.side, path):
            return reply
        side = self.side_for(case)
        if side.engine.builds_for_feeds:
            case = cut.with_typed_outputs(case)
        if not path and case.weight_files:
            if self._maps_weights():
                side = side.with_settings([(WEIGHTS_FOLDER, str(case.folder))])
            else:
                path = self._write_beside_weights(case)
        self._verbose_log()  # drop what earlier sessions printed
        content = [] if path else [np.frombuffer(case.serialized, np.uint8)]
        request = self.pool.load_request(side, path, self.log_level)
        request["side"]["single_thread"] = self.single_thread
        if self.as_in_a_program and QUIET not in side.config:
            request["side"]["config"].pop(QUIET, None)
        if self.profile_prefix:
            request["side"]["profile_prefix"] = str(self.profile_prefix)
        if self.optimized_path:
            request["side"]["optimized_path"] = str(self.optimized_path)
        if side.engine.builds_for_feeds:
            request["side"] |= {"fed": outline(case.feeds), "outputs": len(case.outputs)}
        return self._ask(request, content, timeout)

    def _start_browser(self) -> None:
        """Wait until a page is ready. The time that this takes, and a failure to start, are never the model's."""
        if self.pool.claim_early(self._process):
            with contextlib.suppress(SideCannotStart):
                self._receive("start", PROBE_SECONDS)
        request = self.pool.start_request(self.side)
        with contextlib.suppress(SideCannotStart):  # a browser can die as it starts, so it gets a second try
            if not self._ask(request, [], PROBE_SECONDS).fault:
                return
        if fault := self._ask(request, [], PROBE_SECONDS).fault:
            raise self._cannot_start(fault.text)

    def _lacking_type(self, case: Case) -> str:
        """Return "float16" if the case needs that type and the browser's device lacks it, or else "".

        In a browser, such a model may give zeros and no error.
        """
        if self.side.provider != providers.WEB or TensorProto.FLOAT16 not in edits.element_types(case):
            return ""
        reply = self._ask({**self.pool.load_request(self.side, None), "do": "lacks"}, [], None)
        return "float16" if "float16" in reply.fields.get("lacks", ()) else ""

    def _feed(self, feeds: Sequence[Feed], state: Mapping[str, int], timeout: float | None) -> Reply:
        arrays = [array for feed in feeds for array in feed.values()]
        return self._ask({"do": "run", "feeds": [list(feed) for feed in feeds], "state": state}, arrays, timeout)

    def _maps_weights(self) -> bool:
        return self.side.facts.maps_weights and version_key(self.about()["version"]) >= FIRST_TO_MAP_WEIGHTS

    def _write_beside_weights(self, case: Case) -> Path:
        """Write the case's model into the work folder, beside copies of its weight files, and return its path."""
        folder = self.pool.folder / f"{self.role}-{zlib.crc32(os.fsencode(case.folder))}"
        for location in case.weight_files:
            if not (folder / location).exists():
                (folder / location).parent.mkdir(parents=True, exist_ok=True)
                # Not a link: new releases refuse symbolic ones, and a hard one makes onnx refuse the user's own file.
                shutil.copyfile(case.folder / location, folder / location)
        path = folder / f"{self.pool.folder.name}.onnx"  # a name that no weight file has
        path.write_bytes(case.serialized)
        return path

    def _ask(self, request: dict[str, Any], arrays: Sequence[np.ndarray], timeout: float | None) -> Reply:
        self._process.send(request, arrays)
        return self._receive(request["do"], timeout)

    def _receive(self, stage: str, timeout: float | None) -> Reply:
        """Wait for the worker's reply, and turn a hang, a crash or an error into a Fault."""
        # Without a profile TensorRT builds in a run. The CPU compiles nothing, so there an endless loop is a hang.
        may_compile = self.side.facts.builds or (stage == "load" and self.side.provider != providers.CPU)
        try:
            fields, arrays = self._process.reply(timeout, may_compile and not self.pool.has_timeout)
        except Ended as ended:
            self._replace_worker()
            if ended.status is None:
                return Reply(Fault("hang", stage, f"no result after {timeout:g} s"), {}, [])
            return Reply(Fault("crash", stage, crash_name(ended.status)), {}, [])
        if "crashed" in fields:
            self._replace_worker()
            return Reply(Fault("crash", stage, fields["crashed"]), {}, [])
        if "cannot_start" in fields:
            raise self._cannot_start(fields["cannot_start"], fields["advice"])
        if "cannot_tell" in fields:
            return Reply(Fault("unknown", stage, fields["cannot_tell"]), {}, [])
        if "program_failed" in fields:
            return Reply(Fault("check", stage, fields["program_failed"], fields["printed"]), {}, [])
        if "error" in fields:
            return Reply(Fault("error", "build" if fields["in_build"] else stage, fields["error"]), {}, [])
        return Reply(None, fields, arrays)

    def _replace_worker(self) -> None:
        """Replace the worker. Opening a GPU takes long, so the new ones do that at once."""
        warm_up: WarmUp | None = None
        if self.side.facts.is_slow_to_start:
            request = self.pool.load_request(side_settings.for_any_model(self.side), None)
            request["variables"] = dict(self.side.facts.quick_start) if self.side.threads == 1 else {}
            warm_up = request, [np.frombuffer(trivial_case().serialized, np.uint8)]
        self.pool.replace(self.role, self.side, warm_up)

    def _is_poisoned(self) -> bool:
        """Return whether an error may have left the process unable to run anything."""
        if self.side.facts.survives_errors:
            return False
        if self.side.facts.builds:
            return True  # a new process costs less than the build that a probe would need
        probe = trivial_case()
        return bool(self._load(probe, PROBE_SECONDS, None).fault or self._feed(probe.feeds, {}, PROBE_SECONDS).fault)

    def _cannot_start(self, cause: str, advice: str = "") -> SideCannotStart:
        """Return the error for a side that cannot start, with the advice that fits best."""
        name, facts = self.side.provider, self.side.facts
        installed = self.about().get("providers", [name])
        if advice:
            is_ours = self.side.release and self.side.engine is providers.ONNX_RUNTIME
            fix = f"{advice}, in the environment of {self.python}" if is_ours else advice
        elif self.side.release and (lacking := releases.libraries_lacking(self.side)):
            fix = lacking
        elif name in installed:
            fix = "check its options" if NAMES_AN_OPTION.search(cause) else facts.start_advice
        elif name in providers.NAMES:
            fix = f"install {facts.plugin or facts.distribution}"
        else:
            fix = suggest(name, [*providers.NAMES, *installed])
        cause = last_words(cause)
        if missing := MISSING_LIBRARY.findall(self._process.new_log()):
            cause += f" ({missing[-1]})"
        return SideCannotStart(f"the {self.role} '{self.side}' cannot start: {cause}; {fix}")


def _with_weights_inside(case: Case) -> Case:
    return replace(case, model=save.standing_alone(case.model, case.folder, Path())) if case.weight_files else case


@dataclass(frozen=True)
class CommandRunner(Runner):
    """A CommandRunner runs cases through the user's --check command, which judges each model itself."""

    @property
    def _check(self) -> Check:
        assert self.side.check
        return self.side.check

    def _run(self, case: Case, timeout: float | None, path: Path | None) -> Outcome:
        """Run the command on files that are written for it. It never gets the user's own files."""
        model, inputs = self.pool.folder / "candidate.onnx", self.pool.folder / "candidate.npz"
        save.write_model(case.model, case.folder, model)
        inputs.write_bytes(save.npz_bytes(case.feeds, compress=False))
        started, mark = time.perf_counter(), self.pool.owner.new_mark()
        try:
            ending, output = command.run_check(
                self._check.command, model, inputs, self._check.match, timeout, mark=mark
            )
        except CannotStart as error:
            raise SideCannotStart(str(error)) from None
        if ending == command.HANG:
            kill_family(mark)
        fault = None
        if ending != command.GOOD:
            fault = Fault(
                "unknown" if ending == command.CANNOT_TELL else "check",
                "run",
                ending,
                command.error_lines(ending, output, self._check.match),
            )
        return Outcome(fault=fault, seconds=time.perf_counter() - started, log=output)

    def prove_alive(self, timeout: float | None) -> None:
        outcome = self.run(trivial_case(), timeout)
        if outcome.fault and outcome.fault.kind == "check":
            last_line = outcome.log.strip().rpartition("\n")[-1]
            said = f"{outcome.fault.text}: {last_line[:160]}" if last_line else outcome.fault.text
            raise SideCannotStart(
                f"the --check command fails even on a trivial model ({said}); "
                "it must exit 0 on a good model, whatever its inputs are called"
            )


def runner_for(side: Side, role: str, pool: Pool) -> Runner:
    """Return the kind of runner that a side needs."""
    return WorkerRunner(side, role, pool) if side.engine.has_sessions else CommandRunner(side, role, pool)
