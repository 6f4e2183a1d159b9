"""Drop feeds from a sequence, and do without its state."""

from collections.abc import Sequence
from dataclasses import replace

from ...values import slots
from ..minimize import remove_chunks
from ..state import Search


def drop_runs(search: Search) -> None:
    def keep(runs: Sequence[int]) -> bool:
        return bool(runs) and search.attempt(slots.only_runs(search.best, runs))

    def every_run() -> range:
        return range(len(search.best.feeds))

    if search.best.state:
        # Only the number of runs matters to a drift. To try each would take as many sessions as there are runs.
        while keep(every_run()[: len(every_run()) // 2]) or keep(every_run()[len(every_run()) // 2 or 1 :]):
            pass
    elif len(every_run()) > 1 and not keep([len(every_run()) - 1]):
        remove_chunks(every_run, lambda chunk: keep([run for run in every_run() if run not in chunk]))


def drop_state(search: Search) -> None:
    """The feeds hold the reference's states, so without its own the target gets those."""
    case = search.best
    if case.state:
        search.attempt(replace(case, state={}))
