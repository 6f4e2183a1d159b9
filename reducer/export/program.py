"""Hold the calls of PyTorch's functions that a module makes, cut them down, and write them as Python.

A program has none of the user's names or code. Its tensors are the user's until each has got a way to be drawn.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

METHOD, GETTER, SETTER = "torch.Tensor.", ".__get__", ".__set__"
SIGNS = {"floordiv": "//", "mod": "%", "pow": "**", "and": "&", "or": "|", "xor": "^", "eq": "==", "lshift": "<<"}
SIGNS |= {"rshift": ">>", "sub": "-", "truediv": "/", "matmul": "@"}


@dataclass(frozen=True)
class Read:
    """A Read is a step's use of a variable. The operand is the value that the variable had then."""

    variable: int
    operand: int


@dataclass(frozen=True)
class Code:
    """This is an argument that is written as it stands, such as torch.float32."""

    text: str


@dataclass(frozen=True)
class Operand:
    """An operand describes one of the user's tensors. A complex one has a last axis of two reals."""

    shape: Sequence[int]
    type: str
    is_constant: bool  # it depends on no input of the module, so an exporter knows its values
    is_complex: bool
    least: float
    most: float
    specials: Sequence[str]  # which of "inf", "-inf" and "nan" it holds
    values: Any  # nested lists, if it is small
    draw: str = ""  # Python that draws it, with {shape} in the place of its shape; "" while it is the user's


@dataclass(frozen=True)
class Step:
    """A step is one call of one of PyTorch's functions."""

    function: str
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    results: Sequence[int | None]  # variables, and None for what is no tensor
    is_sequence: bool
    complex: Sequence[int]  # the results that are complex

    @property
    def name(self) -> str:
        return self.function.removesuffix(GETTER).removesuffix(".default").rpartition(".")[2]

    @property
    def leaves(self) -> list[Any]:
        """These are the tensors, numbers, texts and other plain values among its arguments."""
        found: list[Any] = []
        self.with_leaves(found.append)
        return found

    @property
    def reads(self) -> list[Read]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Read)]

    @property
    def works_in_place(self) -> bool:
        gives_its_operand = any(read.variable in self.results for read in self.reads[:1])
        return gives_its_operand or self.function.endswith(("__setitem__", SETTER))

    def with_leaves(self, change: Callable[[Any], Any]) -> "Step":
        arguments = [_map_leaves(change, one) for one in self.arguments]
        return replace(
            self, arguments=arguments, keywords={key: _map_leaves(change, one) for key, one in self.keywords.items()}
        )


class Input(NamedTuple):
    """An Input is a variable that a program reads before any of its steps has made it."""

    name: str
    position: int  # among the operands
    operand: Operand


@dataclass(frozen=True)
class Program:
    """A program is some steps of one module, with all the operands that the module's steps have read."""

    steps: Sequence[Step]
    operands: Sequence[Operand]

    @staticmethod
    def of(answer: Mapping[str, Any]) -> "Program":
        """Read the worker's answer to a request for steps."""
        steps = [
            Step(
                **one
                | {
                    "arguments": list(map(_parse, one["arguments"])),
                    "keywords": {key: _parse(value) for key, value in one["keywords"].items()},
                }
            )
            for one in answer["steps"]
        ]
        return Program(steps, [Operand(**one) for one in answer["operands"]])

    @cached_property
    def inputs(self) -> dict[int, Input]:
        """This maps each variable that comes from outside to its name and first value."""
        found: dict[int, Input] = {}
        made: set[int | None] = set()
        for step in self.steps:
            for read in step.reads:
                if read.variable not in made and read.variable not in found:
                    operand = self.operands[read.operand]
                    number = sum(other.operand.is_constant == operand.is_constant for other in found.values())
                    found[read.variable] = Input(
                        f"{'w' if operand.is_constant else 'x'}{number}", read.operand, operand
                    )
            made.update(step.results)
        return found

    @property
    def fed(self) -> list[Input]:
        return [one for one in self.inputs.values() if not one.operand.is_constant]

    @property
    def function_names(self) -> list[str]:
        return list(dict.fromkeys(step.name for step in self.steps))

    def with_operands(self, changed: Mapping[int, Operand]) -> "Program":
        return replace(self, operands=[changed.get(position, one) for position, one in enumerate(self.operands)])

    def with_leaves(self, change: Callable[[Any], Any]) -> "Program":
        return replace(self, steps=[step.with_leaves(change) for step in self.steps])

    def calls(self) -> list[str]:
        """Return each step as a line for the user, with the shapes of its tensors."""

        def shape_of(read: Read) -> str:
            operand = self.operands[read.operand]
            return f"{'Tensor' if operand.type == 'float32' else operand.type}{list(operand.shape)}"

        return [_call(step, shape_of).replace("_ = 1 if ", "if ").removesuffix(" else 0") for step in self.steps]

    def model_source(self) -> str:
        """Return Python that defines `model`, with all that an export of it depends on."""
        constants = [one for one in self.inputs.values() if one.operand.is_constant]
        lines = ["class Model(torch.nn.Module):"]
        if constants:
            lines += ["    def __init__(self):", "        super().__init__()"]
            lines += [*(f'        self.register_buffer("{one.name}", {_tensor(one)})' for one in constants), ""]
        lines.append(f"    def forward({', '.join(['self', *(one.name for one in self.fed)])}):")
        lines += [f"        {line}" for line in self._body()]
        return "\n".join([*lines, "", "", "torch.manual_seed(0)", "model = Model().eval()"])

    def source(self) -> str:
        """Return Python that defines `model` and `inputs`. A tensor that is the user's is taken from a list `real`."""
        inputs = ", ".join(map(_tensor, self.fed))
        return f"{self.model_source()}\ninputs = ({inputs}{',' if len(self.fed) == 1 else ''})"

    def _body(self) -> Iterator[str]:
        names = {key: f"self.{one.name}" if one.operand.is_constant else one.name for key, one in self.inputs.items()}
        # A step that works in place may change any tensor of which its operand is a view.
        is_in_place = any(step.works_in_place for step in self.steps)
        first_operands = [step.reads[0].variable for step in self.steps if step.reads and is_in_place]
        changed = [key for key in self.inputs if key in first_operands]
        for key, one in self.inputs.items():
            value = f"torch.view_as_complex({names[key]})" if one.operand.is_complex else names[key]
            value += ".clone()" if key in changed else ""
            if value != names[key]:
                names[key] = one.name
                yield f"{one.name} = {value}"
        made: list[int] = []
        for step in self.steps:
            line = _call(step, lambda read: names[read.variable])
            for key in (key for key in step.results if key is not None and key not in names):
                names[key] = f"y{len(made)}"
                made.append(key)
            targets = ", ".join("_" if key is None else names[key] for key in step.results)
            is_kept = any(key is not None for key in step.results)
            yield f"{targets}{',' if step.is_sequence and len(step.results) == 1 else ''} = {line}" if is_kept else line
        read = {read.variable for step in self.steps for read in step.reads}
        results = [*changed, *made] if is_in_place else [key for key in made if key not in read]
        complex_ones = {key for step in self.steps for key in step.complex}
        complex_ones |= {key for key in changed if self.inputs[key].operand.is_complex}
        given = [f"torch.view_as_real({names[key]})" if key in complex_ones else names[key] for key in results]
        yield f"return {', '.join(given or [f'{name}.clone()' for name in list(names.values())[:1]])}"


def _parse(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    if kind in ("code", "tensor"):
        return Code(content) if kind == "code" else Read(*content)
    parts = list(map(_parse, content))
    return slice(*parts) if kind == "slice" else tuple(parts) if kind == "tuple" else parts


def _map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, slice):
        return slice(*_map_leaves(change, [value.start, value.stop, value.step]))
    if isinstance(value, list | tuple):
        return type(value)(_map_leaves(change, part) for part in value)
    return change(value)


def _tensor(one: Input) -> str:
    """Return the Python that gives an input its values."""
    if not one.operand.draw:
        return f"real[{one.position}].clone()"
    code = one.operand.draw.replace("{shape}", str(tuple(one.operand.shape)))
    return code.replace("{size}", str(math.prod(one.operand.shape)))


def _call(step: Step, name_of: Callable[[Read], str]) -> str:
    """Return a step as people would write it: a method on its tensor, and an index or an operator with its signs."""
    given = [literal(one, name_of) for one in step.arguments]
    named = [f"{key}={literal(one, name_of)}" for key, one in step.keywords.items()]
    if not step.function.startswith(METHOD) or not given:
        return f"{step.function}({', '.join([*given, *named])})"
    method, tensor = step.function.removeprefix(METHOD), given[0]
    if method.endswith(GETTER):
        return f"{tensor}.{method.removesuffix(GETTER)}"
    if method.endswith(SETTER):
        return f"{tensor}.{method.removesuffix(SETTER)} = {given[1]}"
    if method in ("__getitem__", "__setitem__"):
        return f"{tensor}[{_index(step.arguments[1], name_of)}]" + "".join(f" = {value}" for value in given[2:])
    if method == "__bool__":
        return f"_ = 1 if {tensor} else 0"
    operator = method[2:-2] if method.startswith("__") and len(given) == 2 else ""
    if operator in SIGNS:
        return f"{tensor} {SIGNS[operator]} {given[1]}"
    if operator.startswith("r") and operator[1:] in SIGNS:
        return f"({given[1]}) {SIGNS[operator[1:]]} {tensor}"
    return f"{tensor}.{method}({', '.join([*given[1:], *named])})"


def _index(value: Any, name_of: Callable[[Read], str]) -> str:
    def part(one: Any) -> str:
        if not isinstance(one, slice):
            return literal(one, name_of)
        ends = ("" if end is None else literal(end, name_of) for end in (one.start, one.stop, one.step))
        return ":".join(ends).removesuffix(":") or ":"

    return ", ".join(map(part, value)) if isinstance(value, tuple) and value else part(value)


def literal(value: Any, name_of: Callable[[Read], str] = str) -> str:
    """Return an argument as Python."""
    if isinstance(value, Read):
        return name_of(value)
    if isinstance(value, Code):
        return value.text
    if isinstance(value, slice):
        return f"slice{literal((value.start, value.stop, value.step), name_of)}"
    if isinstance(value, list | tuple):
        parts = ", ".join(literal(part, name_of) for part in value)
        return f"[{parts}]" if isinstance(value, list) else f"({parts}{',' if len(value) == 1 else ''})"
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)
