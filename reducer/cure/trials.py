"""Try cures on the user's whole model, within a budget of sessions."""

from collections.abc import Callable
from functools import cached_property

from ..errors import SideCannotStart
from ..model import tensors
from ..model.case import Case
from ..model.edit.cut import PINNED
from ..oracle.trial import Status, Trial
from ..rounding import step_functions
from ..rounding.judge import RoundingJudge
from ..rounding.number_types import largest_share
from ..runtime.outcome import Outcome
from .change import Cure

SESSIONS = 96


class CureTrials:
    def __init__(
        self, case: Case, expected: Outcome | None, judge: RoundingJudge, should_stop: Callable[[], bool]
    ) -> None:
        self.case = case
        self.expected = expected
        self.judge = judge
        self._should_stop = should_stop
        self._known: dict[str, bool] = {}
        self._errors_left: list[tuple[Cure, float]] = []  # of those that passed, in the order of their runs

    def works(self, cure: Cure) -> bool:
        """Only a run that passed counts. Past the budget nothing does, so a search keeps the last set that ran."""
        key = repr(cure)
        if key not in self._known:
            self._known[key] = len(self._known) < SESSIONS and not self._should_stop() and self._works(cure)
        return self._known[key]

    def surer_than(self, cure: Cure) -> Cure | None:
        """The last other cure that left at most half as large an error.

        The fewest nodes are those that only just pass, so on a GPU the next run may be beyond the limit.
        """
        left = next((share for passed, share in self._errors_left if passed == cure), 0)
        surer = [passed for passed, share in self._errors_left if passed != cure and share <= left / 2]
        return surer[-1] if surer else None

    @cached_property
    def half_types(self) -> dict[str, int]:
        """The element type of each value in the main graph that is held in 16 bits."""
        main = self.case.model.graph
        types = self.judge.recorder.types(self.case)
        types |= {value.name: value.type.tensor_type.elem_type for value in main.input}
        types |= {tensor.name: tensor.data_type for tensor in main.initializer}
        return {name: found for name, found in types.items() if found in tensors.HALF_TYPES}

    @cached_property
    def steadied(self) -> Case | None:
        """The model with its random and step functions pinned, if it has any and then still fails.

        Such a model differs by rounding even when it is cured, so only this form of it can show a cure.
        """
        if self.judge.oracle.user_set_bar:
            return None
        case = step_functions.steadied(self.case, self.judge.recorder.fetch)
        return case if case is not self.case and self.judge.test(case).failure else None

    def _works(self, cure: Cure) -> bool:
        trial = self._trial(cure, self.case, self.expected)
        if trial.failure and trial.failure.is_mismatch and self.steadied:
            return self._trial(cure, self.steadied, self._expected_if_steadied).passed
        if trial.passed and self.expected and trial.actual:
            self._errors_left.append((cure, largest_share(self.expected.runs, trial.actual.runs)))
        return trial.passed

    @cached_property
    def _expected_if_steadied(self) -> Outcome | None:
        oracle = self.judge.oracle
        return oracle.reference.run(self.steadied, oracle.timeout) if oracle.reference and self.steadied else None

    def _trial(self, cure: Cure, case: Case, expected: Outcome | None) -> Trial:
        half_types = dict(self.half_types) if cure.in_float32 else {}
        half_types |= {name + PINNED: found for name, found in half_types.items()}
        try:
            model, change = cure.applied_to(case.model, case.folder, half_types)
        except RuntimeError:  # ONNX cannot expand an operator here
            return Trial(Status.UNKNOWN)
        oracle = self.judge.oracle
        try:
            return oracle.aimed_at(change.applied_to(oracle.target.side)).against(case.edited(model), expected)
        except SideCannotStart:  # this release lacks an option
            return Trial(Status.UNKNOWN)
