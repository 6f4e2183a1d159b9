"""Connect a search to a run, and replace values and shrink until the policy lets all that is left be shared."""

from dataclasses import replace

import numpy as np

from ..cure.workarounds import Remedies
from ..errors import NotShareable
from ..model import graph
from ..model.case import Case
from ..model.names import Names
from ..oracle.failure import Status, Trial
from ..oracle.growth import Growth
from ..oracle.recording import Recorder
from ..oracle.run import SMALL_NODES, Run
from ..oracle.specification import Specification
from ..oracle.validity import Validity
from ..privacy.shapes.experiment import Experiment, plainest_positions, with_sizes_marked
from ..privacy.shapes.steering import steered_from_ones
from ..rounding import causes
from ..runtime import sides
from ..runtime.choose_runner import runner_for
from ..runtime.pool import Pool
from ..runtime.providers import DEFAULT_REFERENCE
from ..search import table
from ..search.ordering import data_left
from ..search.passes import numbers, shrink, synthesize
from ..search.state import Found, Lab, Search
from ..values import operator_terms, policy, sizes, slots
from .audit import users_place
from .job import Job
from .progress import Progress

PLACES_NAMED = 6
HASTY_SESSIONS = 100  # for replacing values, once the user has asked to stop


def lab_for(job: Job, run: Run) -> Lab:
    return Lab(
        run.trial,
        run.fetch,
        run.empty_outputs,
        Specification(job.pool).shapes_clash,
        sessions=lambda: run.target.sessions,
        keeps_size=not run.user_set_limit,
        seed=job.options.seed,
        log=job.log,
    )


def but_for_rounding(lab: Lab, run: Run) -> Lab:
    """Values of our own could make a difference that is only rounding, and so not the user's failure."""

    def test(case: Case) -> Trial:
        trial = lab.test(case)
        return trial.excused("rounding") if causes.in_nodes(run, case, trial) else trial

    return replace(lab, test=test)


def kept_valid(lab: Lab, start: Case, run: Run, pool: Pool) -> Lab:
    """For candidates with values of our own, which could break rules that `start` obeys, or need far more memory."""
    reference = run.reference.side if run.reference else None
    is_other_release = reference is not None and bool(reference.release or reference.python)
    newest = runner_for(sides.parse(DEFAULT_REFERENCE), "newest", pool) if is_other_release else None
    validity, growth = Validity(start, newest), Growth(start, lab.fetch)
    repair = operator_terms.obeyed if operator_terms.obeyed(start) is start else lab.repair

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


def kept_to_one_bug(lab: Lab, remedies: Remedies, run: Run) -> Lab:
    """A candidate counts only if the remedies cure it, which costs more sessions for each that fails."""

    def test(case: Case) -> Trial:
        trial = lab.test(case)
        return trial.excused("another bug") if trial.failure and not remedies.cure(run, case) else trial

    return replace(lab, test=test)


def rewrite(start: Found, lab: Lab, recorder: Recorder, progress: Progress) -> Found:
    """After a stop, only the replacing is still tried."""
    synthetic: list[Found] = []  # the smallest case so far whose data is all ours

    def on_attempt(found: Found) -> None:
        progress.rewriting(found)
        if not data_left(found.case):
            synthetic[:] = [found]

    search = Search(start, lab, progress.should_stop, on_attempt)
    search.run(table.REWRITE)
    found = search.found
    if search.stopped and not synthetic:
        found = _replace_in_haste(found, lab, recorder)
    if search.stopped and len(found.case.nodes) <= SMALL_NODES:  # for more nodes it would take too long
        hasty = Search(found, lab)
        hasty.run_once(shrink.replace_fed_sizes)
        found = hasty.found
    steered = _with_shapes_kept(found, lab, recorder)
    if steered.case.model is not found.case.model:  # what the real values held up can now shrink
        search = Search(steered, lab, progress.should_stop, on_attempt)
        search.run(table.REWRITE)
        steered = _marked(search.found, recorder)
    found = steered
    if _has_real_values(found) and synthetic:
        earlier = _marked(synthetic[0], recorder)
        if not _has_real_values(earlier):  # a node or two more is a small price
            found = earlier
    if _has_real_values(found):
        found = _marked(_fewest_real(found, lab, progress), recorder)
    progress.rewriting(found)
    return found


def private_values(small: Case, recorder: Recorder) -> list[np.ndarray]:
    """All that was computed from the user's values. Take it before the rewriting, which records our own as well."""
    fed = [array for feed in small.feeds for array in feed.values()]
    return [*fed, *recorder.arrays()]


def refuse_real_values(found: Found, names: Names, stopped: bool, allowed: bool) -> None:
    """Raise NotShareable if the case holds values or sizes of the user's that the policy does not let stay."""
    needed = [
        f"{policy.real_values(slot)} of the values in {users_place(slot, names)}"
        for slot in policy.with_real_values(found.case)
    ]
    needed += [
        f"the size {size.value} of '{names.restore(size.key)}', which follows from your inputs"
        for size in sizes.fed_sizes(found.case)
        if size.place == "dimension"
    ]
    if needed and stopped:
        raise NotShareable("it was stopped before all values were replaced")
    if needed and not allowed:
        raise NotShareable(
            f"the failure needs {' and '.join(needed[:PLACES_NAMED])}; --allow-real-values publishes those"
        )


def _has_real_values(found: Found) -> bool:
    return bool(policy.with_real_values(found.case) or sizes.fed_sizes(found.case))


def _marked(found: Found, recorder: Recorder) -> Found:
    return found._replace(case=with_sizes_marked(found.case, Experiment(found.case, recorder)))


def _with_shapes_kept(found: Found, lab: Lab, recorder: Recorder) -> Found:
    """Sizes are marked as such, and other real values that steer a shape become the plainest that give it."""
    experiment = Experiment(found.case, recorder)
    case = with_sizes_marked(found.case, experiment)
    real = policy.with_real_values(case)
    groups = [*plainest_positions(case, experiment), *steered_from_ones(real, experiment.trace)] if real else []

    def steer(search: Search) -> None:
        for recipes in groups:
            if recipes.keys() & {slot.key for slot in policy.with_real_values(search.best)}:
                search.attempt(slots.with_recipes(search.best, recipes))

    search = Search(found._replace(case=case), lab)
    search.run_once(steer)
    return search.found


def _replace_in_haste(found: Found, lab: Lab, recorder: Recorder) -> Found:
    """What gives a shape is settled first, since one such value among the data would spoil replacing it all at once."""
    pruning = Search(found, lab)
    pruning.run_once(_drop_dead_nodes)
    last_session = lab.sessions() + HASTY_SESSIONS
    search = Search(_with_shapes_kept(pruning.found, lab, recorder), lab, lambda: lab.sessions() > last_session)
    search.run_once(synthesize.synthesize if len(search.best.nodes) <= SMALL_NODES else synthesize.synthesize_at_once)
    return search.found


def _drop_dead_nodes(search: Search) -> None:
    model = graph.copy_of(search.best.model)
    graph.prune(model)
    search.attempt(search.best.edited(model))


def _fewest_real(found: Found, lab: Lab, progress: Progress) -> Found:
    if progress.stopped:
        search = Search(found, lab)
        search.run_once(numbers.replace_real)
    else:
        search = Search(found, lab, progress.should_stop)
        search.run_once(synthesize.keep_fewest_real)
    return search.found
