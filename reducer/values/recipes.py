"""Draw synthetic values, and grow synthetic tree ensembles.

A draw sees the recipe, a type and a shape, and never the user's values.
"""

import functools
import math
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from onnx import TensorProto

from ..model import tensors
from ..model.case import Forest, Recipe
from ..standalone import draws

# A larger tensor repeats itself, so that it compresses to almost nothing. The period is prime, to match no stride.
PERIOD = 1021
TEXTS = {
    "word": "s{}",
    "digits": "{}",
    "phrase": "S{} s{}",
    "accented": "\u00e9\u00df{}\u4e00",
    "empty": "",
    "regex": r"\w+",
}
Shape = tuple[int, ...]


def draw_runs(recipe: Recipe, element_type: int, shapes: Sequence[Shape]) -> list[np.ndarray]:
    """Draw one array for each run."""
    if recipe.listed:
        numbers = tensors.portable(np.array(recipe.listed, tensors.numpy_type(element_type)))
        return split_runs(np.resize(numbers, sum(map(math.prod, shapes))), shapes)
    if recipe.forest:
        return [tensors.convert(grow_forest(recipe.forest)[recipe.forest_list], element_type)]
    drawing = _draw_cached if all(math.prod(shape) <= PERIOD for shape in shapes) else draw
    return [drawing(recipe, element_type, shape, salt) for shape, salt in zip(shapes, recipe.salts, strict=True)]


@functools.lru_cache(256)
def _draw_cached(recipe: Recipe, element_type: int, shape: Shape, salt: str) -> np.ndarray:
    """Draw a read-only array, and cache it.

    The search for sizes that belong together draws the same few arrays thousands of times.
    """
    array = draw(recipe, element_type, shape, salt)
    array.flags.writeable = False
    return array


def split_runs(flat: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
    """Split a flat array into one array of the given shape for each run."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    return [part.reshape(shape) for part, shape in zip(np.split(flat, ends[:-1]), shapes)]


def draw(recipe: Recipe, element_type: int, shape: Shape, salt: str) -> np.ndarray:
    """Draw one array. The same arguments always give the same values."""
    random = np.random.default_rng([recipe.seed, zlib.crc32(salt.encode()), *shape])
    size = math.prod(shape)
    if element_type == TensorProto.STRING:
        numbers = np.arange(size) if recipe.distinct else random.integers(0, int(recipe.high), size, endpoint=True)
        texts = [TEXTS[recipe.pattern].format(n, n).ljust(int(recipe.spread), "z") for n in numbers]
        return np.array(texts, str).reshape(shape)
    if recipe.pattern == "count":
        values = np.resize(np.arange(shape[-1] if shape else 1), size)
    elif recipe.pattern == "category":
        values = random.integers(0, int(recipe.high), size, endpoint=True)
    elif recipe.pattern == "trues":
        values = np.where(random.permutation(size) < recipe.offset, 1, 0)
    elif recipe.distinct:
        values = _draw_distinct(recipe, shape, random).ravel() + (recipe.low if tensors.is_float(element_type) else 0)
    else:
        count = min(size, PERIOD) if recipe.repeats else size
        values = np.resize(_draw_numbers(recipe, element_type, count, random), size)
    if recipe.planted and size:
        count = max(len(recipe.planted), size // recipe.plant_every if recipe.plant_every else 0)
        places = random.choice(size, min(count, size), replace=False)
        values[places] = np.resize(recipe.planted, len(places))
    values = tensors.convert(values, element_type).reshape(shape)
    if not recipe.order or not shape:
        return values
    rising = np.sort(values, axis=-1)
    return rising if recipe.order > 0 else np.flip(rising, axis=-1).copy()


def for_a_script(recipe: Recipe, array: np.ndarray) -> dict[str, Any] | None:
    """Return the settings with which `draws.draw_input` gives this array of this recipe, or None if it cannot."""
    if recipe.pattern not in ("whole", "noise", "fine") or array.dtype.kind not in "fiu":
        return None
    how: dict[str, Any] = {"pattern": recipe.pattern, "seed": [recipe.seed, zlib.crc32(recipe.salts[0].encode())]}
    how |= {
        "shape": list(array.shape),
        "type": array.dtype.name,
        "count": min(array.size, PERIOD) if recipe.repeats else array.size,
    }
    if recipe.pattern != "whole":
        how |= {"offset": recipe.offset, "spread": recipe.spread, "sign": (recipe.low == 0) - (recipe.high == 0)}
    elif math.isfinite(recipe.high):
        how |= {"low": int(recipe.low), "high": int(recipe.high)}
    else:
        return None
    return how if np.array_equal(draws.draw_input(how), array) else None


def _draw_numbers(recipe: Recipe, element_type: int, count: int, random: np.random.Generator) -> np.ndarray:
    floats = tensors.is_float(element_type)
    if recipe.pattern == "whole":
        low, high = int(recipe.low), int(recipe.high)
        if recipe.varied and count <= high - low + 1:
            whole = low + random.permutation(high - low + 1)[:count]
        else:
            whole = draws.whole_numbers(random, count, low, high)
        return np.where(whole == 0, recipe.high, whole).astype(float) if floats else whole  # no zero divisors
    noise = draws.noise(random, count, recipe.pattern == "noise")
    with np.errstate(over="ignore"):  # clipped below
        values = recipe.offset + recipe.spread * noise
    if recipe.low == 0 or recipe.high == 0:  # mirror, since clipping would make half of the values zero
        values = np.abs(values) if recipe.low == 0 else -np.abs(values)
    least, most = tensors.limits(element_type)
    values = values.clip(max(recipe.low, least), min(recipe.high, most))
    return values if floats else values.round()


def _draw_distinct(recipe: Recipe, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if recipe.distinct == "all":
        return random.permutation(math.prod(shape))
    if recipe.distinct == "rows":  # as coordinates: count along one column, and leave the others at zero
        rows = np.zeros((math.prod(shape[:-1]), shape[-1]), int)
        rows[:, int(recipe.offset) % shape[-1]] = random.permutation(len(rows))
        return rows
    axis = int(recipe.distinct)
    return random.permuted(np.indices(shape)[axis], axis=axis)


@lru_cache(maxsize=4)
def grow_forest(forest: Forest) -> dict[str, np.ndarray]:
    """Return the parallel lists of a synthetic tree ensemble, by the names of their attributes.

    The thresholds and the leaves' weights are left out. Each tree is filled level by level, like a heap.
    """
    random = np.random.default_rng([forest.trees, forest.branches])
    each, left_over = divmod(forest.branches, forest.trees)
    branches = each + (np.arange(forest.trees) < left_over)
    grow_form = _grow_linked_form if forest.leaf_lists == "leaf" else _grow_listed_form
    lists = grow_form(forest, branches, random)
    nodes = len(lists["nodes_modes"])
    lists["nodes_featureids"] = random.integers(0, forest.features, nodes)
    lists["nodes_missing_value_tracks_true"] = random.integers(0, forest.tracks_missing, nodes, endpoint=True)
    return lists


def _number_items(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each item's tree, and its index in that tree. `counts` gives the number of items in each tree."""
    trees = np.repeat(np.arange(len(counts)), counts)
    return trees, np.arange(len(trees)) - (np.cumsum(counts) - counts)[trees]


def _grow_listed_form(forest: Forest, branches: np.ndarray, random: np.random.Generator) -> dict[str, np.ndarray]:
    """Grow the lists of TreeEnsembleRegressor and TreeEnsembleClassifier, which list leaves among the nodes."""
    trees, ids = _number_items(2 * branches + 1)
    is_branch, entries = ids < branches[trees], forest.entries_per_leaf
    entry_trees = trees[~is_branch].repeat(entries)
    return {
        "nodes_treeids": trees,
        "nodes_nodeids": ids,
        "nodes_modes": np.where(is_branch, random.choice(forest.modes, len(ids)), "LEAF"),
        "nodes_truenodeids": np.where(is_branch, 2 * ids + 1, 0),
        "nodes_falsenodeids": np.where(is_branch, 2 * ids + 2, 0),
        f"{forest.leaf_lists}_treeids": entry_trees,
        f"{forest.leaf_lists}_nodeids": ids[~is_branch].repeat(entries),
        f"{forest.leaf_lists}_ids": (entry_trees * entries + np.arange(len(entry_trees)) % entries) % forest.targets,
    }


def _grow_linked_form(forest: Forest, branches: np.ndarray, random: np.random.Generator) -> dict[str, np.ndarray]:
    """Grow the lists of TreeEnsemble, which keeps leaves in lists of their own."""
    trees, ids = _number_items(branches)
    roots = np.cumsum(branches) - branches
    first_leaves = roots + np.arange(forest.trees)
    lists = {
        "tree_roots": roots,
        "nodes_modes": random.choice(forest.modes, len(ids)),
        "leaf_targetids": _number_items(branches + 1)[0] % forest.targets,
    }
    for side, child in (("true", 2 * ids + 1), ("false", 2 * ids + 2)):
        is_leaf = child >= branches[trees]
        lists[f"nodes_{side}leafs"] = is_leaf.astype(int)
        lists[f"nodes_{side}nodeids"] = child + np.where(is_leaf, (first_leaves - branches)[trees], roots[trees])
    return lists
