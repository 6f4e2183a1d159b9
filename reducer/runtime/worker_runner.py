"""Run cases on a side, in its worker."""

import os
import re
import shutil
import signal
import time
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ..errors import SideCannotStart
from ..model.case import Case, Feed
from ..model.schemas import Schema
from . import providers, tensorrt
from .outcome import Fault, Outcome
from .pool import Pool
from .process import Ended, Process
from .releases import version_key
from .sides import Side, suggest

FIRST_TO_MAP_WEIGHTS = (1, 21)
LARGE_MODEL_BYTES = 256 << 20  # such a model is held by one session at a time
PROBE_SECONDS = 300


def trivial_case() -> Case:
    values = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]) for name in ("x0", "y0")]
    graph = helper.make_graph([helper.make_node("Add", ["x0", "x0"], ["y0"], "n0")], "graph", values[:1], values[1:])
    model = helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)])
    return Case(model, ({"x0": np.array([1, 2], np.float32)},))


@dataclass(frozen=True)
class SideRunner:
    side: Side
    role: str
    pool: Pool
    log_level: int = 3
    tally: Counter[str] = field(default_factory=Counter)  # shared with the runner's variants

    @property
    def provider(self) -> str:
        return self.side.provider

    @property
    def runtime(self) -> dict[str, Any]:
        return self._process.about

    @property
    def interpreter(self) -> str:
        return self._process.python

    def on(self, side: Side) -> "SideRunner":
        return replace(self, side=side)

    def run(self, case: Case, timeout: float | None, path: Path | None = None) -> Outcome:
        if self.pool.fresh_processes and self.role == "target":
            self.pool.replace(self.role, self.side)
        self.tally["sessions"] += 1
        started = time.perf_counter()
        reply, _ = self._load(case, timeout, path)
        if isinstance(reply, Fault):
            return Outcome(fault=reply, log=self._verbose_log())
        loaded = Outcome([], None, 0, reply["outputs"], reply["placement"], self._verbose_log())
        outcome = self.resume(loaded, case.feeds, timeout)
        if path is None and case.external_bytes > LARGE_MODEL_BYTES:
            self.release()
        return replace(outcome, seconds=time.perf_counter() - started)

    def resume(self, before: Outcome, feeds: Iterable[Feed], timeout: float | None) -> Outcome:
        """Go on in the session that gave `before`."""
        runs, started = list(before.runs), time.perf_counter()
        for feed in feeds:
            started = time.perf_counter()
            reply, arrays = self._ask({"do": "run", "names": list(feed)}, list(feed.values()), timeout)
            if isinstance(reply, Fault):
                if reply.kind == "error" and not self.side.facts.survives_errors:
                    self._replace_if_poisoned()
                return replace(before, runs=runs, fault=reply)
            runs.append(arrays)
        return replace(before, runs=runs, last_run_seconds=time.perf_counter() - started)

    def release(self) -> None:
        self._ask({"do": "release"}, [], None)

    def prove_alive(self) -> None:
        fault = self.on(tensorrt.for_any_model(self.side)).run(trivial_case(), PROBE_SECONDS).fault
        if fault:
            raise self._cannot_start(fault.text)

    def schemas(self, operators: Iterable[str]) -> dict[str, Schema]:
        reply, _ = self._ask({"do": "schemas", "operators": list(operators)}, [], None)
        return {} if isinstance(reply, Fault) else {key: Schema(**found) for key, found in reply["schemas"].items()}

    def _verbose_log(self) -> str:
        """What the runtime printed in the last session, if this runner asks for more than errors."""
        return self.pool.new_log(self.role, self.side) if self.log_level < 3 else ""

    @property
    def _process(self) -> Process:
        return self.pool.process(self.role, self.side)

    def _load(self, case: Case, timeout: float | None, path: Path | None) -> tuple[Any, list[np.ndarray]]:
        early = self.pool.claim_early(self._process)
        if early and early == self.pool.load_request(self.side, path):
            return self._ask(early, None, timeout)
        if early:
            self._ask(early, None, timeout)  # an answer that nobody needs after all
        side = self.side
        if not path and case.weight_files and self._maps_weights():
            side = side.with_settings(
                [("config.session.model_external_initializers_file_folder_path", str(case.folder))]
            )
        elif not path and case.weight_files:
            path = self._beside_weights(case)
        self._verbose_log()
        content = [] if path else [np.frombuffer(case.serialized, np.uint8)]
        return self._ask(self.pool.load_request(side, path, self.log_level), content, timeout)

    def _maps_weights(self) -> bool:
        return self.side.facts.maps_weights and version_key(self.runtime["version"]) >= FIRST_TO_MAP_WEIGHTS

    def _beside_weights(self, case: Case) -> Path:
        folder = self.pool.folder / f"{self.role}-{zlib.crc32(os.fsencode(case.folder))}"
        for location in (location for location in case.weight_files if not (folder / location).exists()):
            (folder / location).parent.mkdir(parents=True, exist_ok=True)
            # Not a link: new releases refuse symbolic ones, and a hard one would make onnx refuse the user's own file.
            shutil.copyfile(case.folder / location, folder / location)
        path = folder / f"{self.pool.folder.name}.onnx"  # a name that no weight file has
        path.write_bytes(case.serialized)
        return path

    def _ask(
        self, request: dict[str, Any], arrays: Sequence[np.ndarray] | None, timeout: float | None
    ) -> tuple[Any, list[np.ndarray]]:
        """The worker's reply or a Fault, and the reply's arrays. With `arrays` None, the request is already sent."""
        process, stage = self._process, request["do"]
        if arrays is not None:
            process.send(request, arrays)
        try:
            reply, results = process.reply(timeout)
        except Ended as ended:
            self.pool.replace(self.role, self.side)
            if ended.status is None:
                return Fault("hang", stage, f"no result after {timeout:g} s"), []
            return Fault("crash", stage, _ending(ended.status)), []
        if "cannot_start" in reply:
            raise self._cannot_start(reply["cannot_start"])
        return (Fault("error", stage, reply["error"]) if "error" in reply else reply), results

    def _replace_if_poisoned(self) -> None:
        """After some device errors every later call in the process fails too. An engine build is no cheap test."""
        probe = trivial_case()
        if not self.side.facts.builds and not isinstance(self._load(probe, PROBE_SECONDS, None)[0], Fault):
            request = {"do": "run", "names": list(probe.feeds[0])}
            if not isinstance(self._ask(request, list(probe.feeds[0].values()), PROBE_SECONDS)[0], Fault):
                return
        self.pool.replace(self.role, self.side)

    def _cannot_start(self, cause: str) -> SideCannotStart:
        facts, installed = self.side.facts, self.runtime.get("providers", [self.provider])
        if self.provider in installed:
            fix = "check its options" if "option" in cause.lower() else facts.start_advice
        elif self.provider in providers.NAMES:
            fix = f"install {facts.plugin or facts.distribution}"
        else:
            fix = suggest(self.provider, [*providers.NAMES, *installed])
        missing = re.findall(
            r"[\w.+-]+: cannot open shared object file|\"[\w.-]+\.dll\" which is missing", self._process.new_log()
        )
        cause = " ".join([*cause.split(), *(f"({library})" for library in missing[-1:])])[-300:]
        return SideCannotStart(f"the {self.role} '{self.side}' cannot start: {cause}; {fix}")


def _ending(status: int) -> str:
    if -status in list(signal.Signals):
        return signal.Signals(-status).name
    return f"exit status {status:#x}" if status > 255 else f"exit status {status}"
