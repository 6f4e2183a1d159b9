"""How a synthetic value is made. `values/recipes.py` draws it."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class Forest(NamedTuple):
    """All that a synthetic tree ensemble has in common with the original."""

    leaf_lists: str  # how the operator's lists of leaves begin: "class", "target" or "leaf"
    trees: int
    branches: int  # in all trees together
    features: int
    targets: int
    entries_per_leaf: int
    modes: tuple[str | int, ...]
    tracks_missing: bool


@dataclass(frozen=True)
class Recipe:
    # "whole", "noise" (in sixteenths), "fine", "count", "category", "trues", "forest" or one of TEXTS. Two repeat the
    # numbers in `listed`: "listed" numbers are of our choosing, and a "public" one is the original's own.
    pattern: str
    low: float = -math.inf
    high: float = math.inf
    offset: float = 0.0  # for "trues", how many
    spread: float = 1.0  # for text, the least length
    planted: tuple[float, ...] = ()
    plant_every: int = 0  # plant in one of so many elements; 0 is once
    distinct: str = ""  # no ties among "all" elements, among "rows", or along the axis with this number
    order: int = 0  # 1 rises along the last axis, -1 falls
    repeats: bool = True
    varied: bool = False  # no whole number twice, while there are enough of them
    listed: tuple[float, ...] = ()
    forest: Forest | None = None
    forest_list: str = ""  # which of the forest's parallel lists this is
    seed: int = 0
    salts: tuple[str, ...] = ()  # one for each run, so that two slots with one recipe differ
    statistics: tuple[str, ...] = ()  # what the recipe took from the original, for the receipt
    # Positions count through all runs.
    kept: tuple[int, ...] = ()  # those that still hold the original's values
    sizes: tuple[int, ...] = ()  # those of the kept ones on which, as a run has shown, a shape depends
    rank: int = 0  # lower is plainer
