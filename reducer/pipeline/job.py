"""What every command sets up first: the model, its feeds, and the means to run it on a pair of sides."""

from dataclasses import dataclass, replace

from ..control import Control
from ..model import graph
from ..model.case import Case, Feed
from ..model.io import load
from ..model.io.load import Original
from ..model.schemas import operator_key
from ..options import Options
from ..oracle import feeds as feeding
from ..oracle import triage
from ..oracle.oracle import Oracle
from ..oracle.recording import Recorder
from ..oracle.triage import Triaged
from ..report.files import OutputSet
from ..rounding.judge import RoundingJudge
from ..runtime import tensorrt
from ..runtime.command_runner import CommandRunner
from ..runtime.defaults import Plan
from ..runtime.pool import Pool
from ..runtime.sides import Side
from ..runtime.worker_runner import LARGE_MODEL_BYTES, SideRunner
from ..standalone.compare import Tolerance


@dataclass(frozen=True)
class Job:
    options: Options
    plan: Plan
    pool: Pool
    control: Control
    outputs: OutputSet
    original: Original
    feeds: list[Feed]  # by the user's names
    generated: list[str]  # the inputs that we made up
    case: Case
    plain: SideRunner  # the reference without optimizations, or else the CPU


@dataclass(frozen=True)
class Bench:
    """A job after triage on one target."""

    job: Job
    as_given: Side | None  # None for the user's command
    triaged: Triaged
    recorder: Recorder
    judge: RoundingJudge

    @property
    def oracle(self) -> Oracle:
        return self.triaged.oracle

    @property
    def target(self) -> SideRunner | None:
        return self.oracle.target if isinstance(self.oracle.target, SideRunner) else None


def prepare(options: Options, plan: Plan, pool: Pool, control: Control, outputs: OutputSet) -> Job:
    control.show("load")
    original = load.load(options.model)
    if not original.loads_from_path or Case(original.neutral, ()).external_bytes > LARGE_MODEL_BYTES:
        pool.stop_workers(
            keep_role="reference"
        )  # the target has started on a file that it cannot, or must not yet, hold
    libraries = [("ops", library) for side in plan.targets for library in side.ops]
    base = tensorrt.for_any_model(plan.reference or Side("cpu").with_settings(libraries))
    plain = SideRunner(replace(base, opt="none"), "reference", pool)
    others = [SideRunner(tensorrt.for_any_model(side), "target", pool) for side in plan.targets[:1]]
    feeds, generated = feeding.choose(original, options, [plain, *others])
    case = original.case(feeds)
    if unknown := {operator_key(node) for node in graph.all_nodes(case.model) if not case.schema(node)}:
        case = replace(case, runtime_schemas=plain.schemas(unknown))
    return Job(options, plan, pool, control, outputs, original, feeds, generated, case, plain)


def make_oracle(job: Job, side: Side | None) -> Oracle:
    options, reference = job.options, job.plan.reference
    tolerance = triage.normal_tolerance(job.case, _rounds_to_half(job, side))
    if options.atol is not None or options.rtol is not None:
        tolerance = Tolerance(0, options.atol or 0, options.rtol or 0)
    checker = SideRunner(tensorrt.for_any_model(reference), "reference", job.pool) if reference else None
    if side is None:
        command = CommandRunner(options.check or "", options.match, job.pool.folder, options.timeout)
        return Oracle(checker, command, tolerance, options.timeout, repeat=options.repeat)
    target = SideRunner(tensorrt.for_any_model(side), "target", job.pool)
    return Oracle(checker, target, tolerance, options.timeout, repeat=options.repeat).aimed_at(target)


def set_up(job: Job, side: Side | None) -> Bench:
    job.control.show("triage", job.case.node_count)
    oracle = make_oracle(job, side)
    as_given = oracle.target.on(side) if side and isinstance(oracle.target, SideRunner) else oracle.target
    triaged = triage.triage(job.original, job.case, job.feeds, oracle, as_given)
    oracle = triaged.oracle
    # Packing weights would only cost a recording time and memory.
    recorders = [job.plain.on(job.plain.side.with_settings([("config.session.disable_prepacking", "1")]))]
    if isinstance(as_given, SideRunner) and isinstance(oracle.target, SideRunner):
        as_given.release()
        recorders += [] if oracle.reference else [oracle.target.on(replace(oracle.target.side, opt="none"))]
    recorder = Recorder(recorders, job.pool.folder, oracle.timeout)
    return Bench(job, side, triaged, recorder, RoundingJudge(oracle, job.plain, recorder, _rounds_to_half(job, side)))


def _rounds_to_half(job: Job, side: Side | None) -> bool:
    return any(one.rounds_to_half for one in (job.plan.reference, side) if one)
