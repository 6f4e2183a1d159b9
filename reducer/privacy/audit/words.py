"""Look for the user's names and strings, and for the names and paths of their machine, in the shared files."""

import importlib.util
import mmap
import pkgutil
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from onnx import defs

from ..vocabulary import has_only_listed_words
from .contents import Allowed, Content, Secrets

SHORTEST = 3
SHORTEST_IN_PAYLOAD = 6  # a shorter name, such as fc1, turns up in random or compressed bytes
PIECE = re.compile(r"[A-Za-z0-9]+")
# Our own names and synthetic strings, an Einsum's equation, and anything without a letter.
NEUTRAL = re.compile(
    r"[xywtndfag]\d+|(s\d+|S\d+ s\d+|\u00e9\u00df\d+\u4e00)z*|[a-z.\s]*(->|,)[a-z.,\s>-]*|[\W\d_]*|ortreduce format \d+"
    r"|\\w\+"
)
# The words that the formats of our models, archives and arrays always contain.
CONTAINER_WORDS = """ortreduce format local repro.onnx repro.npz repro.py repro.md .npy run1
NUMPY descr fortran_order False shape"""

LIBRARY_SUFFIXES = (".so", ".pyd", ".dll", ".dylib")


def find(contents: Sequence[Content], secrets: Secrets, allowed: Allowed) -> Iterator[str]:
    """Yield a description of each private, forbidden or unknown text that was found."""
    operators = {operator for content in contents for operator in content.fields.operators}
    public = "\n".join([*allowed.texts, *map(_operator_docs, operators)])
    # A word can only be there if each run of its letters and digits is. That cheaply rules out most words.
    pieces = {
        piece
        for content in contents
        for text in (content.prose, content.payload, *content.fields.texts)
        for piece in PIECE.findall(text)
    }
    private = {
        word: what
        for word, what in secrets.words.items()
        if pieces.issuperset(PIECE.findall(word)) or not word.isascii()
        if len(word) >= SHORTEST and not NEUTRAL.fullmatch(word) and not _is_engines_word(word, allowed.message)
    }
    seen = set()
    for content in contents:
        written = "\n".join([content.prose, *content.fields.texts])
        text = f"{written}\n{content.payload}"
        if text in seen:  # the zip holds each file again
            continue
        seen.add(text)
        suffix = Path(content.where).suffix
        fixed = f"{public}\n{allowed.wording.get(suffix, CONTAINER_WORDS)}"
        for word in (word.strip() for word in secrets.forbidden):
            if word.casefold() in text.casefold():
                yield f"the forbidden word '{word}' in {content.where}"
        for word, what in private.items():
            spellings = (word,) if word.isascii() and "\\" not in word else (word, ascii(word)[1:-1])
            searched = text if len(word) >= SHORTEST_IN_PAYLOAD else written
            if any(stands_in(spelling, searched) for spelling in spellings) and not _is_common(word, fixed):
                yield f"{what} '{word[:80]}' in {content.where}"
        for name in dict.fromkeys(content.fields.texts):
            if (
                not NEUTRAL.fullmatch(name)
                and not stands_in(name.lower(), public.lower())
                and not _is_common(name, fixed)
            ):
                yield f"the text '{name[:80]}', which is neither neutral nor ONNX's own, in {content.where}"


def _is_engines_word(word: str, message: str) -> bool:
    """Return whether the word is one of the engine's own in its message.

    The engine that wrote the message saw neutral names only, so `FrontEnd` or `MatMul_4` there is its own.
    """
    return bool(re.fullmatch(r"\w+", word)) and stands_in(word, message) and has_only_listed_words(word)


def _is_common(word: str, public: str) -> bool:
    """Return whether the word occurs in public text or in ONNX Runtime.

    A name such as `input` or `Conv` is in the public software's own text, so finding it says nothing.
    """
    return stands_in(word, public) or in_runtime(word)


def _operator_docs(operator: tuple[str, str]) -> str:
    domain, op_type = operator
    if not defs.has(op_type, domain):
        return ""
    schema, parts = defs.get_schema(op_type, domain), [domain, op_type]
    while True:
        parts += [schema.doc or "", *(operand.name for operand in (*schema.inputs, *schema.outputs))]
        parts += [f"{name} {attribute.description}" for name, attribute in schema.attributes.items()]
        if not defs.has(op_type, schema.since_version - 1, domain):
            return "\n".join(parts)
        schema = defs.get_schema(op_type, schema.since_version - 1, domain)


@cache
def in_runtime(word: str) -> bool:
    """Return whether the word occurs in a library of ONNX Runtime or of one of its plugins.

    The fixed words of its messages are public, whoever else uses them.
    """
    if not re.fullmatch(r"[\w .:-]+", word, re.ASCII):
        return False
    for library in _libraries():
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if stands_in(word.encode(), data):
                return True
    return False


def stands_in(word: Any, text: Any) -> bool:
    """Return whether the word occurs other than as part of a longer one.

    Works on strings and on bytes.
    """
    at = text.find(word, 0)
    while at >= 0:
        before, after = text[max(at - 1, 0) : at], text[at + len(word) : at + len(word) + 1]
        if not (before.isalnum() and word[:1].isalnum()) and not (after.isalnum() and word[-1:].isalnum()):
            return True
        at = text.find(word, at + 1)
    return False


@cache
def _libraries() -> list[Path]:
    """Return the libraries of ONNX Runtime and its plugins, the smallest first."""
    packages = [module.name for module in pkgutil.iter_modules() if module.name.startswith("onnxruntime")]
    specs = filter(None, map(importlib.util.find_spec, packages))
    folders = [Path(folder) for spec in specs for folder in spec.submodule_search_locations or ()]
    files = [path for folder in folders for path in folder.glob("**/*onnxruntime_p*")]
    return sorted((path for path in files if path.suffix in LIBRARY_SUFFIXES), key=lambda path: path.stat().st_size)
