"""Remove outputs, and the nodes that only they need."""

from collections.abc import Collection

from ...model import graph
from ..minimize import remove_chunks
from ..state import Search


def drop_outputs(search: Search) -> None:
    def remove(names: Collection[str]) -> bool:
        case = search.best
        model = graph.copy_of(case.model)
        graph.retain(model.graph.output, [name not in names for name in case.outputs])
        graph.prune(model)
        return search.attempt(case.edited(model, same_values=True), upstream=True)

    if len(search.best.outputs) > 1 and not remove(set(search.best.outputs) - {search.failure.output}):
        remove_chunks(lambda: search.best.outputs, remove)
