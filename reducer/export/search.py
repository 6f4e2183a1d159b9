"""Find the innermost PyTorch modules whose exported nodes do not give PyTorch's results."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..conversion import match
from ..conversion.match import regions
from ..conversion.pair import distance
from ..model import cut, tensors
from ..model.case import Case
from ..model.cut import Edge, Fetch, Value
from ..standalone.compare import Tolerance, difference
from .calls import Calls, Scope

ROUNDS = 4
MOST_FROZEN = 1 << 24  # elements; a larger constant is a weight, and no frozen mask


@dataclass(frozen=True)
class WrongExport:
    """A wrong export is a call whose exported nodes do not give PyTorch's result."""

    call: int
    nodes: Sequence[int]  # none if the export has dropped all that the module does
    relative_error: float  # the error on PyTorch's own inputs
    given: Mapping[str, Value]  # what those nodes were fed
    wanted: np.ndarray | None  # None if they raise an error
    got: np.ndarray | None


class ModuleSearch:
    """A module search finds the innermost PyTorch modules whose export is wrong, in a few runs of the whole export.

    The export's values are matched with the tensors that the modules have read and made. Each matched value is then fed
    PyTorch's tensor, so an error shows where it arises and nowhere else, even behind another.
    """

    def __init__(
        self, case: Case, scopes: Sequence[Scope], calls: Calls, arrays: Sequence[np.ndarray], tolerance: Tolerance
    ) -> None:
        """Start a search. `case` has the one sample on which PyTorch has made the `arrays`."""
        self.case, self.scopes, self.calls, self.arrays, self.tolerance = case, scopes, calls, arrays, tolerance
        self.near = max(tolerance.share, 1e-3)
        self.index = match.Index(arrays)
        self.computed = {name: None for name in case.producers if name in case.varying and name not in case.from_shapes}
        # A value that leaves the nodes of its module may be a mask or positions, even if it depends on no input.
        leaving = {
            name
            for name, index in case.producers.items()
            if any(not scopes[reader].modules <= scopes[index].modules for reader in case.readers.get(name, ()))
            and not case.nodes[index].op_type.startswith(("Dequantize", "Transpose", "Identity", "Cast"))
        }
        self.recorded = (case.producers.keys() & case.varying) | leaving
        self.with_nodes = {module for scope in scopes for module in scope.modules}
        self.constants = {one.name: one for one in case.model.graph.initializer if math.prod(one.dims) < MOST_FROZEN}
        self.matched: dict[str, int] = {}
        self.values: Mapping[str, Value] = {}
        self.pins: dict[str, Value] = {}
        self.has_misshapen_outputs = False  # or none at all

    def find_wrong_exports(self, fetch: Fetch, outputs: Sequence[int]) -> list[WrongExport]:
        """Return the calls whose export is wrong. `outputs` are the tensors that the export's outputs should be."""
        self.values = fetch(self.case, self.recorded)
        ends = {name: tensor for name, tensor in zip(self.case.outputs, outputs) if name in self.values}
        self.has_misshapen_outputs = len(ends) < len(outputs) or not all(itertools.starmap(self._fits, ends.items()))
        self.matched = dict(self._by_structure()) | ends
        self._match_by_value(keep=set(ends))
        for _ in range(ROUNDS):
            self._run_pinned(fetch)
            if not self._match_by_value(keep=set(ends)):
                break
        found = self._find_all()
        for _ in range(ROUNDS):
            if not (cleared := self._pin_what_enters(found, fetch)):
                break
            found = cleared
        return list({one.call: one for one in reversed(found)}.values())[::-1]

    def _find_all(self) -> list[WrongExport]:
        return [*self._wrong_constants(), *self._wrong_values(), *self._errors()]

    def _pin_what_enters(self, found: Sequence[WrongExport], fetch: Fetch) -> list[WrongExport] | None:
        """Feed the blamed calls those of PyTorch's tensors that they have not had, such as a mask or positions.

        A wrong value has no tensor near it, so it is matched by its shape alone. The control is that the call is right
        with it. Return what is wrong then, or None if no call was cleared.
        """
        guesses = {one.call: dict(self._unmatched_inputs(one.call)) for one in found if one.call}
        before = dict(self.matched), self.values, self.pins
        while guesses := {call: pairs for call, pairs in guesses.items() if pairs}:
            self.matched = before[0] | {name: tensor for pairs in guesses.values() for name, tensor in pairs.items()}
            self._run_pinned(fetch)
            self._match_by_structure_anew(fetch)
            after = self._find_all()
            still_wrong = guesses.keys() & {one.call for one in after}
            if not still_wrong:
                return after
            guesses = {call: pairs for call, pairs in guesses.items() if call not in still_wrong}
        self.matched, self.values, self.pins = before
        return None

    def _match_by_structure_anew(self, fetch: Fetch) -> None:
        """Match the values behind a node that has raised an error, and no longer does."""
        for _ in range(ROUNDS):
            more = {name: tensor for name, tensor in self._by_structure() if name not in self.matched}
            if not more:
                return
            self.matched |= more
            self._match_by_value(keep=set(self.case.outputs) | set(self.matched) - set(more))
            self._run_pinned(fetch)

    def _unmatched_inputs(self, call: int) -> Iterator[tuple[str, int]]:
        """Yield a value that enters a call's nodes for each tensor that the call was given and its nodes were not."""
        module = self.calls.all[call].name
        nodes = {index for index, scope in enumerate(self.scopes) if module in scope.modules}
        read = {name for index in nodes for name in self.case.reads[index]}
        entering = {
            name: value
            for name in sorted(read)
            if self.case.producers.get(name) not in nodes and (value := self._held(name))
        }
        given = set(self.calls.all[call].inputs)
        strays = {
            name: value.arrays[0]
            for name, value in entering.items()
            if name not in self.matched and value.element_type and not self._is_among(value.arrays[0], given)
        }
        for tensor in sorted(given - {self.matched.get(name) for name in entering}):
            theirs = self.arrays[tensor]
            alike = [name for name, ours in strays.items() if ours.ndim == theirs.ndim and ours.dtype == theirs.dtype]
            alike.sort(key=lambda name: (strays[name].shape != theirs.shape, name not in self.case.varying))
            if alike and not any(distance(theirs, value.arrays[0]) < self.near for value in entering.values()):
                del strays[alike[0]]
                yield alike[0], tensor

    def _held(self, name: str) -> Value | None:
        """Return the value of a computed tensor, of an input or of a constant, unless it is large or not known."""
        if name in self.values:
            return self.values[name]
        if name in self.constants:
            constant = self.constants[name]
            return Value(constant.data_type, [tensors.to_array(constant, self.case.folder)])
        return Value(0, [self.case.feeds[0][name]]) if name in self.case.feeds[0] else None

    def _wrong_constants(self) -> Iterator[WrongExport]:
        """Yield a wrong export for each tensor that the export has frozen into another constant."""
        for name in (name for name in self.matched if name in self.constants and name in self.pins):
            wanted, got = self.arrays[self.matched[name]], tensors.to_array(self.constants[name], self.case.folder)
            error = difference(wanted, got, self.tolerance).share
            yield WrongExport(self.calls.maker_of(self.matched[name]), [], error, {}, wanted, got)

    def _by_structure(self) -> Iterator[tuple[str, int]]:
        """Match the values that leave a call's nodes with its results, if the shapes leave no doubt.

        This holds even behind a fault.
        """
        working = sorted({self.case.producers[name] for name in self.computed})
        positions_in: dict[str, list[int]] = {}
        for position, index in enumerate(working):
            for module in self.scopes[index].modules - {""}:
                positions_in.setdefault(module, []).append(position)
        # An outer module comes later, and wins: it knows of a batch norm that was folded into its last node.
        for module, positions in sorted(positions_in.items(), key=lambda entry: (len(entry[1]), -len(entry[0]))):
            calls = self.calls.by_module[module]
            runs = _split_consecutive(positions) if len(calls) > 1 else [positions]
            for call, run in zip(calls, runs) if len(runs) == len(calls) else ():
                yield from self._results(call, {working[position] for position in run})

    def _results(self, call: int, nodes: set[int]) -> Iterator[tuple[str, int]]:
        made = [name for index in nodes for name in self.case.nodes[index].output if name in self.computed]
        leaving = [name for name in made if name in self.case.outputs or self._readers(name) - nodes]
        results = set(self.calls.all[call].outputs)
        for tensor in results if self.values.keys() >= set(leaving) else ():
            fitting = [name for name in leaving if self._fits(name, tensor)]
            if len(fitting) == 1 and sum(self._fits(fitting[0], other) for other in results) == 1:
                yield fitting[0], tensor
            elif len(leaving) == len(results) == 1 and self._has_frozen_size(leaving[0], tensor):
                yield leaving[0], tensor

    def _has_frozen_size(self, name: str, tensor: int) -> bool:
        """Return whether a value has other sizes than this tensor, and not as an optimizer's doing.

        An optimizer may move a Reshape or an Expand across the end of a module.
        """
        ours, theirs = self.values[name].arrays[0], self.arrays[tensor]
        if ours.ndim != theirs.ndim or ours.dtype != theirs.dtype or ours.shape == theirs.shape:
            return False
        if ours.size == theirs.size:
            return self.has_misshapen_outputs
        is_expanded = all(size in (1, other) for size, other in zip(ours.shape, theirs.shape))
        return not (is_expanded and distance(theirs, np.broadcast_to(ours, theirs.shape)) < self.near)

    def _readers(self, name: str) -> set[int]:
        """Return the nodes that read this value, without those that only read its shape."""
        return set(self._working(set(self.case.readers.get(name, ()))))

    def _fits(self, name: str, tensor: int) -> bool:
        ours, theirs = self.values[name].arrays[0], self.arrays[tensor]
        return ours.shape == theirs.shape and (ours.dtype.kind == "f") == (theirs.dtype.kind == "f")

    def _match_by_value(self, keep: set[str]) -> bool:
        """Match values with their nearest tensors, and return whether an earlier match was false.

        With a batch norm folded in, a Conv gives a later tensor than its own.
        """
        has_changed = False
        for name in (name for name in self.computed if name in self.values and name not in keep):
            array, own = self.values[name].arrays[0], self.matched.get(name)
            if own is not None and distance(self.arrays[own], array) < self.near:
                continue
            found = self.index.nearest(array, self.near)
            if found is not None and (own is None or self._follows(found, own)):
                self.matched[name], has_changed = found, has_changed or own is not None
        return has_changed

    def _follows(self, later: int, earlier: int) -> bool:
        """Whether calls lead from one tensor to the other, none of which has a node."""
        reached = {earlier}
        for call in self.calls.all:
            if call.name not in self.with_nodes and not reached.isdisjoint(call.inputs):
                reached.update(call.outputs)
        return later in reached

    def _run_pinned(self, fetch: Fetch) -> None:
        self.pins = {}
        for name, tensor in self.matched.items():
            held, theirs = self._held(name), self.arrays[tensor]
            ours = held.arrays[0] if held else None
            if (
                held
                and ours is not None
                and ours.ndim == theirs.ndim
                and (ours.dtype.kind == "f") == (theirs.dtype.kind == "f")
            ):
                self.pins[name] = Value(held.element_type, [tensors.convert(theirs, held.element_type)])
        edges = [Edge(reader, name) for name in self.pins for reader in self.case.readers.get(name, ())]
        pinned = replace(cut.pin(self.case, edges, self.pins), lineage=object())
        self.values = fetch(pinned, self.recorded)

    def _wrong_values(self) -> Iterator[WrongExport]:
        known = {name: tensor for name, tensor in self.matched.items() if name in self.values}
        errors = {
            name: difference(self.arrays[known[name]], self.values[name].arrays[0], self.tolerance) for name in known
        }
        subgraphs = regions(self.case, {name: name for name in known}, set(known))
        # An exporter computes a mask once for all layers, so nodes that have given a right result may be anywhere.
        acquitted = {index for name in subgraphs if not errors[name].kind for index in subgraphs[name]}
        for name in sorted((name for name in subgraphs if errors[name].kind), key=self.case.producers.__getitem__):
            nodes = self._working(subgraphs[name] - acquitted) or [self.case.producers[name]]
            wanted, got = self.arrays[known[name]], self.values[name].arrays[0]
            yield self._blame(WrongExport(0, nodes, errors[name].share, self._given(nodes), wanted, got), known[name])

    def _errors(self) -> Iterator[WrongExport]:
        """Yield a wrong export for each node that has all its operands and gives no result."""
        lost = (self.case.producers.keys() & self.case.varying) - self.values.keys()
        outputs = self.case.ancestors([name for name in self.case.outputs if name in lost])
        for index in sorted(outputs):
            results = set(self.case.nodes[index].output)
            # A sequence has no recorded value either, but its readers do.
            is_read_further = any(
                not self.values.keys().isdisjoint(self.case.nodes[reader].output)
                for name in results
                for reader in self.case.readers.get(name, ())
            )
            if results & lost and lost.isdisjoint(self.case.reads[index]) and not is_read_further:
                yield self._blame(WrongExport(0, [index], np.inf, {}, None, None), None)

    def _working(self, nodes: set[int]) -> list[int]:
        return sorted(index for index in nodes if not self.computed.keys().isdisjoint(self.case.nodes[index].output))

    def _given(self, nodes: Sequence[int]) -> dict[str, Value]:
        made = {name for index in nodes for name in self.case.nodes[index].output}
        read = {name for index in nodes for name in self.case.reads[index]} - made
        return {name: self.pins.get(name) or self.values[name] for name in read if name in self.values}

    def _blame(self, found: WrongExport, tensor: int | None) -> WrongExport:
        """Blame the innermost call that holds the nodes, has made the tensor, and has seen all that they were fed."""
        if tensor is not None and found.got is not None and (dropped := self._find_dropped([tensor], found.got)):
            return dropped
        noted = [self.scopes[index].modules for index in found.nodes if self.scopes[index].is_noted]
        holding = [
            index
            for index, call in enumerate(self.calls.all)
            if all(call.name in modules for modules in noted)
            and (self._has_made(index, tensor) if tensor is not None else noted)
        ]
        fed = [value.arrays[0] for name, value in found.given.items() if name in self.matched]
        fed += [
            self.case.feeds[0][name]
            for index in found.nodes
            for name in self.case.reads[index]
            if name in self.case.feeds[0] and self.case.nodes[index].op_type != "Shape"
        ]
        for index in sorted(holding, key=lambda index: -len(list(self.calls.around(index)))):
            within = self.calls.tensors_within[index]
            lost = within - set(self.matched.values())
            if dropped := next(filter(None, (self._find_dropped(lost, array) for array in fed)), None):
                return dropped
            if all(self._is_among(array, within) for array in fed):
                return replace(found, call=index)
        return found

    def _has_made(self, index: int, tensor: int) -> bool:
        call = self.calls.all[index]
        return tensor in self.calls.tensors_within[index] and (tensor in call.outputs or tensor not in call.inputs)

    def _find_dropped(self, results: Collection[int], got: np.ndarray) -> WrongExport | None:
        """Find a call without nodes that has made one of these tensors, where the export still has its input."""
        for index, call in reversed(list(enumerate(self.calls.all))):
            made = [self.arrays[tensor] for tensor in call.outputs if tensor in results]
            if call.name in self.with_nodes or not made or not self._is_among(got, set(call.inputs)):
                continue
            if (error := difference(made[0], got, self.tolerance)).kind == "values":
                return WrongExport(index, [], error.share, {}, made[0], got)
        return None

    def _is_among(self, array: np.ndarray, some: set[int]) -> bool:
        return any(distance(self.arrays[tensor], array) < self.near for tensor in some)


def _split_consecutive(numbers: Sequence[int]) -> list[list[int]]:
    """Split the numbers into consecutive sequences: [1, 2, 5] gives [[1, 2], [5]]."""
    runs: list[list[int]] = []
    for number in numbers:
        if not runs or runs[-1][-1] != number - 1:
            runs.append([])
        runs[-1].append(number)
    return runs
