"""Put regions of the original into the converted model. A region is known by the matched tensor that it computes."""

import math
from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from ..model import edits, graph, tensors
from ..model.case import Case
from .eight_bits import LARGE_WEIGHT, RoundedWeights, store_in_8_bits
from .match import Matches, Tap, regions
from .pair import Pair


class Regions:
    """Regions hold the nodes that compute each matched tensor, in the original and in the converted model."""

    def __init__(self, pair: Pair, matches: Matches) -> None:
        self.pair, self.matches = pair, matches
        self._in_8_bits: dict[str, list[TensorProto]] = {}
        self._rounded = RoundedWeights()
        taps = matches.taps
        self.in_original = regions(pair.original, {name: name for name in taps}, set(taps))
        stops = {value for tap in taps.values() for value in (tap.written, *tap.carried)}
        self.in_converted = regions(pair.converted, {name: taps[name].written for name in self.in_original}, stops)

    def restore(self, chosen: Collection[str], in_8_bits: Collection[str] = ()) -> Case:
        """Return the converted model with these regions restored, and the weights `in_8_bits` stored in 8 bits.

        Raise InvalidGraph if false matches have made a cycle.
        """
        original, converted = self.pair.original, self.pair.converted
        model = graph.copy_of(converted.model)
        indices = sorted(set().union(*(self.in_original[name] for name in chosen)))
        nodes = [NodeProto.FromString(original.nodes[index].SerializeToString()) for index in indices]
        read = dict.fromkeys(name for index in indices for name in original.reads[index])
        bridges = self._bridges_in([name for name in read if name in self.matches.taps], chosen, nodes)
        for name in sorted(chosen):
            bridges += self._bridges_out(name, model)
        for node in nodes:
            edits.redirect(node, self._shared_weights)
        model.graph.node.extend([*nodes, *bridges])
        model.graph.initializer.extend(self.own_weights(chosen))
        _add_definitions(model, original.model)
        edits.sort_nodes(model.graph)
        graph.prune(model, keep_inputs=converted.feeds[0])
        return store_in_8_bits(converted.edited(model), in_8_bits, self._in_8_bits)

    def restore_for_trial(self, chosen: Collection[str], in_8_bits: Collection[str], work_folder: Path) -> Case:
        """Return a model that gives the same results as that of `restore`, but may rely on files in the work folder."""
        rounded = self._rounded.put_into(self.restore(chosen), in_8_bits, work_folder) if in_8_bits else None
        return rounded or self.restore(chosen, in_8_bits)

    def own_weights(self, chosen: Collection[str]) -> list[TensorProto]:
        """Return the original's weights that these regions need, and that the converted model lacks."""
        original = self.pair.original
        read = {name for region in chosen for index in self.in_original[region] for name in original.reads[index]}
        read -= {*self._shared_weights, *self.pair.inputs}
        return [tensor for tensor in original.model.graph.initializer if tensor.name in read]

    @cached_property
    def _shared_weights(self) -> dict[str, str]:
        """The converted model's name for each weight that it still has, such as a tied table or an input's default."""
        original, converted = self.pair.original, self.pair.converted
        by_form = defaultdict(list)
        for tensor in converted.model.graph.initializer:
            by_form[tensor.data_type, tuple(tensor.dims)].append(tensor)
        shared = {}
        for tensor in original.model.graph.initializer:
            name, is_large = self.pair.users_name(tensor.name), math.prod(tensor.dims) >= LARGE_WEIGHT
            for other in by_form[tensor.data_type, tuple(tensor.dims)] if tensor.name not in self.pair.inputs else ():
                if (other.name == name or is_large) and _are_equal(tensor, other, original.folder):
                    shared[tensor.name] = other.name
                    break
        return shared

    @cached_property
    def readers(self) -> dict[str, set[str]]:
        """For each matched tensor, the regions that read it."""
        found: dict[str, set[str]] = {name: set() for name in self.matches.taps}
        for region, indices in self.in_original.items():
            for name in (name for index in indices for name in self.pair.original.reads[index] if name in found):
                found[name].add(region)
        return found

    def _bridges_in(self, names: list[str], chosen: Collection[str], nodes: list[NodeProto]) -> list[NodeProto]:
        """Return the nodes that hand these tensors to the restored `nodes`, and make those read their results.

        As in a quantizer, a pair of Q and DQ stays for all readers as long as any node around it is quantized.
        """
        bridges, new_names = [], {}
        for name in names:
            tap = self.matches.taps[name]
            is_exact = name in chosen or name in self.pair.inputs
            stays_quantized = tap.read != tap.written and not (is_exact and self.readers[name] <= set(chosen))
            if name in chosen and not stays_quantized:
                continue
            new_names[name] = f"{name}_read"
            source, element_type = (tap.read, tap.read_type) if stays_quantized else (tap.written, tap.element_type)
            bridges += _chain(source, new_names[name], _from_tap(tap, element_type, self.matches.types.get(name, 0)))
        for node in nodes:
            edits.redirect(node, new_names)
        return bridges

    def _bridges_out(self, name: str, model: ModelProto) -> list[NodeProto]:
        """Return the nodes that write a restored tensor to its tap and its outputs. Their old nodes are left unused."""
        tap, own_type = self.matches.taps[name], self.matches.types.get(name, 0)
        places = {tap.written: _to_tap(tap, own_type)}
        for output, declared in zip(self.pair.original.outputs, self.pair.converted.model.graph.output):
            if output == name:
                places[declared.name] = _cast(own_type, declared.type.tensor_type.elem_type)
        bridges = []
        for place, steps in places.items():
            if place in self.pair.converted.producers:
                node = model.graph.node[self.pair.converted.producers[place]]
                node.output[:] = [f"{made}_replaced" if made == place else made for made in node.output]
                bridges += _chain(name, place, steps)
        return bridges


def _are_equal(first: TensorProto, second: TensorProto, folder: Path) -> bool:
    """Return whether two weights are equal. Most differ in their first elements, which spares reading their files."""
    ours, theirs = (tensors.to_array(tensor, folder).ravel() for tensor in (first, second))
    return np.array_equal(ours[:16], theirs[:16]) and np.array_equal(ours, theirs)


def _from_tap(tap: Tap, element_type: int, wanted_type: int) -> list[NodeProto]:
    steps = []
    if tap.grid and tap.is_whole:
        steps.append(helper.make_node("DequantizeLinear", tap.grid.operands, []))
        element_type = tap.grid.scale_type
    if tap.axes:
        steps.append(helper.make_node("Transpose", [], [], perm=np.argsort(tap.axes).tolist()))
    return [*steps, *_cast(element_type, wanted_type)]


def _to_tap(tap: Tap, element_type: int) -> list[NodeProto]:
    steps = [helper.make_node("Transpose", [], [], perm=tap.axes)] if tap.axes else []
    if tap.grid and tap.is_whole:
        quantize = helper.make_node("QuantizeLinear", tap.grid.operands, [])
        return [*steps, *_cast(element_type, tap.grid.scale_type), quantize]
    return [*steps, *_cast(element_type, tap.element_type)]


def _cast(element_type: int, wanted_type: int) -> list[NodeProto]:
    """Return a Cast if the types differ. A type of 0 is unknown, and gets no Cast."""
    differs = element_type and wanted_type and element_type != wanted_type
    return [helper.make_node("Cast", [], [], to=wanted_type)] if differs else []


def _chain(source: str, result: str, steps: list[NodeProto]) -> list[NodeProto]:
    """Wire up nodes that still lack their first operand and their output."""
    steps = steps or [helper.make_node("Identity", [], [])]
    for position, node in enumerate(steps, 1):
        made = result if position == len(steps) else f"{result}_step{position}"
        node.input.insert(0, source)
        node.output.append(made)
        node.name, source = f"{made}_bridge", made
    return steps


def _add_definitions(model: ModelProto, original: ModelProto) -> None:
    domains = {opset.domain for opset in model.opset_import}
    model.opset_import.extend(opset for opset in original.opset_import if opset.domain not in domains)
    known = {(function.domain, function.name) for function in model.functions}
    model.functions.extend(function for function in original.functions if (function.domain, function.name) not in known)
