"""Replace the values and shrink, until the policy lets all that is left be shared."""

import numpy as np

from ...errors import NotShareable
from ...model import graph
from ...model.case import Case
from ...model.names import Names
from ...oracle.oracle import SMALL_NODES
from ...oracle.recording import Recorder
from ...privacy.shapes.experiment import with_sizes_marked
from ...search import table
from ...search.ordering import data_left
from ...search.passes import numbers, synthesize
from ...search.state import Found, Lab, Search
from ...values import policy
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
    found = _marked(found, recorder)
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
    return found._replace(case=with_sizes_marked(found.case, recorder))


def _replace_in_haste(found: Found, lab: Lab, recorder: Recorder) -> Found:
    """The sizes are told apart first, since one of them among the data would spoil replacing it all at once."""
    pruning = Search(found, lab)
    pruning.run_once(_drop_dead_nodes)
    search = Search(_marked(pruning.found, recorder), lab)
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
