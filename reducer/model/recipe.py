"""How a synthetic value is made. `values/recipes.py` draws it."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    # "whole", "noise" (in sixteenths), "fine", "count", "constant" or one of TEXTS. Two are never drawn: "tree" marks
    # what trees.py grew, and "public" a constant that everybody uses and that stays.
    pattern: str
    low: float = -math.inf
    high: float = math.inf
    offset: float = 0.0
    spread: float = 1.0  # for text, the least length
    planted: tuple[float, ...] = ()
    plant_every: int = 0  # plant in one of so many elements; 0 is once
    distinct: str = ""  # no ties among "all" elements, among "rows", or along the axis with this number
    order: int = 0  # 1 rises along the last axis, -1 falls
    repeats: bool = True
    varied: bool = False  # no whole number twice, while there are enough of them
    seed: int = 0
    statistics: tuple[str, ...] = ()  # what the recipe took from the original, for the disclosure
    kept: tuple[int, ...] = ()  # the positions that still hold real values
    rank: int = 0  # lower is plainer
