"""The repro's nearest passing twins: the same case with one change, derived from the operators' schemas."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

from onnx import AttributeProto, NodeProto, TensorProto, helper

from ..model import graph, tensors
from ..model.case import Case
from ..model.edit import cut, retype
from ..model.edit.cut import Value
from ..model.schemas import onnx_versions
from ..oracle import specification
from ..oracle.failure import Failure
from ..oracle.oracle import Oracle
from ..search.passes.shrink import SMALL
from ..values import sizes, slots
from ..values.couplings import couplings
from .findings import Twin

MAX_TWINS = 12
Variant = tuple[str, Case]


def twins(case: Case, failure: Failure, oracle: Oracle, sessions: int) -> list[Twin]:
    """Kinds of change take turns, so that each gets some of the `sessions`."""
    kinds = (_sizes(case, oracle), _runs(case), _attributes(case), _operands(case), _types(case))
    found: list[Twin] = []
    for change, variant in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*kinds))):
        trial = oracle.observe(variant)
        ran_there = trial.actual and (
            not trial.actual.placement or any(p == oracle.target.provider for _, p in trial.actual.placement)
        )
        if ran_there and (trial.passed or trial.failure):
            found.append(Twin(change, trial.passed))
        if len(found) >= sessions or sum(twin.passes for twin in found) >= MAX_TWINS:
            break
    if len(case.feeds) == 1 and failure.is_mismatch:
        trial = oracle.observe(replace(case, feeds=case.feeds * 2))
        if trial.failure and trial.expected and trial.actual and not trial.actual.fault:
            later = oracle.compare(case.outputs, trial.expected.runs[1:], trial.actual.runs[1:])
            found += [Twin("on a session's second run", True)] * (not any(one.difference.kind for one in later))
    return found


def _sizes(case: Case, oracle: Oracle) -> Iterator[Variant]:
    """Where a size had to stay large, one less shows the boundary."""
    everything = list(sizes.sizes(case))
    for pivot in {s.value: s for s in reversed(everything) if s.place == "dimension" and s.value > SMALL}.values():
        smaller = (sizes.resize(case, coupling(pivot.value - 1)) for coupling in couplings(pivot, everything))
        for variant in itertools.islice(
            (c for c in smaller if oracle.empty_outputs(c) is not None and not specification.shapes_clash(c)), 1
        ):
            yield (
                f"with size {pivot.value - 1} in place of {pivot.value} (axis {pivot.position} of {pivot.key})",
                variant,
            )


def _runs(case: Case) -> Iterator[Variant]:
    if len(case.feeds) > 1:
        yield "with the last inputs alone in a new session", replace(case, feeds=case.feeds[-1:])


def _attributes(case: Case) -> Iterator[Variant]:
    """Attributes that the repro sets come first: the search has found them to matter."""
    choices = [(node, *choice) for node in case.nodes for choice in _other_values(case, node)]
    for node, name, value in sorted(choices, key=lambda choice: graph.attribute(choice[0], choice[1]) is None):
        model = graph.copy_of(case.model)
        changed = next(other for other in model.graph.node if other.name == node.name)
        where = node.op_type + f" {node.name}" * (sum(other.op_type == node.op_type for other in case.nodes) > 1)
        graph.retain(changed.attribute, [attribute.name != name for attribute in changed.attribute])
        changed.attribute.extend([] if value is None else [helper.make_attribute(name, value)])
        yield (
            f"without {name} on {where}" if value is None else f"with {name}={value} on {where}",
            case.edited(model),
        )


def _other_values(case: Case, node: NodeProto) -> Iterator[tuple[str, str | int | None]]:
    opset = case.opsets.get(node.domain, 1)
    schema = next((v for v in onnx_versions(node.domain, node.op_type) if v.since_version <= opset), None)
    for name, described in sorted(schema.attributes.items()) if schema else ():
        given = graph.attribute(node, name)
        current = given or described.default_value
        if current.type == AttributeProto.STRING:
            words = _alternatives(described.description, current.s.decode(errors="replace"))
            yield from ((name, word) for word in words[:3])
        elif current.type == AttributeProto.INT and current.i in (0, 1) and "type" not in name and name != "to":
            yield name, 1 - current.i
        elif given and not described.required:
            yield name, None
    if schema is None:
        yield from ((attribute.name, None) for attribute in node.attribute)


def _alternatives(description: str, current: str) -> list[str]:
    """Schemas list an attribute's choices in prose only, quoted or in capitals. The reference refuses wrong guesses."""
    quoted = re.findall(r"""["'`](\w+)["'`]|\b([A-Z]{3,}(?:_[A-Z]+)*)\b""", description)
    return [word for word in dict.fromkeys(map("".join, quoted)) if word != current]


def _operands(case: Case) -> Iterator[Variant]:
    top_level = {tensor.name for tensor in case.model.graph.initializer} | set(case.feeds[0])
    for slot in (slot for slot in slots.slots(case) if slot.key in top_level and slot.uses):
        model, fed = graph.copy_of(case.model), slot.place == "input"
        graph.retain(model.graph.input, [value.name != slot.key for value in model.graph.input])
        graph.retain(model.graph.initializer, [tensor.name != slot.key for tensor in model.graph.initializer])
        value = Value(slot.element_type, slot.arrays if fed else list(slot.arrays) * len(case.feeds))
        if model.graph.input and (value.steady or not fed):
            operand = f"{slot.uses[0].node.op_type}'s {slot.uses[0].operand} ({slot.key})"
            variant = cut.with_operands(case, model, {slot.key: value}, [slot.key] * fed)
            yield f"with {operand} as {'a constant' if fed else 'an input'}", variant


def _types(case: Case) -> Iterator[Variant]:
    names = {TensorProto.FLOAT: "float32", TensorProto.DOUBLE: "float64"}
    used = retype.element_types(case)
    if narrow := used.intersection(tensors.HALF_TYPES):
        yield "in float32", retype.retype(case, narrow, TensorProto.FLOAT)
    for old, new in ((TensorProto.FLOAT, TensorProto.DOUBLE), (TensorProto.DOUBLE, TensorProto.FLOAT)):
        if old in used and new not in used and not narrow:
            yield f"in {names[new]}", retype.retype(case, [old], new)
