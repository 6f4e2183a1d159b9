"""What an engine has to offer: open a model, and run a feed."""

from __future__ import annotations

from typing import Any, Callable, Dict, List

import numpy as np

Feed = Dict[str, np.ndarray]
Caller = Callable[[Feed], List[np.ndarray]]


class CannotStart(Exception):
    """The side does not work, whatever the model."""


class Session:
    """One model, open on one engine. Any exception but CannotStart counts as an error on that model.

    Arrays come and go in numpy's own types: bfloat16 and float8 as float32, and 4-bit integers as int8.
    """

    def __init__(self, model: str | bytes, side: dict[str, Any], log_level: int = 3) -> None:
        """`model` is a path or a file's content. `side` is what `Side.for_session` gives."""

    @staticmethod
    def about() -> dict[str, Any]:
        """Import the engine, and give at least its "version"."""
        raise NotImplementedError

    def run(self, feed: Feed) -> list[np.ndarray]:
        raise NotImplementedError

    def caller(self) -> Caller:
        """What one thread calls in place of `run`. It holds whatever threads must not share."""
        return self.run

    def declared(self) -> list[tuple[str, str, list[Any]]]:
        """Each output's name, type and inferred shape. Only an engine that records values needs this."""
        return []

    def placement(self) -> list[tuple[str, str]] | None:
        """Each node's name and provider, where the engine tells."""
        return None

    @staticmethod
    def schemas(operators: list[str]) -> dict[str, Any]:
        """The operands and attributes of those operators that the engine adds to ONNX."""
        return {}


def as_array(result: Any) -> np.ndarray:
    """Any output as one array: a sequence or a map is flattened."""
    if isinstance(result, dict):
        result = list(result.values())
    if isinstance(result, list):
        result = np.concatenate([as_array(item).ravel() for item in result]) if result else None
    array = np.zeros(0) if result is None else np.asarray(result)
    return array.astype(str) if array.dtype == object else array
