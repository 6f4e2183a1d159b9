"""Feed one side sample after sample, holding none of them."""

from collections.abc import Sequence

from ..model.case import Feed
from ..model.io.load import Original
from ..runtime import profiles
from ..runtime.outcome import Outcome
from ..runtime.runner import Runner


class Stream:
    """One session for all samples. After a failure in a run, the next sample gets a new one."""

    def __init__(self, runner: Runner, model: Original) -> None:
        self.runner, self.model = runner, model
        self._session: Outcome | None = None
        self._built_for: object = None

    def run(self, feeds: Sequence[Feed], timeout: float | None) -> Outcome:
        side = self.runner.side
        needs_these_shapes = side.engine.builds_for_feeds and not profiles.is_given(side) and not self.model.state
        shapes = [[array.shape for array in feed.values()] for feed in feeds] if needs_these_shapes else None
        if self._session is None or shapes != self._built_for:
            self._session = self.runner.open(self.model.as_written_case(feeds), timeout, self.model.loadable_path)
            self._built_for = shapes
        if self._session.fault:
            return self._session
        outcome = self.runner.resume(self._session, feeds, timeout)
        if outcome.fault:
            self._session = None
        return outcome
