"""Look on while a program calls a method, without any way of changing what the call does."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any, Callable, Generator, Generic, Optional, TypeVar

Value = TypeVar("Value")
# It has the method's parameters. It runs up to its `yield` before the call, and there gets the call's error, if any.
Watcher = Generator[None, Optional[Exception], None]


def watched(real: Any, watcher: Callable[..., Watcher], on_trouble: Callable[[Any, Exception], None]) -> Any:
    """`on_trouble` gets the method's owner and the watcher's own error, which never reaches the program."""

    def safely(owner: Any, step: Callable[[], Any]) -> Any:
        try:
            return step()
        except StopIteration:
            return None
        except Exception as trouble:
            with contextlib.suppress(Exception):
                on_trouble(owner, trouble)
            return None

    @functools.wraps(real)
    def method(owner: Any, *arguments: Any, **keywords: Any) -> Any:
        steps = safely(owner, lambda: watcher(owner, *arguments, **keywords))
        if steps is None:
            return real(owner, *arguments, **keywords)
        safely(owner, lambda: next(steps))
        raised = None
        try:
            return real(owner, *arguments, **keywords)
        except Exception as error:
            raised = error
            raise
        finally:
            safely(owner, lambda: steps.send(raised))
            raised = None  # its traceback would keep this frame, and so the program's arrays, alive

    return method


class ByObject(Generic[Value]):
    """Something for each of the program's objects, while it lives. A subclass may have no hash, or a shared one."""

    def __init__(self) -> None:
        self.values: dict[int, Value] = {}

    def get(self, owner: Any) -> Value | None:
        return self.values.get(id(owner))

    def setdefault(self, owner: Any, value: Value) -> Value:
        return self.values[id(owner)] if id(owner) in self.values else self.set(owner, value)

    def set(self, owner: Any, value: Value) -> Value:
        if id(owner) not in self.values:
            weakref.finalize(owner, self.values.pop, id(owner), None)
        self.values[id(owner)] = value
        return value
