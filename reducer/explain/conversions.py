"""What was found about a conversion or an export, as plain data."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .locate import Point
from .measures import Measures


class Region(NamedTuple):
    converted: Sequence[str]  # its nodes in each model
    original: Sequence[str]
    share_left: float | None  # with it and those before it restored; None if that was not measured, or does not run


class Reason(enum.Enum):
    """Why a module's export is wrong, as a run has shown it."""

    TRAINING = enum.auto()
    RANDOM = enum.auto()
    BRANCH = enum.auto()
    SIZE = enum.auto()
    FROZEN = enum.auto()
    EXAMPLE = enum.auto()
    OPERATOR = enum.auto()
    OPSET = enum.auto()
    REFERENCE = enum.auto()
    UNKNOWN = enum.auto()


class WrongModule(NamedTuple):
    name: str  # qualified; empty for the model's own code
    kind: str
    share: float  # the error of its nodes on PyTorch's own inputs
    nodes: Sequence[str]
    reason: Reason
    operators: Sequence[str]  # PyTorch's, with their arguments, if those are at fault


@dataclass(frozen=True)
class Conversion:
    share: float | None  # the converted model's error; None if it does not run
    measures: Measures | None
    kind: Literal["quantization", "float16", "export", "other"]
    regions: Sequence[Region] = ()  # the fewest that make it right
    option: str = ""  # of the user's tool, which takes a list of nodes to leave alone; empty if there is none
    renamed: Sequence[str] = ()  # what that tool calls some of those nodes by the time that it reads the list
    errors: Sequence[Point] = ()
    local_errors: Sequence[Point] = ()
    region_ways: Sequence[float] = ()
    modules: Sequence[WrongModule] = ()  # with a PyTorch original

    @property
    def converted_nodes(self) -> list[str]:
        return list(dict.fromkeys(node for region in self.regions for node in region.converted))

    @property
    def original_nodes(self) -> list[str]:
        return list(dict.fromkeys([*(node for region in self.regions for node in region.original), *self.renamed]))
