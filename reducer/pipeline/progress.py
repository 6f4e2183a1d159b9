"""What is worth keeping from a search, however it ends."""

from ..model.case import Case
from ..model.edit import cut
from ..model.edit.cut import Fetch
from ..model.names import Names
from ..oracle.failure import Failure
from ..oracle.run import SMALL_NODES
from ..search.ordering import data_left
from ..search.state import Found
from .job import Job

CHECKPOINT_SECONDS = 3


class Progress:
    """Shows the search's best case, and saves it now and then, spending at most a tenth of the time on that."""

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
        """The smallest case from before any value was replaced."""
        return self._with_own_values

    @property
    def stopped(self) -> bool:
        """Whether a search was cut short."""
        return self._stopped

    def should_stop(self) -> bool:
        """A search stops when this says so."""
        if self._control.should_stop():
            self._stopped = True
        return self._stopped

    def begin(self) -> None:
        """From here on there is work that Ctrl-C should not lose."""
        self.has_begun = True
        self._control.wrap_up_on_interrupt()
        self._control.show("cut", self._best.node_count)

    def cutting(self, found: Found) -> None:
        self._with_own_values, self.failure = found.case, found.failure
        self._note("cut", found)

    def rewriting(self, found: Found) -> None:
        self._note("synthesize" if data_left(found.case) else "shrink", found)

    def best_with_edges(self) -> Case:
        return cut.declare_edges(self._best, self._fetch)

    def _note(self, stage: str, found: Found) -> None:
        self._best = found.case
        self._control.show(stage, found.case.node_count)
        started = self._control.seconds
        if (
            started > self._next_save
            and found.case is not self._saved
            and found.confirmed
            and self._is_worth_saving(found.case)
        ):
            self._outputs.checkpoint(self.best_with_edges(), self._names)
            self._saved = found.case
            finished = self._control.seconds
            self._next_save = finished + max(CHECKPOINT_SECONDS, 10 * (finished - started))

    def _is_worth_saving(self, case: Case) -> bool:
        """A copy of nearly the whole model would spare a later run nothing."""
        return len(case.nodes) <= max(len(self._start.nodes) * 0.9, SMALL_NODES)
