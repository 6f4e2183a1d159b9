"""Work with a PyTorch module for which there is no usable ONNX file.

If it is the MODEL, it is exported, or else the modules and functions that raise alone are found.
"""

import itertools
import math
import shutil
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from ..errors import UsageError
from ..explain.conclusions import ExportRaises
from ..explain.conversions import Conversion, Reason, WrongModule
from ..explain.findings import Finding, Measured, Report
from ..export.calls import Recording, scopes_of
from ..export.lines import Way, open_axes
from ..export.trials import Exporter, Lab, NewExport, Raised
from ..export.truth import Caller, TorchTruth, find_truth
from ..job import Job
from ..model import edits, generate, inputs, tensors
from ..model import load as model_file
from ..model.case import Feed
from ..model.inputs import NamedSample, Port
from ..model.load import ModelFile
from ..oracle.prepare import UserModel, make_user_model
from ..runtime.runners import runner_for
from ..standalone.compare import Tolerance
from ..thresholds import FLOAT32_TOLERANCE
from .export import exporter_of
from .export_fix import NewFile, Suspects, at_other_sizes, choose_example, export_whole
from .export_reasons import ExporterTest

MOST_NAMED = 8
OPEN_SIZE = 2  # for a generated input


@dataclass(frozen=True)
class OwnExport:
    """An own export holds the user's module and samples, and the exporter that they have asked for."""

    job: Job
    truth: TorchTruth
    feeds: list[Feed]
    exporter: Exporter

    @staticmethod
    def of(job: Job) -> "OwnExport":
        assert job.module and job.options.exporter
        parameters = Caller(job.module, {}).about["parameters"]
        first = next((one["name"] for one in parameters if "VAR_" not in one["kind"]), "input")
        feeds, ports = _read_inputs(job, first)
        caller = Caller(job.module, ports)
        called = next(caller.try_wirings(feeds[0]))
        if not called.arrays:
            raise UsageError(f"{called.wiring.code()} gives no tensors, so there is nothing to export")
        has_names = all(called.keys) and len({*called.keys, *ports}) == len(called.keys) + len(ports)
        names = called.keys if has_names else [f"output_{at}" for at in range(len(called.keys))]
        truth = TorchTruth(caller, called, [Port(name, 0, None) for name in names], range(len(names)))
        is_open = any(map(open_axes, ports.values()))
        return OwnExport(job, truth, feeds, Exporter(job.options.exporter, job.options.opset, is_open))

    def export(self) -> Job | Report:
        """Export the module. Return the job that goes on with that file, or the report on why there is none."""
        job, truth = self.job, self.truth
        job.control.show("export")
        example = choose_example(truth, [self.feeds[0], *(feed for feed, _ in at_other_sizes(truth, self.feeds[0]))])
        made = export_whole(truth, Way(self.exporter), example, job.pool.folder)
        if not isinstance(made, Raised):
            shutil.move(made, job.options.model)  # its weights' file stays beside it
            return replace(job, options=replace(job.options, inputs=self.feeds, shapes=()))
        if made.lacks:
            raise UsageError(
                f"{self.exporter.label} needs {made.lacks}; pip install {made.lacks}, or choose another --exporter"
            )
        return self._report(made, example)

    def _report(self, raised: Raised, example: Feed) -> Report:
        job, reference = self.job, self.job.plan.reference
        assert job.module and reference
        job.control.show("modules")
        job.control.wrap_up_on_interrupt()
        recording = Recording.of(self.truth, example)
        lab = Lab(job.module, runner_for(reference, "reference", job.pool), Tolerance(FLOAT32_TOLERANCE))
        test, modules = ExporterTest(job, lab, recording) if recording else None, []
        if test:
            innermost = test.find_innermost(0, self.exporter, NewExport("raises", raised))
            for call, export in itertools.islice(innermost, MOST_NAMED):
                modules.append(test.blame(test.as_wrong(call, Reason.RAISES), call, self.exporter, export))
        findings = test.findings() if test else []
        if not findings:
            findings.append(Finding(ExportRaises(self.exporter.label, f"{raised.kind}: {raised.text}"), error=math.inf))
        notes = [
            *job.module.notes,
            *([f"The error arises at {raised.line}."] if raised.line else []),
            *(test.notes if test else ()),
        ]
        measured = Conversion(None, None, "export", modules=modules)
        report = Report(
            findings, None, self.exporter.label, 0, notes, conversion=measured, given_flags=job.options.given_flags
        )
        return self.add_fix(report, Suspects(self.truth, self.exporter).with_modules(modules, test))

    def add_fix(self, report: Report, suspects: Suspects) -> Report:
        """With --fix, write a new export, and return the report with it."""
        job = self.job
        if not job.options.fix:
            return report
        new = NewFile(
            job, suspects, self.feeds, self.truth.run(self.feeds), self._with_samples, Measured(None, None, 0)
        )
        return new.add_to(report)

    def _with_samples(self, file: ModelFile) -> UserModel:
        taken = ({name: array for name, array in feed.items() if name in file.inputs} for feed in self.feeds)
        options = replace(self.job.options, shapes=())
        return make_user_model(file, [NamedSample("", feed) for feed in taken], options, self.job.plan, self.job.pool)


def report_without_graph(job: Job, report: Report) -> Report:
    """Add the module of the invalid node, and a new export, to the report on an export whose nodes make no graph."""
    assert job.module
    model, [finding] = model_file.parse(job.options.model), report.findings
    main, outputs = model.graph, list(inputs.ports(model.graph.output).values())
    ports = {
        name: port
        for name, port in inputs.ports(main.input, {one.name for one in main.initializer}).items()
        if port.required
    }
    guesses = generate.guesses(list(ports.values()), generate.parse_shapes(job.options.shapes, ports), job.options.seed)
    feeds: list[Feed] = [*inputs.read_samples(job.options.inputs, ports)] or [next(guesses)]
    truth = find_truth(Caller(job.module, ports), outputs, feeds[0], lambda: ())
    recording, modules = Recording.of(truth, feeds[0]), []
    named = [at for at, node in enumerate(main.node) if node.name in finding.node_names]
    if recording and named:
        name = max(scopes_of(main.node, recording.calls)[named[0]].modules, key=len)
        kind = recording.calls.all[recording.calls.by_module[name][0]].kind
        modules.append(WrongModule(name, kind, math.inf, [main.node[named[0]].name], Reason.UNKNOWN, ()))
    made = Counter(name for node in main.node for name in node.output)
    notes = [
        f"The exporter has also given the name '{port.name}' to another value. Choose another in output_names."
        for port in outputs
        if made[port.name] > 1
    ]
    report = replace(report, conversion=Conversion(None, None, "export", modules=modules), notes=[*truth.notes, *notes])
    own = OwnExport(job, truth, feeds, exporter_of(model))
    return own.add_fix(report, Suspects(truth, own.exporter))


def _read_inputs(job: Job, first_parameter: str) -> tuple[list[Feed], dict[str, Port]]:
    """Return the user's samples, and a port for each input. A size is open if --shape says so, or if samples differ."""
    options = job.options
    samples = inputs.read_samples(options.inputs, inputs.undeclared_ports(options.inputs, first_parameter))
    shapes = {
        name.strip() or first_parameter: inputs.parse_shape(text)
        for name, _, text in (spec.rpartition("=") for spec in options.shapes)
    }
    if not samples and not shapes:
        raise UsageError(f"{options.original} needs an example to be exported; give --inputs, or --shape for float32")
    random, feeds = np.random.default_rng(options.seed), samples or [{}]
    for name in (name for name in shapes if name not in feeds[0]):
        sizes = [OPEN_SIZE if size < 0 else size for size in shapes[name]]
        edits.refuse_if_huge(name, TensorProto.FLOAT, sizes)
        drawn = random.normal(size=sizes).astype(np.float32)
        feeds = [{**feed, name: drawn} for feed in feeds]
    ports = {}
    for name, array in feeds[0].items():
        if array.dtype.kind not in "biuf":
            raise UsageError(f"the input '{name}' holds {array.dtype}, which is no tensor's type; give plain numbers")
        dims = tensors.common_dims([feed[name] for feed in feeds])
        stated = shapes.get(name, array.shape)
        if (
            dims is None
            or len(stated) != len(dims)
            or any(size not in (-1, own) for size, own in zip(stated, array.shape))
        ):
            raise UsageError(
                f"the samples and --shape disagree on the shape of '{name}', which is {list(array.shape)} at first"
            )
        ports[name] = Port(name, 0, [None if size < 0 else dim for size, dim in zip(stated, dims)])
    return list(feeds), ports
