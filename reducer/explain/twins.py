"""The repro's nearest passing twins: the same case with one change, derived from the operators' schemas."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from onnx import AttributeProto, NodeProto, TensorProto, defs, helper

from ..model import graph, tensors
from ..model.case import Case
from ..model.edit import cut, retype
from ..model.edit.cut import Value
from ..model.schemas import onnx_versions
from ..oracle.failure import Failure, Status, Trial
from ..oracle.run import Run
from ..oracle.specification import Specification
from ..search.passes.shrink import SMALL
from ..values import sizes, slots
from ..values.couplings import couplings
from .findings import Twin

MAX_TWINS = 12
WORDS_TO_TRY = 3


class Variant(NamedTuple):
    change: str  # in words
    case: Case


def twins(case: Case, failure: Failure, run: Run, specification: Specification, sessions: int) -> list[Twin]:
    kinds = (_sizes(case, run, specification), _runs(case), _attributes(case), _operands(case), _types(case))
    found: list[Twin] = []
    for variant in _taking_turns(kinds):
        trial = run.trial(variant.case)
        if trial.status is not Status.UNKNOWN and _ran_on(run.target.side.provider, trial):
            found.append(Twin(variant.change, trial.passed))
        if len(found) >= sessions or len([twin for twin in found if twin.passes]) >= MAX_TWINS:
            break
    if len(case.feeds) == 1 and failure.is_mismatch and _passes_on_second_run(case, run):
        found.append(Twin("on a session's second run", True))
    return found


def _taking_turns(kinds: Iterable[Iterator[Variant]]) -> Iterator[Variant]:
    """So that each kind of change gets some of the sessions."""
    for one_of_each in itertools.zip_longest(*kinds):
        yield from (variant for variant in one_of_each if variant)


def _ran_on(provider: str, trial: Trial) -> bool:
    """A twin that the provider leaves to the CPU says nothing about the provider."""
    return trial.actual is not None and (not trial.actual.providers or provider in trial.actual.providers)


def _passes_on_second_run(case: Case, run: Run) -> bool:
    trial = run.trial(replace(case, feeds=case.feeds * 2))
    if not (trial.failure and trial.expected and trial.actual) or trial.actual.fault:
        return False
    second = run.compare(case.outputs, trial.expected.runs[1:], trial.actual.runs[1:])
    return not any(one.difference.kind for one in second)


def _sizes(case: Case, run: Run, specification: Specification) -> Iterator[Variant]:
    """Where a size had to stay large, one less shows the boundary."""
    everything = list(sizes.sizes(case))
    large = [size for size in everything if size.place == "dimension" and size.value > SMALL]
    first_of_each_value = {size.value: size for size in reversed(large)}
    for pivot in first_of_each_value.values():
        for coupling in couplings(pivot, everything):
            smaller = sizes.resize(case, coupling(pivot.value - 1))
            if run.empty_outputs(smaller) is not None and not specification.shapes_clash(smaller):
                where = f"axis {pivot.position} of {pivot.key}"
                yield Variant(f"with size {pivot.value - 1} in place of {pivot.value} ({where})", smaller)
                break


def _runs(case: Case) -> Iterator[Variant]:
    if len(case.feeds) > 1:
        yield Variant("with the last inputs alone in a new session", slots.only_runs(case, [len(case.feeds) - 1]))


def _attributes(case: Case) -> Iterator[Variant]:
    """Attributes that the repro sets come first: the search has found them to matter."""
    for is_set in (True, False):
        for index, node in enumerate(case.nodes):
            for name, value in other_values(case, node):
                if (graph.attribute(node, name) is not None) == is_set:
                    yield with_attribute(case, index, name, value)


def with_attribute(case: Case, index: int, name: str, value: str | int | None) -> Variant:
    """None takes the attribute away."""
    model = graph.copy_of(case.model)
    node = model.graph.node[index]
    is_only_one = [other.op_type for other in case.nodes].count(node.op_type) == 1
    where = node.op_type if is_only_one else f"{node.op_type} {node.name}"
    graph.retain(node.attribute, [attribute.name != name for attribute in node.attribute])
    if value is None:
        return Variant(f"without {name} on {where}", case.edited(model))
    node.attribute.append(helper.make_attribute(name, value))
    return Variant(f"with {name}={value} on {where}", case.edited(model))


def other_values(case: Case, node: NodeProto) -> Iterator[tuple[str, str | int | None]]:
    opset = case.opsets.get(node.domain, 1)
    schema = next((v for v in onnx_versions(node.domain, node.op_type) if v.since_version <= opset), None)
    if schema is None:
        yield from ((attribute.name, None) for attribute in node.attribute)
        return
    for name, described in sorted(schema.attributes.items()):
        given = graph.attribute(node, name)
        current = given or described.default_value
        if current.type == AttributeProto.STRING:
            words = _alternatives(schema, name, current.s.decode(errors="replace"))
            yield from ((name, word) for word in words[:WORDS_TO_TRY])
        elif current.type == AttributeProto.INT and current.i in (0, 1) and "type" not in name and name != "to":
            yield name, 1 - current.i
        elif given and not described.required:
            yield name, None


def _alternatives(schema: defs.OpSchema, name: str, current: str) -> list[str]:
    """Schemas list an attribute's choices in prose only, quoted or in capitals.

    That prose also quotes the other attributes and operands. The reference refuses only a guess that it reads.
    """
    quoted = re.findall(r"""["'`](\w+)["'`]|\b([A-Z]{3,}(?:_[A-Z]+)*)\b""", schema.attributes[name].description)
    own_default = schema.attributes[name].default_value.s.decode()
    defaults = {other.default_value.s.decode() for other in schema.attributes.values()} - {own_default}
    no_choices = {current, *defaults, *schema.attributes, *(operand.name for operand in schema.inputs)}
    return [word for word in dict.fromkeys(map("".join, quoted)) if word not in no_choices]


def _operands(case: Case) -> Iterator[Variant]:
    """Each input as a constant, and each constant as an input."""
    top_level = {tensor.name for tensor in case.model.graph.initializer} | set(case.feeds[0])
    for slot in slots.slots(case):
        if slot.key not in top_level or not slot.uses:
            continue
        model = graph.copy_of(case.model)
        graph.retain(model.graph.input, [value.name != slot.key for value in model.graph.input])
        graph.retain(model.graph.initializer, [tensor.name != slot.key for tensor in model.graph.initializer])
        if not model.graph.input:
            continue  # the runtime would fold it all
        operand = f"{slot.uses[0].node.op_type}'s {slot.uses[0].operand} ({slot.key})"
        if slot.place != "input":
            in_each_run = Value(slot.element_type, [slot.arrays[0] for _ in case.feeds])
            yield Variant(f"with {operand} as an input", cut.with_operands(case, model, {slot.key: in_each_run}))
        elif (fed := Value(slot.element_type, slot.arrays)).steady:
            constant = cut.with_operands(case, model, {slot.key: fed}, constants=[slot.key])
            yield Variant(f"with {operand} as a constant", constant)


def _types(case: Case) -> Iterator[Variant]:
    used = retype.element_types(case)
    if half := used.intersection(tensors.HALF_TYPES):
        yield Variant("in float32", retype.retype(case, half, TensorProto.FLOAT))
    elif TensorProto.FLOAT in used and TensorProto.DOUBLE not in used:
        yield Variant("in float64", retype.retype(case, [TensorProto.FLOAT], TensorProto.DOUBLE))
    elif TensorProto.DOUBLE in used and TensorProto.FLOAT not in used:
        yield Variant("in float32", retype.retype(case, [TensorProto.DOUBLE], TensorProto.FLOAT))
