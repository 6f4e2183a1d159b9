"""Write the nodes of a long rewrite as formulas, as in `(index + 0.5) / scale`.

Sizes and positions are computed in the graph, so that a rewrite holds at every size. An engine folds them where the
sizes are fixed. They are computed in float32, since old opsets lack most operators for whole numbers.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ...model import graph, tensors
from ...model.graph import key_of
from .place import Place

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
LEAST_OPSET = 11  # it has Range
AXES_ARE_AN_OPERAND = 13  # for Unsqueeze and ReduceSum, from this opset on
ALLOWS_ZERO = 14
Operand: TypeAlias = "Tensor | float | Sequence[float] | np.ndarray"


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor is a value in the graph that is being built. Arithmetic on it adds nodes."""

    builder: "Builder"
    name: str
    element_type: int

    def __add__(self, other: Operand) -> "Tensor":
        return self.builder.op("Add", self, other)

    def __sub__(self, other: Operand) -> "Tensor":
        return self.builder.op("Sub", self, other)

    def __rsub__(self, other: float) -> "Tensor":
        return self.builder.op("Sub", other, self)

    def __mul__(self, other: Operand) -> "Tensor":
        return self.builder.op("Mul", self, other)

    def __truediv__(self, other: Operand) -> "Tensor":
        return self.builder.op("Div", self, other)

    def __neg__(self) -> "Tensor":
        return self.builder.op("Neg", self)

    def __lt__(self, other: Operand) -> "Tensor":
        return self.builder.op("Less", self, other, result=BOOL)

    def __gt__(self, other: Operand) -> "Tensor":
        return self.builder.op("Greater", self, other, result=BOOL)

    def __or__(self, other: "Tensor") -> "Tensor":
        return self.builder.op("Or", self, other)

    def equals(self, other: Operand) -> "Tensor":
        return self.builder.op("Equal", self, other, result=BOOL)

    def apply(self, op_type: str, *others: Operand, **attributes: Any) -> "Tensor":
        """Return the result of an operator whose operands and result all have this tensor's type."""
        return self.builder.op(op_type, self, *others, **attributes)

    def to(self, element_type: int) -> "Tensor":
        is_same = element_type == self.element_type
        return self if is_same else self.builder.op("Cast", self, result=element_type, to=element_type)

    def clip(self, least: Operand, most: Operand) -> "Tensor":
        return self.apply("Min", most).apply("Max", least)

    def modulo(self, period: "Tensor") -> "Tensor":
        """Return the remainder, which is never negative."""
        return self - (self / period).apply("Floor") * period

    def choose(self, if_true: Operand, if_false: "Tensor") -> "Tensor":
        return self.builder.op("Where", self, if_true, if_false, result=if_false.element_type)

    def take(self, indices: Operand, axis: int = 0) -> "Tensor":
        whole = indices.to(INT64) if isinstance(indices, Tensor) else self.builder.constant(indices, INT64)
        return self.apply("Gather", whole, axis=axis)

    def shape(self) -> "Tensor":
        return self.builder.op("Shape", self, result=INT64)

    def size(self, axis: int) -> "Tensor":
        """Return the size of one axis, as a float."""
        return self.shape().take(axis).to(FLOAT)

    def up_to(self) -> "Tensor":
        """Return the numbers from 0 up to this scalar."""
        return self.builder.op("Range", 0, self.to(INT64), 1).to(FLOAT)

    def unsqueeze(self, *axes: int) -> "Tensor":
        return self._along("Unsqueeze", axes) if axes else self

    def with_trailing_axes(self, own_rank: int, count: int) -> "Tensor":
        return self.unsqueeze(*range(own_rank, own_rank + count))

    def sum(self, axis: int, keepdims: bool = False) -> "Tensor":
        return self._along("ReduceSum", [axis], keepdims=int(keepdims))

    def reshape(self, shape: "Tensor") -> "Tensor":
        for_empty = {"allowzero": 1} if self.builder.place.opset >= ALLOWS_ZERO else {}
        return self.apply("Reshape", shape.to(INT64), **for_empty)

    def _along(self, op_type: str, axes: Sequence[int], **attributes: Any) -> "Tensor":
        if self.builder.place.opset < AXES_ARE_AN_OPERAND:
            return self.apply(op_type, axes=list(axes), **attributes)
        return self.apply(op_type, self.builder.constant(axes, INT64), **attributes)


@dataclass
class Builder:
    """A builder collects the nodes that take the place of one node."""

    place: Place
    nodes: list[NodeProto] = field(default_factory=list)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def operand(self, position: int) -> Tensor:
        return Tensor(self, self.place.node.input[position], self.place.element_type(position))

    def op(self, op_type: str, *operands: Operand, result: int = 0, **attributes: Any) -> Tensor:
        """Add a node. Plain numbers, and the result unless `result` names a type, get the type of its first tensor."""
        like = next((one.element_type for one in operands if isinstance(one, Tensor)), result)
        like = result if op_type == "Where" else like
        names = [(one if isinstance(one, Tensor) else self.constant(one, like)).name for one in operands]
        self.nodes.append(self.place.new(op_type, names, self._new_name(), **attributes))
        return Tensor(self, self.nodes[-1].output[0], result or like)

    def _new_name(self) -> str:
        """Return a name that no value has, even if this node has been rewritten before."""
        names = (self.place.value(str(number)) for number in self._numbers)
        return next(name for name in names if name not in self._taken)

    @cached_property
    def _taken(self) -> set[str]:
        return {name for node in graph.all_nodes(self.place.model) for name in node.output}

    def constant(self, value: Operand, element_type: int = FLOAT) -> Tensor:
        return self.op("Constant", result=element_type, value=tensors.to_tensor("", np.asarray(value), element_type))

    def stack(self, scalars: Sequence[Tensor]) -> Tensor:
        return self.op("Concat", *(one.unsqueeze(0) for one in scalars), axis=0)

    def branch(self, condition: Tensor, if_true: Callable[[], Tensor], if_false: Callable[[], Tensor]) -> Tensor:
        """Add an If, whose branches are built by the two functions."""
        outer, bodies = self.nodes, {}
        for name, build in (("then_branch", if_true), ("else_branch", if_false)):
            self.nodes = []
            result = build()
            declared = helper.make_tensor_value_info(result.name, result.element_type, None)
            bodies[name] = helper.make_graph(self.nodes, name, [], [declared])
        self.nodes = outer
        return self.op("If", condition, result=result.element_type, **bodies)

    def finish(self, result: Tensor) -> list[NodeProto]:
        """Return all nodes, with this tensor as the replaced node's output."""
        if not self.nodes or self.nodes[-1].output[0] != result.name:
            result.apply("Identity")
        self.nodes[-1].output[0] = key_of(self.place.node)
        return self.nodes
