"""Record the values that a case's tensors have on the reference, which give a subgraph its inputs, types and shapes.

Only the values that are asked for are computed, starting from the nearest values that are already known. Values that do
not fit into memory are kept on disk.
"""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO
from weakref import WeakKeyDictionary

import numpy as np

from ..model import cut, graph, tensors
from ..model.case import Case
from ..model.cut import Value
from ..runtime.runner import Outcome, Runner
from ..runtime.sides import Side

NO_PACKING = ("config.session.disable_prepacking", "1")  # prepacking would only cost a recording time and memory
MEMORY_BYTES = 128 << 20  # beyond this, values lie on disk; also about what one run is asked to return
FIRST_BATCH = 8
HUGE_BYTES = MEMORY_BYTES // FIRST_BATCH
SMALL_NODES = 48  # up to this many nodes, all their results are recorded at once

FILE_BYTES = 256 << 20
ALIGNMENT = 64


@dataclass
class Recorder:
    """A recorder computes the values of a case's tensors on demand, and remembers them."""

    runners: Sequence[Runner]  # a subgraph is recorded by the first runner that can run it
    folder: Path
    timeout: float | None
    _known: dict[object, dict[str, Value | None]] = field(default_factory=dict)  # None: cannot be recorded
    _bytes_held: int = 0
    _largest: int = 0

    def __post_init__(self) -> None:
        self._spill = Spill(self.folder)
        self._types: WeakKeyDictionary[Case, dict[str, int]] = WeakKeyDictionary()

    def fetch(self, case: Case, names: Iterable[str]) -> dict[str, Value]:
        """Return the values of these computed tensors. A tensor that cannot be recorded is left out."""
        known, wanted = self._known.setdefault(case.lineage, {}), list(dict.fromkeys(names))
        if not self._largest:  # until a value has been seen, a huge input is the best hint at their sizes
            self._largest = max(
                (array.nbytes for array in case.feeds[0].values() if array.nbytes > HUGE_BYTES), default=0
            )
        missing = sorted((n for n in wanted if n not in known and n in case.producers), key=case.producers.__getitem__)
        while missing := [name for name in missing if name not in known]:
            self._record(case, missing[: self._batch_size()], known)
        return {name: value for name in wanted if (value := known.get(name))}

    def slow_values(self, case: Case) -> dict[str, Value]:
        """Return the recorded values of this case that were slow to compute."""
        known = self._known.get(case.lineage, {})
        return {name: value for name in case.producers if (value := known.get(name)) and value.slow_seconds}

    def slow_outcome(self, case: Case) -> Outcome | None:
        """Return the case's outcome if all its outputs are already recorded, and one of them was slow to compute."""
        known = self._known.get(case.lineage, {})
        values = {name: value for name in case.outputs if (value := known.get(name))}
        is_slow = any(value.slow_seconds for value in values.values())
        return as_outcome(values, case.outputs) if is_slow and values.keys() >= set(case.outputs) else None

    def records_as(self, side: Side) -> bool:
        """Whether the recording holds this side's own values, which spares it a run."""
        return self.runners[0].side == side.with_settings([NO_PACKING])

    def types(self, case: Case) -> dict[str, int]:
        """Return the element type of every computed tensor. This takes a session, but no run."""
        if case not in self._types:
            declared = self.run(replace(cut.expose(case, case.producers), feeds=())).declared
            self._types[case] = {name: found for name, text, _ in declared if (found := tensors.parse_type(text))}
        return self._types[case]

    def arrays(self) -> Iterator[np.ndarray]:
        """Yield every recorded array. These are as private as the weights."""
        values = (value for known in self._known.values() for value in known.values() if value)
        return (array for value in values for array in value.arrays)

    def run(self, probe: Case) -> Outcome:
        """Run a case on the first runner that can run it. An outcome without runs means that none could."""
        outcomes = (runner.run(probe, self.timeout) for runner in self.runners)
        return next((outcome for outcome in outcomes if not outcome.fault), Outcome())

    def _batch_size(self) -> int:
        return max(1, MEMORY_BYTES // self._largest) if self._largest else FIRST_BATCH

    def _record(
        self, case: Case, names: list[str], known: dict[str, Value | None], with_neighbours: bool = True
    ) -> None:
        """Compute these tensors and add them to `known`.

        With `with_neighbours`, a small subgraph is recorded whole. So are the results of an If, Loop or Scan on the
        way, since one such node can take as long as all others together.
        """
        values = {name: value for name, value in known.items() if value}
        nodes = case.ancestors(names, values)
        on_the_way = [case.nodes[index] for index in sorted(nodes)]
        made = [name for node in on_the_way for name in node.output if name]
        if len(nodes) > SMALL_NODES or len(made) > self._batch_size():
            made = [name for node in filter(graph.has_bodies, on_the_way) for name in node.output if name]
        if with_neighbours and len(made) <= self._batch_size():
            names = list(dict.fromkeys([*names, *(name for name in made if name not in known)]))
        inputs = {name: values[name] for name in cut.boundary(case, nodes)}
        outcome = self.run(cut.extract(case, names, inputs))
        if outcome.runs:
            for position, (name, type_text, dims) in enumerate(outcome.declared):
                element_type = tensors.parse_type(type_text)
                arrays = [self._store(run[position]) for run in outcome.runs]
                slow_seconds = outcome.last_run_seconds if outcome.is_slow and name in made else 0
                known[name] = Value(element_type, arrays, dims, slow_seconds) if element_type else None
        elif len(names) > 1:  # some node fails; record what lies before it
            names.sort(key=case.producers.__getitem__)
            for half in (names[: len(names) // 2], names[len(names) // 2 :]):
                if missing := [name for name in half if name not in known]:
                    self._record(case, missing, known, with_neighbours=False)
        else:
            lost = set(names)
            for node, read in zip(case.nodes, case.reads):
                if not lost.isdisjoint(read):
                    lost.update(node.output)
            known.update({name: None for name in lost if name not in known})

    def _store(self, array: np.ndarray) -> np.ndarray:
        self._largest = max(self._largest, array.nbytes, 1)
        if self._bytes_held + array.nbytes <= MEMORY_BYTES or array.nbytes < 1 << 16:
            self._bytes_held += array.nbytes
            return array
        return self._spill.store(array)


def as_outcome(values: Mapping[str, Value], outputs: Sequence[str]) -> Outcome:
    """Return recorded values as the outcome of a session that has these outputs."""
    runs = [list(run) for run in zip(*(values[name].arrays for name in outputs))]
    return Outcome(runs, last_run_seconds=max((values[name].slow_seconds for name in outputs), default=0))


class Spill:
    """A spill keeps arrays on disk, in few files, since each mapped file is held open and macOS allows 256.

    The files have no name, so each is gone with the last of its arrays, even after a kill.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._mapping = np.zeros(0, np.uint8)
        self._used = 0

    def __del__(self) -> None:
        self._close()

    def store(self, array: np.ndarray) -> np.ndarray:
        """Write the array to disk, and return a read-only view of it there."""
        if self._file is None or self._used + array.nbytes > self._mapping.size:
            self._file = self._next_file(max(FILE_BYTES, array.nbytes))
        start = self._used
        self._file.seek(start)
        self._file.write(array.data)  # not through the mapping, where a full disk would be a crash
        self._file.flush()
        self._used += array.nbytes + -array.nbytes % ALIGNMENT
        return self._mapping[start : start + array.nbytes].view(array.dtype).reshape(array.shape)

    def _next_file(self, size: int) -> IO[bytes]:
        self._close()
        file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        file.truncate(size)
        self._mapping, self._used = np.asarray(np.memmap(file, np.uint8, "r")), 0
        return file

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()
