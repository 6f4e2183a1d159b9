"""Define Job, which holds what all steps of one command share, and Progress, which keeps a search's best case."""

from dataclasses import dataclass, field, replace

from .control import Control
from .model import cut
from .model.case import Case
from .model.cut import Fetch
from .model.names import Names
from .options import Options, TorchModel
from .oracle.comparator import SMALL_NODES, Comparator
from .oracle.failure import Failure
from .oracle.prepare import UserModel
from .oracle.recording import NO_PACKING, Recorder
from .report.files import OutputSet
from .rounding import number_types, step_functions
from .runtime import profiles, side_settings
from .runtime.defaults import Plan
from .runtime.lanes import Lanes
from .runtime.pool import Pool
from .runtime.pytorch import Module
from .runtime.runner import Runner
from .runtime.runners import runner_for
from .runtime.sides import Side
from .search.state import FailingCase, PassLog, data_left
from .standalone.compare import Tolerance

FIXED_ROLE = "fixed model's target"  # a role of its own gives a process that has run nothing else
SESSIONS_FOR_A_RACE = 2  # with more than one session, a failure is treated as one that comes and goes

CHECKPOINT_SECONDS = 3


@dataclass(frozen=True)
class Job:
    """A Job holds the options, sides, workers and output files of one command."""

    options: Options
    plan: Plan
    pool: Pool
    control: Control
    outputs: OutputSet
    lanes: Lanes
    module: Module | None = None  # a PyTorch original, which is loaded once
    log: PassLog = field(default_factory=PassLog)

    @staticmethod
    def of(options: Options, plan: Plan, pool: Pool, control: Control) -> "Job":
        module = Module(options.original, pool) if isinstance(options.original, TorchModel) else None
        return Job(options, plan, pool, control, OutputSet(options.out), Lanes(pool, options.jobs), module)

    def make_comparator(self, user_model: UserModel, target: Side) -> Comparator:
        """Return the comparator of the reference and this target, with the tolerance for the user's model.

        Its sides have only those of the user's settings that suit any model.
        """

        def runner(side: Side, role: str) -> Runner:
            profile = profiles.read(side, user_model.case, user_model.names)
            return replace(runner_for(side_settings.for_any_model(side), role, self.pool), profile=profile)

        options, reference = self.options, self.plan.reference
        comparator = Comparator(
            runner(reference, "reference") if reference else None,
            runner(target, "target"),
            self.recorder(options.timeout),
            Tolerance(atol=options.atol or 0, rtol=options.rtol or 0),
            options.timeout,
            max(options.repeat, SESSIONS_FOR_A_RACE if target.threads > 1 else 1),
            metric=user_model.metric,
            should_stop=self.control.should_stop,
            lanes=self.lanes,
        )
        if options.atol is not None or options.rtol is not None:
            return comparator
        tolerance = number_types.tolerance_by_types(user_model.case, comparator.lowered)
        return replace(comparator, tolerance=tolerance, excuses=step_functions.is_flip)

    def recorder(self, timeout: float | None, also_on: Runner | None = None) -> Recorder:
        """Return a new recorder. `also_on` is a target that has to record too, where nothing else runs the model."""
        sides = [side.with_settings([NO_PACKING]) for side in self.plan.recording]
        runners = [runner_for(side, "reference", self.pool) for side in sides]
        if also_on and also_on.side.engine.records:
            runners.append(also_on.on(also_on.side.unoptimized()))
        return Recorder(runners, self.pool.folder, timeout)


class Progress:
    """A Progress keeps what is worth keeping from a search, however the search ends.

    It shows the best case, and saves it now and then, spending at most a tenth of the time on that.
    """

    def __init__(self, job: Job, start: Case, names: Names, fetch: Fetch) -> None:
        self._control, self._outputs = job.control, job.outputs
        self._names, self._fetch = names, fetch
        self.has_begun = False
        self.is_bug = False  # set once rounding has been ruled out
        self.failure: Failure | None = None  # of the smallest case with the user's values
        self._start = start
        self._best = start
        self._with_own_values = start
        self._stopped = False
        self._saved: Case | None = None
        self._next_save: float = CHECKPOINT_SECONDS

    @property
    def best(self) -> Case:
        return self._best

    @property
    def with_own_values(self) -> Case:
        """This is the smallest case from before any of the user's values was replaced."""
        return self._with_own_values

    @property
    def stopped(self) -> bool:
        """This is true if a search was cut short."""
        return self._stopped

    def should_stop(self) -> bool:
        """Return whether the search has to stop, and remember it if so."""
        if self._control.should_stop():
            self._stopped = True
        return self._stopped

    def begin(self) -> None:
        """Note that the search has begun. From here on there is work that Ctrl-C should not lose."""
        self.has_begun = True
        self._control.wrap_up_on_interrupt()
        self._control.show("cut", self._best.node_count)

    def cutting(self, failing: FailingCase) -> None:
        """Note a new best case that still has the user's values."""
        self._with_own_values, self.failure = failing.case, failing.failure
        self._note("cut", failing)

    def rewriting(self, failing: FailingCase) -> None:
        """Note a new best case from the stage that replaces values and shrinks sizes."""
        self._note("synthesize" if data_left(failing.case) else "shrink", failing)

    def best_with_edges(self) -> Case:
        """Return the best case, with the types and shapes of its inputs and outputs declared."""
        return cut.declare_edges(self._best, self._fetch)

    def _note(self, stage: str, failing: FailingCase) -> None:
        self._best = failing.case
        self._control.show(stage, failing.case.node_count)
        started = self._control.seconds
        if (
            started > self._next_save
            and failing.case is not self._saved
            and failing.confirmed
            and self._is_worth_saving(failing.case)
        ):
            self._outputs.checkpoint(self.best_with_edges(), self._names)
            self._saved = failing.case
            finished = self._control.seconds
            self._next_save = finished + max(CHECKPOINT_SECONDS, 10 * (finished - started))

    def _is_worth_saving(self, case: Case) -> bool:
        """Return whether the case is small enough to save. Nearly the whole model would spare a later run nothing."""
        return len(case.nodes) <= max(len(self._start.nodes) * 0.9, SMALL_NODES)
