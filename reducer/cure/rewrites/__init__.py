"""A rewrite computes the same mathematics with other nodes. This cure works on any engine, and from any language.

A rewrite is a function in the table at the end. It gets one node, and gives the nodes that take its place, or None
where it does not apply. It relies only on sizes that follow from the model's inputs, and `cure/proof.py` tests it on
other inputs before it is used.
"""

from collections.abc import Callable, Mapping

from onnx import ModelProto

from ...model import graph
from ...model.graph import key_of
from .general import (
    apart_by_max,
    apart_by_reshape,
    booleans_as_floats,
    by_definition,
    unsqueeze_by_reshape,
    with_defaults,
)
from .matrices import det_by_formula, dft_by_matrix
from .numerics import centred_first, largest_first, prelu_by_relus, softplus_from_zero
from .place import Nodes, Place
from .sampling import cropped_first, grid_sample_by_gather, pad_by_gather, resize_by_gather, tile_by_gather
from .windows import as_conv, as_two_pools, padded_first, with_pads, without_ceil_mode, without_output_padding


class CannotRewrite(Exception):
    """A rewrite does not apply to the node that it was chosen for, or that node is missing."""


def apply(model: ModelProto, chosen: Mapping[str, str]) -> None:
    """Rewrite nodes in place, at any depth of the main graph, or raise CannotRewrite.

    `chosen` maps each of these nodes to the name of its rewrite.
    """
    types, left = graph.trusted_types(model), set(chosen)
    for scope in reversed(list(graph.nested(model.graph))):  # a body first, since its node is copied with its graph
        if left.isdisjoint(map(key_of, scope.node)):
            continue
        edited = []
        for node in scope.node:
            rewrite = REWRITES.get(chosen.get(key_of(node), ""))
            nodes = rewrite(Place(node, types, model)) if rewrite else [node]
            if nodes is None:
                raise CannotRewrite
            edited += nodes
        graph.assign(scope.node, edited)
    if not left <= {name for node in graph.all_nodes(model) for name in node.output}:
        raise CannotRewrite


# The smallest edits come first. Each name ends the sentence "These nodes are ...".
REWRITES: dict[str, Callable[[Place], Nodes]] = {
    "given their default attributes": with_defaults,
    "given their pads in numbers": with_pads,
    "given pads in the place of ceil_mode": without_ceil_mode,
    "given pads in the place of output_padding": without_output_padding,
    "kept from fusing by a Reshape": apart_by_reshape,
    "kept from fusing by a Max": apart_by_max,
    "given floats in the place of booleans": booleans_as_floats,
    "split into two pools": as_two_pools,
    "turned into a Conv": as_conv,
    "given their padding by a Pad": padded_first,
    "given a centred input": centred_first,
    "computed with the largest term taken out": largest_first,
    "computed from two Relus": prelu_by_relus,
    "replaced by ONNX's definition of their operator": by_definition,
    "computed so that no exponential overflows": softplus_from_zero,
    "turned into a Reshape": unsqueeze_by_reshape,
    "given a Slice for their negative pads": cropped_first,
    "padded by Gathers": pad_by_gather,
    "repeated by Gathers": tile_by_gather,
    "resized by Gathers": resize_by_gather,
    "sampled by Gathers": grid_sample_by_gather,
    "turned into products with a matrix": dft_by_matrix,
    "replaced by the formula of a determinant": det_by_formula,
}
