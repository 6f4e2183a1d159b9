"""Draw the plain kinds of synthetic numbers. A script that measures time draws its large inputs in the same way."""

from __future__ import annotations

from typing import Any

import numpy as np


def whole_numbers(random: Any, count: int, low: float, high: float) -> np.ndarray:
    return random.integers(int(low), int(high), count, endpoint=True)


def noise(random: Any, count: int, is_coarse: bool) -> np.ndarray:
    values = random.standard_normal(count)
    return np.where(values < 0, np.floor(values * 16), np.ceil(values * 16)) / 16 if is_coarse else values


def draw_input(how: dict[str, Any]) -> np.ndarray:
    """The array that these settings describe. After `count` numbers it repeats itself."""
    random = np.random.default_rng([*how["seed"], *how["shape"]])
    if how["pattern"] == "whole":
        values = whole_numbers(random, how["count"], how["low"], how["high"])
        values = np.where(values == 0, how["high"], values) if "float" in how["type"] else values
    else:
        values = how["offset"] + how["spread"] * noise(random, how["count"], how["pattern"] == "noise")
        values = how["sign"] * np.abs(values) if how["sign"] else values
    return np.resize(values, how["shape"]).astype(how["type"])
