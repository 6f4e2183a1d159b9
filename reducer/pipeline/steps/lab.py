"""Connect a search to the sides."""

from collections.abc import Callable

from ...model.case import Case
from ...model.edit import cut
from ...oracle.specification import Specification
from ...oracle.trial import Trial
from ...rounding.judge import RoundingJudge
from ...search.log import PassLog
from ...search.state import Lab


def lab_for(
    test: Callable[[Case], Trial], judge: RoundingJudge, specification: Specification, seed: int, log: PassLog
) -> Lab:
    oracle, fetch = judge.oracle, judge.recorder.fetch

    def test_declared(case: Case) -> Trial:
        """The user's program may be stricter about declarations than a runtime is."""
        return test(cut.declare_edges(case, fetch))

    return Lab(
        test if oracle.target.side.engine.gives_outputs else test_declared,
        fetch,
        oracle.empty_outputs,
        specification.shapes_clash,
        sessions=lambda: oracle.target.sessions,
        keeps_size=not oracle.user_set_bar,
        seed=seed,
        log=log,
    )
