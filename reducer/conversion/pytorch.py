"""Compare an exported model with its PyTorch original.

`TorchTruth` gives the outputs that the export should have. `Calls` and `scopes_of` tell which module each node came
from, and `ModuleSearch` finds the modules whose export is wrong.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from onnx import NodeProto

from ..errors import UsageError
from ..model import cut, tensors
from ..model.case import Case, Feed
from ..model.cut import Edge, Fetch, Value
from ..model.inputs import Port, ports
from ..model.load import ModelFile
from ..model.names import dynamo_scopes
from ..runtime.pytorch import Module
from ..runtime.runner import Outcome
from ..standalone.compare import Tolerance, difference
from ..standalone.state import next_state, with_state
from . import match
from .match import regions
from .pair import NEARLY_THE_SAME, distance

IN_TRAINING = (
    "Your module was in training mode, and was run in eval mode, as an export should be. If your own comparison did "
    "not call .eval(), that alone makes it differ."
)

MOST_WRAPPERS = 3  # modules that the export had around the user's

ROUNDS = 4


@dataclass
class TorchTruth:
    """A torch truth gives a PyTorch model's outputs, in the order and the types of its export's."""

    module: Module
    export: ModelFile
    sample: Sequence[np.ndarray]  # the export's outputs for the first feed, if it runs, to pair the outputs by
    positions: list[int] = field(default_factory=list)  # of each of the export's outputs among the module's
    notes: list[str] = field(default_factory=list)
    _state: Feed = field(default_factory=dict)

    def run(self, feeds: Sequence[Feed], timeout: float | None = None) -> Outcome:
        """Return PyTorch's outputs for these feeds. A state goes on from the last feed of the last call."""
        declared, runs = ports(self.export.as_written.graph.output), []
        for feed in feeds:
            given = self.in_order(with_state(feed, self._state))
            answer, arrays = self.module.ask({"for": "outputs", "inputs": list(given)}, list(given.values()))
            if not self.positions:
                self.positions = _pair_outputs(list(declared.values()), answer["outputs"], arrays, self.sample)
                self.notes = [IN_TRAINING] if answer["was_training"] else []
            runs.append([_in_type_of(arrays[at], port) for at, port in zip(self.positions, declared.values())])
            self._state = next_state(given, runs[-1], self.export.as_written_case([]).state_positions)
        return Outcome(runs)

    def forget_state(self) -> None:
        self._state = {}

    def in_order(self, feed: Feed) -> Feed:
        return {value.name: feed[value.name] for value in self.export.as_written.graph.input if value.name in feed}


def _in_type_of(array: np.ndarray, port: Port) -> np.ndarray:
    """Convert whole numbers to the port's type. Floats keep all their digits, which are the truth."""
    is_whole = array.dtype.kind != "f" and tensors.is_integer(port.element_type)
    return tensors.convert(array, port.element_type) if is_whole else array


def _pair_outputs(
    declared: Sequence[Port], names: Sequence[str], arrays: Sequence[np.ndarray], sample: Sequence[np.ndarray]
) -> list[int]:
    """Return the position of each declared output among PyTorch's: by name, else by near values, else in order."""
    if len(arrays) < len(declared):
        raise UsageError(
            f"the PyTorch model gives {len(arrays)} tensors, and the ONNX model has {len(declared)} outputs"
        )
    found: dict[int, int] = {}
    gaps = {(ours, at): distance(array, got) for ours, got in enumerate(sample) for at, array in enumerate(arrays)}
    near = sorted(
        (pair for pair in gaps if gaps[pair] < NEARLY_THE_SAME), key=lambda pair: (gaps[pair], pair[0] != pair[1])
    )
    named = [(ours, list(names).index(port.name)) for ours, port in enumerate(declared) if port.name in names]
    every = [(ours, at) for ours in range(len(declared)) for at in range(len(arrays))]
    shaped = [(ours, at) for ours, at in every if sample and sample[ours].shape == arrays[at].shape]
    for ours, at in (*named, *near, *(shaped if len(arrays) > len(declared) else ()), *every):
        if ours not in found and at not in found.values():
            found[ours] = at
    return [found[ours] for ours in range(len(declared))]


@dataclass(frozen=True)
class Call:
    """A call is one call of a PyTorch module.

    Its tensors are positions in the list of all recorded tensors, which is in the order in which they were made.
    """

    name: str  # qualified; empty for the model itself
    kind: str
    parent: int | None
    inputs: Sequence[int]
    outputs: Sequence[int]


class Calls:
    """Calls are all the calls of a PyTorch model's modules in one run."""

    def __init__(self, answer: Sequence[Mapping[str, Any]]) -> None:
        self.all = [Call(one["name"], one["class"], one["parent"], one["inputs"], one["outputs"]) for one in answer]

    def around(self, call: int | None) -> Iterator[int]:
        """Yield this call, and then the calls that it lies in."""
        while call is not None:
            yield call
            call = self.all[call].parent

    @cached_property
    def tensors_within(self) -> list[set[int]]:
        """For each call, all the tensors that it or a call inside it has read or made."""
        found: list[set[int]] = [set() for _ in self.all]
        for index, call in enumerate(self.all):
            for outer in self.around(index):
                found[outer].update(call.inputs, call.outputs)
        return found

    @cached_property
    def by_module(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for index, call in enumerate(self.all):
            found[call.name].append(index)
        return found


@dataclass(frozen=True)
class Scope:
    """A scope says which modules an exported node came from."""

    modules: frozenset[str]  # the modules around the node that were called
    is_astray: bool  # the node lies in a module that was not called


def scopes_of(nodes: Sequence[NodeProto], calls: Calls) -> list[Scope]:
    """Return the scope of each node. The `nodes` must be as the exporter wrote them."""
    if any(dynamo_scopes(node) is not None for node in nodes):
        paths = [[name.split(".") for name in dynamo_scopes(node) or () if name] for node in nodes]
        return _resolve_scopes(paths, lambda atoms: ".".join(atoms) if ".".join(atoms) in calls.by_module else None)
    known = {_traced_path(calls, index): call.name for index, call in enumerate(calls.all)}

    def module_at(segments: Sequence[str]) -> str | None:
        """Return the module with this path. The exporter adds a number to a module that is called again."""
        return known.get(tuple(segments)) or known.get(tuple(re.sub(r"_\d+$", "", one) for one in segments))

    segments = [node.name.split("/")[1:-1] for node in nodes]
    return _resolve_scopes([[path[: end + 1] for end in range(len(path))] for path in segments], module_at)


def _resolve_scopes(
    paths: Sequence[Sequence[list[str]]], module_at: Callable[[Sequence[str]], str | None]
) -> list[Scope]:
    """Turn the nodes' paths into scopes.

    Each node has a path for each module around it. All paths begin with the wrappers' names, if there were any.
    """
    distinct = {tuple(path) for path in itertools.chain(*paths)}
    hits = Counter({skip: sum(bool(module_at(path[skip:])) for path in distinct) for skip in range(MOST_WRAPPERS + 1)})
    [(skip, _)] = hits.most_common(1)
    scopes = []
    for around in paths:
        modules = [module_at(path[skip:]) for path in around if path[skip:]]
        scopes.append(Scope(frozenset(["", *filter(None, modules)]), is_astray=bool(modules) and not modules[-1]))
    return scopes


def _traced_path(calls: Calls, call: int) -> tuple[str, ...]:
    """Return a call's path as the tracing exporter writes it: blocks.0.mixer.0 is /blocks/blocks.0/mixer/mixer.0."""
    names = [calls.all[index].name for index in calls.around(call)][::-1]
    return tuple(re.sub(r"^.*\.(?=[^.]*[^.\d])", "", name) for name in names if name)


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
        self.with_nodes = {module for scope in scopes for module in scope.modules}
        self.matched: dict[str, int] = {}
        self.values: Mapping[str, Value] = {}
        self.pins: dict[str, Value] = {}

    def find_wrong_exports(self, fetch: Fetch, outputs: Sequence[int]) -> list[WrongExport]:
        """Return the calls whose export is wrong. `outputs` are the tensors that the export's outputs should be."""
        self.values = fetch(self.case, self.case.producers.keys() & self.case.varying)
        ends = {name: tensor for name, tensor in zip(self.case.outputs, outputs) if name in self.values}
        self.matched = dict(self._by_structure()) | ends
        self._match_by_value(keep=set(ends))
        for _ in range(ROUNDS):
            self._run_pinned(fetch)
            if not self._match_by_value(keep=set(ends)):
                break
        found = [*self._wrong_values(), *self._errors()]
        return list({one.call: one for one in reversed(found)}.values())[::-1]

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
            if name in self.values and self._fits(name, tensor):
                element_type = self.values[name].element_type
                self.pins[name] = Value(element_type, [tensors.convert(self.arrays[tensor], element_type)])
        edges = [Edge(reader, name) for name in self.pins for reader in self.case.readers.get(name, ())]
        pinned = replace(cut.pin(self.case, edges, self.pins), lineage=object())
        self.values = fetch(pinned, self.case.producers.keys() & self.case.varying)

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
        modules = frozenset.intersection(*(self.scopes[index].modules for index in found.nodes))
        holding = [
            index
            for index, call in enumerate(self.calls.all)
            if call.name in modules and (tensor is None or tensor in self.calls.tensors_within[index])
        ]
        fed = [value.arrays[0] for name, value in found.given.items() if name in self.matched]
        fed += [
            self.case.feeds[0][name]
            for index in found.nodes
            for name in self.case.reads[index]
            if name in self.case.feeds[0]
        ]
        for index in sorted(holding, key=lambda index: -len(list(self.calls.around(index)))):
            within = self.calls.tensors_within[index]
            lost = within - set(self.matched.values())
            if dropped := next(filter(None, (self._find_dropped(lost, array) for array in fed)), None):
                return dropped
            if all(self._is_among(array, within) for array in fed):
                return replace(found, call=index)
        return found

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
