"""Define what every engine has to offer: opening a model, and running a feed."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager, Dict, List, Mapping, Sequence

import numpy as np

from ..compare import keys_of, with_keys

Feed = Dict[str, np.ndarray]
Caller = Callable[[Feed], List[np.ndarray]]


class CannotTell(Exception):
    """This model cannot be tried here, which says nothing against it or the engine."""


class CannotStart(CannotTell):
    """The side does not work, whatever the model."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(f"{cause}; {advice}" if advice else cause)
        self.cause, self.advice = cause, advice


class ProgramFailed(Exception):
    """The user's program has ended in the way that the message says."""

    def __init__(self, ending: str, printed: str) -> None:
        super().__init__(ending)
        self.printed = printed


class Crashed(Exception):
    """The process that runs the model for the worker has ended, as a browser's page can."""


class BuildError(Exception):
    """No engine came of the model, whether that was tried as it was opened or in a run."""


class Session:
    """One model, open on one engine. Any exception but CannotStart counts as an error on that model.

    Arrays come and go in numpy's own types: bfloat16 and float8 as float32, and 4-bit integers as int8.
    """

    def __init__(self, model: str | bytes, side: dict[str, Any], log_level: int = 3) -> None:
        """`model` is a path or a file's content. `side` is what `Side.for_session` gives.

        For an engine that builds for its feeds, `side["fed"]` is their `outline`.
        """

    @staticmethod
    def about() -> dict[str, Any]:
        """Import the engine, and give at least its "version"."""
        raise NotImplementedError

    @staticmethod
    def start(side: dict[str, Any]) -> None:
        """Do what takes long before the first model, so that it does not count as that model's time."""

    @staticmethod
    def libraries(side: dict[str, Any]) -> dict[str, str]:
        """The versions of the libraries that the side loads, by name."""
        return {}

    @staticmethod
    def lacks(side: dict[str, Any]) -> list[str]:
        """The element types that the side's device cannot hold, but may not refuse."""
        return []

    @staticmethod
    def logs_placement(side: dict[str, Any]) -> bool:
        return False

    def watching(self) -> ContextManager[None]:
        """Entered around all runs, from one thread. It may replace their error by a more telling one."""
        return contextlib.nullcontext()

    def run(self, feed: Feed) -> list[np.ndarray]:
        raise NotImplementedError

    def caller(self) -> Caller:
        """What one thread calls. An engine that has something for each thread overrides this, and not `run`."""
        return self.run

    def ask(self, request: dict[str, Any], arrays: list[np.ndarray]) -> tuple[dict[str, Any], list[np.ndarray]]:
        """For what only one engine can do."""
        raise NotImplementedError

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


def outline(feeds: Sequence[Mapping[str, np.ndarray]]) -> list[dict[str, Any]]:
    """Each input's shape, and its values if they could be sizes."""

    def of(array: np.ndarray) -> dict[str, Any]:
        could_be_sizes = array.dtype.kind in "iub" and array.size <= 64
        return {"shape": array.shape, "values": array.ravel().astype(int).tolist() if could_be_sizes else []}

    return [{name: of(array) for name, array in feed.items()} for feed in feeds]


def as_array(result: Any) -> np.ndarray:
    """Any output as one array. A map's keys go into its metadata, as do the shapes of a sequence that is flattened."""
    if isinstance(result, dict):
        keys = sorted(result)
        return with_keys(np.array([result[key] for key in keys]), keys)
    if isinstance(result, list) and result:
        parts = [as_array(item) for item in result]
        keys = list(dict.fromkeys(key for part in parts for key in keys_of(part)))
        if len({part.shape for part in parts}) == 1:
            return with_keys(np.stack(parts), keys)
        return with_keys(np.concatenate([part.ravel() for part in parts]), [*keys, str([part.shape for part in parts])])
    array = np.zeros(0) if result is None else np.asarray(result)
    return array.astype(str) if array.dtype == object else array
