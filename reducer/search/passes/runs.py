"""Drop feeds from a sequence."""

from collections.abc import Sequence

from ..chunks import remove_chunks
from ..state import Search


def drop_runs(search: Search) -> None:
    def keep(runs: Sequence[int]) -> bool:
        case = search.best
        return bool(runs) and search.attempt(case.edited(case.model, [case.feeds[run] for run in runs]))

    def every_run() -> range:
        return range(len(search.best.feeds))

    if len(every_run()) > 1 and not keep(every_run()[-1:]):
        remove_chunks(every_run, lambda chunk: keep([run for run in every_run() if run not in chunk]))
