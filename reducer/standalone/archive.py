"""Store the inputs of a repro in one .npz file, with a feed for each run of a session."""

from __future__ import annotations

import re
import zipfile
from pathlib import Path
from typing import BinaryIO, Mapping

import numpy as np


def member_name(run: int, name: str) -> str:
    return f"run{run}/{name}" if run else name


def run_and_name(member: str) -> tuple[int, str]:
    later = re.fullmatch(r"run(\d+)/(.+)", member)
    return (int(later[1]), later[2]) if later else (0, member)


def read_feeds(path: Path | BinaryIO) -> list[dict[str, np.ndarray]]:
    with np.load(path) as members:
        arrays = {run_and_name(member): members[member] for member in members.files}
    count = 1 + max((run for run, _ in arrays), default=0)
    return [{name: array for (run, name), array in arrays.items() if run == wanted} for wanted in range(count)]


def save_arrays(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:  # savez would refuse an input that is called "file"
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                plain = array.astype(str) if array.dtype == object else array
                np.lib.format.write_array(member, plain, allow_pickle=False)
