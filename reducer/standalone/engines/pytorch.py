"""Run the user's PyTorch model, as the truth for its export. It is their own code, and is run as such.

`CallRecorder` records each call of the model's modules in one run, and repeats single calls in other ways.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import io
import runpy
import sys
import warnings
import weakref
from pathlib import Path
from typing import Any, Iterator, Mapping

import numpy as np

from .session import Feed, Session

MOST_BYTES = 4 << 30  # later tensors are not kept, so a fault there is blamed on a module further out
MOST_DEPTH = 6  # how deep to look for tensors in nested results


class PyTorch(Session):
    """A PyTorch holds the user's module, and answers requests about it."""

    def __init__(self, model: Any, side: dict[str, Any], log_level: int = 3) -> None:
        """Load the model: a module, or the path of an archive or of a file with the function that the side names."""
        self.torch: Any = importlib.import_module("torch")
        self.program: Any = None
        if isinstance(model, str):
            function = side["options"]["function"]
            model = _call_in_file(model, function) if function else self.torch.export.load(model)
        if isinstance(model, self.torch.export.ExportedProgram):
            self.program, model = model, self.torch.export.unflatten(model)  # only this form has the submodules
        if not isinstance(model, self.torch.nn.Module):
            raise TypeError(f"it gives a {type(model).__name__}, and not a torch.nn.Module")
        self.module = model
        self.trace = CallRecorder(self.torch, model)

    @staticmethod
    def about() -> dict[str, Any]:
        return {"version": importlib.import_module("torch").__version__}

    def ask(self, request: dict[str, Any], arrays: list[np.ndarray]) -> tuple[dict[str, Any], list[np.ndarray]]:
        """Answer a request. Its field "for" asks for all "calls", for the "reasons" of one, or else for the outputs."""
        was_training = self.program is None and any(module.training for module in self.module.modules())
        with self.for_inference():
            if request["for"] == "reasons":
                return self.trace.reasons(request["call"], request["export_to"], request["flags"])
            feed = dict(zip(request["inputs"], arrays))
            if request["for"] == "calls":
                with self.trace.recording():
                    self.call(feed)
                return {"calls": self.trace.calls}, self.trace.arrays()
            outputs = list(tensors_in(self.torch, self.call(feed)))
        told = {"outputs": [name for name, _ in outputs], "was_training": was_training}
        return told, [as_numpy(self.torch, tensor) for _, tensor in outputs]

    @contextlib.contextmanager
    def for_inference(self) -> Iterator[None]:
        """Turn off training mode and gradients in the block.

        The module may be the caller's own, so it gets its modes back afterwards.
        """
        modes = {module: module.training for module in self.module.modules()}
        for module in modes:
            module.training = False
        try:
            with self.torch.no_grad():
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    def own_tensor(self) -> Any:
        """Return a tensor that has the module's device and its float type."""
        floats = (one for one in self.module.parameters() if one.is_floating_point())
        return next(floats, self.torch.zeros(()))

    def call(self, feed: Feed) -> Any:
        """Call the module with a feed: by keyword if the export has kept the arguments' names, and else in order."""
        own, given = self.own_tensor(), {}
        for name, array in feed.items():
            tensor = self.torch.from_numpy(array.copy()).to(own.device)
            given[name] = tensor.to(own.dtype) if tensor.is_floating_point() else tensor
        if self.program is not None:
            arguments, keywords = self.as_exported(given)
            return self.module(*arguments, **keywords)
        parameters = inspect.signature(self.module.forward).parameters
        named = [name for name, one in parameters.items() if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        fits_keywords = takes_any and (not named or not given.keys().isdisjoint(named))
        if given.keys() <= set(named) or fits_keywords:
            return self.module(**given)
        return self.module(*given.values())

    def as_exported(self, given: dict[str, Any]) -> tuple[Any, Any]:
        """Return the arguments and keywords for a module from an archive.

        An archive knows how its arguments were nested, and the values of those that were no tensors.
        """
        specs = [spec.arg for spec in self.program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
        names = [spec.name for spec in specs if not hasattr(spec, "value")]
        if len(names) != len(given):
            raise TypeError(f"it takes {', '.join(names)}, and the ONNX model {', '.join(given)}")
        by_name = given if given.keys() == set(names) else dict(zip(names, given.values()))
        flat = [spec.value if hasattr(spec, "value") else by_name[spec.name] for spec in specs]
        return self.torch.utils._pytree.tree_unflatten(flat, self.program.call_spec.in_spec)


def _call_in_file(path: str, name: str) -> Any:
    """Run a Python file, and return the result of its function `name`.

    The file may import its neighbours, as it could if Python ran it.
    """
    sys.path.insert(0, str(Path(path).resolve().parent))
    sys.argv = [path]
    defined = runpy.run_path(path)
    if not callable(defined.get(name)):
        raise NameError(f"it has no function '{name}'")
    return defined[name]()


class CallRecorder:
    """A CallRecorder records each call of a model's modules, with the tensors that go in and come out."""

    def __init__(self, torch: Any, model: Any) -> None:
        self.torch, self.model = torch, model
        # A call has a "name", a "class", its "parent" call, and its "inputs" and "outputs" as positions in `tensors`.
        self.calls: list[dict[str, Any]] = []
        self.tensors: list[Any] = []
        self.arguments: list[tuple[Any, Any, Any]] = []  # each call's module, arguments and keywords
        self.known: dict[tuple[int, int], tuple[Any, int]] = {}
        self.stack: list[int] = []
        self.bytes_kept = 0

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, module in self.model.named_modules():
                with contextlib.suppress(RuntimeError):  # a scripted module takes no hooks
                    hooks.enter_context(
                        module.register_forward_pre_hook(functools.partial(self.enter, name), with_kwargs=True)
                    )
                    hooks.enter_context(module.register_forward_hook(self.leave))
            yield

    def enter(self, name: str, module: Any, arguments: Any, keywords: Any) -> None:
        def kept(value: Any) -> Any:
            position = self.position_of(value) if self.torch.is_tensor(value) else None
            return value if position is None else self.tensors[position]

        parent = self.stack[-1] if self.stack else None
        self.stack.append(len(self.calls))
        inputs = self.positions_in((arguments, keywords))
        self.calls.append({"name": name, "class": class_of(module), "parent": parent, "inputs": inputs, "outputs": []})
        self.arguments.append((module, *self.torch.utils._pytree.tree_map(kept, (arguments, keywords))))

    def leave(self, module: Any, arguments: Any, result: Any) -> None:
        self.calls[self.stack.pop()]["outputs"] = self.positions_in(result)

    def positions_in(self, value: Any) -> list[int]:
        found = (self.position_of(tensor) for _, tensor in tensors_in(self.torch, value))
        return [position for position in found if position is not None]

    def position_of(self, tensor: Any) -> int | None:
        """Return a tensor's position in `tensors`, and add a copy if it is new. Return None if too much is kept.

        A copy is kept, since a later module may work in place. The values are compared too, since a change through
        .data does not raise a tensor's version.
        """
        reference, position = self.known.get((id(tensor), tensor._version), (lambda: None, 0))
        if reference() is tensor and self.torch.equal(self.tensors[position], tensor):
            return position
        self.bytes_kept += tensor.numel() * tensor.element_size()
        if self.bytes_kept > MOST_BYTES:
            return None
        self.known[id(tensor), tensor._version] = weakref.ref(tensor), len(self.tensors)
        self.tensors.append(tensor.detach().clone())
        return len(self.tensors) - 1

    def arrays(self) -> list[np.ndarray]:
        return [as_numpy(self.torch, tensor) for tensor in self.tensors]

    def reasons(self, call: int, export_to: str, flags: dict[str, Any]) -> tuple[dict[str, Any], list[np.ndarray]]:
        """Return one call's operators, whether it could be exported to `export_to`, and its outputs in training mode.

        Any of these may fail in the user's code, which only means that we know less.
        """
        module = self.arguments[call][0]
        told: dict[str, Any] = {"operators": [], "exported": False, "has_weights": bool(module.state_dict())}
        in_training = []
        with contextlib.suppress(Exception), operator_log(self.torch, told["operators"]):
            self.repeat(call, module)
        with contextlib.suppress(Exception):
            results = self.repeat(call, copy.deepcopy(module).train())
            in_training = [as_numpy(self.torch, tensor) for _, tensor in tensors_in(self.torch, results)]
        if export_to:
            with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.export(call, export_to, flags)
                told["exported"] = True
        return told, in_training

    def repeat(self, call: int, module: Any) -> Any:
        """Call `module` with copies of a recorded call's arguments."""
        copies = self.torch.utils._pytree.tree_map_only(self.torch.Tensor, self.torch.clone, self.arguments[call][1:])
        return module(*copies[0], **copies[1])

    def export(self, call: int, path: str, flags: dict[str, Any]) -> None:
        """Export one call's module, with that call's tensors as the example.

        The tensors become the inputs `given0` and so on, by their positions.
        """
        torch, (module, *given) = self.torch, self.arguments[call]
        pytree, positions = torch.utils._pytree, list(dict.fromkeys(self.calls[call]["inputs"]))
        order = {id(self.tensors[position]): number for number, position in enumerate(positions)}

        def forward(_: Any, *tensors: Any) -> Any:
            arguments, keywords = pytree.tree_map(
                lambda one: tensors[order[id(one)]] if id(one) in order else one, given
            )
            return tuple(tensor for _, tensor in tensors_in(torch, module(*arguments, **keywords)))

        alone = type("Alone", (torch.nn.Module,), {"forward": forward})().eval()
        alone.inner = module
        example = tuple(self.tensors[position].clone() for position in positions)
        torch.onnx.export(alone, example, path, input_names=[f"given{one}" for one in positions], **flags)


def operator_log(torch: Any, found: list[str]) -> Any:
    """Return a context that appends to `found` each operator that computes, with its arguments."""

    def described(value: Any) -> str:
        return f"Tensor{list(value.shape)}" if torch.is_tensor(value) else repr(value)

    def dispatch(_: Any, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        named = {**dict(zip((one.name for one in operator._schema.arguments), arguments)), **(keywords or {})}
        if not operator.is_view and operator.overloadpacket.__name__ != "clone":
            listed = ", ".join(f"{name}={described(value)}" for name, value in named.items())
            found.append(f"{operator.overloadpacket}({listed})")
        return operator(*arguments, **(keywords or {}))

    mode = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode
    return type("OperatorLog", (mode,), {"__torch_dispatch__": dispatch})()


def class_of(module: Any) -> str:
    """Return the name of a module's class. An archive's modules are all of one class, but remember the real one."""
    return str(getattr(module, "_ty", None) or type(module).__name__).rpartition(".")[2]


def tensors_in(torch: Any, value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield the tensors in a nested value, each with the last key on the way to it.

    They come in the order in which an exporter flattens them.
    """
    if torch.is_tensor(value):
        yield name, value
        return
    if isinstance(value, Mapping):
        parts = list(value.items())
    elif dataclasses.is_dataclass(value):
        parts = list(vars(value).items())
    elif isinstance(value, (list, tuple)):
        parts = list(zip(getattr(value, "_fields", [""] * len(value)), value))
    elif hasattr(value, "get_seq_length"):  # a cache of transformers
        parts = [("", [(layer.keys, layer.values) for layer in getattr(value, "layers", ())])]
    else:
        parts = []
    for key, part in parts if depth < MOST_DEPTH else ():
        yield from tensors_in(torch, part, str(key), depth + 1)


def as_numpy(torch: Any, tensor: Any) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().cpu().numpy()
