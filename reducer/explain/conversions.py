"""What was found about a conversion or an export, as plain data in the user's names."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ..conversion import tolerance
from ..conversion.restore import Regions
from ..model.case import Case
from ..model.graph import key_of
from ..model.names import modules_by_node
from ..oracle.metric import Measures
from . import locate
from .locate import Point

ERRORS_MEASURED = 8  # with more regions, the error is measured only once all are restored


class Region(NamedTuple):
    """A region is a subgraph of a converted model, with its counterpart in the original."""

    converted: Sequence[str]  # the names of its nodes in each model
    original: Sequence[str]
    # The error once this region and all earlier ones are restored; None if that was not measured, or does not run.
    error_left: float | None
    modules: Sequence[str] = ()  # the PyTorch modules of the original's nodes, where the exporter has noted them
    share_of_gap: float | None = None  # where the trouble is time or memory; 0 if it is not known


class Reason(enum.Enum):
    """A reason says why a module's export is wrong, as a run has shown it."""

    TRAINING = enum.auto()
    RANDOM = enum.auto()
    BRANCH = enum.auto()
    SIZE = enum.auto()
    FROZEN = enum.auto()
    EXAMPLE = enum.auto()
    OPERATOR = enum.auto()
    OPSET = enum.auto()
    REFERENCE = enum.auto()
    UNCONFIRMED = enum.auto()
    ROUNDING = enum.auto()
    STATE = enum.auto()
    CONVERTED = enum.auto()
    RAISES = enum.auto()
    UNKNOWN = enum.auto()


class WrongModule(NamedTuple):
    """A wrong module is a PyTorch module whose exported nodes do not give its results."""

    name: str  # qualified; empty for the model's own code
    kind: str
    relative_error: float  # the error of its nodes on PyTorch's own inputs
    nodes: Sequence[str]
    reason: Reason
    operators: Sequence[str]  # PyTorch's operators with their arguments, if they are at fault


@dataclass(frozen=True)
class Conversion:
    """A conversion holds how far the converted model is from its original, and what is to blame."""

    relative_error: float | None  # the converted model's error; None if it does not run
    measures: Measures | None
    kind: Literal["quantization", "float16", "export", "other"]
    regions: Sequence[Region] = ()  # the fewest regions whose restoring makes the model right
    option: str = ""  # the option of the user's converter that lists nodes to leave alone; empty if there is none
    lacks_names: bool = False  # a converter cannot be told of the restored nodes, since some have no name
    renamed: Sequence[str] = ()  # the names that the converter has given some nodes before it reads that list
    errors: Sequence[Point] = ()
    local_errors: Sequence[Point] = ()
    region_ways: Sequence[float] = ()  # how far through the model each region lies, from 0 to 1
    modules: Sequence[WrongModule] = ()  # with a PyTorch original

    @property
    def converted_nodes(self) -> list[str]:
        return list(dict.fromkeys(node for region in self.regions for node in region.converted))

    @property
    def original_nodes(self) -> list[str]:
        return list(dict.fromkeys([*(node for region in self.regions for node in region.original), *self.renamed]))


def describe_regions(
    measured: Conversion, chosen: Sequence[str], regions: Regions, error_with: Callable[[Sequence[str]], float | None]
) -> Conversion:
    """Return `measured` with the `chosen` regions added to its own, and with the errors along the model."""
    pair = regions.pair
    described, modules = list(measured.regions), modules_by_node(pair.original.model)
    for count, name in enumerate(chosen, 1):
        is_measured = len(chosen) <= ERRORS_MEASURED or count == len(chosen)
        nodes = _names(pair.original, regions.in_original[name])
        described.append(
            Region(
                _names(pair.converted, regions.in_converted.get(name, set())),
                [pair.users_name(node) for node in nodes],
                error_with(chosen[:count]) if is_measured else None,
                list(dict.fromkeys(modules[node] for node in nodes if node in modules)),
            )
        )

    def points(errors: Mapping[str, float]) -> list[Point]:
        places = sorted((pair.original.producers[name], name) for name in errors)
        return [Point(locate.way(pair.original, index), pair.users_name(name), errors[name]) for index, name in places]

    restored = {node for region in described for node in region.original}
    option = {"quantization": "nodes_to_exclude", "float16": "node_block_list"}.get(measured.kind, "")
    lacks_names = any(not node.name and pair.users_name(key_of(node)) in restored for node in pair.original.nodes)
    gemms = [pair.users_name(node.name) for node in pair.original.nodes if node.op_type == "Gemm"]
    return replace(
        measured,
        regions=described,
        option="" if lacks_names else option,
        lacks_names=lacks_names and bool(option),
        # The dynamic quantizer turns a Gemm into a MatMul first.
        renamed=[f"{name}_MatMul" for name in gemms if name in restored and tolerance.is_dynamic(pair.converted)],
        errors=points(regions.matches.errors),
        local_errors=points(regions.matches.local_errors),
        region_ways=[locate.way(pair.original, pair.original.producers[name]) for name in chosen],
    )


def _names(case: Case, indices: set[int]) -> list[str]:
    """Return the names of these nodes, except those that only prepare weights. An unnamed one goes by its output."""
    nodes = [case.nodes[index] for index in sorted(indices)]
    return [node.name or key_of(node) for node in nodes if not case.varying.isdisjoint(node.output)]
