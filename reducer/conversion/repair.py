"""The regions of a converted model that does not load or run. It gives no values, so they are matched by name."""

import contextlib

from onnx import shape_inference

from ..model import graph
from ..model.case import Case
from ..oracle import checker
from ..oracle.recording import Recorder
from . import match
from .pair import Pair
from .restore import Regions


def regions_by_name(pair: Pair, recorder: Recorder) -> Regions:
    return Regions(pair, match.by_names(pair, _types(pair.original, recorder), _types(pair.converted, recorder)))


def ranked(regions: Regions, message: str) -> list[str]:
    """Those that the error names come first. A converter makes its mistake wherever it meets that operator."""
    pair = regions.pair
    named = set(checker.naming_nodes(message, pair.converted.model).nodes)

    def is_named(region: str) -> bool:
        nodes = [pair.converted.nodes[index] for index in regions.in_converted.get(region, ())]
        return any(node.name in named or not named.isdisjoint(node.output) for node in nodes)

    def operator(region: str) -> str:
        return pair.original.nodes[pair.original.producers[region]].op_type

    operators = {operator(region) for region in regions.in_original if is_named(region)}
    return sorted(regions.in_original, key=lambda region: (not is_named(region), operator(region) not in operators))


def _types(case: Case, recorder: Recorder) -> dict[str, int]:
    """Of the inputs and all that depends on them, in the order of the graph. A declared type is what readers expect."""
    found = {value.name: value.type.tensor_type.elem_type for value in graph.declarations(case.model.graph)}
    if loaded := recorder.types(case):
        found |= loaded
    else:
        with contextlib.suppress(shape_inference.InferenceError):
            found = {name: one.tensor_type.elem_type for name, one in graph.inferred_types(case.model).items()} | found
    return {name: found[name] for name in (*case.feeds[0], *case.producers) if name in case.varying and found.get(name)}
