"""What the steps of one command work with."""

from dataclasses import dataclass, field, replace

from ..control import Control
from ..options import Options
from ..oracle.recording import NO_PACKING, Recorder
from ..oracle.run import Run
from ..oracle.subject import Subject
from ..report.files import OutputSet
from ..rounding import number_types, step_functions
from ..runtime import caches, profiles
from ..runtime.choose_runner import runner_for
from ..runtime.defaults import Plan
from ..runtime.pool import Pool
from ..runtime.runner import Runner
from ..runtime.sides import Side
from ..search.log import PassLog
from ..standalone.compare import Tolerance

FIXED_ROLE = "fixed model's target"  # a process that has run nothing else
SESSIONS_FOR_A_RACE = 2  # with more than one, a failure is treated as one that comes and goes


@dataclass(frozen=True)
class Job:
    options: Options
    plan: Plan
    pool: Pool
    control: Control
    outputs: OutputSet
    log: PassLog = field(default_factory=PassLog)

    @staticmethod
    def of(options: Options, plan: Plan, pool: Pool, control: Control) -> "Job":
        return Job(options, plan, pool, control, OutputSet(options.out))

    def run_on(self, subject: Subject, target: Side) -> Run:
        """Its sides have only those of the user's settings that suit any model."""

        def runner(side: Side, role: str) -> Runner:
            profile = profiles.read(side, subject.case, subject.names)
            return replace(runner_for(caches.for_any_model(side), role, self.pool), profile=profile)

        options, reference = self.options, self.plan.reference
        run = Run(
            runner(reference, "reference") if reference else None,
            runner(target, "target"),
            self.recorder(options.timeout),
            Tolerance(atol=options.atol or 0, rtol=options.rtol or 0),
            options.timeout,
            max(options.repeat, SESSIONS_FOR_A_RACE if target.threads > 1 else 1),
            metric=subject.metric,
            should_stop=self.control.should_stop,
        )
        if options.atol is not None or options.rtol is not None:
            return run
        normal = number_types.normal_tolerance(subject.case, run.lowered)
        return replace(run, tolerance=normal, excuses=step_functions.is_flip)

    def recorder(self, timeout: float | None, also_on: Runner | None = None) -> Recorder:
        """A new recording. A target has to record too where nothing else runs the model."""
        sides = [side.with_settings([NO_PACKING]) for side in self.plan.recording]
        runners = [runner_for(side, "reference", self.pool) for side in sides]
        if also_on and also_on.side.engine.records:
            runners.append(also_on.on(also_on.side.unoptimized()))
        return Recorder(runners, self.pool.folder, timeout)
