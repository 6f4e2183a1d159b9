"""Load and call a function that the user has given as --metric, and make sure that it can fail."""

import contextlib
import runpy
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UsageError
from ..model.case import Feed


class UsersFunction:
    """A user's function takes the expected outputs, the actual ones and the inputs, and returns True or False."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self.name = function, name
        self._has_refused = False
        # Such a function asks for nothing but that the model runs. It cannot be mistaken about the outputs.
        self.reads_nothing = self._try(None, None, None) is True

    @property
    def has_control(self) -> bool:
        """Whether its True can be believed, since it has also said False."""
        return self._has_refused or self.reads_nothing

    def accepts(self, expected: Feed, actual: Feed, inputs: Feed) -> bool:
        """Return the function's answer. Until it has refused something, it is also asked about ruined outputs."""
        is_right = self._call(expected, actual, inputs)
        if not self.has_control:
            self._has_refused = not is_right or any(not self._try(expected, one, inputs) for one in _ruin(expected))
        return is_right

    def _call(self, *given: Feed | None) -> bool:
        copies = [arrays and {name: array.copy() for name, array in arrays.items()} for arrays in given]
        with _guard_users_code(f"your metric '{self.name}'"):
            answer = self._function(*copies)
        if not isinstance(answer, bool | np.bool_):
            returned = type(answer).__name__
            raise UsageError(f"your metric '{self.name}' has returned {returned}; it must return True or False")
        return bool(answer)

    def _try(self, *given: Feed | None) -> bool | None:
        """Return the answer to a question of our own, or None if the function raises, which is no pass either."""
        with contextlib.suppress(UsageError), np.errstate(all="ignore"):
            return self._call(*given)
        return None


def _ruin(outputs: Feed) -> Iterator[Feed]:
    """Yield the outputs as several broken models would give them. A sound metric refuses at least one of these."""
    random = np.random.default_rng(0)

    def with_noise(array: np.ndarray) -> np.ndarray:
        if array.dtype.kind not in "fiu":
            return ~array if array.dtype.kind == "b" else np.full(array.shape, "?")
        size = 10 * float(np.abs(np.nan_to_num(array, posinf=0, neginf=0)).max(initial=1))
        with np.errstate(all="ignore"):
            return np.asarray(array + random.uniform(-size, size, array.shape)).astype(array.dtype)

    yield {name: with_noise(array) for name, array in outputs.items()}
    yield {name: np.zeros_like(array) for name, array in outputs.items()}
    yield {name: np.asarray(-array if array.dtype.kind == "f" else np.flip(array)) for name, array in outputs.items()}


def load(path: Path, name: str) -> UsersFunction:
    """Run the user's file and return its function. The file may import its neighbours, as it could if Python ran it."""
    if not path.is_file():
        raise UsageError(f"{path} is not a file; --metric takes FILE.py:FUNCTION")
    sys.path.insert(0, str(path.parent.resolve()))
    try:
        with _guard_users_code(str(path)):
            function = runpy.run_path(str(path)).get(name)
    finally:
        sys.path.remove(str(path.parent.resolve()))
    if not callable(function):
        raise UsageError(f"{path} has no function '{name}'; check its name")
    return UsersFunction(function, name)


@contextlib.contextmanager
def _guard_users_code(what: str) -> Iterator[None]:
    """Turn an exception in the user's code into a UsageError, and keep what that code prints out of the JSON."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        raise UsageError(f"{what} has raised {type(error).__name__}: {error}") from None
