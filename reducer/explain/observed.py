"""Compare the outputs that the user's own program saved with those of each side."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..oracle.failure import Trial
from ..runtime.outcome import Runs
from ..standalone.compare import Difference, Tolerance, difference

Observed = Sequence[Mapping[str, np.ndarray]]


class Match(NamedTuple):
    roles: list[str]  # of the sides that the observed outputs match
    share: float  # how far they are from the nearer side

    @property
    def in_words(self) -> str:
        return " and ".join(f"the {role}" for role in self.roles) or "neither the reference nor the target"


def matching_sides(observed: Observed, outputs: Sequence[str], trial: Trial, tolerance: Tolerance) -> Match:
    roles, shares = [], []
    for role, outcome in trial.outcomes.items():
        found = list(_differences(observed, outputs, outcome.runs, tolerance))
        if not found:
            continue
        shares.append(max(one.share for one in found))
        if not any(one.kind for one in found):
            roles.append(role)
    return Match(roles, min(shares, default=np.inf))


def _differences(observed: Observed, outputs: Sequence[str], runs: Runs, tolerance: Tolerance) -> Iterator[Difference]:
    for sample, run in zip(observed, runs):
        for name, saved in sample.items():
            wanted = run[outputs.index(name)]
            shaped = saved.reshape(wanted.shape) if saved.size == wanted.size else saved  # a raw file has no shape
            yield difference(wanted, shaped, tolerance)
