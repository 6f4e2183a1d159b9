"""Remove attributes and optional operands."""

import itertools
from collections.abc import Sequence

from onnx import NodeProto, defs

from ...model import graph
from ...model.case import Case
from ...model.schemas import onnx_versions
from ...values import trees
from ..minimize import remove_chunks
from ..state import Search

Part = tuple[str, str | int]  # a node, and an attribute's name or an operand's position
MANY_PARTS = 32
Option = defs.OpSchema.FormalParameterOption


def drop_optional(search: Search) -> None:
    search.attempt(_without(search.best, _all_that_can_go(search)))
    remove_chunks(lambda: _parts(search.best), lambda chunk: search.attempt(_without(search.best, chunk)))
    # Some operands come only together, such as a sine and a cosine table.
    for first, second in itertools.pairwise(_parts(search.best)):
        if _are_neighbouring_operands(first, second) and {first, second} <= set(_parts(search.best)):
            search.attempt(_without(search.best, [first, second]))


def _all_that_can_go(search: Search) -> list[Part]:
    """As far as the reference can tell, so that one session of the target may settle them all."""
    parts = _parts(search.best)
    gone: list[Part] = []
    empty_before = search.lab.empty_outputs(search.best) if 1 < len(parts) <= MANY_PARTS else None
    for part in parts if empty_before is not None else ():
        search.stop_if_asked()
        if search.lab.empty_outputs(_without(search.best, [*gone, part])) == empty_before:
            gone.append(part)
    return gone


def _are_neighbouring_operands(first: Part, second: Part) -> bool:
    (node, position), (other_node, other_position) = first, second
    return node == other_node and isinstance(position, int) and other_position == position + 1


def _parts(case: Case) -> list[Part]:
    parts: list[Part] = []
    for node in graph.all_nodes(case.model):
        if node.op_type != "Constant" and not graph.has_bodies(node) and not trees.is_ensemble(node):
            parts += [(node.name, attribute.name) for attribute in node.attribute]
            for position in range(1, len(node.input)):
                if node.input[position] and _option(node, position) != Option.Single:
                    parts.append((node.name, position))
    return parts


def _option(node: NodeProto, position: int) -> Option:
    """For an operator outside the standard, the reference decides."""
    versions = onnx_versions(node.domain, node.op_type)
    if not versions:
        return Option.Optional
    operands = versions[0].inputs
    return operands[min(position, len(operands) - 1)].option  # the last may stand for any number of them


def _without(case: Case, parts: Sequence[Part]) -> Case:
    model = graph.copy_of(case.model)
    for node in graph.all_nodes(model):
        graph.retain(node.attribute, [(node.name, attribute.name) not in parts for attribute in node.attribute])
        for position in reversed(range(len(node.input))):
            if (node.name, position) in parts:
                node.input[position] = ""
                if _option(node, position) == Option.Variadic:
                    del node.input[position]
                while node.input and not node.input[-1]:
                    del node.input[-1]
    graph.prune(model)
    return case.edited(model)
