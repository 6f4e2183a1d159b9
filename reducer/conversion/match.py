"""Match the tensors of the original with taps in the converted model, on one sample.

Names are tried first. Then the converted model runs with each matched tap fed the original's value. That shows the
error that arises between taps, exposes names that now mean something else, and makes the values behind a fault right
again, so that they can be matched by value.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ..model import tensors
from ..model.case import Case
from ..model.edit import cut
from ..model.edit.cut import Edge, Fetch, Value
from ..standalone.compare import Tolerance, difference
from . import likeness
from .pair import Pair
from .taps import Tap, taps

ROUNDS = 4
UNRELATED = 0.7  # a distance
WHOLE_SUFFIX = "_quantized"  # ONNX Runtime's quantizer adds it where only the whole numbers are left


@dataclass(frozen=True)
class Matches:
    """All by the original's names."""

    taps: Mapping[str, Tap]  # in the order of the graph, the inputs first
    types: Mapping[str, int]
    local_errors: Mapping[str, float]  # with every tap before it fed the original's value
    errors: Mapping[str, float]  # in the model as it is
    local_values: Mapping[str, tuple[np.ndarray, np.ndarray]]  # the original's and the converted model's


def match(pair: Pair, fetch: Fetch, near: float) -> Matches:
    """Tensors within the distance `near` are taken for the same."""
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


def by_names(pair: Pair, original_types: Mapping[str, int], converted_types: Mapping[str, int]) -> Matches:
    """For a converted model that gives no values. Both mappings have the inputs and all that depends on them."""
    tap_with = {name: tap for tap in taps(pair, converted_types) for name in (tap.written, *tap.carried)}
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
    """For each key, the nodes that compute that value of the case from the `stops`."""
    found = {}
    for key, name in ends.items():
        if name in case.producers:
            last = case.producers[name]
            found[key] = {last} | case.ancestors([read for read in case.reads[last] if read not in stops], stops)
    return found


class _Matcher:
    def __init__(self, pair: Pair, fetch: Fetch, near: float) -> None:
        self.pair, self.fetch, self.near = pair, fetch, near
        self.original, self.converted = self._values(pair.original), self._values(pair.converted)
        self.taps = {tap.written: tap for tap in taps(pair, {n: v.element_type for n, v in self.converted.items()})}
        self.tap_with = {name: tap for tap in self.taps.values() for name in (tap.written, *tap.carried)}
        self.matched: dict[str, Tap] = {}
        self.taken: set[str] = set()
        self.ends: set[str] = set()
        self.refuted: set[tuple[str, str]] = set()

    def add_ends(self) -> None:
        """Inputs and outputs belong together whatever they hold."""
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
        """A tool that numbers its values anew may use the old names for other tensors."""
        alike = [(self.tap_with.get(self.pair.users_name(name)), tap) for name, tap in self._alike(self.converted)]
        kept = [named.written == tap.written for named, tap in alike if named]
        return kept.count(True) >= kept.count(False)

    def add_by_value(self, values: Mapping[str, Value]) -> None:
        for name, tap in self._alike(values):
            self._add(name, tap)

    def add_by_weights(self) -> None:
        for name, other in likeness.by_weights(self.pair.original, self.pair.converted):
            if other in self.tap_with:
                self._add(name, self.tap_with[other])

    def add_by_operator(self, values: Mapping[str, Value]) -> None:
        """Where both compute a wrong tensor from one other by the same operator, the fault may lie before that."""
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
        return both is not None and likeness.distance(*both) < self.near

    def drop_unrelated(self, values: Mapping[str, Value]) -> None:
        """Behind a real fault, the original's value makes things right. Behind a false match it spoils them."""
        own = regions(self.pair.original, {name: name for name in self.matched}, set(self.matched))
        unrelated = {name for name in own if self.is_unrelated(name, values)}
        spoiling = {read for name in unrelated for index in own[name] for read in self.pair.original.reads[index]}
        for name in (unrelated & spoiling) - self.ends:
            tap = self.matched.pop(name)
            self.taken.remove(tap.written)
            self.refuted.add((name, tap.written))

    def is_unrelated(self, name: str, values: Mapping[str, Value]) -> bool:
        both = self.both(name, values)
        return both is None or likeness.distance(*both) > UNRELATED

    def run_pinned(self) -> dict[str, Value]:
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
        found = likeness.by_value(ours, theirs, self.near)
        return [(name, replace(self.taps[other], axes=axes)) for name, other, axes in found]

    def both(self, name: str, values: Mapping[str, Value]) -> tuple[np.ndarray, np.ndarray] | None:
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
