"""Why a difference is no bug."""

import enum
from dataclasses import dataclass


class Cause(enum.Enum):
    # Of a small difference.
    TF32 = enum.auto()
    JITTER = enum.auto()
    HALF_PRECISION = enum.auto()
    LOWERED = enum.auto()  # a side computes float32 tensors in a coarser type
    # Of a large one.
    FLIP = enum.auto()
    AMPLIFIED = enum.auto()
    QUANTIZED = enum.auto()
    OVERFLOW = enum.auto()
    RANDOM = enum.auto()
    UNEXPLAINED = enum.auto()  # nor is it a bug that a part of the model shows


@dataclass(frozen=True)
class Rounding:
    cause: Cause
    nodes: tuple[str, ...] = ()
    all_of_it: bool = True  # False if the search for a bug behind such nodes was given up
    shown_on_whole: bool = False  # no part showed it, so the experiment was made on the whole model
    # What the experiment measured, as shares of the output's scale.
    left: float = 0.0  # with TF32 off, in float32, or between two runs of the target
    against_float32: tuple[float, float] | None = None  # of the reference and of the target
