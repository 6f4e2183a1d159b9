"""Replace the values and shrink, until the policy lets all that is left be shared."""

import numpy as np

from ..errors import NotShareable
from ..model import graph
from ..model.case import Case
from ..model.names import Names
from ..oracle.recording import Recorder
from ..oracle.run import SMALL_NODES
from ..privacy.shapes.experiment import Experiment, with_sizes_marked
from ..privacy.shapes.steering import steered_from_ones
from ..search import table
from ..search.ordering import data_left
from ..search.passes import numbers, synthesize
from ..search.state import Found, Lab, Search
from ..values import policy, slots
from .audit import users_place
from .progress import Progress

PLACES_NAMED = 6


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
    needed = policy.with_real_values(found.case)
    if needed and stopped:
        raise NotShareable("it was stopped before all values were replaced")
    if needed and not allowed:
        places = [f"{policy.real_values(slot)} of the values in {users_place(slot, names)}" for slot in needed]
        raise NotShareable(
            f"the failure needs {' and '.join(places[:PLACES_NAMED])}; --allow-real-values publishes those"
        )


def _has_real_values(found: Found) -> bool:
    return bool(policy.with_real_values(found.case))


def _marked(found: Found, recorder: Recorder) -> Found:
    return found._replace(case=with_sizes_marked(found.case, Experiment(found.case, recorder)))


def _with_shapes_kept(found: Found, lab: Lab, recorder: Recorder) -> Found:
    """Sizes are marked as such, and other real values that steer a shape become the plainest that give it."""
    experiment = Experiment(found.case, recorder)
    case = with_sizes_marked(found.case, experiment)
    real = policy.with_real_values(case)
    groups = steered_from_ones(real, experiment.trace) if real else []

    def steer(search: Search) -> None:
        for recipes in groups:
            search.attempt(slots.with_recipes(search.best, recipes))

    search = Search(found._replace(case=case), lab)
    search.run_once(steer)
    return search.found


def _replace_in_haste(found: Found, lab: Lab, recorder: Recorder) -> Found:
    """What gives a shape is settled first, since one such value among the data would spoil replacing it all at once."""
    pruning = Search(found, lab)
    pruning.run_once(_drop_dead_nodes)
    search = Search(_with_shapes_kept(pruning.found, lab, recorder), lab)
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
