"""Read the inputs of a repro."""

from __future__ import annotations

import re
from pathlib import Path
from typing import BinaryIO

import numpy as np


def read_feeds(path: Path | BinaryIO) -> list[dict[str, np.ndarray]]:
    """One feed for each run of a session. The members of a later run are named `run1/NAME`."""
    feeds: dict[int, dict[str, np.ndarray]] = {0: {}}
    with np.load(path) as members:
        for member in members.files:
            later = re.fullmatch(r"run(\d+)/(.+)", member)
            run, name = (int(later[1]), later[2]) if later else (0, member)
            feeds.setdefault(run, {})[name] = members[member]
    return [feeds[run] for run in sorted(feeds)]
