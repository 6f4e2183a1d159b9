"""The fixed words of ONNX Runtime's messages, which are public whoever else uses them."""

import importlib.util
import mmap
import pkgutil
import re
from functools import cache
from pathlib import Path
from typing import Any

LIBRARY_SUFFIXES = (".so", ".pyd", ".dll", ".dylib")


@cache
def in_runtime(word: str) -> bool:
    """Whether the word stands in a library of ONNX Runtime or of one of its plugins."""
    if not re.fullmatch(r"[\w .:-]+", word, re.ASCII):
        return False
    for library in _libraries():
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if stands_in(word.encode(), data):
                return True
    return False


def stands_in(word: Any, text: Any) -> bool:
    """Whether the word occurs other than as part of a longer one. Works on strings and on bytes."""
    at = text.find(word, 0)
    while at >= 0:
        before, after = text[max(at - 1, 0) : at], text[at + len(word) : at + len(word) + 1]
        if not (before.isalnum() and word[:1].isalnum()) and not (after.isalnum() and word[-1:].isalnum()):
            return True
        at = text.find(word, at + 1)
    return False


@cache
def _libraries() -> list[Path]:
    """The smallest first."""
    packages = [module.name for module in pkgutil.iter_modules() if module.name.startswith("onnxruntime")]
    specs = filter(None, map(importlib.util.find_spec, packages))
    folders = [Path(folder) for spec in specs for folder in spec.submodule_search_locations or ()]
    files = [path for folder in folders for path in folder.glob("**/*onnxruntime_p*")]
    return sorted((path for path in files if path.suffix in LIBRARY_SUFFIXES), key=lambda path: path.stat().st_size)
