"""Match the tensors of an original with taps, the places in its conversion where they can be read or written.

A converter carries one tensor through several values. In MatMul -> m -> QuantizeLinear -> q -> DequantizeLinear -> d,
the tensor is written at m, and the nodes behind read it at d. Between QLinear operators it exists only as integers.

Start at `match_tensors`. The functions at the end pair the tensors of two models by their values or their weights.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from ..model import cut, tensors
from ..model.case import Case
from ..model.cut import Edge, Fetch, Value
from ..standalone.compare import Tolerance, difference
from .pair import Pair, distance, sample_elements

ROUNDS = 4
UNRELATED = 0.7  # tensors further apart than this `distance` are unrelated
WHOLE_SUFFIX = "_quantized"  # ONNX Runtime's quantizer adds it where only the whole numbers are left

Arrays = Mapping[str, np.ndarray]
LEAST_VALUES = 4  # with fewer different values, two tensors may be alike by chance
LEAST_WEIGHT = 16


class Grid(NamedTuple):
    """A grid is a tensor's quantization."""

    operands: tuple[str, ...]  # the names of the scale and the zero point
    scale: float
    zero: int
    scale_type: int
    whole_type: int

    def quantized(self, array: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.clip(np.rint(array / self.scale) + self.zero, *tensors.limits(self.whole_type))


@dataclass(frozen=True)
class Tap:
    """A tap is the place in a converted model where one tensor of the original is written and read."""

    written: str
    element_type: int  # of `written`
    read: str
    read_type: int
    carried: tuple[str, ...] = ()  # all the values that follow from `written` by Casts and quantizers alone
    grid: Grid | None = None
    axes: tuple[int, ...] = ()  # the axes that transpose the original's tensor into this one

    @property
    def is_whole(self) -> bool:
        """Whether the tensor is written as quantized whole numbers."""
        return self.grid is not None and not tensors.is_float(self.element_type)

    def as_original(self, array: np.ndarray) -> np.ndarray:
        """Return what the readers make of an array that was written here, in the original's layout."""
        if self.grid:
            whole = array if self.is_whole else self.grid.quantized(array)
            array = (whole.astype(np.float32) - self.grid.zero) * np.float32(self.grid.scale)
        return array.transpose(np.argsort(self.axes)) if self.axes else array

    def as_written(self, array: np.ndarray) -> np.ndarray:
        """Return an array of the original in the layout and the type in which it is written here."""
        array = array.transpose(self.axes) if self.axes else array
        return tensors.convert(self.grid.quantized(array) if self.grid and self.is_whole else array, self.element_type)


def find_taps(pair: Pair, types: Mapping[str, int]) -> list[Tap]:
    """Return the taps of the converted model.

    `types` has each input, and each computed value that depends on the inputs, in the order of the graph.
    """
    case = pair.converted
    in_original = {(node.op_type, pair.users_name(name)) for node in pair.original.nodes for name in node.output}
    carriers = [
        node for node in case.nodes if _carries(node, types) and (node.op_type, node.output[0]) not in in_original
    ]
    sources = {node.output[0]: node.input[0] for node in carriers}
    carried: dict[str, list[str]] = {name: [] for name in types if name not in sources}
    for name in sources:
        root = name
        while root in sources:
            root = sources[root]
        carried[root].append(name)
    weights = {tensor.name: tensor for tensor in case.model.graph.initializer}
    return [_make_tap(case, root, later, types, weights) for root, later in carried.items()]


def _carries(node: NodeProto, types: Mapping[str, int]) -> bool:
    """Return whether the node only hands a tensor on in another type."""
    if node.op_type not in ("Cast", "QuantizeLinear", "DequantizeLinear"):
        return False
    if node.input[0] not in types or node.output[0] not in types or any(name in types for name in node.input[1:]):
        return False
    return node.op_type != "Cast" or all(tensors.is_float(types[name]) for name in (node.input[0], node.output[0]))


def _make_tap(
    case: Case, root: str, carried: list[str], types: Mapping[str, int], weights: Mapping[str, TensorProto]
) -> Tap:
    read, grid = root, None
    if not tensors.is_float(types[root]):
        grid = _find_grid(case, root, types[root], weights)
    for node in (case.nodes[case.producers[name]] for name in carried if tensors.is_float(types[root])):
        if node.op_type == "DequantizeLinear" and (
            grid := _find_grid(case, node.input[0], types[node.input[0]], weights)
        ):
            read = node.output[0]
            break
    return Tap(root, types[root], read, types[read], tuple(carried), grid)


def _find_grid(case: Case, name: str, whole_type: int, weights: Mapping[str, TensorProto]) -> Grid | None:
    """Return a quantized tensor's grid, or None if it has no single constant scale.

    Every operator that reads a quantized tensor has its scale and its zero point as the next operands.
    """
    if not tensors.is_integer(whole_type):
        return None
    for node in (case.nodes[index] for index in case.readers.get(name, ())):
        if not node.op_type.startswith(("DequantizeLinear", "QLinear", "QGemm")):
            continue
        start = list(node.input).index(name) + 1
        operands = tuple(filter(None, node.input[start : start + 2]))
        arrays = [tensors.to_array(weights[operand], case.folder) for operand in operands if operand in weights]
        if operands and len(arrays) == len(operands) and all(array.size == 1 for array in arrays):
            scale = float(arrays[0].flat[0])
            zero = int(arrays[1].flat[0]) if len(arrays) > 1 else 0
            return Grid(operands, scale, zero, weights[operands[0]].data_type, whole_type)
    return None


class Matches(NamedTuple):
    """Matches hold the tap and the errors of each matched tensor, all by the original's names."""

    taps: Mapping[str, Tap]  # in the order of the graph, the inputs first
    types: Mapping[str, int]
    local_errors: Mapping[str, float]  # with every tap before it fed the original's value
    errors: Mapping[str, float]  # in the model as it is
    local_values: Mapping[str, tuple[np.ndarray, np.ndarray]]  # the original's and the converted model's


def match_tensors(pair: Pair, fetch: Fetch, near: float) -> Matches:
    """Match the original's tensors with taps, on one sample. Tensors within the distance `near` count as the same.

    Names are tried first. Then the converted model runs with each matched tap fed the original's value. That shows the
    error that arises between taps, exposes names that now mean something else, and makes the values behind a fault
    right again, so that they can be matched by value.
    """
    matcher = _Matcher(pair, fetch, near)
    as_it_is = latest = matcher.converted
    matcher.add_ends()
    if matcher.names_survived():
        matcher.add_by_name()
    for _ in range(ROUNDS):
        latest = matcher.run_pinned()
        before = dict(matcher.matched)
        matcher.drop_unrelated(latest)
        if matcher.matched == before:
            matcher.add_by_value(latest)
        if matcher.matched == before and any(matcher.is_unrelated(name, latest) for name in matcher.matched):
            matcher.add_by_weights()
        if matcher.matched == before:
            matcher.add_by_operator(latest)
        if matcher.matched == before:
            break
    else:
        latest = matcher.run_pinned()
    order = [name for name in (*pair.inputs, *pair.original.producers) if name in matcher.matched]
    types = {name: value.element_type for name, value in matcher.original.items()}
    local_values = {name: both for name in order if (both := matcher.both(name, latest))}
    in_order = {name: matcher.matched[name] for name in order}
    return Matches(in_order, types, matcher.errors(latest), matcher.errors(as_it_is), local_values)


def match_by_names(pair: Pair, original_types: Mapping[str, int], converted_types: Mapping[str, int]) -> Matches:
    """Match tensors by their names alone, for a converted model that gives no values.

    Both mappings have the inputs and all that depends on them.
    """
    tap_with = {name: tap for tap in find_taps(pair, converted_types) for name in (tap.written, *tap.carried)}
    ends = dict((*pair.inputs.items(), *zip(pair.original.outputs, pair.converted.outputs)))
    found: dict[str, Tap] = {}
    taken = {tap_with[other].written for other in ends.values() if other in tap_with}
    for name, element_type in original_types.items():
        if name in ends:
            own_type = converted_types.get(ends[name], 0)
            found[name] = tap_with.get(ends[name]) or Tap(ends[name], own_type, ends[name], own_type)
            continue
        tap = tap_with.get(pair.users_name(name)) or tap_with.get(pair.users_name(name) + WHOLE_SUFFIX)
        is_alike = tap and tensors.is_float(element_type) == (tensors.is_float(tap.element_type) or tap.is_whole)
        if tap and is_alike and tap.written not in taken:
            found[name] = tap
            taken.add(tap.written)
    return Matches(found, original_types, {}, {}, {})


def regions(case: Case, ends: Mapping[str, str], stops: set[str]) -> dict[str, set[int]]:
    """Return, for each key of `ends`, the nodes that compute its value from the `stops`."""
    found = {}
    for key, name in ends.items():
        if name in case.producers:
            last = case.producers[name]
            found[key] = {last} | case.ancestors([read for read in case.reads[last] if read not in stops], stops)
    return found


class _Matcher:
    """A matcher holds the matches so far, and has a method for each way of finding more."""

    def __init__(self, pair: Pair, fetch: Fetch, near: float) -> None:
        self.pair, self.fetch, self.near = pair, fetch, near
        self.original, self.converted = self._values(pair.original), self._values(pair.converted)
        self.taps = {
            tap.written: tap for tap in find_taps(pair, {n: v.element_type for n, v in self.converted.items()})
        }
        self.tap_with = {name: tap for tap in self.taps.values() for name in (tap.written, *tap.carried)}
        self.matched: dict[str, Tap] = {}
        self.taken: set[str] = set()
        self.ends: set[str] = set()
        self.refuted: set[tuple[str, str]] = set()

    def add_ends(self) -> None:
        """Match the inputs and outputs, which belong together whatever they hold."""
        outputs = zip(self.pair.original.outputs, self.pair.converted.outputs)
        for name, other in (*self.pair.inputs.items(), *outputs):
            tap = self.tap_with.get(other)
            if name not in self.matched and not (tap and self._add(name, tap)):
                element_type = self.converted[other].element_type if other in self.converted else 0
                self.matched[name] = Tap(other, element_type, other, element_type)
                self.taken.add(other)
            self.ends.add(name)

    def add_by_name(self) -> None:
        for suffix in ("", WHOLE_SUFFIX):
            for name in self.original:
                if tap := self.tap_with.get(self.pair.users_name(name) + suffix):
                    self._add(name, tap)

    def names_survived(self) -> bool:
        """Return whether names can be trusted. A tool that renumbers values may give old names to other tensors."""
        alike = [(self.tap_with.get(self.pair.users_name(name)), tap) for name, tap in self._alike(self.converted)]
        kept = [named.written == tap.written for named, tap in alike if named]
        return kept.count(True) >= kept.count(False)

    def add_by_value(self, values: Mapping[str, Value]) -> None:
        for name, tap in self._alike(values):
            self._add(name, tap)

    def add_by_weights(self) -> None:
        for name, other in by_weights(self.pair.original, self.pair.converted):
            if other in self.tap_with:
                self._add(name, self.tap_with[other])

    def add_by_operator(self, values: Mapping[str, Value]) -> None:
        """Match the operands where both models compute a wrong tensor from one operand by the same operator.

        The fault may then lie before that operator.
        """
        original, converted = self.pair.original, self.pair.converted
        for name, tap in list(self.matched.items()):
            if name not in original.producers or tap.written not in converted.producers or self.is_near(name, values):
                continue
            ours, theirs = original.nodes[original.producers[name]], converted.nodes[converted.producers[tap.written]]
            reads, others = set(ours.input) & original.varying, set(theirs.input) & self.tap_with.keys()
            if ours.op_type == theirs.op_type and len(reads) == len(others) == 1:
                self._add(reads.pop(), self.tap_with[others.pop()])

    def is_near(self, name: str, values: Mapping[str, Value]) -> bool:
        both = self.both(name, values)
        return both is not None and distance(*both) < self.near

    def drop_unrelated(self, values: Mapping[str, Value]) -> None:
        """Remove the matches that turn out to be false.

        Behind a real fault, the original's value makes later values right. Behind a false match it spoils them.
        """
        own = regions(self.pair.original, {name: name for name in self.matched}, set(self.matched))
        unrelated = {name for name in own if self.is_unrelated(name, values)}
        spoiling = {read for name in unrelated for index in own[name] for read in self.pair.original.reads[index]}
        for name in (unrelated & spoiling) - self.ends:
            tap = self.matched.pop(name)
            self.taken.remove(tap.written)
            self.refuted.add((name, tap.written))

    def is_unrelated(self, name: str, values: Mapping[str, Value]) -> bool:
        both = self.both(name, values)
        return both is None or distance(*both) > UNRELATED

    def run_pinned(self) -> dict[str, Value]:
        """Return the converted model's values when each matched tap is fed the original's value."""
        case = self.pair.converted
        fed = {
            tap.written: Value(tap.element_type, [tap.as_written(self.original[name].arrays[0])])
            for name, tap in self.matched.items()
            if tap.written in case.producers and self._fits(name, tap)
        }
        edges = [Edge(reader, name) for name in fed for reader in case.readers.get(name, ())]
        pinned = replace(cut.pin(case, edges, fed), lineage=object())
        return {**self._inputs(case), **self.fetch(pinned, [name for name in self.taps if name in case.producers])}

    def errors(self, values: Mapping[str, Value]) -> dict[str, float]:
        found = {}
        for name in self.matched.keys() & self.pair.original.producers.keys():
            both = self.both(name, values)
            found[name] = difference(*both, Tolerance()).share if both else np.inf
        return found

    def _alike(self, values: Mapping[str, Value]) -> list[tuple[str, Tap]]:
        ours = {name: value.arrays[0] for name, value in self.original.items()}
        theirs = {name: tap.as_original(values[name].arrays[0]) for name, tap in self.taps.items() if name in values}
        found = by_value(ours, theirs, self.near)
        return [(name, replace(self.taps[other], axes=axes)) for name, other, axes in found]

    def both(self, name: str, values: Mapping[str, Value]) -> tuple[np.ndarray, np.ndarray] | None:
        """Return a matched tensor from the original and from the converted model, or None if one is missing."""
        tap = self.matched[name]
        if name not in self.original or tap.written not in values:
            return None
        return self.original[name].arrays[0], tap.as_original(values[tap.written].arrays[0])

    def _add(self, name: str, tap: Tap) -> bool:
        is_free = name not in self.matched and tap.written not in self.taken and (name, tap.written) not in self.refuted
        both_or_neither_is_input = (name in self.pair.inputs) == (tap.written in self.pair.converted.feeds[0])
        if not is_free or not both_or_neither_is_input or not self._fits(name, tap):
            return False
        self.matched[name] = tap
        self.taken.add(tap.written)
        return True

    def _fits(self, name: str, tap: Tap) -> bool:
        if name not in self.original or tap.written not in self.converted:
            return False
        ours, theirs = self.original[name], self.converted[tap.written]
        is_float = tensors.is_float(theirs.element_type) or tap.is_whole
        shape = ours.arrays[0].transpose(tap.axes).shape if tap.axes else ours.arrays[0].shape
        return shape == theirs.arrays[0].shape and tensors.is_float(ours.element_type) == is_float

    def _values(self, case: Case) -> dict[str, Value]:
        return {**self._inputs(case), **self.fetch(case, [name for name in case.producers if name in case.varying])}

    @staticmethod
    def _inputs(case: Case) -> dict[str, Value]:
        types = {value.name: value.type.tensor_type.elem_type for value in case.model.graph.input}
        return {name: Value(types[name], [array]) for name, array in case.feeds[0].items()}


def layouts(rank: int) -> list[tuple[int, ...]]:
    """Return the transposes to try: none, to channels last, and to channels first."""
    if rank < 3:
        return [()]
    return list(dict.fromkeys([(), (0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))]))


def by_value(original: Arrays, converted: Arrays, near: float) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Yield the tensors that are each other's nearest, with the axes that transpose the first into the second."""
    candidates = _by_shape(converted)
    for shape, names in _by_shape(original).items():
        for axes in layouts(len(shape)):
            others = candidates.get(tuple(shape[axis] for axis in axes) if axes else shape)
            if not others:
                continue
            ours = np.stack(
                [sample_elements(original[name].transpose(axes) if axes else original[name]) for name in names]
            )
            theirs = np.stack([sample_elements(converted[name]) for name in others])
            sizes = (ours**2).sum(axis=1)[:, None]
            squares = (sizes + (theirs**2).sum(axis=1) - 2 * ours @ theirs.T) / sizes
            for row, column in enumerate(squares.argmin(axis=1)):
                if squares[row, column] < near**2 and squares[:, column].argmin() == row:
                    yield names[row], others[column], axes


class Index:
    """An index finds the nearest array among many."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._positions: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for position, array in enumerate(arrays):
            if array.dtype.kind in "fiub" and np.unique(sample_elements(array)).size >= LEAST_VALUES:
                self._positions[array.shape].append(position)
        self._samples = {
            shape: np.stack([sample_elements(arrays[position]) for position in some])
            for shape, some in self._positions.items()
        }

    def nearest(self, array: np.ndarray, near: float) -> int | None:
        """Return the position of the nearest array, if it is within the distance `near`."""
        if array.shape not in self._samples or array.dtype.kind not in "fiub":
            return None
        samples = self._samples[array.shape]
        gaps = np.linalg.norm(samples - sample_elements(array), axis=1) / np.linalg.norm(samples, axis=1)
        return self._positions[array.shape][int(gaps.argmin())] if gaps.min() < near else None


def by_weights(original: Case, converted: Case) -> Iterator[tuple[str, str]]:
    """Yield the pairs of tensors to which both models apply the same weight.

    This holds even behind a fault, where the values differ.
    """
    theirs = _applied_to(converted)
    for mark, names in _applied_to(original).items():
        if len(names) == len(theirs.get(mark, ())) == 1:
            yield names[0], theirs[mark][0]


def _applied_to(case: Case) -> dict[tuple[int, float, float], list[str]]:
    """Return the tensors that weights are applied to, by a mark that survives a transpose or rounding to float16."""
    found = defaultdict(list)
    for tensor in case.model.graph.initializer:
        readers = case.readers.get(tensor.name, ())
        if not tensors.is_float(tensor.data_type) or len(tensor.dims) < 2 or len(readers) != 1:
            continue
        weight, operands = tensors.to_array(tensor, case.folder), set(case.reads[readers[0]]) & case.varying
        if weight.size >= LEAST_WEIGHT and len(operands) == 1:
            with np.errstate(over="ignore"):
                mark = weight.size, float(np.float16(weight.min())), float(np.float16(weight.max()))
            found[mark].append(operands.pop())
    return found


def _by_shape(arrays: Arrays) -> dict[tuple[int, ...], list[str]]:
    found = defaultdict(list)
    for name, array in arrays.items():
        if array.dtype.kind == "f" and np.unique(sample_elements(array)).size >= LEAST_VALUES:
            found[array.shape].append(name)
    return found
