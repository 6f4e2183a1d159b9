"""Record each call of a model's modules in one run, and repeat single calls."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any, Callable, Iterator, Sequence

import torch

from .nested import tensors_in, with_tensors

MOST_BYTES = 4 << 30  # later tensors are not kept, so a fault there is blamed on a module further out
# These hand a tensor's values to Python, where tracing cannot follow them.
READS_DATA = frozenset(["__bool__", "__int__", "__float__", "__index__", "__array__", "item", "tolist", "numpy"])
# The shapes of their results follow from a tensor's values.
SIZED_BY_DATA = frozenset(["nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "nms"])


class FunctionHook(torch.overrides.TorchFunctionMode):
    """In its block, each call of one of PyTorch's functions goes to `handle`, which has to carry it out."""

    def __init__(self, handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()
        self.handle, self.is_paused = handle, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_paused:
            return function(*args, **(kwargs or {}))
        return self.handle(function, tuple(args), kwargs or {})

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before


class CallRecorder:
    """A CallRecorder holds each call of a model's modules, with the tensors that go in and come out."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.calls: list[dict[str, Any]] = []  # with the fields of `Call` in export/calls.py
        self.tensors: list[Any] = []
        self.has_sizes_from_data = False  # a size or a Python number may follow from the values that were fed
        self._modules = {id(module): module for module in model.modules()}
        self._given: list[tuple[Any, Any]] = []  # each call's module, and its arguments with its keywords
        self._known: dict[int, tuple[Any, int]] = {}
        self._stack: list[int] = []
        self._bytes_kept = 0
        self._functions = FunctionHook(self._note_function)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, module in self.model.named_modules():
                with contextlib.suppress(RuntimeError):  # a scripted module takes no hooks
                    enter = functools.partial(self._enter, name)
                    # We come before the user's own hooks, so that repeating a call runs each of them once.
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
                    hooks.enter_context(module.register_forward_hook(self._leave))
            with self._functions:
                yield

    def _enter(self, name: str, module: Any, arguments: Any, keywords: Any) -> None:
        def kept(tensor: Any) -> Any:
            position = self.position_of(tensor)
            return tensor if position is None else self.tensors[position]

        with self._functions.paused():
            call: dict[str, Any] = {
                "name": name,
                "kind": _class_of(module),
                "parent": self._stack[-1] if self._stack else None,
            }
            call["inputs"] = self._positions_in((arguments, keywords))
            call["has_weights"] = next(iter(module.parameters()), next(iter(module.buffers()), None)) is not None
            self._stack.append(len(self.calls))
            self.calls.append({**call, "outputs": [], "functions": [], "reads_data": False})
            self._given.append((module, with_tensors((arguments, keywords), kept, self._modules)))

    def _leave(self, module: Any, arguments: Any, result: Any) -> None:
        with self._functions.paused():
            self.calls[self._stack.pop()]["outputs"] = self._positions_in(result)

    def _note_function(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "").partition(".")[0]
        if self._stack:
            call = self.calls[self._stack[-1]]
            call["functions"] += [] if name in call["functions"] else [name]
            call["reads_data"] |= name in READS_DATA
        self.has_sizes_from_data |= _makes_size_of_data(name, arguments)
        return function(*arguments, **keywords)

    def _positions_in(self, value: Any) -> list[int]:
        positions = (self.position_of(found.tensor) for found in tensors_in(value))
        return [position for position in positions if position is not None]

    def position_of(self, tensor: Any) -> int | None:
        """Return a tensor's position in `tensors`, and add a copy if it is new. Return None if too much is kept.

        A copy is kept, since a later module may work in place.
        """
        reference, position = self._known.get(id(tensor), (lambda: None, 0))
        if reference() is tensor and has_same_values(self.tensors[position], tensor):
            return position
        self._bytes_kept += tensor.numel() * tensor.element_size()
        if self._bytes_kept > MOST_BYTES:
            return None
        self._known[id(tensor)] = weakref.ref(tensor), len(self.tensors)
        self.tensors.append(tensor.detach().clone())
        return len(self.tensors) - 1

    def module_of(self, call: int) -> Any:
        return self._given[call][0]

    def inputs_of(self, call: int) -> list[Any]:
        """Return copies of the tensors that a call was given, each once."""
        return [self.tensors[position].clone() for position in dict.fromkeys(self.calls[call]["inputs"])]

    def repeat(self, call: int, module: Any, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """Call `module` as in a recorded call, with these tensors in the place of `inputs_of`. Return its tensors."""
        positions = dict.fromkeys(self.calls[call]["inputs"])
        given = {id(self.tensors[position]): tensor for position, tensor in zip(positions, inputs)}
        arguments, keywords = with_tensors(self._given[call][1], lambda one: given.get(id(one), one), self._modules)
        return tuple(found.tensor for found in tensors_in(module(*arguments, **keywords)))


def has_same_values(first: Any, second: Any) -> bool:
    """Return whether two tensors are equal. A NaN equals a NaN, and tensors that cannot be compared differ."""
    if first.is_nested or first.layout != torch.strided or first.shape != second.shape:
        return False
    return torch.equal(first, second) or bool(((first == second) | ((first != first) & (second != second))).all())


def _makes_size_of_data(name: str, arguments: tuple[Any, ...]) -> bool:
    """Return whether a call may turn a tensor's values into a size. In doubt it may, which only hides more."""
    if name in SIZED_BY_DATA or name in READS_DATA - {"__bool__"} or (name == "where" and len(arguments) == 1):
        return True
    tensors = [found.tensor for found in tensors_in(arguments)]
    if name == "__getitem__" and any(index.dtype == torch.bool for index in tensors[1:]):
        return True
    counts = (one for one in tensors if one.ndim == 0 and one.dtype in (torch.int32, torch.int64))
    return next(counts, None) is not None or (name == "repeat_interleave" and len(tensors) > 1)


def _class_of(module: Any) -> str:
    """Return the name of a module's class. An archive's modules are all of one class, but remember the real one."""
    return str(getattr(module, "_ty", None) or type(module).__name__).rpartition(".")[2]
