"""Look up the words that engines use in their messages and settings, and which they use next to each other.

A link is such a pair of words.

All of it is public, whoever else uses it. `scripts/vocabulary` makes both lists from the engines' libraries.
"""

import gzip
import itertools
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

LIST = Path(__file__).with_suffix(".txt")
LINKS = Path(__file__).with_name("word_links.txt.gz")  # one link on each line
PART = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")  # one word of a snake_case or CamelCase name
PIECE = re.compile(rf"{PART.pattern}|\d+")
NAME = re.compile(r"[A-Za-z0-9]+(?:(?:_+|::|[-./\\@])[A-Za-z0-9]+)*")  # a word, or several that are written as one
NUMBER, SPACE = "#", " "
ENDING = re.compile(r"(?<=\w{4})(e|e?s|e?d|ing|able)$")  # ignored, since releases reword their messages
SHORT_PART = 2  # a part with at most this many letters is short
MOST_SHORT_PARTS = 2  # in one name, since any key or password can be spelled with enough short parts


class WordPair(NamedTuple):
    """A word pair is two words next to each other, without their endings. Any number is written as NUMBER."""

    first: str
    joint: str  # a space, one of - . / \ @, or _ for all the ways of joining the parts of an identifier
    second: str


def parts(text: str) -> list[str]:
    """Split snake_case and CamelCase text into lower-case words."""
    return [part.lower() for part in PART.findall(text)]


def pieces(name: str) -> list[str]:
    """Return the parts and the numbers of a name, as links have them."""
    return [NUMBER if piece.isdigit() else _stem(piece.lower()) for piece in PIECE.findall(name)]


def links(name: str) -> list[WordPair]:
    """Return the links inside a name."""
    joints = [joint if joint in tuple("-./\\@") else "_" for joint in PIECE.split(name)[1:-1]]
    return [WordPair(first, joint, second) for (first, second), joint in zip(itertools.pairwise(pieces(name)), joints)]


def links_in_text(text: str) -> Iterator[WordPair]:
    """Yield the links inside each name of a text, and those between names that only a space separates."""
    names = list(NAME.finditer(text))
    for name in names:
        yield from links(name[0])
    for first, second in itertools.pairwise(names):
        if text[first.end() : second.start()] == SPACE:
            yield WordPair(pieces(first[0])[-1], SPACE, pieces(second[0])[0])


def is_listed_link(link: WordPair) -> bool:
    return f"\n{''.join(link)}\n" in _links()


def has_only_listed_words(text: str) -> bool:
    """Return whether each word of a text is on the list. Digits and punctuation do not count."""
    return text.isascii() and all(map(_is_listed_name, re.findall(r"[A-Za-z0-9]+", text)))


def _is_listed_name(name: str) -> bool:
    if _is_listed(name.lower()):
        return True
    found = parts(name)
    return all(map(_is_listed, found)) and sum(len(part) <= SHORT_PART for part in found) <= MOST_SHORT_PARTS


def _is_listed(word: str) -> bool:
    return _stem(word) in _stems()


def _stem(word: str) -> str:
    return ENDING.sub("", word)


@cache
def _stems() -> frozenset[str]:
    return frozenset(map(_stem, LIST.read_text("ascii").split()))


@cache
def _links() -> str:
    """Return the list as one text. A message has so few words that searching it is quicker than making a set."""
    return "\n" + gzip.decompress(LINKS.read_bytes()).decode()
