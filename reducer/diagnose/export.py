"""With a PyTorch --original: settle whether the export is at fault, and if so, in which modules and why."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from onnx import ModelProto

from ..conversion.tolerance import PLAIN, adds_quantization, default_tolerance
from ..explain.conclusions import BadExport, Conclusion, ExportRounds, InvalidConversion, Misnamed, OpenConversion
from ..explain.conversions import Conversion, Reason, WrongModule
from ..explain.findings import Finding
from ..export.calls import Recording, scopes_of
from ..export.search import ModuleSearch, WrongExport
from ..export.trials import Exporter, Lab
from ..export.truth import TorchTruth
from ..job import Job
from ..model import cut, graph, inputs, tensors, versions
from ..model.case import Feed
from ..model.names import dynamo_scopes
from ..options import DYNAMO, TRACE
from ..oracle import validity
from ..oracle.comparator import Comparator
from ..oracle.failure import Failure, Trial
from ..oracle.prepare import UserModel, input_ports, reference_timeout
from ..oracle.validity import Complaint, Specification
from ..report import wording
from ..rounding.number_types import tolerance_by_types
from ..rounding.step_functions import is_random
from ..runtime.runner import Outcome
from ..standalone.compare import Tolerance, difference
from ..values import slots
from .conversion import Converted, run_first_trial
from .experiment import module_as_truth, other_feeds
from .export_fix import Suspects
from .export_reasons import ExporterTest

MOST_EXPLAINED = 8  # each module that is explained takes an export
MOST_CROSSINGS = 12
FIRST_DYNAMO_OPSET = 18  # the dynamo exporter writes no older one, but converts to it


def judge_export(job: Job, user_model: UserModel) -> tuple[Converted, Suspects]:
    """Compare the user's model with its PyTorch original, and find the wrong modules if it fails."""
    job.control.show("original")
    truth, on_target = module_as_truth(job, user_model, job.make_comparator(user_model, job.plan.required_target))
    on_target = replace(on_target, timeout=reference_timeout(on_target.timeout))
    user_model, expected, comparator, trial = _first_trial(job, user_model, truth, on_target)
    on_target = on_target.with_metric(feeds=user_model.feeds)
    measured = Conversion(trial.relative_error, comparator.measure(user_model.case, trial), "export")
    converted = Converted(user_model, user_model, expected, on_target, measured, notes=truth.notes)
    suspects = Suspects(truth, exporter_of(user_model.file.as_written))
    if trial.failure is None:
        return converted, suspects
    if trial.is_open and measured.measures:
        finding = Finding(OpenConversion(measured.measures), error=trial.relative_error or 0)
        return replace(converted, finding=finding), suspects
    failure = replace(trial.failure, text=user_model.names.restore(trial.failure.text))
    error = math.inf if trial.relative_error is None else trial.relative_error
    converted = replace(converted, runs=failure.is_mismatch)
    if misnamed := _find_misnamed(user_model, truth, comparator, trial):
        return replace(converted, finding=Finding(misnamed, error=error)), suspects

    job.control.show("modules")
    job.control.wrap_up_on_interrupt()
    search = _Search(job, user_model, truth, comparator, suspects.exporter, trial)
    modules = search.find_wrong_modules(failure)
    if failure.stage != "run" and modules and all(module.reason is Reason.REFERENCE for module in modules):
        return replace(converted, runs=True), suspects  # the runtime lacks something, and the next steps say what
    wrong = [module for module in modules if module.reason is not Reason.ROUNDING]
    measured = replace(measured, modules=wrong)
    findings, others = (search.test.findings(), search.test.without_repro(wrong)) if search.test else ([], wrong)
    if others or not findings:
        conclusion: Conclusion = BadExport(measured, failure.text, comparator.metric.is_lossy, others)
        if failure.stage != "run":
            conclusion = InvalidConversion(*_complaint(user_model, failure), is_export=True)
        elif modules and not wrong:
            conclusion = ExportRounds(error, [module.name for module in modules if module.nodes])
        findings.append(
            Finding(conclusion, error=max((one.relative_error for one in others if findings), default=error))
        )
    converted = replace(
        converted,
        measured=measured,
        finding=findings[0],
        more_findings=findings[1:],
        notes=[*truth.notes, *search.notes()],
        sessions=comparator.target.sessions,
    )
    return converted, suspects.with_modules(wrong, search.test)


def _first_trial(
    job: Job, user_model: UserModel, truth: TorchTruth, on_target: Comparator
) -> tuple[UserModel, Outcome, Comparator, Trial]:
    """Judge the export. If it passes, try any other inputs that are called for, and keep the first that fails."""
    expected = truth.run(user_model.feeds)
    comparator, trial = run_first_trial(user_model.case, expected, on_target)
    for feed in other_feeds(job, truth, user_model) if trial.passed else ():
        resized, wanted = user_model.with_feeds([feed]), Outcome([truth.run_afresh(feed) or []])
        other = comparator.with_metric(feeds=[feed])
        other_trial = other.run_against(resized.case, wanted)
        if other_trial.failure and not other_trial.is_open:
            right, wrong = wording.shapes(user_model.feeds[0]), wording.shapes(feed)
            truth.notes.append(
                f"The export is right on {right}, and wrong on {'other values' if wrong == right else wrong}."
            )
            return resized, wanted, other, other_trial
    return user_model, expected, comparator, trial


def exporter_of(model: ModelProto) -> Exporter:
    """Return the exporter that has written a model, as far as its nodes tell."""
    opset, ports = versions.opset_of(model), inputs.ports(model.graph.input).values()
    is_dynamo = any(dynamo_scopes(node) is not None or node.name.startswith("node_") for node in model.graph.node)
    is_open = any(not isinstance(dim, int) for port in ports for dim in port.dims or ())
    return Exporter(
        DYNAMO if is_dynamo else TRACE, None if is_dynamo and opset < FIRST_DYNAMO_OPSET else opset, is_open
    )


def _complaint(user_model: UserModel, failure: Failure) -> tuple[Complaint, bool]:
    """Return why the export does not load, and whether ONNX's checker says so."""
    model = user_model.file.as_written
    found = validity.ask_checker(model)
    return found or validity.make_complaint(failure.text, model), found is not None


def _find_misnamed(user_model: UserModel, truth: TorchTruth, comparator: Comparator, trial: Trial) -> Misnamed | None:
    """Return the inputs or outputs that bear each other's names, if the export passes once that is undone."""
    assert trial.expected
    case, expected = user_model.case, trial.expected
    names = [port.name for port in truth.outputs]
    for really in _crossings([name for name in names if name in truth.called.keys]) if trial.mismatch else ():
        runs = [[run[names.index(really.get(name, name))] for name in names] for run in expected.runs]
        if trial.actual and comparator.judge(case, Outcome(runs), trial.actual).passed:
            return Misnamed("output", really)
    known, feeds = input_ports(user_model.file), user_model.feeds
    for really in _crossings(list(feeds[0])) if truth.called.wiring.is_by_name and not case.state else ():
        if all(known[name].accepts(feed[other].shape) for name, other in really.items() for feed in feeds):
            crossed = [
                {
                    **feed,
                    **{name: tensors.convert(feed[other], known[name].element_type) for name, other in really.items()},
                }
                for feed in feeds
            ]
            if comparator.run_against(user_model.file.case(list(crossed)), expected).passed:
                return Misnamed("input", really)
    return None


def _crossings(names: Sequence[str]) -> Iterator[dict[str, str]]:
    """Yield ways in which two or three of these names can be taken for each other."""
    groups = itertools.chain(itertools.combinations(names, 2), itertools.permutations(names, 3))
    cycles = (group for group in groups if group[0] == min(group, key=names.index))
    for group in itertools.islice(cycles, MOST_CROSSINGS):
        yield dict(zip(group, (*group[1:], group[0])))


class _Search:
    """A search finds the wrong modules of an export that has failed on one sample, and the reason for each."""

    def __init__(
        self,
        job: Job,
        user_model: UserModel,
        truth: TorchTruth,
        comparator: Comparator,
        exporter: Exporter,
        trial: Trial,
    ) -> None:
        assert trial.failure
        self.job, self.user_model, self.truth, self.comparator = job, user_model, truth, comparator
        self.exporter, self.trial, self.sample = exporter, trial, trial.failure.run
        self.feed: Feed = user_model.feeds[self.sample]
        self.case = slots.only_runs(user_model.case, [self.sample])
        self.tolerance = Tolerance(default_tolerance(PLAIN, self.case))
        recording = Recording.of(truth, truth.with_dropped(self.feed, self.sample))
        # A new export has none of the coarser types that a later conversion has brought to the user's file.
        is_half = "16" in truth.caller.about["float_type"]
        lab = Lab(truth.caller.module, comparator.target, tolerance_by_types(self.case if is_half else PLAIN, ""))
        self.test = ExporterTest(job, lab, recording) if recording else None
        written = {graph.key_of(node): node for node in user_model.file.as_written.graph.node}
        nodes = [written.get(user_model.names.restore(graph.key_of(node)), node) for node in self.case.nodes]
        self.scopes = scopes_of(nodes, recording.calls) if recording else []

    def notes(self) -> list[str]:
        if self.test is None:
            return []
        lacks = self.test.lab.lacks
        return [
            *self.test.notes,
            *([f"No new export could be tried, since PyTorch's interpreter lacks {lacks}."] if lacks else []),
        ]

    def find_wrong_modules(self, failure: Failure) -> list[WrongModule]:
        if self.test is None:
            return []
        if stateful := self._find_stateful(self.test):
            return stateful
        found = self._find_by_values(self.test) if failure.stage == "run" else self._find_invalid(self.test, failure)
        modules: dict[str, WrongModule] = {}
        for one in found:
            name = self.test.recording.calls.all[one.call].name
            if name not in modules:
                may_export = len(modules) < MOST_EXPLAINED and not self.job.control.should_stop()
                modules[name] = self._explain(self.test, one, may_export, is_alone=len(found) == 1)
        return list(modules.values()) or self._find_without_names(self.test, failure)

    def _find_stateful(self, test: ExporterTest) -> list[WrongModule]:
        """Return the modules that the earlier samples have changed, if the export is right without those changes."""
        afresh = self.truth.run_afresh(self.feed, self.sample) if self.sample and self.truth.stateful else None
        if (
            not afresh
            or not self.comparator.with_metric(feeds=[self.feed]).run_against(self.case, Outcome([afresh])).passed
        ):
            return []
        calls, error = test.recording.calls.by_module, self.trial.relative_error or math.inf
        return [test.as_wrong(calls[name][0], Reason.STATE, error) for name in self.truth.stateful if name in calls]

    def _find_by_values(self, test: ExporterTest) -> list[WrongExport]:
        recording, comparator = test.recording, self.comparator
        outputs = [tensor for at in self.truth.positions if (tensor := recording.outputs[at]) is not None]
        has_names = len(recording.calls.all) == 1 or any(len(scope.modules) > 1 for scope in self.scopes)
        if not has_names or len(outputs) < len(self.truth.positions):
            return []
        recorder = self.job.recorder(
            comparator.timeout, None if comparator.target is comparator.reference else comparator.target
        )
        search = ModuleSearch(self.case, self.scopes, recording.calls, recording.arrays, self.tolerance)
        return search.find_wrong_exports(recorder.fetch, outputs)

    def _find_invalid(self, test: ExporterTest, failure: Failure) -> list[WrongExport]:
        """Return the innermost call that holds the first node which the checker or the runtime complains of."""
        names = [self.user_model.names.restore(node.name) for node in self.case.nodes]
        complaints = (
            validity.make_complaint(failure.text, self.user_model.file.as_written),
            _complaint(self.user_model, failure)[0],
        )
        named = [names.index(name) for complaint in complaints for name in complaint.nodes if name in names]
        if not named or not self.scopes[named[0]].is_noted:
            return []
        module = max(self.scopes[named[0]].modules, key=len)
        return [WrongExport(test.recording.calls.by_module[module][0], named[:1], math.inf, {}, None, None)]

    def _find_without_names(self, test: ExporterTest, failure: Failure) -> list[WrongModule]:
        """Where the file's nodes have led to no module, try noise on the whole model, and then new exports."""
        if self.comparator.metric.is_lossy or self.job.control.should_stop():
            return []
        if self.trial.expected and self.trial.actual and failure.is_mismatch:
            pairs = zip(self.trial.expected.runs[self.sample], self.trial.actual.runs[self.sample])
            worst = max((difference(wanted, got, self.tolerance) for wanted, got in pairs), key=lambda one: one.share)
            if test.is_rounding(0, worst):
                return [test.as_wrong(0, Reason.ROUNDING)]
        exporter = replace(self.exporter, is_open=False)
        export = test.lab.export_call(0, exporter)
        if export.status not in ("wrong", "refused") or test.is_random(0):
            return []
        innermost = itertools.islice(test.find_innermost(0, exporter, export), MOST_EXPLAINED)
        return [
            test.blame(test.as_wrong(call, Reason.OPERATOR, one.relative_error), call, exporter, one)
            for call, one in innermost
        ]

    def _explain(self, test: ExporterTest, found: WrongExport, may_export: bool, is_alone: bool) -> WrongModule:
        """Return a wrong module with the reason that a run has shown."""
        nodes = [self.user_model.names.restore(self.case.nodes[index].name) for index in found.nodes]
        module = test.as_wrong(found.call, self._reason_without_export(test, found), found.relative_error, nodes)
        if module.reason is not Reason.UNKNOWN or not may_export:
            return module
        fixed = replace(self.exporter, is_open=False)
        export = test.lab.export_call(found.call, fixed)
        if export.status in ("wrong", "refused"):
            is_right_at_default = (
                not fixed.is_dynamo and test.lab.export_call(found.call, replace(fixed, opset=None)).status == "right"
            )
            return test.blame(
                module._replace(reason=Reason.OPSET if is_right_at_default else Reason.OPERATOR),
                found.call,
                fixed,
                export,
            )
        if export.status != "right":
            return module
        # A fault may need open sizes, or the exporter's optimizer may need the steps around the module.
        parent = test.recording.calls.all[found.call].parent
        wider = [(found.call, self.exporter)] if self.exporter.is_open else []
        wider += (
            [(parent, fixed)]
            if fixed.is_dynamo and is_alone and parent is not None and not self.comparator.metric.is_lossy
            else []
        )
        for call, exporter in wider:
            if (export := test.lab.export_call(call, exporter)).status in ("wrong", "refused"):
                return test.blame(module._replace(reason=Reason.OPERATOR), call, exporter, export)
        return module._replace(reason=self._reason_if_right_anew(test, found))

    def _reason_without_export(self, test: ExporterTest, found: WrongExport) -> Reason:
        nodes = [self.case.nodes[index] for index in found.nodes]
        in_training = test.repeat(found.call, in_training=True)
        if found.got is not None and any(self._is_near(array, found.got) for array in in_training):
            return Reason.TRAINING
        if test.is_random(found.call):
            return Reason.RANDOM
        if self.truth.stateful and test.keeps_state(found.call):
            return Reason.STATE
        if any(is_random(node) for node in nodes):
            return Reason.TRAINING if any(node.op_type == "Dropout" for node in nodes) else Reason.RANDOM
        if any(self.scopes[index].is_astray for index in found.nodes):
            return Reason.BRANCH
        if found.wanted is not None and found.got is not None and found.nodes:
            if test.is_rounding(found.call, difference(found.wanted, found.got, self.tolerance)):
                return Reason.ROUNDING
            if self._evaluator_agrees(found):
                return Reason.REFERENCE
        return Reason.UNKNOWN

    def _reason_if_right_anew(self, test: ExporterTest, found: WrongExport) -> Reason:
        if found.wanted is not None and found.got is not None and found.wanted.shape == found.got.shape:
            if adds_quantization(PLAIN, self.case) or (
                self.comparator.metric.is_lossy and "16" not in self.truth.caller.about["float_type"]
            ):
                return Reason.CONVERTED
            has_weights = test.recording.calls.all[found.call].has_weights
            return Reason.EXAMPLE if has_weights or self.exporter.is_dynamo else Reason.FROZEN
        has_loaded = self.trial.failure is not None and self.trial.failure.stage == "run"
        return Reason.SIZE if has_loaded else Reason.EXAMPLE

    def _evaluator_agrees(self, found: WrongExport) -> bool:
        assert found.wanted is not None
        subgraph = cut.extract(self.case, [graph.key_of(self.case.nodes[found.nodes[-1]])], found.given)
        outcome = Specification(self.job.pool).evaluate(subgraph, known_to_end=True)
        return bool(outcome and outcome.runs and self._is_near(found.wanted, outcome.runs[0][0]))

    def _is_near(self, wanted: np.ndarray, got: np.ndarray) -> bool:
        return not difference(wanted, got, self.tolerance).kind
