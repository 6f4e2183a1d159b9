"""The words that engines use in their messages and settings. They are public, whoever else uses them.

`scripts/vocabulary` makes the list from the engines' libraries.
"""

import re
from functools import cache
from pathlib import Path

LIST = Path(__file__).with_suffix(".txt")
PART = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")  # of snake_case and CamelCase alike
ENDING = re.compile(r"(?<=\w{4})(e|e?s|e?d|ing|able)$")  # releases reword their messages
SHORT_PART, MOST_SHORT_PARTS = 2, 2  # any key or password can be spelled with enough of them


def parts(text: str) -> list[str]:
    return [part.lower() for part in PART.findall(text)]


def has_only_listed_words(text: str) -> bool:
    """Digits and punctuation do not count."""
    return text.isascii() and all(map(_is_listed_name, re.findall(r"[A-Za-z0-9]+", text)))


def _is_listed_name(name: str) -> bool:
    if _is_listed(name.lower()):
        return True
    found = parts(name)
    return all(map(_is_listed, found)) and sum(len(part) <= SHORT_PART for part in found) <= MOST_SHORT_PARTS


def _is_listed(word: str) -> bool:
    return ENDING.sub("", word) in _stems()


@cache
def _stems() -> frozenset[str]:
    return frozenset(ENDING.sub("", word) for word in LIST.read_text("ascii").split())
