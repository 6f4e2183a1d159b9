"""Tell two bugs in one operator apart, by the attributes that spare them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from onnx import NodeProto, helper

from ..model import graph
from ..model.case import Case
from ..model.schemas import onnx_versions
from ..oracle.run import Run
from .twins import other_values, with_attribute

MOST_TRIED = 8


class Sparing(NamedTuple):
    """A value of an attribute with which some failing nodes pass. None stands for leaving the attribute out."""

    operator: str
    attribute: str
    value: str | int | None

    def is_set_in(self, node: NodeProto) -> bool:
        if node.op_type != self.operator:
            return False
        given = graph.attribute(node, self.attribute)
        if given is None and self.value is not None:
            defaults = (schema.attributes.get(self.attribute) for schema in onnx_versions(node.domain, node.op_type))
            given = next((described.default_value for described in defaults if described), None)
        value = helper.get_attribute_value(given) if given is not None and given.type else None
        return (value.decode(errors="replace") if isinstance(value, bytes) else value) == self.value


def what_spares(run: Run, case: Case) -> list[Sparing]:
    """Return the changes of one attribute with which a failing case passes. Those that it sets are tried first."""
    changes = [(node, *change) for node in case.nodes for change in other_values(case, node)]
    changes.sort(key=lambda change: graph.attribute(change[0], change[1]) is None)
    tried = (Sparing(node.op_type, name, value) for node, name, value in itertools.islice(changes, MOST_TRIED))
    return [sparing for sparing in tried if spares(run, case, sparing)]


def spares(run: Run, case: Case, sparing: Sparing) -> bool:
    """Return whether the case passes with this value of the attribute."""
    for index, node in enumerate(case.nodes):
        if node.op_type == sparing.operator:
            case = with_attribute(case, index, sparing.attribute, sparing.value).case
    return run.trial(case).passed


def is_spared_alike(first: Sequence[Sparing], run: Run, second: Case) -> bool:
    """Return whether something that spares a first bug spares this second case too, or nothing spares either."""
    return any(spares(run, second, sparing) for sparing in first) if first else not what_spares(run, second)
