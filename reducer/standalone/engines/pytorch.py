"""Run the user's PyTorch model, as the truth for its export. It is their own code, and is run as such.

The reducer decides how the model is called and exported, and sends that as Python. So what it prints is what has run.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from typing import Any, Dict, List, Tuple

import numpy as np
import torch

from ..pytorch import exporting, loading
from ..pytorch.nested import arrays_in, as_numpy, tensors_in, type_name
from ..pytorch.recording import CallRecorder
from ..pytorch.state import SavedState, fast_attention
from ..pytorch.steps import StepRecorder, noting_kernels
from .session import Session

Reply = Tuple[Dict[str, Any], List[np.ndarray]]


class PyTorch(Session):
    """A PyTorch holds the user's module, and answers requests about it."""

    def __init__(self, model: Any, side: dict[str, Any], log_level: int = 3) -> None:
        """Load the model, which is a path or the module itself."""
        model = loading.load(model, side["options"]) if isinstance(model, str) else model
        if isinstance(model, torch.export.ExportedProgram):
            self.model = loading.Archive(model)
            self.module, self.signature = self.model.module, self.model.signature()
        elif isinstance(model, torch.nn.Module):
            self.model = self.module = getattr(model, "_orig_mod", model)  # what torch.compile has wrapped
            self.signature = _signature_of(self.module)
        else:
            raise TypeError(f"it gives a {type(model).__name__}, and not a torch.nn.Module")
        self.was_training = self.model is self.module and any(one.training for one in self.module.modules())
        if self.model is self.module:
            self.module.eval()
        floats = (one for one in self.module.parameters() if one.is_floating_point())
        self.weight = next(floats, torch.zeros(()))
        self.state = SavedState(self.module)
        self.recorder = CallRecorder(self.module)
        self.operands: list[Any] = []  # of the last steps

    @staticmethod
    def about() -> dict[str, Any]:
        return {"version": torch.__version__}

    def ask(self, request: dict[str, Any], arrays: list[np.ndarray]) -> Reply:
        """Answer a request with the method `answer_X`, where X is the request's field "for"."""
        if not request.get("goes_on"):
            self.state.restore()
        with torch.no_grad(), fast_attention(bool(request.get("is_fast"))):
            return getattr(self, f"answer_{request['for']}")(request, arrays)

    def answer_signature(self, request: dict[str, Any], arrays: list[np.ndarray]) -> Reply:
        parameters = [
            {
                "name": one.name,
                "kind": one.kind.name,
                "is_required": one.default is one.empty,
                "flag": one.default if isinstance(one.default, bool) else None,
            }
            for one in self.signature.parameters.values()
        ]
        return {
            "parameters": parameters,
            "float_type": type_name(self.weight),
            "was_training": self.was_training,
            "is_archive": self.model is not self.module,
            "may_pack": any(isinstance(one, torch.nn.TransformerEncoder) for one in self.module.modules()),
            "names": [name for name, _ in (*self.module.named_modules(), *self.module.named_parameters())],
        }, []

    def answer_outputs(self, request: dict[str, Any], arrays: list[np.ndarray]) -> Reply:
        """Evaluate the request's "call", and return the tensors of its result."""
        outputs = list(tensors_in(eval(request["call"], self._names(request, arrays)), with_numbers=True))
        told = {"keys": [one.key for one in outputs], "paths": [one.path for one in outputs]}
        return {**told, "changed": self.state.changed_modules()}, [as_numpy(one.tensor) for one in outputs]

    def answer_calls(self, request: dict[str, Any], arrays: list[np.ndarray]) -> Reply:
        """Evaluate the request's "call", and return the calls of all modules, with their tensors."""
        recorder = self.recorder = CallRecorder(self.module)
        names = self._names(request, arrays)
        with recorder.recording():
            result = eval(request["call"], names)
        outputs = [recorder.position_of(found.tensor) for found in tensors_in(result, with_numbers=True)]
        told = {"calls": recorder.calls, "outputs": outputs, "has_sizes_from_data": recorder.has_sizes_from_data}
        return told, [as_numpy(tensor) for tensor in recorder.tensors]

    def answer_repeat(self, request: dict[str, Any], arrays: list[np.ndarray]) -> Reply:
        """Repeat a recorded call, perhaps "in_training", or with relative "noise" on the tensors between modules."""
        call, noise = request["call"], request.get("noise", 0)
        module, inputs = self.recorder.module_of(call), self.recorder.inputs_of(call)
        if request.get("in_training"):
            module = copy.deepcopy(module)
            module.train()
        with contextlib.ExitStack() as hooks:
            if noise:
                add_noise = functools.partial(_with_noise, noise, torch.Generator().manual_seed(request["seed"]))
                inputs = list(map(add_noise, inputs))
                for inner in list(module.modules())[1:]:
                    hooks.enter_context(inner.register_forward_hook(lambda _, given, result: add_noise(result)))
            return {}, arrays_in(self.recorder.repeat(call, module, inputs))

    def answer_steps(self, request: dict[str, Any], arrays: list[np.ndarray]) -> Reply:
        """Repeat a recorded call, and return the functions that it calls. Later requests may use their operands."""
        inputs = self.recorder.inputs_of(request["call"])
        steps = StepRecorder(inputs)
        self.recorder.repeat(request["call"], functools.partial(self._record_steps, steps, request["call"]), inputs)
        self.operands = steps.operands
        return {"steps": steps.steps, "operands": steps.facts}, []

    def answer_export(self, request: dict[str, Any], arrays: list[np.ndarray]) -> Reply:
        """Run a `model` on its `inputs`, and then run the request's "export" of them, if it has one.

        The model is a recorded "call", or else its "source" defines it. The reply has its inputs, then its outputs.
        """
        names = {"torch": torch, "real": self.operands, "path": request["path"], "__name__": "__main__"}
        if "call" in request:
            module, inputs = self.recorder.module_of(request["call"]), self.recorder.inputs_of(request["call"])

            def forward(*given: Any) -> Any:
                return self.recorder.repeat(request["call"], module, given)

            names.update(model=exporting.as_module(forward, len(inputs), module), inputs=tuple(inputs))
        else:
            exec(request["source"], names)
        given, copies = arrays_in([one.clone() for one in names["inputs"]]), [one.clone() for one in names["inputs"]]
        kernels: list[str] = []
        with noting_kernels(kernels):
            outputs = names["model"](*copies)
        results = [array.copy() for array in arrays_in(outputs)]
        self.state.restore()
        raised = exporting.run_quietly(request["export"], names, self.module)
        return {"inputs": len(given), "raised": raised, "kernels": kernels}, [*given, *results]

    def answer_script(self, request: dict[str, Any], arrays: list[np.ndarray]) -> Reply:
        """Run the request's "source", which exports the whole model."""
        children = [(module, dict(module._modules.items())) for module in self.module.modules()]
        try:
            return {"raised": exporting.run_quietly(request["source"], self._names(request, arrays), self.module)}, []
        finally:
            for module, before in children:  # the source may have put a scripted module in the place of one
                for name in (name for name in before if module._modules[name] is not before[name]):
                    module._modules[name] = before[name]

    def _record_steps(self, steps: StepRecorder, call: int, /, *arguments: Any, **keywords: Any) -> Any:
        with steps.recording():
            return self.recorder.module_of(call)(*arguments, **keywords)

    def _names(self, request: dict[str, Any], arrays: list[np.ndarray]) -> dict[str, Any]:
        """Return the names that a request's Python may use. Its "inputs" give each array a name and a type."""
        tensors = {
            name: torch.from_numpy(array.copy()).to(self.weight.device, getattr(torch, kind, None))
            for (name, kind), array in zip(request["inputs"], arrays)
        }
        return {"torch": torch, "model": self.model, "__name__": "__main__", **tensors}


def _signature_of(module: Any) -> inspect.Signature:
    schema = getattr(module.forward, "schema", None)  # a scripted module has one, and no signature
    if schema is None:
        return inspect.signature(module.forward)
    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    defaults = [one.default_value if one.has_default_value() else empty for one in schema.arguments]
    parameters = [inspect.Parameter(one.name, kind, default=value) for one, value in zip(schema.arguments, defaults)]
    return inspect.Signature(parameters[1:])


def _with_noise(size: float, random: Any, value: Any) -> Any:
    """Return a float tensor with relative noise. Anything else stays, and so do whole numbers, which may be a mask."""
    if not torch.is_tensor(value) or not value.is_floating_point() or torch.equal(value, value.round()):
        return value
    return (value * (1 + size * torch.randn(value.shape, generator=random).to(value.device))).to(value.dtype)
