"""Give the outputs that an export should have, by calling its PyTorch original as its owner does.

Nothing says how that was. So where the names leave it open, the ways are tried until one gives the export's outputs.
"""

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..conversion.pair import NEARLY_THE_SAME, distance
from ..errors import UsageError, last_words
from ..model import tensors
from ..model.case import Feed
from ..model.inputs import Port, Ports
from ..runtime.pytorch import Answer, Module
from ..runtime.runner import Outcome
from ..standalone.state import next_state, with_state
from ..thresholds import CLEARLY_NEARER, FLOAT32_TOLERANCE
from .wiring import Forward, Wiring, variables

IN_TRAINING = (
    "Your module was in training mode, and was run in eval mode, as an export should be. If your own comparison did "
    "not call .eval(), that alone makes it differ."
)
PACKS = (
    "Under torch.no_grad(), nn.TransformerEncoder leaves zeros at padded positions, and no export does. Your module "
    "was run without that fast path. In your own comparison, ignore those positions."
)
KEY_ERROR = re.compile(r"'([^']+)'")  # all that Python says of a missing key
SECONDS_FOR_WIRINGS = 30  # spent only once some wiring has run


class Called(NamedTuple):
    """This holds what one wiring has given for the first sample."""

    wiring: Wiring
    keys: Sequence[str]  # for each tensor of the result, the last key on the way to it
    paths: Sequence[str]  # and the Python that picks it
    arrays: Sequence[np.ndarray]


@dataclass
class Caller:
    """A caller passes feeds to the user's module. The `inputs` are the export's, and any that it has dropped."""

    module: Module
    inputs: Ports

    def __post_init__(self) -> None:
        self.variables = variables(list(self.inputs))
        self.about = self.module.ask({"for": "signature"}).fields

    def ask(self, request: Mapping[str, Any], feed: Feed) -> Answer:
        """Send a request whose Python uses the inputs of this feed."""
        names = [name for name in self.inputs if name in feed]
        types = [_torch_type(self.inputs[name], feed[name]) for name in names]
        inputs = [(self.variables[name], kind) for name, kind in zip(names, types)]
        return self.module.ask({**request, "inputs": inputs}, [feed[name] for name in names])

    def try_wirings(self, feed: Feed) -> Iterator[Called]:
        """Yield the wirings that run, with their results. Raise UsageError if none does."""
        forward, errors, deadline = Forward(self.about["parameters"]), dict[str, str](), math.inf
        for typed in self._in_types(feed):
            keys: list[str] = []
            waiting = list(forward.wirings(typed))
            while waiting and time.monotonic() < deadline:
                wiring = waiting.pop(0)
                if wiring.code() in errors:
                    continue
                answer = self.ask({"for": "outputs", "call": wiring.code()}, feed)
                errors[wiring.code()] = answer.error
                if answer.fields.get("crashed"):
                    raise UsageError(f"PyTorch cannot run {wiring.code()}: {answer.error}")
                if not answer.error:
                    deadline = min(deadline, time.monotonic() + SECONDS_FOR_WIRINGS)
                    yield Called(wiring, answer.fields["keys"], answer.fields["paths"], answer.arrays)
                if (missing := KEY_ERROR.fullmatch(answer.error)) and missing[1] not in keys:
                    keys.append(missing[1])
                    waiting[:0] = forward.wirings(typed, keys)
                elif (len(errors) == 1 or not answer.error) and not _sets_a_flag(wiring):
                    waiting[:0] = forward.with_other_flags(wiring)
            if deadline < math.inf:
                return
        call, error = next(iter(errors.items()))
        raise UsageError(
            f"PyTorch cannot run {call}: {last_words(error)}; {len(errors) - 1} other forms of that call fail too, "
            "so return a wrapper that takes the ONNX model's inputs"
        )

    def _in_types(self, feed: Feed) -> Iterator[dict[str, str]]:
        """Yield the inputs as Python: in their own types, then in the module's, and then with pairs as complex."""
        own = {name: variable for name, variable in self.variables.items() if name in feed}
        yield own
        kinds = {name: _torch_type(self.inputs[name], feed[name]) for name in own}
        wanted = {name: self.about["float_type"] if "float" in kinds[name] else kinds[name] for name in own}
        wider = {name: "int64" if kind == "int32" else kind for name, kind in wanted.items()}
        for types in (types for types in (wanted, wider) if types != kinds):
            yield {
                name: own[name] + ("" if types[name] == kinds[name] else f".to(torch.{types[name]})") for name in own
            }
        if pairs := [name for name in own if feed[name].shape[-1:] == (2,) and "float" in kinds[name]]:
            yield own | {name: f"torch.view_as_complex({own[name]})" for name in pairs}


def _sets_a_flag(wiring: Wiring) -> bool:
    return any(value in ("True", "False") for _, value in wiring.placed)


def _torch_type(port: Port, array: np.ndarray) -> str:
    """Return PyTorch's name for an input's type. An array does not tell it, since it holds bfloat16 as float32."""
    return tensors.numpy_type(port.element_type).name if port.element_type else array.dtype.name


@dataclass
class TorchTruth:
    """A torch truth gives a PyTorch model's outputs, in the order and the types of its export's."""

    caller: Caller
    called: Called
    outputs: Sequence[Port]
    positions: Sequence[int]  # of each of the export's outputs among the module's
    state_positions: Mapping[str, int] = field(default_factory=dict)
    dropped: Sequence[Feed] = ()  # for each sample, the inputs that only the module takes
    notes: list[str] = field(default_factory=list)
    stateful: Sequence[str] = ()  # the modules whose buffers or attributes the samples have changed
    _state: Feed = field(default_factory=dict)
    _runs: int = 0

    def run(self, feeds: Sequence[Feed], timeout: float | None = None) -> Outcome:
        """Return PyTorch's outputs for these feeds. A state, and the module's own, go on from the last call."""
        runs = []
        for feed in feeds:
            given = with_state(self.with_dropped(feed, self._runs), self._state)
            answer = self._call(given, goes_on=self._runs > 0)
            if answer.error:
                code = self.called.wiring.code()
                raise UsageError(f"PyTorch cannot run {code} on sample {self._runs + 1}: {last_words(answer.error)}")
            runs.append(self._paired(answer.arrays))
            self.stateful, self._runs = answer.fields["changed"], self._runs + 1
            self._state = next_state(given, runs[-1], dict(self.state_positions))
        return Outcome(runs)

    def run_afresh(self, feed: Feed, sample: int = 0, is_fast: bool = False) -> list[np.ndarray] | None:
        """Return the outputs of the module as it was loaded, or None if it does not take this feed."""
        answer = self._call(self.with_dropped(feed, sample), is_fast=is_fast)
        return None if answer.error else self._paired(answer.arrays)

    def forget_state(self) -> None:
        self._state = {}

    def with_dropped(self, feed: Feed, sample: int) -> Feed:
        return {**self.dropped[min(sample, len(self.dropped) - 1)], **feed} if self.dropped else feed

    def _call(self, feed: Feed, **more: bool) -> Answer:
        answer = self.caller.ask({"for": "outputs", "call": self.called.wiring.code(), **more}, feed)
        if not answer.error and len(answer.arrays) <= max(self.positions):
            return Answer({"error": f"it gives only {len(answer.arrays)} tensors"}, [])
        return answer

    def _paired(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [_in_type_of(arrays[at], port) for at, port in zip(self.positions, self.outputs)]


def find_truth(
    caller: Caller, outputs: Sequence[Port], feed: Feed, exported: Callable[[], Sequence[np.ndarray]]
) -> TorchTruth:
    """Return the truth whose wiring and outputs fit the export best.

    `exported` gives the export's outputs for this feed, or none if it does not run. The likeliest wiring stays unless
    another comes clearly nearer to those.
    """
    best: TorchTruth | None = None
    most_tensors = 0

    def gap(truth: TorchTruth) -> float:
        pairs = zip(truth.positions, exported())
        return max((distance(truth.called.arrays[at], got) for at, got in pairs), default=0)

    for called in caller.try_wirings(feed):
        most_tensors = max(most_tensors, len(called.arrays))
        if len(called.arrays) >= len(outputs):
            truth = TorchTruth(caller, called, outputs, _pair_outputs(outputs, called, exported()))
            if best is None or (gap(truth) < NEARLY_THE_SAME and CLEARLY_NEARER * gap(truth) < gap(best)):
                best = truth
            if gap(best) < FLOAT32_TOLERANCE:
                break
    if best is None:
        raise UsageError(
            f"the PyTorch model gives {most_tensors} tensors, and the ONNX model has {len(outputs)} outputs; "
            "return a wrapper that calls it as your export did"
        )
    best.notes = [*caller.module.notes, *_notes_on_call(best, feed, is_right=gap(best) < FLOAT32_TOLERANCE)]
    return best


def _notes_on_call(truth: TorchTruth, feed: Feed, is_right: bool) -> Iterator[str]:
    about, wiring = truth.caller.about, truth.called.wiring
    if about["was_training"]:
        yield IN_TRAINING
    own = tuple(variable for name, variable in truth.caller.variables.items() if name in feed)
    given = sorted([*wiring.arguments, *(value for _, value in wiring.keywords)])
    is_plain = given == sorted(own) and (wiring.is_by_name or wiring.arguments == own)
    if not is_plain or not (is_right or wiring.is_by_name or len(about["parameters"]) == 1):
        yield f"Your module was called as {wiring.code()}. If you call it otherwise, give a wrapper as the original."
    fast = truth.run_afresh(feed, is_fast=True) if about["may_pack"] else None
    if fast and any(
        distance(truth.called.arrays[at], one) > FLOAT32_TOLERANCE for at, one in zip(truth.positions, fast)
    ):
        yield PACKS


def _in_type_of(array: np.ndarray, port: Port) -> np.ndarray:
    """Convert whole numbers to the port's type. Floats keep all their digits, which are the truth."""
    is_whole = array.dtype.kind != "f" and tensors.is_integer(port.element_type)
    return tensors.convert(array, port.element_type) if is_whole else array


def _pair_outputs(declared: Sequence[Port], called: Called, sample: Sequence[np.ndarray]) -> list[int]:
    """Return the position of each declared output among PyTorch's: by name, else by near values, else in order.

    A name yields to the values, unless those belong to another name of the export: then the two are swapped.
    """
    arrays, names = called.arrays, [port.name for port in declared]
    gaps = {(ours, at): distance(array, got) for ours, got in enumerate(sample) for at, array in enumerate(arrays)}
    near = sorted(
        (pair for pair in gaps if gaps[pair] < NEARLY_THE_SAME), key=lambda one: (gaps[one], one[0] != one[1])
    )
    every = [(ours, at) for ours in range(len(declared)) for at in range(len(arrays))]
    named = [(ours, at) for ours, at in every if called.keys[at] == names[ours]]
    named.sort(key=lambda pair: gaps.get(pair, 0))
    equal = [(ours, at) for ours, at in near if gaps[ours, at] < FLOAT32_TOLERANCE]
    equal = [pair for pair in equal if pair in named] + [pair for pair in equal if called.keys[pair[1]] not in names]
    shaped = [(ours, at) for ours, at in every if sample and sample[ours].shape == arrays[at].shape]
    found: dict[int, int] = {}
    for ours, at in (*equal, *named, *near, *(shaped if len(arrays) > len(declared) else ()), *every):
        if ours not in found and at not in found.values():
            found[ours] = at
    return [found[ours] for ours in range(len(declared))]
