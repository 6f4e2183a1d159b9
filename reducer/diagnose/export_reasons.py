"""Run the experiments that show why a module's export is wrong, and make a repro where it is the exporter's fault."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..errors import NotShareable
from ..explain.conclusions import ExporterFault
from ..explain.conversions import Reason, WrongModule
from ..explain.findings import Finding
from ..export.calls import Recording
from ..export.narrow import Narrowing
from ..export.trials import Exporter, Lab, NewExport, Opinion
from ..job import Job
from ..repro import torch_script
from ..repro.torch_script import SharedScript
from ..standalone.compare import Difference, difference
from ..thresholds import FLOAT16_NOISE, FLOAT32_NOISE, NOISE_MARGIN

OPERATORS_NAMED = 3
NOISY_RUNS = 3
MOST_CHILDREN = 32  # of one module, that are exported alone
UNORDERED_AT_TIES = ("topk", "sort", "argsort")  # PyTorch promises no order among equal values


@dataclass
class Fault:
    """A fault is some of PyTorch's functions that an exporter fails on, with all the modules in which it does."""

    exporter: Exporter
    export: NewExport
    functions: Sequence[str]
    opinion: Opinion | None
    shared: SharedScript | None
    modules: list[WrongModule] = field(default_factory=list)


@dataclass
class ExporterTest:
    """An exporter test exports single calls anew, and keeps the faults of the exporter that this has shown."""

    job: Job
    lab: Lab
    recording: Recording
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def repeat(self, call: int, **how: float) -> list[np.ndarray]:
        """Return the results of a call in PyTorch, or none if it cannot be repeated in this way."""
        return self.lab.module.ask({"for": "repeat", "call": call, **how}).arrays

    def is_random(self, call: int) -> bool:
        pairs = zip(self.repeat(call), self.repeat(call))
        return any(difference(first, second, self.lab.tolerance).kind for first, second in pairs)

    def keeps_state(self, call: int) -> bool:
        """Return whether a call gives other results the second time, unless the model is first put back as it was."""
        pairs = zip(self.repeat(call), self.repeat(call, goes_on=True))
        return any(difference(first, second, self.lab.tolerance).kind for first, second in pairs)

    def is_rounding(self, call: int, error: Difference) -> bool:
        """Return whether noise of the size of rounding moves a call's results as far, and in as many places."""
        plain = self.repeat(call)
        is_half = any(array.dtype == np.float16 for array in plain)
        for seed in range(NOISY_RUNS if error.kind in ("values", "shape") else 0):
            noisy = self.repeat(call, noise=FLOAT16_NOISE if is_half else FLOAT32_NOISE, seed=seed)
            for moved in (
                difference(one, other, self.lab.tolerance._replace(share=self.lab.tolerance.share / NOISE_MARGIN))
                for one, other in zip(plain, noisy)
            ):
                is_as_far = moved.kind == error.kind and error.share <= NOISE_MARGIN * moved.share
                if is_as_far and error.wrong.mean() <= NOISE_MARGIN * moved.wrong.mean():
                    return True
        return False

    def find_innermost(self, call: int, exporter: Exporter, failure: NewExport) -> Iterator[tuple[int, NewExport]]:
        """Yield the innermost calls in this one, whose export has failed, that fail in the same way alone.

        The calls that the error points at are tried first, and if one of them fails, the others are spared.
        """
        calls = self.recording.calls
        found: list[tuple[int, NewExport]] = []
        first_calls = [called[0] for called in calls.by_module.values()]  # a module that is called again is tried once
        children = [child for child in first_calls if calls.all[child].parent == call]
        likely = [child for child in children if self._is_pointed_at(child, failure)]
        for group in (likely, [child for child in children if child not in likely]):
            is_in_own_code = group is not likely and self._names_a_function(calls.all[call].functions, failure)
            for child in () if found or is_in_own_code else group[:MOST_CHILDREN]:
                if not self.job.control.should_stop() and (export := self.lab.export_call(child, exporter)).fails_like(
                    failure
                ):
                    found.append((child, export))
        for child, export in found:
            yield from self.find_innermost(child, exporter, export)
        if not found:
            yield call, failure

    def _is_pointed_at(self, call: int, failure: NewExport) -> bool:
        calls = self.recording.calls
        is_running = failure.raised is not None and calls.all[call].name in failure.raised.inside
        return is_running or self._names_a_function(sorted(calls.functions_inside(call)), failure)

    @staticmethod
    def _names_a_function(functions: Sequence[str], failure: NewExport) -> bool:
        text = failure.raised.text if failure.raised else ""
        return any(f"aten{joint}{name}" in text for name in functions for joint in (".", "::") if len(name) > 3)

    def blame(self, module: WrongModule, call: int, exporter: Exporter, failure: NewExport) -> WrongModule:
        """Narrow a call whose new export fails to the functions that do, and have a second engine judge those.

        `module` has the reason that holds if the exporter is at fault.
        """
        program = self.lab.read_steps(call)
        if not self.faults:
            torch_script.prepare_interpreter(self.job, exporter.is_dynamo)
        found = Narrowing(self.lab, exporter, failure, program, self.job.control.should_stop) if program else None
        likely = [name for fault in self.faults for name in fault.functions]
        likely += [
            name for name in self.recording.calls.functions_inside(call) if self._names_a_function([name], failure)
        ]
        if found and not found.find_steps(likely):
            found = None
        functions = found.best.function_names if found else []
        if found and len(found.best.steps) <= OPERATORS_NAMED:
            module = module._replace(operators=found.best.calls())
        fault = next((one for one in self.faults if functions and one.functions == functions), None)
        if fault is None:
            fault = self._examine(found, exporter, failure)
            self.faults.append(fault)
        if fault.opinion and not fault.opinion.is_wrong:
            return module._replace(reason=Reason.REFERENCE)
        if failure.status == "wrong" and not fault.shared and set(functions) & set(UNORDERED_AT_TIES):
            return module._replace(reason=Reason.ROUNDING)
        if failure.status != "raises" and fault.opinion is None:
            return module._replace(reason=Reason.UNCONFIRMED)
        fault.modules.append(module)
        return module

    def _examine(self, found: Narrowing | None, exporter: Exporter, failure: NewExport) -> Fault:
        """Make the functions that fail plain, ask a second engine, and write the repro if the exporter is at fault."""
        functions, with_own_values = (found.best.function_names, found.latest) if found else ([], None)
        if found:
            found.make_plain(allows_ties=not set(functions) & set(UNORDERED_AT_TIES))
        export = found.latest if found and found.latest else failure
        opinion = shared = None
        if failure.status != "raises":
            exports = [export] if with_own_values is export else [export, with_own_values]
            opinion = next(filter(None, (self.lab.second_opinion(one) for one in exports if one)), None)
        if failure.status == "raises" or (opinion and opinion.is_wrong):
            try:
                shared = self._share(found, opinion)
            except NotShareable as error:
                self.notes.append(f"No repro was written for {exporter.label}: {error}.")
        return Fault(exporter, export, functions, opinion, shared)

    def _share(self, found: Narrowing | None, opinion: Opinion | None) -> SharedScript:
        if found is None:
            raise NotShareable("the failure needs your own code, and does not show with PyTorch's functions alone")
        recording = self.recording
        secrets = torch_script.secrets_of(self.job, recording.names, recording.arrays)
        return torch_script.make_repro(
            self.job, found, opinion.engine if opinion else "", secrets, recording.has_sizes_from_data
        )

    def findings(self) -> list[Finding]:
        """Return a finding for each fault that has a repro."""
        found = []
        for fault in self.faults:
            if fault.shared and fault.modules:
                export, (repro, files, receipt) = fault.export, fault.shared
                evidence = export.raised.text if export.raised else repro.second_engine
                conclusion = ExporterFault(
                    fault.exporter.label, fault.functions, fault.modules, export.status, evidence
                )
                error = max(module.relative_error for module in fault.modules)
                found.append(Finding(conclusion, error=error, torch_repro=repro, files=files, receipt=receipt))
        return found

    def without_repro(self, modules: Sequence[WrongModule]) -> list[WrongModule]:
        with_repro = {module.name for fault in self.faults if fault.shared for module in fault.modules}
        return [module for module in modules if module.name not in with_repro]

    def as_wrong(self, call: int, reason: Reason, error: float = math.inf, nodes: Sequence[str] = ()) -> WrongModule:
        found = self.recording.calls.all[call]
        return WrongModule(found.name, found.kind, error, nodes, reason, ())
