"""Set up a pair of sides, and run the user's own file on them."""

from dataclasses import replace

from ..options import Options
from ..oracle.recording import Recorder
from ..oracle.refusals import Triaged, first_runs
from ..oracle.run import Oracle
from ..oracle.subject import Subject
from ..rounding import number_types, step_functions
from ..rounding.judge import RoundingJudge
from ..runtime import caches, precision, profiles
from ..runtime.choose_runner import runner_for
from ..runtime.defaults import Plan
from ..runtime.pool import Pool
from ..runtime.runner import Runner
from ..runtime.sides import Side
from ..standalone.compare import Tolerance

NO_PACKING = ("config.session.disable_prepacking", "1")  # it would only cost a recording time and memory
SESSIONS_FOR_A_RACE = 2  # with more than one, a failure is treated as one that comes and goes


def triage(subject: Subject, oracle: Oracle, side: Side) -> Triaged:
    triaged = first_runs(subject.original, subject.case, subject.feeds, oracle, side)
    oracle.target.on(side).release()
    return triaged


def oracle_for(subject: Subject, reference: Side | None, target: Side, options: Options, pool: Pool) -> Oracle:
    def runner(side: Side, role: str) -> Runner:
        profile = profiles.read(side, subject.case, subject.names)
        return replace(runner_for(caches.for_any_model(side), role, pool), profile=profile)

    reference_runner = runner(reference, "reference") if reference else None
    target_runner = runner(target, "target")
    oracle = Oracle(
        reference_runner,
        target_runner,
        number_types.normal_tolerance(subject.case, _lowered(reference_runner, target_runner)),
        options.timeout,
        max(options.repeat, SESSIONS_FOR_A_RACE if target.threads > 1 else 1),
        excuses=step_functions.is_flip,
    )
    if options.atol is None and options.rtol is None:
        return oracle
    return replace(oracle, tolerance=Tolerance(atol=options.atol or 0, rtol=options.rtol or 0), excuses=None)


def judge_for(oracle: Oracle, plan: Plan, pool: Pool) -> RoundingJudge:
    recorder = recorder_for(oracle, plan, pool, target_records=oracle.reference is None)
    return RoundingJudge(oracle, recorder, _lowered(oracle.reference, oracle.target))


def recorder_for(oracle: Oracle, plan: Plan, pool: Pool, target_records: bool) -> Recorder:
    """A new recording. The target has to record too where nothing else runs the model."""
    recorders = [runner_for(side.with_settings([NO_PACKING]), "reference", pool) for side in plan.recording]
    target = oracle.target.side
    if target_records and target.engine.records:
        recorders.append(oracle.target.on(target.unoptimized()))
    return Recorder(recorders, pool.folder, oracle.timeout)


def in_fresh_processes(oracle: Oracle) -> Oracle:
    return replace(oracle, target=replace(oracle.target, fresh_process=True))


def _lowered(reference: Runner | None, target: Runner) -> str:
    return precision.coarsest([target.lowered, reference.lowered if reference else ""])
