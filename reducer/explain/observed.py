"""Compare the outputs that the user's own program saved with those of each side."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..oracle.trial import Trial
from ..standalone.compare import Tolerance, difference


def matching_sides(
    observed: Sequence[Mapping[str, np.ndarray]], outputs: Sequence[str], trial: Trial, tolerance: Tolerance
) -> tuple[list[str], float]:
    """The sides that the observed outputs match, and how far they are from the nearer side."""
    matches, shares = [], []
    for role, outcome in (("reference", trial.expected), ("target", trial.actual)):
        found = [
            difference(wanted, got.reshape(wanted.shape) if got.size == wanted.size else got, tolerance)
            for sample, run in zip(observed, outcome.runs if outcome else ())
            for wanted, got in ((run[outputs.index(name)], array) for name, array in sample.items())
        ]
        if found:
            shares.append(max(one.share for one in found))
            matches += [role] * (not any(one.kind for one in found))
    return matches, min(shares, default=np.inf)
