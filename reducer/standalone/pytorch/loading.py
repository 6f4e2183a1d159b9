"""Get the user's module: from a function in a file, from an archive, or as a copy of the caller's own."""

from __future__ import annotations

import inspect
import io
import json
import os
import runpy
import sys
import types
from pathlib import Path
from typing import Any

import torch


def load(path: str, options: dict[str, str]) -> Any:
    """Return what the file gives. The `options` name its "function", or hold the "imports" of a copy."""
    if options.get("imports"):
        sys.path += [folder for folder in json.loads(options["imports"]) if folder not in sys.path]
        # This file is no data of the user's. The reducer has just written it, into a folder that only they can read.
        return torch.load(path, weights_only=False)
    return _call_in_file(path, options["function"]) if options.get("function") else torch.export.load(path)


def _call_in_file(path: str, name: str) -> Any:
    """Run a Python file, and return the result of its function `name`.

    The file may import its neighbours, as it could if Python ran it.
    """
    sys.path.insert(0, str(Path(path).resolve().parent))
    sys.argv = [path]
    # Scripting a module, and the dynamo exporter, look for the source of its class under its module's name.
    home = sys.modules["users_model"] = types.ModuleType("users_model")
    defined = runpy.run_path(os.path.abspath(path), run_name=home.__name__)
    vars(home).update(defined)
    if not callable(defined.get(name)):
        raise NameError(f"it has no function '{name}'")
    return defined[name]()


def save_copy(module: Any, path: Path) -> None:
    """Write a module for `load`, with the classes that were defined in a script or a notebook."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, (torch.jit.ScriptModule, torch.export.ExportedProgram)):
                format_, content = torch.jit if isinstance(value, torch.nn.Module) else torch.export, io.BytesIO()
                format_.save(value, content)
                return format_.load, (io.BytesIO(content.getvalue()),)
            if isinstance(value, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(value):
                return object.__new__, (type(value),), vars(value)  # its own method refuses
            return super().reducer_override(value)

    torch.save(module, path, pickle_module=types.SimpleNamespace(__name__="cloudpickle", Pickler=Pickler))


class Archive(torch.nn.Module):
    """An Archive takes the tensors of an exported program one by one, however they were nested."""

    def __init__(self, program: Any) -> None:
        super().__init__()
        self.program, self.module = program, torch.export.unflatten(program)  # only this form has the submodules
        self.specs = [spec.arg for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]

    def signature(self) -> inspect.Signature:
        names = [spec.name for spec in self.specs if not hasattr(spec, "value")]
        return inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names])

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        given = self.signature().bind(*arguments, **keywords).arguments
        flat = [spec.value if hasattr(spec, "value") else given[spec.name] for spec in self.specs]
        nested, named = torch.utils._pytree.tree_unflatten(flat, self.program.call_spec.in_spec)
        return self.module(*nested, **named)
