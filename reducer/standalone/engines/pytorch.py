"""The user's PyTorch model, as the truth for its export. It is their own code, and is run as such."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import runpy
import sys
from pathlib import Path
from typing import Any, Iterator

import numpy as np

from .pytorch_calls import Trace, as_numpy, tensors_in
from .session import Feed, Session


class PyTorch(Session):
    def __init__(self, model: Any, side: dict[str, Any], log_level: int = 3) -> None:
        """`model` is a module, or the path of an archive, or of a file with the function that the side names."""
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
        self.trace = Trace(self.torch, model)

    @staticmethod
    def about() -> dict[str, Any]:
        return {"version": importlib.import_module("torch").__version__}

    def ask(self, request: dict[str, Any], arrays: list[np.ndarray]) -> tuple[dict[str, Any], list[np.ndarray]]:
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
        """The module may be the caller's own, so it gets its modes back."""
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
        """One that has the module's device and its float type."""
        floats = (one for one in self.module.parameters() if one.is_floating_point())
        return next(floats, self.torch.zeros(()))

    def call(self, feed: Feed) -> Any:
        """By keyword if the export has kept the arguments' names, and else in order."""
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
        if (
            given.keys() <= set(named)
            or (takes_any and not given.keys().isdisjoint(named))
            or (takes_any and not named)
        ):
            return self.module(**given)
        return self.module(*given.values())

    def as_exported(self, given: dict[str, Any]) -> tuple[Any, Any]:
        """An archive knows how its arguments were nested, and the values of those that were no tensors."""
        specs = [spec.arg for spec in self.program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
        names = [spec.name for spec in specs if not hasattr(spec, "value")]
        if len(names) != len(given):
            raise TypeError(f"it takes {', '.join(names)}, and the ONNX model {', '.join(given)}")
        by_name = given if given.keys() == set(names) else dict(zip(names, given.values()))
        flat = [spec.value if hasattr(spec, "value") else by_name[spec.name] for spec in specs]
        return self.torch.utils._pytree.tree_unflatten(flat, self.program.call_spec.in_spec)


def _call_in_file(path: str, name: str) -> Any:
    """The file may import its neighbours, as it could if Python ran it."""
    sys.path.insert(0, str(Path(path).resolve().parent))
    sys.argv = [path]
    defined = runpy.run_path(path)
    if not callable(defined.get(name)):
        raise NameError(f"it has no function '{name}'")
    return defined[name]()
