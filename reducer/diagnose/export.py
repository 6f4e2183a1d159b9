"""With a PyTorch --original: settle whether the export is at fault, and if so, in which modules and why."""

import math
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..conversion.tolerance import PLAIN, default_tolerance
from ..errors import UsageError
from ..explain.conclusions import BadExport, OpenConversion
from ..explain.conversions import Conversion, Reason, WrongModule
from ..explain.findings import Finding
from ..export.calls import Calls, Scope, scopes_of
from ..export.search import ModuleSearch, WrongExport
from ..export.truth import TorchTruth
from ..job import Job
from ..model import cut, graph, tensors
from ..model import load as model_file
from ..model.case import Case
from ..model.names import dynamo_scopes
from ..options import TorchModel
from ..oracle.comparator import Comparator
from ..oracle.prepare import UserModel, reference_timeout
from ..oracle.validity import Specification
from ..rounding.step_functions import is_random
from ..runtime.pytorch import Module
from ..standalone.compare import Tolerance, difference
from ..values import slots
from .conversion import Converted, blame_without_regions, run_first_trial
from .experiment import module_as_truth

MOST_EXPLAINED = 8  # each module that is explained takes an export
OPERATORS_NAMED = 3


def judge_export(job: Job, source: TorchModel, user_model: UserModel) -> Converted:
    """Compare the user's model with its PyTorch original, and find the wrong modules if it fails."""
    job.control.show("original")
    truth, on_target = module_as_truth(
        job, source, user_model, job.make_comparator(user_model, job.plan.required_target)
    )
    on_target = replace(on_target, timeout=reference_timeout(on_target.timeout))
    expected = truth.run(user_model.feeds)
    comparator, trial = run_first_trial(user_model.case, expected, on_target)
    measured = Conversion(trial.relative_error, comparator.measure(user_model.case, trial), "export")
    converted = Converted(user_model, user_model, expected, on_target, measured, notes=truth.notes)
    failure = trial.failure
    if failure is None:
        return converted
    failure = replace(failure, text=user_model.names.restore(failure.text))
    if trial.is_open and measured.measures:
        return replace(converted, finding=Finding(OpenConversion(measured.measures), error=trial.relative_error or 0))
    if not failure.is_mismatch and failure.stage != "run":
        return blame_without_regions(converted, failure)

    job.control.show("modules")
    job.control.wrap_up_on_interrupt()
    measured = replace(measured, modules=_find_wrong_modules(job, user_model, truth, comparator, failure.run))
    conclusion = BadExport(measured, failure.text, comparator.metric.is_lossy)
    finding = Finding(conclusion, error=math.inf if trial.relative_error is None else trial.relative_error)
    return replace(
        converted, measured=measured, finding=finding, runs=failure.is_mismatch, sessions=comparator.target.sessions
    )


def _find_wrong_modules(
    job: Job, user_model: UserModel, truth: TorchTruth, comparator: Comparator, sample: int
) -> list[WrongModule]:
    feed = truth.in_order(user_model.feeds[sample])
    case = slots.only_runs(user_model.case, [sample])
    names = user_model.names
    answer, arrays = truth.module.ask({"for": "calls", "inputs": list(feed)}, list(feed.values()))
    calls = Calls(answer["calls"])
    written = {graph.key_of(node): node for node in user_model.file.as_written.graph.node}
    nodes = [written.get(names.restore(graph.key_of(node)), node) for node in case.nodes]
    scopes = scopes_of(nodes, calls)
    has_names = len(calls.all) == 1 or any(len(scope.modules) > 1 for scope in scopes)
    if not calls.all or not has_names or len(calls.all[0].outputs) <= max(truth.positions):
        return []
    target = None if comparator.target is comparator.reference else comparator.target
    recorder = job.recorder(comparator.timeout, target)
    tolerance = Tolerance(default_tolerance(PLAIN, case))
    outputs = [calls.all[0].outputs[position] for position in truth.positions]
    found = ModuleSearch(case, scopes, calls, arrays, tolerance).find_wrong_exports(recorder.fetch, outputs)
    is_dynamo = any(dynamo_scopes(node) is not None for node in nodes)
    experiments = _ReasonFinder(job, case, scopes, calls, arrays, truth.module, comparator, tolerance, is_dynamo)
    modules: dict[str, WrongModule] = {}
    for one in found:
        call = calls.all[one.call]
        if call.name not in modules:
            may_export = len(modules) < MOST_EXPLAINED and not job.control.should_stop()
            reason, operators = experiments.reason(one, may_export)
            own = [names.restore(case.nodes[index].name) for index in one.nodes]
            modules[call.name] = WrongModule(call.name, call.kind, one.relative_error, own, reason, operators)
    return list(modules.values())


@dataclass(frozen=True)
class _ReasonFinder:
    """A reason finder runs the experiments that show why a module's export is wrong."""

    job: Job
    case: Case
    scopes: Sequence[Scope]
    calls: Calls
    arrays: Sequence[np.ndarray]
    module: Module
    comparator: Comparator
    tolerance: Tolerance
    is_dynamo: bool

    def reason(self, found: WrongExport, may_export: bool) -> tuple[Reason, list[str]]:
        """Return why this export is wrong, with the module's operators where those are at fault."""
        answer, in_training = self.module.ask({"for": "reasons", "call": found.call, "export_to": "", "flags": {}})
        nodes = [self.case.nodes[index] for index in found.nodes]
        if found.got is not None and any(self._is_near(array, found.got) for array in in_training):
            return Reason.TRAINING, []
        if any(is_random(node) for node in nodes):
            return Reason.TRAINING if any(node.op_type == "Dropout" for node in nodes) else Reason.RANDOM, []
        if any(self.scopes[index].is_astray for index in found.nodes):
            return Reason.BRANCH, []
        # The dynamo exporter freezes nothing silently, and takes seconds.
        is_settled = self.is_dynamo and not answer["has_weights"] and found.got is not None
        opset = None if self.is_dynamo else self.case.opsets.get("")  # dynamo writes one opset and converts it
        is_right_anew: bool | None = False
        if not is_settled:
            is_right_anew = self._is_right_anew(found.call, opset) if may_export else None
        if is_right_anew is None:
            return Reason.UNKNOWN, []
        if is_right_anew:
            has_other_shape = found.wanted is None or found.got is None or found.wanted.shape != found.got.shape
            if has_other_shape:
                return Reason.SIZE, []
            return Reason.EXAMPLE if answer["has_weights"] else Reason.FROZEN, []
        if self._evaluator_agrees(found):
            return Reason.REFERENCE, []
        if opset and self._is_right_anew(found.call, None):
            return Reason.OPSET, []
        operators = list(dict.fromkeys(answer["operators"]))
        return Reason.OPERATOR, operators if len(operators) <= OPERATORS_NAMED else []

    def _is_right_anew(self, call: int, opset: int | None) -> bool | None:
        """Export one call alone, with this very input as the example, and return whether that export is right.

        Return None if that cannot be tried.
        """
        path = self.job.pool.folder / f"{uuid.uuid4().hex}.onnx"
        flags = {"dynamo": self.is_dynamo, "opset_version": opset}
        answer, _ = self.module.ask({"for": "reasons", "call": call, "export_to": str(path), "flags": flags})
        if not answer["exported"]:
            return None
        try:
            export = model_file.load(path)
        except UsageError:
            return None
        feed = {}
        for value in export.as_written.graph.input:
            tensor = int(value.name.removeprefix("given").partition(".")[0])
            feed[value.name] = tensors.convert(self.arrays[tensor], value.type.tensor_type.elem_type)
        runs = self.comparator.target.run(export.as_written_case([feed]), self.comparator.timeout).runs
        wanted = [self.arrays[tensor] for tensor in self.calls.all[call].outputs]
        return all(any(self._is_near(one, got) for got in runs[0]) for one in wanted) if runs else None

    def _evaluator_agrees(self, found: WrongExport) -> bool:
        if found.wanted is None or not found.nodes:
            return False
        subgraph = cut.extract(self.case, [graph.key_of(self.case.nodes[found.nodes[-1]])], found.given)
        outcome = Specification(self.job.pool).evaluate(subgraph, known_to_end=True)
        return bool(outcome and outcome.runs and self._is_near(found.wanted, outcome.runs[0][0]))

    def _is_near(self, wanted: np.ndarray, got: np.ndarray) -> bool:
        return not difference(wanted, got, self.tolerance).kind
