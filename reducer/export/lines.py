"""Write the lines that export the user's whole model. The worker runs them, and the summary prints them."""

import ast
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..model.inputs import Port
from .trials import Exporter
from .truth import TorchTruth

MODE = """class InOtherTerms(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        others = {{{table}}}
        return others.get(getattr(function, '__name__', ''), function)(*args, **(kwargs or {{}}))"""


@dataclass(frozen=True)
class Way:
    """A way is one manner of exporting a model."""

    exporter: Exporter
    in_other_terms: tuple[str, ...] = ()  # the names of functions
    scripted: tuple[str, ...] = ()  # the names of modules


def export_lines(truth: TorchTruth, way: Way, path: Path) -> str:
    """Return Python that exports `model` with the names and the open sizes of the truth's inputs and outputs.

    It takes the example from variables that are named after the inputs.
    """
    inputs, variables = list(truth.caller.inputs.values()), list(truth.caller.variables.values())
    lines = [_scripting(name) for name in way.scripted]
    exported = "model.eval()"
    if way.in_other_terms or not _is_called_plainly(truth):
        lines += [*_other_terms(way.in_other_terms), *_wrapper(truth, bool(way.in_other_terms))]
        exported = "Wrapper().eval()"
    example = f"({', '.join(variables)}{',' * (len(variables) == 1)})"
    if way.scripted:  # the exporter's own tracer refuses a scripted module
        exported = f"torch.jit.trace({exported}, {example}, strict=False)"
    arguments = [exported, example, repr(str(path))]
    arguments += [
        f"input_names={[port.name for port in inputs]}",
        f"output_names={[port.name for port in truth.outputs]}",
    ]
    sizes = {port.name: open_axes(port) for port in (*inputs, *truth.outputs)}
    if way.exporter.is_dynamo and any(sizes[port.name] for port in inputs):
        arguments.append(f"dynamic_shapes={[sizes[port.name] or None for port in inputs]}")
    elif any(sizes[port.name] for port in inputs):
        arguments.append(f"dynamic_axes={ {name: axes for name, axes in sizes.items() if axes} }")
    return "\n".join([*lines, f"torch.onnx.export({', '.join([*arguments, *way.exporter.arguments])})"])


def open_axes(port: Port) -> dict[int, str]:
    """Return a name for each of a port's open sizes."""
    dims = enumerate(port.dims or ())
    return {axis: dim or f"{port.name}_{axis}" for axis, dim in dims if not isinstance(dim, int)}


def _is_called_plainly(truth: TorchTruth) -> bool:
    """Return whether the exporter's own call of the module, and its own order of outputs, are ours."""
    called, parameters = truth.called, truth.caller.about["parameters"]
    takes_just_these = len(parameters) == len(called.wiring.arguments) and not any(
        "VAR_" in one["kind"] for one in parameters
    )
    gives_just_these = list(truth.positions) == list(range(len(called.paths))) and not any(
        "." in path for path in called.paths
    )
    return called.wiring.arguments == tuple(truth.caller.variables.values()) and takes_just_these and gives_just_these


def _scripting(name: str) -> str:
    if not name:
        return "model = torch.jit.script(model)"
    parent, _, child = name.rpartition(".")
    return f"setattr(model.get_submodule({parent!r}), {child!r}, torch.jit.script(model.get_submodule({name!r})))"


def _wrapper(truth: TorchTruth, has_other_terms: bool) -> list[str]:
    call = f"result = {truth.called.wiring.code('self.model')}"
    body = ["with InOtherTerms():", f"    {call}"] if has_other_terms else [call]
    return [
        "class Wrapper(torch.nn.Module):",
        "    def __init__(self):",
        "        super().__init__()",
        "        self.model = model",
        f"    def forward({', '.join(['self', *truth.caller.variables.values()])}):",
        *(f"        {line}" for line in body),
        f"        return {', '.join(f'result{truth.called.paths[at]}' for at in truth.positions)}",
    ]


def with_other_terms(functions: Collection[str]) -> tuple[str, ...]:
    """Return those of these functions that can be said in other terms."""
    return tuple(name for name in _definitions() if name in functions)


def _other_terms(names: Sequence[str]) -> list[str]:
    """Return the source of these functions and of those that they call, and of the mode that puts them in place."""
    if not names:
        return []
    definitions, needed = _definitions(), list(names)
    for name in needed:
        used = (node.id for node in ast.walk(definitions[name]) if isinstance(node, ast.Name))
        needed += [one for one in dict.fromkeys(used) if one in definitions and one not in needed]
    sources = [ast.unparse(definitions[name]) for name in needed]
    table = ", ".join(f"{name!r}: {name}" for name in names)
    return [*["import math"] * any("math." in source for source in sources), *sources, MODE.format(table=table)]


@cache
def _definitions() -> dict[str, ast.FunctionDef]:
    """Return the functions of `other_terms.py`, without their annotations."""
    module = ast.parse(Path(__file__).with_name("other_terms.py").read_bytes())
    functions = [node for node in module.body if isinstance(node, ast.FunctionDef)]
    for function in functions:
        function.returns = None
        for parameter in (node for node in ast.walk(function) if isinstance(node, ast.arg)):
            parameter.annotation = None
    return {function.name: function for function in functions}
