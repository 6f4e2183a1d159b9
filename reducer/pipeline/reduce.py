"""load, triage, cut, judge, rewrite, rebuild, explain, verify, audit, publish."""

from dataclasses import replace

from ..control import Control
from ..errors import NotShareable, SideCannotStart
from ..explain.findings import Conclusion, Findings
from ..options import Options
from ..report.files import PRIVATE_SUFFIXES, REPRO_SUFFIXES, OutputSet
from ..result import Result
from ..runtime.defaults import Plan
from ..runtime.pool import Pool
from ..search.state import Lost
from . import conclude, deliver, dismiss, isolate
from .job import Bench, prepare, set_up

LOST = (
    "the failure showed on your file, but not again on the same graph under neutral names. If it comes and goes, "
    "pass --repeat 20; else it may depend on names, as a TensorRT calibration table or shape profile does"
)


def run(options: Options, plan: Plan, pool: Pool, control: Control) -> Result:
    outputs = OutputSet(options.out)
    outputs.check(REPRO_SUFFIXES, PRIVATE_SUFFIXES, options.files_read)
    job = prepare(options, plan, pool, control, outputs)
    observed = dismiss.read_observed(job)
    healthy: list[Findings] = []
    notes = list(plan.notes)
    for side in [*plan.targets] or (None,):
        try:
            bench = set_up(job, side)
        except SideCannotStart:
            if side not in plan.optional:
                raise
            notes.append(f"{side and side.provider} was not tried: it does not load here, or takes none of the nodes.")
            continue
        outcome = dismiss.without_search(bench) or investigate(bench, notes + dismiss.remarks(bench, observed))
        if isinstance(outcome, Result):
            return outcome
        healthy.append(dismiss.findings(bench, outcome, observed))
    others = [f"Also tried {other.target}: {other.conclusion.text}" for other in healthy[1:]]
    return conclude.nothing_to_reduce(job, replace(healthy[0], notes=[*notes, *others, *healthy[0].notes]))


def investigate(bench: Bench, notes: list[str]) -> Result | Conclusion:
    """Reduce a failure. One that depends on what its process did before needs a new process for every run."""
    bench.job.control.has_work_to_save = True
    progress = isolate.Progress(bench.triaged.case)
    for bench.job.pool.fresh_processes in (False, True):
        try:
            search = isolate.cut_down(bench, progress)
            if isinstance(search, Conclusion):
                bench.job.pool.fresh_processes = False
                return search
            isolate.rewrite(bench, search, progress)
            return deliver.deliver(bench, search, progress, notes)
        except Lost:
            if bench.job.control.should_stop():
                return conclude.not_shareable(bench, progress, "it was stopped before a repro could be verified", notes)
        except NotShareable as reason:
            return conclude.not_shareable(bench, progress, str(reason), notes)
    return conclude.not_shareable(bench, progress, LOST, notes)
