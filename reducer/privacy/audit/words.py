"""Look for the original's names and strings, and for this machine, in texts."""

import importlib.util
import mmap
import pkgutil
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from onnx import defs

from .contents import Content
from .secrets import Allowed, Secrets

SHORTEST = 3
PIECE = re.compile(r"[A-Za-z0-9]+")
# Our own names and synthetic strings, an Einsum's equation, and anything without a letter.
NEUTRAL = re.compile(
    r"[xywtndfag]\d+|(s\d+|S\d+ s\d+|\u00e9\u00df\d+\u4e00)z*|[a-z.\s]*(->|,)[a-z.,\s>-]*|[\W\d_]*|ortreduce format \d+"
)


def find(contents: Sequence[Content], secrets: Secrets, allowed: Allowed) -> Iterator[str]:
    operators = {operator for content in contents for operator in content.fields.operators}
    public = "\n".join([*allowed.texts, *map(_operator_docs, operators)])
    # A word can only be there if each run of its letters and digits is. That rules out nearly all at little cost.
    pieces = {
        piece
        for content in contents
        for text in (content.prose, *content.fields.texts)
        for piece in PIECE.findall(text)
    }
    private = {
        word: what
        for word, what in secrets.words.items()
        if pieces.issuperset(PIECE.findall(word)) or not word.isascii()
        if len(word) >= SHORTEST and not NEUTRAL.fullmatch(word)
    }
    seen = set()
    for content in contents:
        text = "\n".join([content.prose, *content.fields.texts])
        if text in seen:  # the zip holds each file again
            continue
        seen.add(text)
        for word in (word.strip() for word in secrets.forbidden):
            if word.casefold() in text.casefold():
                yield f"the forbidden word '{word}' in {content.where}"
        for word, what in private.items():
            spellings = (word,) if word.isascii() and "\\" not in word else (word, ascii(word)[1:-1])
            if any(_stands_in(spelling, text) for spelling in spellings) and not _is_common(word, public):
                yield f"{what} '{word[:80]}' in {content.where}"
        for name in dict.fromkeys(content.fields.texts):
            if (
                not NEUTRAL.fullmatch(name)
                and not _stands_in(name.lower(), public.lower())
                and not _is_common(name, public)
            ):
                yield f"the text '{name[:80]}', which is neither neutral nor ONNX's own, in {content.where}"


def _stands_in(word: Any, text: Any) -> bool:
    """Whether the word occurs other than as part of a longer one. Works on strings and on bytes."""
    at = text.find(word, 0)
    while at >= 0:
        before, after = text[max(at - 1, 0) : at], text[at + len(word) : at + len(word) + 1]
        if not (before.isalnum() and word[:1].isalnum()) and not (after.isalnum() and word[-1:].isalnum()):
            return True
        at = text.find(word, at + 1)
    return False


def _is_common(word: str, public: str) -> bool:
    """A name such as `input` or `Conv` is in the public software's own text, so finding it says nothing."""
    return _stands_in(word, public) or _stands_in(word, _own_source()) or _in_runtime(word)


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
def _own_source() -> str:
    """The wording of the reports comes from here."""
    return "\n".join(path.read_text("utf-8") for path in Path(__file__).parents[2].rglob("*.py"))


@cache
def _in_runtime(word: str) -> bool:
    """The wording of error messages comes from the libraries of ONNX Runtime and its plugins."""
    if not re.fullmatch(r"[\w .:-]+", word, re.ASCII):
        return False
    packages = [module.name for module in pkgutil.iter_modules() if module.name.startswith("onnxruntime")]
    specs = filter(None, map(importlib.util.find_spec, packages))
    folders = [Path(folder) for spec in specs for folder in spec.submodule_search_locations or ()]
    libraries = [
        p
        for folder in folders
        for p in folder.glob("**/*onnxruntime_p*")
        if p.suffix in (".so", ".pyd", ".dll", ".dylib")
    ]
    for library in sorted(libraries, key=lambda path: path.stat().st_size):
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if _stands_in(word.encode(), data):
                return True
    return False
