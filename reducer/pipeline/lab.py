"""Connect a search to the sides."""

from collections.abc import Callable
from dataclasses import replace

from ..cure.remedies import Remedies
from ..model.case import Case
from ..model.edit import cut
from ..oracle.growth import Growth
from ..oracle.run import Oracle
from ..oracle.specification import Specification
from ..oracle.trial import Status, Trial
from ..oracle.validity import Validity
from ..rounding.judge import RoundingJudge
from ..runtime import sides
from ..runtime.choose_runner import runner_for
from ..runtime.pool import Pool
from ..runtime.providers import DEFAULT_REFERENCE
from ..search.log import PassLog
from ..search.state import Lab
from ..values import operator_terms


def lab_for(
    test: Callable[[Case], Trial], judge: RoundingJudge, specification: Specification, seed: int, log: PassLog
) -> Lab:
    oracle, fetch = judge.oracle, judge.recorder.fetch

    def test_declared(case: Case) -> Trial:
        """The user's program may be stricter about declarations than a runtime is."""
        return test(cut.declare_edges(case, fetch))

    return Lab(
        test if oracle.target.side.engine.has_sessions else test_declared,
        fetch,
        oracle.empty_outputs,
        specification.shapes_clash,
        sessions=lambda: oracle.target.sessions,
        keeps_size=not oracle.user_set_bar,
        seed=seed,
        log=log,
    )


def kept_valid(lab: Lab, start: Case, oracle: Oracle, pool: Pool) -> Lab:
    """For candidates with values of our own, which could break rules that `start` obeys, or need far more memory."""
    reference = oracle.reference.side if oracle.reference else None
    is_other_release = reference is not None and bool(reference.release or reference.python)
    newest = runner_for(sides.parse(DEFAULT_REFERENCE), "newest", pool) if is_other_release else None
    validity = Validity(start, newest)
    repair = operator_terms.obeyed if operator_terms.obeyed(start) is start else lab.repair

    growth = Growth(start, lab.fetch)

    def test(case: Case) -> Trial:
        if not growth.is_affordable(case):
            return Trial(Status.UNKNOWN, remark="too large")
        if not validity.holds(case):
            return Trial(Status.UNKNOWN, remark="invalid")
        return lab.test(case)

    def empty_outputs(case: Case) -> int | None:
        return lab.empty_outputs(repair(case)) if growth.is_affordable(case) else None

    def shapes_clash(case: Case) -> bool:
        return not growth.is_affordable(case) or not validity.holds(repair(case)) or lab.shapes_clash(case)

    return replace(lab, test=test, repair=repair, empty_outputs=empty_outputs, shapes_clash=shapes_clash)


def kept_to_one_bug(lab: Lab, remedies: Remedies, oracle: Oracle) -> Lab:
    """A candidate counts only if the remedies cure it, which costs one more session for each that fails."""

    def test(case: Case) -> Trial:
        trial = lab.test(case)
        return trial.excused("another bug") if trial.failure and not remedies.cure(case, oracle) else trial

    return replace(lab, test=test)
