"""Connect a search to a run, and replace values and shrink until the policy lets all that is left be shared."""

from dataclasses import replace

import numpy as np

from ..cure.workarounds import Remedies
from ..errors import NotShareable
from ..job import Job, Progress
from ..model import graph
from ..model.case import Case
from ..model.names import Names
from ..oracle.comparator import SMALL_NODES, Comparator
from ..oracle.failure import Status, Trial
from ..oracle.recording import Recorder
from ..oracle.validity import Growth, Specification, Validity
from ..privacy.shapes.probe import SizeProbe, plainest_positions, with_sizes_marked
from ..privacy.shapes.steering import steered_from_ones
from ..rounding import causes
from ..runtime import sides
from ..runtime.pool import Pool
from ..runtime.providers import DEFAULT_REFERENCE
from ..runtime.runners import runner_for
from ..search import table
from ..search.passes import shrink, synthesize
from ..search.state import FailingCase, Oracle, Search, data_left
from ..values import lookups, policy, sizes, slots
from .auditor import users_place

PLACES_NAMED = 6
HASTY_SESSIONS = 100  # for replacing values, once the user has asked to stop


def make_oracle(job: Job, comparator: Comparator) -> Oracle:
    return Oracle(
        comparator.trial,
        comparator.fetch,
        comparator.empty_outputs,
        Specification(job.pool).shapes_clash,
        sessions=lambda: comparator.target.sessions,
        keeps_size=not comparator.has_users_tolerance,
        seed=job.options.seed,
        log=job.log,
    )


def ignore_rounding(oracle: Oracle, comparator: Comparator) -> Oracle:
    """Values of our own could make a difference that is only rounding, and so not the user's failure."""

    def test(case: Case) -> Trial:
        trial = oracle.test(case)
        return trial.excused("rounding") if causes.in_nodes(comparator, case, trial) else trial

    return replace(oracle, test=test)


def require_valid(oracle: Oracle, start: Case, comparator: Comparator, pool: Pool) -> Oracle:
    """For candidates with values of our own, which could break rules that `start` obeys, or need far more memory."""
    reference = comparator.reference.side if comparator.reference else None
    is_other_release = reference is not None and bool(reference.release or reference.python)
    newest = runner_for(sides.parse(DEFAULT_REFERENCE), "newest", pool) if is_other_release else None
    validity, growth = Validity(start, newest), Growth(start, oracle.fetch)
    repair = lookups.obey_operator_terms if lookups.obey_operator_terms(start) is start else oracle.repair

    def test(case: Case) -> Trial:
        if not growth.is_affordable(case):
            return Trial(Status.UNKNOWN, remark="too large")
        if not validity.holds(case):
            return Trial(Status.UNKNOWN, remark="invalid")
        return oracle.test(case)

    def empty_outputs(case: Case) -> int | None:
        return oracle.empty_outputs(repair(case)) if growth.is_affordable(case) else None

    def shapes_clash(case: Case) -> bool:
        return not growth.is_affordable(case) or not validity.holds(repair(case)) or oracle.shapes_clash(case)

    return replace(oracle, test=test, repair=repair, empty_outputs=empty_outputs, shapes_clash=shapes_clash)


def require_same_bug(oracle: Oracle, remedies: Remedies, comparator: Comparator) -> Oracle:
    """A candidate counts only if the remedies cure it, which costs more sessions for each that fails."""

    def test(case: Case) -> Trial:
        trial = oracle.test(case)
        return trial.excused("another bug") if trial.failure and not remedies.cure(comparator, case) else trial

    return replace(oracle, test=test)


def simplify(start: FailingCase, oracle: Oracle, recorder: Recorder, progress: Progress) -> FailingCase:
    """After a stop, only the replacing is still tried."""
    synthetic: list[FailingCase] = []  # the smallest case so far whose data is all ours

    def on_attempt(failing: FailingCase) -> None:
        progress.rewriting(failing)
        if not data_left(failing.case):
            synthetic[:] = [failing]

    search = Search(start, oracle, progress.should_stop, on_attempt)
    search.run(table.REWRITE)
    failing = search.failing
    if search.stopped and not synthetic:
        failing = _replace_in_haste(failing, oracle, recorder)
    if search.stopped and len(failing.case.nodes) <= SMALL_NODES:  # for more nodes it would take too long
        hasty = Search(failing, oracle)
        hasty.run_once(shrink.replace_fed_sizes)
        failing = hasty.failing
    steered = _with_shapes_kept(failing, oracle, recorder)
    if steered.case.model is not failing.case.model:  # what the real values held up can now shrink
        search = Search(steered, oracle, progress.should_stop, on_attempt)
        search.run(table.REWRITE)
        steered = _marked(search.failing, recorder)
    failing = steered
    if _has_real_values(failing) and synthetic:
        earlier = _marked(synthetic[0], recorder)
        if not _has_real_values(earlier):  # a node or two more is a small price
            failing = earlier
    if _has_real_values(failing):
        failing = _marked(_fewest_real(failing, oracle, progress), recorder)
    progress.rewriting(failing)
    return failing


def private_values(small: Case, recorder: Recorder) -> list[np.ndarray]:
    """All that was computed from the user's values. Take it before the rewriting, which records our own as well."""
    fed = [array for feed in small.feeds for array in feed.values()]
    return [*fed, *recorder.arrays()]


def refuse_real_values(failing: FailingCase, names: Names, stopped: bool, allowed: bool) -> None:
    """Raise NotShareable if the case holds values or sizes of the user's that the policy does not let stay."""
    needed = [
        f"{policy.real_values(slot)} of the values in {users_place(slot, names)}"
        for slot in policy.with_real_values(failing.case)
    ]
    needed += [
        f"the size {size.value} of '{names.restore(size.key)}', which follows from your inputs"
        for size in sizes.fed_sizes(failing.case)
        if size.place == "dimension"
    ]
    if needed and stopped:
        raise NotShareable("it was stopped before all values were replaced")
    if needed and not allowed:
        raise NotShareable(
            f"the failure needs {' and '.join(needed[:PLACES_NAMED])}; --allow-real-values publishes those"
        )


def _has_real_values(failing: FailingCase) -> bool:
    return bool(policy.with_real_values(failing.case) or sizes.fed_sizes(failing.case))


def _marked(failing: FailingCase, recorder: Recorder) -> FailingCase:
    return failing._replace(case=with_sizes_marked(failing.case, SizeProbe(failing.case, recorder)))


def _with_shapes_kept(failing: FailingCase, oracle: Oracle, recorder: Recorder) -> FailingCase:
    """Sizes are marked as such, and other real values that steer a shape become the plainest that give it."""
    experiment = SizeProbe(failing.case, recorder)
    case = with_sizes_marked(failing.case, experiment)
    real = policy.with_real_values(case)
    groups = [*plainest_positions(case, experiment), *steered_from_ones(real, experiment.trace)] if real else []

    def steer(search: Search) -> None:
        for recipes in groups:
            if recipes.keys() & {slot.key for slot in policy.with_real_values(search.best)}:
                search.attempt(slots.with_recipes(search.best, recipes))

    search = Search(failing._replace(case=case), oracle)
    search.run_once(steer)
    return search.failing


def _replace_in_haste(failing: FailingCase, oracle: Oracle, recorder: Recorder) -> FailingCase:
    """What gives a shape is settled first, since one such value among the data would spoil replacing it all at once."""
    pruning = Search(failing, oracle)
    pruning.run_once(_drop_dead_nodes)
    last_session = oracle.sessions() + HASTY_SESSIONS
    search = Search(
        _with_shapes_kept(pruning.failing, oracle, recorder), oracle, lambda: oracle.sessions() > last_session
    )
    search.run_once(synthesize.synthesize if len(search.best.nodes) <= SMALL_NODES else synthesize.synthesize_at_once)
    return search.failing


def _drop_dead_nodes(search: Search) -> None:
    model = graph.copy_of(search.best.model)
    graph.prune(model)
    search.attempt(search.best.edited(model))


def _fewest_real(failing: FailingCase, oracle: Oracle, progress: Progress) -> FailingCase:
    if progress.stopped:
        search = Search(failing, oracle)
        search.run_once(synthesize.replace_real)
    else:
        search = Search(failing, oracle, progress.should_stop)
        search.run_once(synthesize.keep_fewest_real)
    return search.failing
