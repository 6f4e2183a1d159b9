"""The outputs that a PyTorch model gives, in the order and the types of its export's."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..errors import UsageError
from ..model import tensors
from ..model.case import Feed
from ..model.io.inputs import Port, ports
from ..model.io.load import Original
from ..runtime.outcome import Outcome
from ..runtime.pytorch import Module
from . import likeness
from .ports import NEARLY_THE_SAME

IN_TRAINING = (
    "Your module was in training mode, and was run in eval mode, as an export should be. If your own comparison did "
    "not call .eval(), that alone makes it differ."
)


@dataclass
class TorchTruth:
    module: Module
    export: Original
    sample: Sequence[np.ndarray]  # the export's outputs for the first feed, if it runs, to pair the outputs by
    positions: list[int] = field(default_factory=list)  # of each of the export's outputs among the module's
    notes: list[str] = field(default_factory=list)
    _state: Feed = field(default_factory=dict)

    def run(self, feeds: Sequence[Feed], timeout: float | None = None) -> Outcome:
        """With a state, it goes on from the last feed of the last call."""
        declared, runs = ports(self.export.as_written.graph.output), []
        for feed in feeds:
            given = self.in_order({**feed, **self._state})
            told, arrays = self.module.ask({"for": "outputs", "inputs": list(given)}, list(given.values()))
            if not self.positions:
                self.positions = _paired(list(declared.values()), told["outputs"], arrays, self.sample)
                self.notes = [IN_TRAINING] if told["was_training"] else []
            runs.append([_typed(arrays[at], port) for at, port in zip(self.positions, declared.values())])
            self._state = {name: runs[-1][list(declared).index(output)] for name, output in self.export.state.items()}
        return Outcome(runs)

    def in_order(self, feed: Feed) -> Feed:
        return {value.name: feed[value.name] for value in self.export.as_written.graph.input if value.name in feed}


def _typed(array: np.ndarray, port: Port) -> np.ndarray:
    """Floats keep all their digits, which are the truth."""
    is_whole = array.dtype.kind != "f" and tensors.is_integer(port.element_type)
    return tensors.convert(array, port.element_type) if is_whole else array


def _paired(
    declared: Sequence[Port], names: Sequence[str], arrays: Sequence[np.ndarray], sample: Sequence[np.ndarray]
) -> list[int]:
    """By name, else by their values where those are nearly the same, else in order."""
    if len(arrays) < len(declared):
        raise UsageError(
            f"the PyTorch model gives {len(arrays)} tensors, and the ONNX model has {len(declared)} outputs"
        )
    found: dict[int, int] = {}
    gaps = {
        (ours, at): likeness.distance(array, got) for ours, got in enumerate(sample) for at, array in enumerate(arrays)
    }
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
