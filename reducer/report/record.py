"""The record of the files that a run has written. It lets a later run tell which of them nobody has changed.

It is the last line of the run's private page, and holds a digest for each file's name, the page's own included.
"""

import contextlib
import hashlib
import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

from ..model.io import save

LAST_LINE = re.compile(rb"<!-- files, version 1: (\{[^\n]*\}) -->\n\Z")
MARKER_REACH = 160  # the marker lies within so many bytes of a file's start, or is an archive's comment
BLOCK_BYTES = 1 << 20


def append(page: Path, digests: Mapping[str, str]) -> None:
    """Add the record of these files to a page that has none yet."""
    text = json.dumps({**digests, page.name: digest(page)}, sort_keys=True)
    inert = text.replace("<", "\\u003c").replace(">", "\\u003e")  # a file's name must not end the comment
    page.write_bytes(page.read_bytes() + f"<!-- files, version 1: {inert} -->\n".encode())


def read(page: Path) -> dict[str, str]:
    """Return the digests that a page holds, by file name. A page that is missing or has no record holds none."""
    with contextlib.suppress(OSError, ValueError):
        if found := LAST_LINE.search(page.read_bytes()):
            return json.loads(found[1])
    return {}


def digest(path: Path) -> str:
    """Return the digest of a file. That of a page leaves out its record."""
    if path.suffix == ".html":
        return hashlib.sha256(LAST_LINE.sub(b"", path.read_bytes())).hexdigest()
    found = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            found.update(block)
    return found.hexdigest()


def is_in_archive(path: Path, archive: Path) -> bool:
    """Return whether a repro's archive holds a copy of this file. It stands in for a record that is gone."""
    with contextlib.suppress(OSError, KeyError, zipfile.BadZipFile), zipfile.ZipFile(archive) as members:
        return members.read(f"repro{path.suffix}") == path.read_bytes()
    return False


def has_marker(path: Path) -> bool:
    """Return whether the file, or the one that it is a copy of, was written by ortreduce."""
    if path.suffix == ".data":
        return path.exists() and has_marker(path.with_suffix(""))
    if not path.is_file() or path.is_symlink():
        return False
    with path.open("rb") as file:
        if path.suffix in (".zip", ".npz"):
            file.seek(max(path.stat().st_size - MARKER_REACH, 0))
        return save.MARKER.rpartition(" ")[0].encode() in file.read(MARKER_REACH)
