"""The size of an error, in words."""

import math

import numpy as np

BEYOND_PERCENT = 10


def percent(share: float) -> str:
    return np.format_float_positional(100 * share, precision=2, fractional=False, trim="-") + "%"


def error(share: float) -> str:
    if not math.isfinite(share):
        return "a shape, a whole number, a NaN or an infinity differs"
    if share >= BEYOND_PERCENT:
        return f"the largest error is {share:.2g} times the largest value"
    return f"the largest error is {percent(share)} of the largest value" if share else "there is no difference"
