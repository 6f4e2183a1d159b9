"""Audit the final bytes of every shared file for anything of the user's that the receipt omits.

It shares no code with the rebuild, nor with the model layer that the rebuild stands on, so that one mistake cannot
blind both. A linter contract keeps it so.
"""

from collections.abc import Mapping
from pathlib import Path

from . import numbers, words
from .contents import Allowed, Secrets, unpack

__all__ = ["Allowed", "Secrets", "audit"]


def audit(files: Mapping[str, bytes], secrets: Secrets, allowed: Allowed, folder: Path = Path()) -> list[str]:
    """Return what private content was found, and where. The files are safe only if the list is empty.

    `folder` holds their external data.
    """
    contents = [content for name, data in files.items() for content in unpack(name, data, folder)]
    hits = [f"{fault} in {content.where}" for content in contents for fault in content.faults]
    return list(
        dict.fromkeys([*hits, *words.find(contents, secrets, allowed), *numbers.find(contents, secrets, allowed)])
    )
