"""With --fix and a PyTorch original: export the model anew, in one way after another, until the file is right.

Each file is checked against PyTorch in a new process, on the user's samples, on other values and at other sizes.
"""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..conversion import tolerance
from ..errors import UsageError
from ..explain.conversions import Reason, WrongModule
from ..explain.findings import Fix, Measured, Report
from ..export import lines
from ..export.lines import Way
from ..export.trials import Exporter, Raised
from ..export.truth import TorchTruth
from ..job import FIXED_ROLE, Job
from ..model import generate, inputs
from ..model import load as model_file
from ..model.case import Feed
from ..model.load import ModelFile
from ..options import DYNAMO, TRACE
from ..oracle.prepare import UserModel, input_ports, reference_timeout
from ..report import fixed_file, wording
from ..runtime.runner import Outcome
from ..runtime.sides import Side
from .export_reasons import ExporterTest
from .whole_model import seconds_of_a_run

NEWEST_TRACED_OPSET = 20
# A new export by the same exporter cures these, since it is made in eval mode, from this code and these weights.
CURED_ANEW = (Reason.TRAINING, Reason.EXAMPLE, Reason.OPSET, Reason.CONVERTED, Reason.UNKNOWN)
NEVER_CURED = {
    Reason.RANDOM: "the model draws random numbers, so no export can give its results",
    Reason.STATE: "the model keeps a state between calls, which no export does",
}


@dataclass(frozen=True)
class Suspects:
    """This holds what the diagnosis of an export has learned that helps to cure it."""

    truth: TorchTruth
    exporter: Exporter
    modules: Sequence[WrongModule] = ()
    functions: Sequence[str] = ()  # those that the exporter fails on
    all_functions: Sequence[str] = ()  # those that the model calls
    reads_data: bool = False  # a wrong module hands a tensor's values to Python, so tracing would freeze it again

    def with_modules(self, modules: Sequence[WrongModule], test: ExporterTest | None) -> "Suspects":
        if test is None:
            return self
        calls, names = test.recording.calls, {module.name for module in modules}
        return replace(
            self,
            modules=modules,
            functions=[name for fault in test.faults for name in fault.functions],
            all_functions=sorted(calls.functions_inside(0)),
            reads_data=any(call.reads_data for call in calls.all if call.name in names),
        )

    def ways(self) -> list[Way]:
        """Return the ways to try, the smallest change first."""
        reasons, opset = {module.reason for module in self.modules}, self.exporter.opset
        if Reason.OPSET in reasons:
            opset = None
        dynamo = Exporter(DYNAMO, opset if self.exporter.is_dynamo else None)
        traced = [Exporter(TRACE, opset if (opset or 0) <= NEWEST_TRACED_OPSET else None), Exporter(TRACE)]
        exporters = [dynamo, *traced] if self.exporter.is_dynamo else [traced[0], dynamo, traced[1]]
        # Tracing takes one branch for all inputs, which is right on the example whatever it does to other inputs.
        safe = [one for one in exporters if one.is_dynamo or not self.reads_data]
        ways = [Way(one) for one in safe if one != exporters[0] or reasons <= set(CURED_ANEW)]
        for functions in (self.functions, self.all_functions):
            if names := lines.with_other_terms(functions):
                ways += [Way(one, names) for one in safe]
        frozen = tuple(one.name for one in self.modules if one.reason is not Reason.OPERATOR)
        outermost = tuple(
            name for name in frozen if not any(name.startswith(f"{other}.") or (name and not other) for other in frozen)
        )
        ways += [Way(one, scripted=outermost) for one in traced if outermost]
        return list(dict.fromkeys(ways))


def export_whole(truth: TorchTruth, way: Way, example: Feed, folder: Path) -> Path | Raised:
    """Export the user's whole model into a new file in this folder. Return its path, or the exporter's error."""
    path = folder / f"{uuid.uuid4().hex}.onnx"
    answer = truth.caller.ask({"for": "script", "source": lines.export_lines(truth, way, path)}, example)
    if answer.error:
        return Raised("crash", answer.error)
    return Raised(**answer.fields["raised"]) if answer.fields["raised"] else path


def at_other_sizes(truth: TorchTruth, feed: Feed) -> list[tuple[Feed, Outcome]]:
    """Return feeds like this one at the other sizes that PyTorch takes, each with its outputs."""
    feeds = generate.at_other_sizes(feed, truth.caller.inputs)
    return [(other, Outcome([outputs])) for other in feeds if (outputs := truth.run_afresh(other))]


def with_other_values(truth: TorchTruth, feed: Feed) -> list[tuple[Feed, Outcome]]:
    """Return a feed of the same sizes with its outputs, if PyTorch takes it. A frozen value is wrong there."""
    other = generate.moved(feed, 1)
    return [(other, Outcome([outputs]))] if (outputs := truth.run_afresh(other)) else []


def choose_example(truth: TorchTruth, feeds: Sequence[Feed]) -> Feed:
    """Return the first feed with no open size below two, since the dynamo exporter takes such a size for fixed."""

    def fixed_sizes(feed: Feed) -> int:
        ports = (port for port in truth.caller.inputs.values() if port.name in feed)
        return sum(feed[port.name].shape[axis] < 2 for port in ports for axis in lines.open_axes(port))

    return truth.with_dropped(min(feeds, key=fixed_sizes), 0)


@dataclass(frozen=True)
class NewFile:
    """This holds what a new export has to give."""

    job: Job
    suspects: Suspects
    feeds: Sequence[Feed]
    expected: Outcome
    as_user_model: Callable[[ModelFile], UserModel]  # gives a file the user's samples and their metric
    before: Measured

    def add_to(self, report: Report) -> Report:
        """Write the file of --fix, and return the report with that fix or with a note on why there is none."""
        self.job.control.show("fix")
        found = self._write()
        if isinstance(found, str):
            return replace(report, notes=[*report.notes, f"No fixed model was written: {found}."])
        target = self.job.plan.required_target.own_settings()
        other_side = (
            [] if found.side == target else [f"The new export is not right on {target}. Reduce it to find out why."]
        )
        return replace(report, fix=found, notes=[*report.notes, *other_side])

    def _write(self) -> Fix | str:
        truth, tried = self.suspects.truth, []
        if truth.caller.about["is_archive"]:
            return "a new export needs the module itself, as FILE.py:FUNCTION"
        if why := next((NEVER_CURED[one.reason] for one in self.suspects.modules if one.reason in NEVER_CURED), ""):
            return why
        others = at_other_sizes(truth, self.feeds[0])
        example = choose_example(truth, [self.feeds[0], *(feed for feed, _ in others)])
        for way in self.suspects.ways():
            if self.job.control.should_stop():
                return "it was stopped before a cure was found"
            made = export_whole(truth, way, example, self.job.pool.folder)
            found = f"raises {made.kind}" if isinstance(made, Raised) else self._publish(made, way, example, others)
            if isinstance(found, Fix):
                return found
            if isinstance(made, Raised) and made.lacks:
                found = f"needs {made.lacks}"
            how = " with a scripted module" if way.scripted else " in other terms" if way.in_other_terms else ""
            tried.append(f"{way.exporter.label}{how} {found}")
        return f"no new export was right ({'; '.join(dict.fromkeys(tried))})"

    def _publish(self, made: Path, way: Way, example: Feed, others: Sequence[tuple[Feed, Outcome]]) -> Fix | str:
        """Check a new export, and put it in place if it is right. Otherwise return what is wrong with it."""
        path, plan = self.job.options.fix, self.job.plan
        assert path and plan.reference
        with fixed_file.drafting(path) as draft:
            try:
                file = model_file.load(made)
                fixed_file.write(file.as_written, file.folder, draft)
                file = model_file.load(draft)
                if lacking := self._lacking_port(file):
                    return lacking
                user_model = self.as_user_model(file)
            except UsageError:
                return "gives a file that does not load"
            more = [*others, *with_other_values(self.suspects.truth, self.feeds[0])]
            for on in (plan.required_target, plan.reference):
                if after := self._check(user_model, on, more):
                    files = fixed_file.publish(draft, path)
                    samples = (
                        f"your {wording.count(len(self.feeds), 'sample')}"
                        if self.job.options.inputs
                        else "generated inputs"
                    )
                    sizes = f", and at {wording.count(len(others), 'other size')}" if others else ""
                    source = lines.export_lines(self.suspects.truth, way, path).splitlines()
                    shapes = {self.suspects.truth.caller.variables[name]: array for name, array in example.items()}
                    source.insert(0, f"# model is your module, and the example is {wording.shapes(shapes)}")
                    return Fix(
                        files,
                        on.own_settings(),
                        self.before,
                        after,
                        True,
                        samples + sizes,
                        {},
                        way=way,
                        export_lines=source,
                    )
        return "gives a file that is wrong too"

    def _lacking_port(self, file: ModelFile) -> str:
        """Say which of the names or open sizes of the user's export a new one lacks, if any."""
        truth = self.suspects.truth
        ports = input_ports(file)
        if list(inputs.ports(file.as_written.graph.output)) != [port.name for port in truth.outputs]:
            return "gives other outputs"
        for port in (truth.caller.inputs[name] for name in self.feeds[0]):
            if port.name not in ports and self.before.size:
                return f"drops the input '{port.name}'"
            if port.name in ports and not lines.open_axes(port).keys() <= lines.open_axes(ports[port.name]).keys():
                return f"fixes a size of '{port.name}'"
        return ""

    def _check(self, user_model: UserModel, side: Side, others: Sequence[tuple[Feed, Outcome]]) -> Measured | None:
        """Run a file in a new process. Return its figures if it is right on all samples and on the other feeds."""
        if not side.gives_outputs:
            return None
        file, truth = user_model.file, self.suspects.truth
        comparator = tolerance.for_conversion(
            self.job.make_comparator(user_model, side), tolerance.PLAIN, user_model.case
        )
        comparator = replace(comparator, excuses=None)
        runner, timeout = replace(comparator.target, role=FIXED_ROLE), reference_timeout(comparator.timeout)

        def as_taken(feed: Feed, sample: int) -> Feed:
            return {name: array for name, array in truth.with_dropped(feed, sample).items() if name in file.inputs}

        try:
            feeds = [as_taken(feed, sample) for sample, feed in enumerate(self.feeds)]
            outcome = runner.run(file.as_written_case(feeds), timeout, file.loadable_path)
            trial = comparator.judge(user_model.case, self.expected, outcome)
            if not trial.passed:
                return None
            seconds = seconds_of_a_run(runner, outcome, feeds, timeout)
            for feed, wanted in () if side.replays_graph else others:
                case = replace(file.as_written_case([as_taken(feed, 0)]), state={})
                actual = runner.run(case, timeout, file.loadable_path)
                if not comparator.with_metric(feeds=case.feeds).judge(user_model.case, wanted, actual).passed:
                    return None
        finally:
            self.job.pool.stop_workers(only_role=FIXED_ROLE)
        return Measured(trial.relative_error, seconds, file.size, comparator.measure(user_model.case, trial))
