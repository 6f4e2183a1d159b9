"""What was measured of a model's time or memory, as plain data in the user's names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..oracle.cost import Cost, Gauge


class NodeTime(NamedTuple):
    """This holds what the profiles of both sides say of one node."""

    way: float  # how far through the model, from 0 to 1
    node: str
    reference: float  # seconds
    target: float


class LeftOnCpu(NamedTuple):
    """This holds the nodes that an accelerator's provider has left to the CPU, and the copies that they cause."""

    nodes: Sequence[str]  # each with its operator
    copies: int
    seconds_of_copies: float  # by the profile


@dataclass(frozen=True)
class Costs:
    """This holds all that was measured of the user's whole model."""

    gauge: Gauge
    asked: float  # the ratio of --slower or --memory
    whole: Cost
    is_on_device: bool = False  # the target's memory is that of its GPU
    resident: Cost | None = None  # with the inputs and outputs staying on the GPU
    times: Sequence[NodeTime] = ()
    left_on_cpu: LeftOnCpu | None = None
    after_fix: Cost | None = None

    @property
    def fails(self) -> bool:
        return self.whole.exceeds(self.gauge.limit_for(self.asked))


@dataclass(frozen=True)
class ReproCost:
    """This holds what may be shared about the time or the memory of a repro. None of it is the user's model's."""

    gauge: Gauge
    ratio: float  # from which the script says REPRODUCED
    reference: float  # in milliseconds or megabytes
    target: float
    devices: Mapping[str, int | None]  # by role: the GPU whose memory counts
    drawn: Mapping[str, Any] = field(default_factory=dict)  # the inputs that the script draws, each with its settings
    left_on_cpu: Sequence[str] = ()  # operators
