"""Give the outputs that an export should have, by calling its PyTorch original."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..conversion.pair import NEARLY_THE_SAME, distance
from ..errors import UsageError
from ..model import tensors
from ..model.case import Feed
from ..model.inputs import Port, ports
from ..model.load import ModelFile
from ..runtime.pytorch import Module
from ..runtime.runner import Outcome
from ..standalone.state import next_state, with_state

IN_TRAINING = (
    "Your module was in training mode, and was run in eval mode, as an export should be. If your own comparison did "
    "not call .eval(), that alone makes it differ."
)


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
