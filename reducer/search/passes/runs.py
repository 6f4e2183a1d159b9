"""Drop feeds from a sequence."""

from collections.abc import Sequence

from ...values import slots
from ..minimize import remove_chunks
from ..state import Search


def drop_runs(search: Search) -> None:
    def keep(runs: Sequence[int]) -> bool:
        return bool(runs) and search.attempt(slots.only_runs(search.best, runs))

    def every_run() -> range:
        return range(len(search.best.feeds))

    if len(every_run()) > 1 and not keep([len(every_run()) - 1]):
        remove_chunks(every_run, lambda chunk: keep([run for run in every_run() if run not in chunk]))
