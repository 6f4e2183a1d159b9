"""Remove nodes from the main graph, until no single one can go."""

from collections.abc import Sequence

from ...model.case import Case
from ..minimize import remove_chunks
from ..state import Search


def drop_nodes(search: Search) -> None:
    def remove(chunk: Sequence[int]) -> bool:
        case, gone = search.best, set(chunk)
        kept = [index for index in case.order if index not in gone]
        if search.attempt(search.cut(case, kept), upstream=True):
            return True
        if len(chunk) > 1:
            return False
        other_styles = (search.cut(case, kept, flipped=True), search.cut(case, kept, expose_shared=False))
        unfolded = (other for other in other_styles if other and not _folds(other, case))
        return search.attempt_in_turn(unfolded, upstream=True)

    remove_chunks(lambda: search.best.order, remove)


def _folds(candidate: Case, case: Case) -> bool:
    """Whether a node has lost its last varying operand, so that the runtime would not run it at all."""
    return any(name in case.varying and name not in candidate.varying for name in candidate.producers)
