"""Record the calls of PyTorch's functions that one module makes, as plain data. `export/program.py` reads them.

These are the functions that people write, and not the kernels below them, since an exporter translates the former.
"""

from __future__ import annotations

import contextlib
import inspect
from typing import Any, Iterator, Sequence

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .nested import as_numpy, tensors_in, type_name
from .recording import READS_DATA, FunctionHook, has_same_values

MOST_STEPS = 20_000
MOST_LISTED = 32  # a longer list is data, and no argument
LITERAL_VALUES = 256  # a tensor up to this size is sent whole, so that --allow-real-values can write it out
PUBLIC_OPERATORS = ("aten", "prims", "quantized", "torchvision")
HOLDS_DATA = ("torch.tensor", "torch.as_tensor", "torch.asarray", "torch.Tensor.new_tensor")


class CannotWrite(Exception):
    """An argument cannot be written as Python, or not without the user's code."""


class StepRecorder:
    """A StepRecorder holds the steps of one run, and a copy of each value that they have read.

    A variable is one tensor object. An operand is the value that a variable had when a step read it.
    """

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.steps: list[dict[str, Any]] = []
        self.operands: list[Any] = []
        self.facts: list[dict[str, Any]] = []  # about each operand
        self._variables: dict[int, tuple[int, Any]] = {}  # by id; holding the tensor keeps its id from being reused
        self._latest: dict[int, int] = {}  # each variable's last operand
        self._varying = {self._variable(tensor) for tensor in inputs}

    def recording(self) -> FunctionHook:
        return FunctionHook(self._record)

    def _record(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        step: dict[str, Any] = {}
        name = _public_name(function)
        if name and len(self.steps) < MOST_STEPS:
            with contextlib.suppress(CannotWrite):
                given, named = _as_people_write(function, arguments, keywords)
                step = {"function": name, "arguments": [self._plain(one) for one in given]}
                step["keywords"] = {key: self._plain(one) for key, one in named.items()}
        result = function(*arguments, **keywords)
        read = [self._variable(found.tensor) for found in tensors_in((arguments, keywords))]
        is_setter = name.endswith(("__setitem__", "__set__"))
        results = list(result) if isinstance(result, (list, tuple)) else [result]
        made = [self._variable(one) if torch.is_tensor(one) else None for one in results]
        if not self._varying.isdisjoint(read):
            self._varying.update(one for one in (read[:1] if is_setter else made) if one is not None)
        computes = is_setter or name.rpartition(".")[2] in READS_DATA or any(one is not None for one in made)
        if "keywords" in step and computes:
            step["results"], step["is_sequence"] = made, isinstance(result, (list, tuple))
            step["complex"] = [one for one, tensor in zip(made, results) if one is not None and tensor.is_complex()]
            self.steps.append(step)
        return result

    def _variable(self, tensor: Any) -> int:
        return self._variables.setdefault(id(tensor), (len(self._variables), tensor))[0]

    def _plain(self, value: Any) -> Any:
        """Return an argument as JSON. Anything but None, a truth value, a number or a text becomes {kind: content}."""
        if torch.is_tensor(value):
            return {"tensor": self._operand(value)}
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, (list, tuple)) and len(value) <= MOST_LISTED:
            return {"list" if isinstance(value, list) else "tuple": [self._plain(one) for one in value]}
        if isinstance(value, slice):
            return {"slice": [self._plain(one) for one in (value.start, value.stop, value.step)]}
        if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
            return {"code": str(value)}
        if value is Ellipsis or isinstance(value, torch.device):
            return {"code": "..." if value is Ellipsis else "'cpu'"}
        raise CannotWrite

    def _operand(self, tensor: Any) -> list[int]:
        if tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided:
            raise CannotWrite
        variable = self._variable(tensor)
        value = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).detach().cpu()
        if variable not in self._latest or not has_same_values(self.operands[self._latest[variable]], value):
            self._latest[variable] = len(self.operands)
            self.operands.append(value if isinstance(tensor, torch.nn.Parameter) else value.clone())
            facts = {"is_complex": tensor.is_complex(), "is_constant": variable not in self._varying}
            self.facts.append({**facts, **_describe(value)})
        return [variable, self._latest[variable]]


def _describe(tensor: Any) -> dict[str, Any]:
    array = as_numpy(tensor)
    finite = array[np.isfinite(array)] if array.dtype.kind == "f" else array.ravel()
    return {
        "shape": list(array.shape),
        "type": type_name(tensor),
        "least": float(finite.min()) if finite.size else 0.0,
        "most": float(finite.max()) if finite.size else 0.0,
        "specials": sorted({repr(float(one)) for one in np.unique(array[~np.isfinite(array)])}),
        "values": array.tolist() if array.size <= LITERAL_VALUES else None,
    }


def _public_name(function: Any) -> str:
    """Return the name by which a script calls one of PyTorch's own functions, or "" for any other."""
    name = torch.overrides.resolve_name(function) or ""
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return f"torch.ops.{name}" if name.partition(".")[0] in PUBLIC_OPERATORS else ""
    return name.replace("torch.functional.", "torch.") if name.startswith("torch.") and name not in HOLDS_DATA else ""


def _as_people_write(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any]:
    """Return the same call with its settings named, and without those that are at their defaults.

    A built-in function tells neither, so they come from its kernel's schema. That is kept only if the call then runs.
    """
    with contextlib.suppress(ValueError, TypeError):
        defaults = {name: one.default for name, one in inspect.signature(function).parameters.items()}
        if "args" not in defaults:
            return arguments, _without_defaults(keywords, defaults)
    leading = next((at for at, one in enumerate(arguments) if not torch.is_tensor(one)), len(arguments))
    name = getattr(function, "__name__", "_").partition(".")[0]
    if len(arguments) == leading or not leading or name.startswith("_") or name.endswith("_"):
        return arguments, keywords
    for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}"):
        names = [one.name for one in schema.arguments if not one.kwarg_only]
        if len(names) >= len(arguments):
            defaults = {one.name: one.default_value for one in schema.arguments if one.has_default_value()}
            named = _without_defaults({**dict(zip(names[leading:], arguments[leading:])), **keywords}, defaults)
            with contextlib.suppress(Exception):
                function(*arguments[:leading], **named)
                return arguments[:leading], named
    return arguments, keywords


def _without_defaults(keywords: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    def is_default(name: str, value: Any) -> bool:
        is_plain = value is None or type(value) in (bool, int, float, str)
        return is_plain and name in defaults and type(defaults[name]) is type(value) and defaults[name] == value

    return {name: value for name, value in keywords.items() if not is_default(name, value)}


@contextlib.contextmanager
def noting_kernels(names: list[str]) -> Iterator[None]:
    """Add to `names` each of PyTorch's kernels that computes in the block, such as "avg_pool2d"."""

    class KernelLog(TorchDispatchMode):
        def __torch_dispatch__(self, kernel: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = kernel.overloadpacket.__name__
            if kernel.namespace == "aten" and not kernel.is_view and name not in ("clone", *names):
                names.append(name)
            return kernel(*args, **(kwargs or {}))

    with KernelLog():
        yield
