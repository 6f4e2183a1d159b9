"""Which files in a folder are samples, and in which order."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

ARRAY_SUFFIXES = (".npy", ".bin", ".raw", ".pb")
SAMPLE_SUFFIXES = (".npz", ".json")
TEST_DATA_FILE = re.compile(r"(input|output)_(\d+)\.pb", re.IGNORECASE)


def folder_of(spec: Any) -> Path | None:
    is_folder = isinstance(spec, str | os.PathLike) and os.path.isdir(str(spec).strip())
    return Path(str(spec).strip()) if is_folder else None


def test_data_files(folder: Path, kind: str) -> dict[int, Path]:
    """ONNX's own layout, by position. `kind` is "input" or "output"."""
    matches = ((TEST_DATA_FILE.fullmatch(file.name), file) for file in folder.iterdir())
    return {int(match[2]): file for match, file in matches if match and match[1].lower() == kind}


def sources(folder: Path, kind: str) -> Iterator[Path]:
    """Its files and its folders of test data, at any depth. Files come first, since the folders may share them."""
    if test_data_files(folder, kind):
        yield folder
        return
    data_sets = list(folder.glob("test_data_set_*"))  # the files beside those are the model's
    for entry in sorted(data_sets or _entries(folder), key=lambda path: (path.is_dir(), _natural_order(path.name))):
        if entry.is_dir():
            yield from sources(entry, kind)
        elif entry.suffix.lower() in (*SAMPLE_SUFFIXES, *ARRAY_SUFFIXES) and not TEST_DATA_FILE.fullmatch(entry.name):
            yield entry


def skipped(specs: Iterable[Any], kind: str) -> Iterator[Path]:
    """The files in those specs that are folders, which `sources` leaves out."""
    for folder in filter(None, map(folder_of, specs)):
        read = set(sources(folder, kind))
        for file in _files(folder):
            if file not in read and not TEST_DATA_FILE.fullmatch(file.name):
                yield file


def _files(folder: Path) -> Iterator[Path]:
    for entry in sorted(_entries(folder)):
        yield from _files(entry) if entry.is_dir() else [entry]


def _entries(folder: Path) -> list[Path]:
    """Without what file managers and archivers leave behind."""
    return [entry for entry in folder.iterdir() if not entry.name.startswith((".", "__"))]


def _natural_order(name: str) -> list[str | int]:
    """So that step2 comes before step10."""
    return [int(part) if position % 2 else part.lower() for position, part in enumerate(re.split(r"([0-9]+)", name))]
