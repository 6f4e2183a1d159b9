"""Replace a failing case's values and shrink it, until the policy lets all that is left be shared.

The first functions build the oracle for this search from a comparator, and add rules to it.
"""

from dataclasses import replace

import numpy as np

from ..cure.workarounds import Remedies
from ..errors import NotShareable
from ..job import Job, Progress
from ..model import graph, tensors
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
from ..runtime.runner import Runner
from ..runtime.runners import runner_for
from ..search import table
from ..search.passes import shrink, synthesize
from ..search.state import FailingCase, Oracle, Search, data_left
from ..values import lookups, policy, sizes, slots
from .auditor import users_place

PLACES_NAMED = 6
SLIGHTLY_LARGER = 1.0037
HASTY_SESSIONS = 100  # the most sessions to spend on replacing values after the user has asked to stop


def make_oracle(job: Job, comparator: Comparator) -> Oracle:
    """Return the oracle through which a search asks this comparator."""
    if newest := _newest(comparator, job.pool):
        job.pool.process(newest.role, newest.side)  # it gets ready while the search cuts
    return Oracle(
        comparator.trial,
        comparator.fetch,
        comparator.empty_outputs,
        Specification(job.pool).shapes_clash,
        sessions=lambda: comparator.target.sessions,
        free_lanes=comparator.free_lanes,
        start_test=comparator.start_trial,
        seconds_of_a_test=lambda: job.lanes.seconds_of_a_session,
        keeps_size=not comparator.has_users_tolerance,
        seed=job.options.seed,
        log=job.log,
    )


def ignore_rounding(oracle: Oracle, comparator: Comparator) -> Oracle:
    """Return an oracle for which a difference that is only rounding is no failure.

    Synthetic values could make such a difference, and it would not be the user's failure.
    """

    def test(case: Case) -> Trial:
        trial = oracle.test(case)
        return trial.excuse("rounding") if causes.find_in_nodes(comparator, case, trial) else trial

    return replace(oracle, test=test)


def ignore_ties(oracle: Oracle, start: Case) -> Oracle:
    """Return an oracle for which a failure that needs a quantizer's exact tie is none, unless the user's does too.

    Plain synthetic values often lie exactly between two steps, where engines round in different ways.
    """

    def needs_a_tie(case: Case) -> bool:
        moved = _with_other_steps(case)
        return moved is not None and oracle.test(moved).passed

    def test(case: Case) -> Trial:
        trial = oracle.test(case)
        return trial.excuse("a tie") if trial.mismatch and needs_a_tie(case) else trial

    return oracle if needs_a_tie(start) else replace(oracle, test=test)


def _with_other_steps(case: Case) -> Case | None:
    """Return the case in which each quantizer's scale is slightly larger, or None if it has none."""
    scales = {node.input[1] for node in case.nodes if node.op_type == "QuantizeLinear"}
    if not scales:
        return None
    model = graph.copy_of(case.model)
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name in scales):
        larger = tensors.to_array(tensor, case.folder) * SLIGHTLY_LARGER
        tensor.CopyFrom(tensors.to_tensor(tensor.name, np.asarray(larger), tensor.data_type))
    feeds = [
        {name: np.asarray(one * SLIGHTLY_LARGER, one.dtype) if name in scales else one for name, one in feed.items()}
        for feed in case.feeds
    ]
    return case.edited(model, feeds)


def require_valid(oracle: Oracle, start: Case, comparator: Comparator, pool: Pool) -> Oracle:
    """Return an oracle that refuses candidates which are invalid or too large.

    Synthetic values could break rules that `start` obeys, or need far more memory.
    """
    validity, growth = Validity(start, _newest(comparator, pool)), Growth(start, oracle.fetch)
    repair = lookups.obey_operator_terms if lookups.obey_operator_terms(start) is start else oracle.repair

    def test(case: Case) -> Trial:
        if not growth.is_affordable(case):
            return Trial(Status.UNKNOWN, remark="too large")
        if not validity.holds(case):
            return Trial(Status.UNKNOWN, remark="invalid")
        return oracle.test(case)

    def start_test(case: Case) -> None:
        if growth.is_affordable(case) and validity.holds(case):
            oracle.start_test(case)

    def empty_outputs(case: Case) -> int | None:
        return oracle.empty_outputs(repair(case)) if growth.is_affordable(case) else None

    def shapes_clash(case: Case) -> bool:
        return not growth.is_affordable(case) or not validity.holds(repair(case)) or oracle.shapes_clash(case)

    return replace(
        oracle, test=test, start_test=start_test, repair=repair, empty_outputs=empty_outputs, shapes_clash=shapes_clash
    )


def _newest(comparator: Comparator, pool: Pool) -> Runner | None:
    """Return a runner for the installed release, if the reference is another one."""
    reference = comparator.reference.side if comparator.reference else None
    is_other_release = reference is not None and bool(reference.release or reference.python)
    return runner_for(sides.parse(DEFAULT_REFERENCE), "newest", pool) if is_other_release else None


def require_same_bug(oracle: Oracle, remedies: Remedies, comparator: Comparator) -> Oracle:
    """Return an oracle for which a candidate fails only if the remedies cure it.

    That costs more sessions for each candidate that fails.
    """

    def test(case: Case) -> Trial:
        trial = oracle.test(case)
        return trial.excuse("another bug") if trial.failure and not remedies.cure(comparator, case) else trial

    return replace(oracle, test=test)


def simplify(start: FailingCase, oracle: Oracle, recorder: Recorder, progress: Progress) -> FailingCase:
    """Return the smallest failing case that is found, with as few of the user's values as possible.

    Once the search has been told to stop, only the replacing of values is still tried.
    """
    synthetic: list[FailingCase] = []  # the smallest case so far whose data is all ours

    def on_attempt(failing: FailingCase) -> None:
        progress.rewriting(failing)
        if not data_left(failing.case):
            synthetic[:] = [failing]

    search = Search(start, oracle, progress.should_stop, on_attempt)
    search.run(table.REWRITE)
    failing = search.failing
    if search.stopped and not synthetic:
        failing = _replace_values_after_stop(failing, oracle, recorder)
    if search.stopped and len(failing.case.nodes) <= SMALL_NODES:  # for more nodes it would take too long
        hasty = Search(failing, oracle)
        hasty.run_once(shrink.replace_fed_sizes)
        failing = hasty.failing
    steered = _keep_shapes(failing, oracle, recorder)
    if steered.case.model is not failing.case.model:  # what the real values held up can now shrink
        search = Search(steered, oracle, progress.should_stop, on_attempt)
        search.run(table.REWRITE)
        steered = _mark_sizes(search.failing, recorder)
    failing = steered
    if _has_real_values(failing) and synthetic:
        earlier = _mark_sizes(synthetic[0], recorder)
        if not _has_real_values(earlier):  # a node or two more is a small price
            failing = earlier
    if _has_real_values(failing):
        failing = _mark_sizes(_minimize_real_values(failing, oracle, progress), recorder)
    progress.rewriting(failing)
    return failing


def private_values(small: Case, recorder: Recorder) -> list[np.ndarray]:
    """Return the case's feeds, and all that was computed from the user's values.

    Call this before the rewriting, which records synthetic values as well.
    """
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


def _mark_sizes(failing: FailingCase, recorder: Recorder) -> FailingCase:
    """Return the case with the integers that are used as sizes marked as such."""
    return failing._replace(case=with_sizes_marked(failing.case, SizeProbe(failing.case, recorder)))


def _keep_shapes(failing: FailingCase, oracle: Oracle, recorder: Recorder) -> FailingCase:
    """Mark the sizes, and replace other real values that steer a shape by the plainest that give that shape."""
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


def _replace_values_after_stop(failing: FailingCase, oracle: Oracle, recorder: Recorder) -> FailingCase:
    """Replace as many values as a few sessions allow, after the search was stopped.

    Values that give a shape are handled first, since a random number in their place would break the model.
    """
    pruning = Search(failing, oracle)
    pruning.run_once(_drop_dead_nodes)
    last_session = oracle.sessions() + HASTY_SESSIONS
    search = Search(_keep_shapes(pruning.failing, oracle, recorder), oracle, lambda: oracle.sessions() > last_session)
    search.run_once(synthesize.synthesize if len(search.best.nodes) <= SMALL_NODES else synthesize.synthesize_at_once)
    return search.failing


def _drop_dead_nodes(search: Search) -> None:
    model = graph.copy_of(search.best.model)
    graph.prune(model)
    search.attempt(search.best.edited(model))


def _minimize_real_values(failing: FailingCase, oracle: Oracle, progress: Progress) -> FailingCase:
    """Replace as many of the remaining real values as the failure allows."""
    if progress.stopped:
        search = Search(failing, oracle)
        search.run_once(synthesize.replace_real)
    else:
        search = Search(failing, oracle, progress.should_stop)
        search.run_once(synthesize.keep_fewest_real)
    return search.failing
