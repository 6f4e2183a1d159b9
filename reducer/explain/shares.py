"""The size of an error, in words."""

import math

import numpy as np

BEYOND_PERCENT = 10


def percent(share: float) -> str:
    return np.format_float_positional(100 * share, precision=2, fractional=False, trim="-") + "%"


def error(share: float) -> str:
    """Word the largest error of an output, which is relative to its largest values; see `compare.scales`."""
    if not math.isfinite(share):
        return "a shape, a whole number, a NaN or an infinity differs"
    if share >= BEYOND_PERCENT:  # only beside values near zero is it so large, and its exact size says nothing
        return f"the relative error is over {BEYOND_PERCENT * 100:,}%"
    return f"the relative error is {percent(share)}" if share else "there is no difference"
