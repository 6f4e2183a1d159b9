"""The inputs of a repro: one .npz file with a feed for each run of a session."""

from __future__ import annotations

import re
from pathlib import Path
from typing import BinaryIO

import numpy as np


def member_name(run: int, name: str) -> str:
    return f"run{run}/{name}" if run else name


def run_and_name(member: str) -> tuple[int, str]:
    later = re.fullmatch(r"run(\d+)/(.+)", member)
    return (int(later[1]), later[2]) if later else (0, member)


def read_feeds(path: Path | BinaryIO) -> list[dict[str, np.ndarray]]:
    feeds: dict[int, dict[str, np.ndarray]] = {0: {}}
    with np.load(path) as members:
        for member in members.files:
            run, name = run_and_name(member)
            feeds.setdefault(run, {})[name] = members[member]
    return [feeds[run] for run in sorted(feeds)]
