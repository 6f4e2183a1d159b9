"""Carry a model's state from each run into the next."""

from __future__ import annotations

from typing import Mapping, Sequence

import numpy as np


def with_state(feed: Mapping[str, np.ndarray], carried: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the feed with the carried state in it. A feed whose own cache is empty begins a new sequence."""
    begins_anew = any(name in feed and array.size and not feed[name].size for name, array in carried.items())
    return dict(feed) if begins_anew else {**feed, **carried}


def next_state(
    fed: Mapping[str, np.ndarray], outputs: Sequence[np.ndarray], positions: Mapping[str, int]
) -> dict[str, np.ndarray]:
    """Return the state after a run. `positions` has each state's input, with the position of its output.

    A merged decoder gives an output with no batch for a cache that has not changed.
    """
    state = {name: outputs[position] for name, position in positions.items()}
    return {name: fed[name] if array.ndim > 2 and not len(array) else array for name, array in state.items()}
