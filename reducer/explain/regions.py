"""The restored regions of a conversion, in the user's names."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..conversion import bar
from ..conversion.blame import Restorations
from ..model.case import Case
from ..model.graph import key_of
from . import locate
from .conversions import Conversion, Region
from .locate import Point

ERRORS_MEASURED = 8  # with more regions, only the error with all of them is


def with_regions(measured: Conversion, chosen: Sequence[str], trials: Restorations) -> Conversion:
    """They are added to those that it has."""
    regions, pair = trials.regions, trials.regions.pair
    described = list(measured.regions)
    for count, name in enumerate(chosen, 1):
        is_measured = len(chosen) <= ERRORS_MEASURED or count == len(chosen)
        described.append(
            Region(
                _names(pair.converted, regions.in_converted.get(name, set())),
                [pair.users_name(node) for node in _names(pair.original, regions.in_original[name])],
                trials.trial(chosen[:count]).share if is_measured else None,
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
        renamed=[f"{name}_MatMul" for name in gemms if name in restored and bar.is_dynamic(pair.converted)],
        errors=points(regions.matches.errors),
        local_errors=points(regions.matches.local_errors),
        region_ways=[locate.way(pair.original, pair.original.producers[name]) for name in chosen],
    )


def _names(case: Case, indices: set[int]) -> list[str]:
    """Without the nodes that only prepare weights. One without a name goes by its first output."""
    nodes = [case.nodes[index] for index in sorted(indices)]
    return [node.name or key_of(node) for node in nodes if not case.varying.isdisjoint(node.output)]
