"""Make the receipt: every number and word in the shared files that is also the user's, and why it is there.

The receipt is made from the files' final bytes. A recipe counts only where drawing it again gives those bytes. A
`Disclosure` is the receipt in short.
"""

import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx import ModelProto

from ..model import graph, tensors
from ..model.case import Case, Recipe
from ..standalone.archive import read_feeds
from ..values import policy, slots
from ..values.recipes import draw_runs
from ..values.sizes import fed_sizes
from ..values.slots import MAX_ENTRIES, Slot
from .rebuild import custom_operators

# Reasons, besides those of the policy.
SHAPE = "shape"
STATISTIC = "statistic"
CHANCE = "chance"
RUNS = "runs"  # the number of runs, which is listed as a shape although it belongs to no tensor

MANY_NODES = 30


@dataclass(frozen=True)
class Item:
    """An item is one entry of the receipt: some values, their place, and the reason why they are there."""

    where: str  # a slot's key or a value's name, as the shared files have it
    what: str  # the operand or attribute; for a shape, the element type; for statistics, their names
    reason: str
    values: np.ndarray
    yours: str = ""  # the user's name for that place

    @property
    def texts(self) -> list[str]:
        if self.values.dtype.kind == "f":
            return [str(value).removesuffix(".0") for value in self.values]
        return [str(value) for value in self.values]


def read_back(rebuilt: Case, model: bytes, inputs: bytes, folder: Path = Path()) -> Case:
    """Return the case that the files hold.

    `folder` has their external data.
    """
    written = replace(
        rebuilt, model=ModelProto.FromString(model), feeds=tuple(read_feeds(io.BytesIO(inputs))), folder=folder
    )
    proven = {slot.key: slot.recipe for slot in slots.slots(written) if slot.recipe and _follows(slot, slot.recipe)}
    return replace(written, recipes=proven)


def items(shared: Case) -> list[Item]:
    """Return the items for everything of the user's that stayed on purpose."""
    found = [item for slot in slots.slots(shared) for item in _items_of_slot(slot)]
    for scope in graph.scopes(shared.model):
        for value in graph.declarations(scope):
            declared = tensors.innermost(value.type)
            sizes = [dim.dim_value for dim in declared.shape.dim if tensors.is_fixed(dim)]
            if sizes and (scope is not shared.model.graph or value.name not in shared.feeds[0]):
                found.append(Item(value.name, tensors.type_name(declared.elem_type), SHAPE, np.array(sizes)))
    fed_dimensions = (size for size in fed_sizes(shared) if size.place == "dimension")
    found += [Item(size.key, f"axis {size.position}", policy.REAL, np.array([size.value])) for size in fed_dimensions]
    if len(shared.feeds) > 1:
        found.append(Item("inputs", RUNS, SHAPE, np.array([len(shared.feeds)])))
    return found


def coincidences(shared: Case, in_original: Callable[[np.ndarray], np.ndarray]) -> Iterator[Item]:
    """Yield our own values that the user's model happens to have too.

    In a large tensor nearly any number occurs somewhere, so only its planted values are checked.
    """
    for slot in slots.slots(shared):
        if slot.recipe is None:
            continue
        if max(array.size for array in slot.arrays) <= MAX_ENTRIES:
            ours = np.unique(np.delete(slot.flat, list(slot.kept)))
        else:
            ours = np.unique(tensors.convert(np.array(slot.recipe.planted), slot.element_type))
        if ours.size and (alike := ours[in_original(ours)]).size:
            yield Item(slot.key, _operand(slot), CHANCE, alike)


def _follows(slot: Slot, recipe: Recipe) -> bool:
    """Return whether the slot holds, outside its kept positions, what the recipe gives with no original at hand."""
    drawn = draw_runs(recipe, slot.element_type, slot.shapes)
    ours = np.delete(np.concatenate([array.ravel() for array in drawn]), list(recipe.kept))
    held = np.delete(slot.flat, list(recipe.kept))
    return np.array_equal(ours, held) if ours.dtype.kind == "U" else ours.tobytes() == held.tobytes()


def _items_of_slot(slot: Slot) -> Iterator[Item]:
    for reason, values in policy.remnants(slot):
        yield Item(slot.key, _operand(slot), reason, np.unique(values) if reason == policy.PUBLIC else values.copy())
    if slot.recipe and slot.recipe.statistics:
        yield Item(slot.key, ", ".join(slot.recipe.statistics), STATISTIC, np.array(_figures(slot.recipe), str))
    if not slot.looks_like_size and not policy.is_terms(slot):
        for shape in dict.fromkeys(filter(None, slot.shapes)):
            yield Item(slot.key, tensors.type_name(slot.element_type), SHAPE, np.array(shape))


def _operand(slot: Slot) -> str:
    return slot.uses[0].operand if slot.uses else ""


def _figures(recipe: Recipe) -> list[str]:
    """Return every part of a recipe that a statistic can have set."""
    if recipe.forest:
        return [f"{name}={value}" for name, value in recipe.forest._asdict().items() if name != "leaf_lists"]
    blank = Recipe(recipe.pattern)
    names = ("low", "high", "offset", "spread", "planted", "listed", "order", "distinct")
    return [f"{name}={getattr(recipe, name)}" for name in names if getattr(recipe, name) != getattr(blank, name)]


@dataclass(frozen=True)
class Disclosure:
    """A disclosure is the receipt in short, by topic."""

    operators: list[str]
    attributes: list[str]
    sizes: list[str]
    constants: list[str]
    statistics: list[str]
    real_values: int
    custom_operators: list[str]
    nodes: int


def disclose(shared: Case, receipt: Sequence[Item]) -> Disclosure:
    """Summarize the receipt of an ONNX model by topic."""
    operators = Counter(node.op_type for node in graph.all_nodes(shared.model))
    names = [name if count == 1 else f"{name} x{count}" for name, count in operators.items()]
    return replace(summarize(names, receipt, shared.node_count), custom_operators=custom_operators(shared))


def summarize(operators: Sequence[str], receipt: Sequence[Item], nodes: int) -> Disclosure:
    """Summarize a receipt by topic."""

    def because(*reasons: str) -> list[Item]:
        return [item for item in receipt if item.reason in reasons]

    shapes = list(map(_shape, because(SHAPE)))
    return Disclosure(
        operators=list(operators),
        attributes=_unique(map(_assignment, because(policy.SETTING))),
        sizes=_unique([*map(_assignment, because(policy.SIZE)), *shapes]),
        constants=_unique(text for item in because(policy.PUBLIC) for text in item.texts),
        statistics=[f"{item.where}: {item.what}" for item in because(STATISTIC)],
        real_values=sum(item.values.size for item in because(policy.REAL)),
        custom_operators=[],
        nodes=nodes,
    )


def _shape(item: Item) -> str:
    return f"{item.values[0]} runs" if item.what == RUNS else f"{item.what}{item.values.tolist()}"


def _assignment(item: Item) -> str:
    listed = ",".join(item.texts)
    return f"{item.what}={listed}" if item.values.size == 1 else f"{item.what}=[{listed}]"


def _unique(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))
