"""Export one module or one program anew, run that export, and say how it has failed."""

import importlib.util
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ..errors import SideCannotStart, UsageError
from ..model import load as model_file
from ..model import tensors
from ..model.case import Case
from ..model.load import ModelFile
from ..options import DYNAMO
from ..oracle import validity
from ..oracle.validity import Specification
from ..runtime import side_settings, sides
from ..runtime.providers import SECOND_ENGINE
from ..runtime.pytorch import Module
from ..runtime.runner import Outcome, Runner
from ..runtime.runners import runner_for
from ..standalone.compare import Tolerance, alike, difference
from ..standalone.engines.onnx_reference import MISFIT
from .program import Program

SECONDS = 120
CHECKER = "onnx.checker"


@dataclass(frozen=True)
class Exporter:
    """An exporter is one of PyTorch's two, with the settings that matter to its faults."""

    name: str
    opset: int | None = None
    is_open: bool = False  # all sizes of the inputs are dynamic

    @property
    def is_dynamo(self) -> bool:
        return self.name == DYNAMO

    @property
    def label(self) -> str:
        return "the dynamo exporter" if self.is_dynamo else "the tracing exporter"

    @property
    def arguments(self) -> list[str]:
        return [f"dynamo={self.is_dynamo}", *([f"opset_version={self.opset}"] if self.opset else [])]

    def code(self) -> str:
        """Return the Python that exports `model`, with `inputs` as the example, to `path`."""
        lines, more = ['names = [f"x{number}" for number in range(len(inputs))]'], self.arguments
        if self.is_open and self.is_dynamo:
            lines.append("sizes = [dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in inputs]")
            more.append("dynamic_shapes=sizes")
        elif self.is_open:
            lines.append("sizes = {name: list(range(x.ndim)) for name, x in zip(names, inputs)}")
            more.append("dynamic_axes=sizes")
        return "\n".join([*lines, f"torch.onnx.export(model, inputs, path, input_names=names, {', '.join(more)})"])


class Raised(NamedTuple):
    """This is the first cause of an exporter's error, without the user's graph and paths."""

    kind: str  # the error's class
    text: str
    inside: Sequence[str] = ()  # the modules that were running, the outermost first
    line: str = ""  # where in the user's code
    lacks: str = ""  # the package that is missing, if that is the error

    def same_as(self, other: "Raised") -> bool:
        return self.kind == other.kind and alike(self.text, other.text)


@dataclass(frozen=True)
class NewExport:
    """A new export holds one run of a model in PyTorch, and what became of its export."""

    # "unknown" if PyTorch itself does not run it, and "refused" if the runtime does not load or run the export.
    status: Literal["unknown", "right", "wrong", "refused", "raises"]
    raised: Raised | None = None
    refusal: str = ""
    relative_error: float = 0.0
    kernels: Sequence[str] = ()  # PyTorch's names for what it has computed
    case: Case | None = None
    wanted: Sequence[np.ndarray] = ()
    got: Sequence[np.ndarray] = ()

    @property
    def fails(self) -> bool:
        return self.status not in ("unknown", "right")

    def fails_like(self, other: "NewExport") -> bool:
        if self.status != other.status or not self.fails:
            return False
        return self.raised.same_as(other.raised) if self.raised and other.raised else alike(self.refusal, other.refusal)


class Opinion(NamedTuple):
    """An opinion says whether another engine finds a new export as wrong as the first has."""

    engine: str
    is_wrong: bool


@dataclass
class Lab:
    """A lab exports parts of the user's model, and runs those exports on one side."""

    module: Module
    runner: Runner
    tolerance: Tolerance
    lacks: str = ""  # a package without which an exporter could not be tried
    _exports: dict[tuple[Any, ...], tuple[Path, Raised | None]] = field(default_factory=dict)

    def export_call(self, call: int, exporter: Exporter) -> NewExport:
        """Export one recorded call's module alone, with that call's tensors as the example."""
        return self._export({"call": call}, exporter, (call,))

    def export_program(self, program: Program, exporter: Exporter) -> NewExport:
        """Export a program. One that differs from an earlier one only in the values that it is fed takes its file."""
        key = (program.model_source(), *(f"{one.operand.type}{one.operand.shape}" for one in program.fed))
        return self._export({"source": program.source()}, exporter, key)

    def run_program(self, program: Program) -> bool:
        """Return whether PyTorch runs a program."""
        return not self.module.ask({"for": "export", "source": program.source(), "export": "", "path": ""}).error

    def read_steps(self, call: int) -> Program | None:
        """Return what a recorded call does. Programs of earlier calls can no longer use the user's tensors."""
        answer = self.module.ask({"for": "steps", "call": call})
        self._exports = {key: found for key, found in self._exports.items() if "real[" not in str(key)}
        return None if answer.error else Program.of(answer.fields)

    def _export(self, request: Mapping[str, Any], exporter: Exporter, key: tuple[Any, ...]) -> NewExport:
        key = (*key, exporter)
        code = "" if key in self._exports else exporter.code()
        path, raised = self._exports.get(key) or (self.runner.pool.folder / f"{uuid.uuid4().hex}.onnx", None)
        answer = self.module.ask({"for": "export", "export": code, "path": str(path), **request})
        if answer.error:
            return NewExport("unknown")
        raised = Raised(**answer.fields["raised"]) if answer.fields["raised"] else raised
        self._exports[key] = path, raised
        if raised and raised.lacks:
            self.lacks = raised.lacks
            return NewExport("unknown")
        if raised:
            return NewExport("raises", raised, kernels=answer.fields["kernels"])
        count = answer.fields["inputs"]
        return self._run(path, answer.arrays[:count], answer.arrays[count:], answer.fields["kernels"])

    def _run(
        self, path: Path, given: Sequence[np.ndarray], wanted: Sequence[np.ndarray], kernels: Sequence[str]
    ) -> NewExport:
        try:
            case = _with_inputs(model_file.load(path), given)
        except UsageError:
            return NewExport("unknown")
        outcome = self.runner.run(case, SECONDS)
        if outcome.fault:
            status: Any = "refused" if outcome.fault.kind == "error" and not outcome.fault.tells_nothing else "unknown"
            return NewExport(status, None, outcome.fault.text, np.inf, kernels, case, wanted)
        if len(outcome.runs[0]) != len(wanted):
            return NewExport("unknown")
        errors = [difference(one, got, self.tolerance) for one, got in zip(wanted, outcome.runs[0])]
        status = "wrong" if any(error.kind for error in errors) else "right"
        largest = max((error.share for error in errors), default=0)
        return NewExport(status, None, "", largest, kernels, case, wanted, outcome.runs[0])

    def second_opinion(self, export: NewExport) -> Opinion | None:
        """Ask other engines about a new export that has failed. Return None if none sides with either result."""
        assert export.case
        complaint = validity.ask_checker(export.case.model) if export.status == "refused" else None
        if complaint and not complaint.is_about_unknown_operator:
            return Opinion(CHECKER, True)
        for engine, outcome in self._run_elsewhere(export.case):
            if outcome.runs and self._agree(export.wanted, outcome.runs[0]):
                return Opinion(engine, False)
            if export.status == "wrong" and outcome.runs and self._agree(export.got, outcome.runs[0]):
                return Opinion(engine, True)
            if export.status == "refused" and (outcome.runs or (outcome.fault and MISFIT in outcome.fault.text)):
                return Opinion(engine, True)
        return None

    def _run_elsewhere(self, case: Case) -> Iterator[tuple[str, Outcome]]:
        if outcome := Specification(self.runner.pool).evaluate(case, known_to_end=True):
            yield "onnx.reference", outcome
        side = side_settings.in_float32(sides.parse(SECOND_ENGINE))
        if side.engine is not self.runner.side.engine and importlib.util.find_spec(side.engine.packages[0]):
            try:
                yield side.facts.label, runner_for(side, "second engine", self.runner.pool).run(case, SECONDS)
            except SideCannotStart:
                return

    def _agree(self, first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
        return not any(difference(one, other, self.tolerance).kind for one, other in zip(first, second))


def _with_inputs(export: ModelFile, given: Sequence[np.ndarray]) -> Case:
    """Return the case of an export whose inputs are called x0, x1 and so on. Tracing drops those that are not used."""
    feed = {}
    for value in export.as_written.graph.input:
        if number := re.fullmatch(r"x(\d+)(\.\d+|_orig)?", value.name):
            feed[value.name] = tensors.convert(given[int(number[1])], value.type.tensor_type.elem_type)
    return export.as_written_case([feed])
