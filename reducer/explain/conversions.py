"""What was found about a conversion or an export, as plain data."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ..conversion import tolerance
from ..conversion.blame import Restorations
from ..model.case import Case
from ..model.graph import key_of
from ..oracle.metric import Measures
from . import locate
from .locate import Point

ERRORS_MEASURED = 8  # with more regions, only the error with all of them is


class Region(NamedTuple):
    converted: Sequence[str]  # its nodes in each model
    original: Sequence[str]
    error_left: float | None  # with it and those before it restored; None if that was not measured, or does not run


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
    relative_error: float  # the error of its nodes on PyTorch's own inputs
    nodes: Sequence[str]
    reason: Reason
    operators: Sequence[str]  # PyTorch's, with their arguments, if those are at fault


@dataclass(frozen=True)
class Conversion:
    relative_error: float | None  # the converted model's error; None if it does not run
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


# The restored regions of a conversion, in the user's names.


def describe_regions(measured: Conversion, chosen: Sequence[str], trials: Restorations) -> Conversion:
    """They are added to those that it has."""
    regions, pair = trials.regions, trials.regions.pair
    described = list(measured.regions)
    for count, name in enumerate(chosen, 1):
        is_measured = len(chosen) <= ERRORS_MEASURED or count == len(chosen)
        described.append(
            Region(
                _names(pair.converted, regions.in_converted.get(name, set())),
                [pair.users_name(node) for node in _names(pair.original, regions.in_original[name])],
                trials.trial(chosen[:count]).relative_error if is_measured else None,
            )
        )

    def points(errors: Mapping[str, float]) -> list[Point]:
        places = sorted((pair.original.producers[name], name) for name in errors)
        return [Point(locate.way(pair.original, index), pair.users_name(name), errors[name]) for index, name in places]

    restored = {node for region in described for node in region.original}
    gemms = [pair.users_name(node.name) for node in pair.original.nodes if node.op_type == "Gemm"]
    return replace(
        measured,
        regions=described,
        option={"quantization": "nodes_to_exclude", "float16": "node_block_list"}.get(measured.kind, ""),
        # The dynamic quantizer turns a Gemm into a MatMul first.
        renamed=[f"{name}_MatMul" for name in gemms if name in restored and tolerance.is_dynamic(pair.converted)],
        errors=points(regions.matches.errors),
        local_errors=points(regions.matches.local_errors),
        region_ways=[locate.way(pair.original, pair.original.producers[name]) for name in chosen],
    )


def _names(case: Case, indices: set[int]) -> list[str]:
    """Without the nodes that only prepare weights. One without a name goes by its first output."""
    nodes = [case.nodes[index] for index in sorted(indices)]
    return [node.name or key_of(node) for node in nodes if not case.varying.isdisjoint(node.output)]
