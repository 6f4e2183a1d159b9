"""The receipt in short, by topic."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..model import graph
from ..model.case import Case
from ..values import policy
from .rebuild import custom_operators
from .receipt import RUNS, SHAPE, STATISTIC, Item

MANY_NODES = 30


@dataclass(frozen=True)
class Disclosure:
    operators: list[str]
    attributes: list[str]
    sizes: list[str]
    constants: list[str]
    statistics: list[str]
    real_values: int
    custom_operators: list[str]
    nodes: int


def disclose(shared: Case, receipt: Sequence[Item]) -> Disclosure:
    def because(*reasons: str) -> list[Item]:
        return [item for item in receipt if item.reason in reasons]

    operators = Counter(node.op_type for node in graph.all_nodes(shared.model))
    shapes = list(map(_shape, because(SHAPE)))
    return Disclosure(
        operators=[name if count == 1 else f"{name} x{count}" for name, count in operators.items()],
        attributes=_once(map(_assignment, because(policy.SETTING))),
        sizes=_once([*map(_assignment, because(policy.SIZE)), *shapes]),
        constants=_once(text for item in because(policy.PUBLIC) for text in item.texts),
        statistics=[f"{item.where}: {item.what}" for item in because(STATISTIC)],
        real_values=sum(item.values.size for item in because(policy.REAL)),
        custom_operators=custom_operators(shared),
        nodes=shared.node_count,
    )


def _shape(item: Item) -> str:
    return f"{item.values[0]} runs" if item.what == RUNS else f"{item.what}{item.values.tolist()}"


def _assignment(item: Item) -> str:
    listed = ",".join(item.texts)
    return f"{item.what}={listed}" if item.values.size == 1 else f"{item.what}=[{listed}]"


def _once(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))
