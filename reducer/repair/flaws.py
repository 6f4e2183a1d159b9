"""Define the flaws that a model can have, and a repair as data."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from onnx import ModelProto, NodeProto

from ..model.graph import key_of


class Flaw(enum.Enum):
    """A flaw is a way in which a model is wrong on every engine, or for one release."""

    FROZEN_SIZE = enum.auto()
    STALE_SHAPES = enum.auto()
    STRAY_ATTRIBUTE = enum.auto()
    LATER_ATTRIBUTE = enum.auto()
    EARLIER_ATTRIBUTE = enum.auto()
    IR_VERSION = enum.auto()
    OPSET = enum.auto()
    OPSET_NUMBER = enum.auto()
    NO_KERNEL = enum.auto()
    DANGLING_INPUT = enum.auto()


class Repair(NamedTuple):
    """A repair holds a flaw and the model without it, under the user's names."""

    flaw: Flaw
    model: ModelProto
    nodes: Sequence[str] = ()
    subject: str = ""  # the input, attribute or operator that it is about
    old: str = ""  # a size, version or type as it was, and as it is now
    new: str = ""


def label(node: NodeProto) -> str:
    """Return the name by which the user knows a node. An unnamed one goes by its output."""
    return node.name or key_of(node)
