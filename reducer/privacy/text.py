"""Decide which texts may be shared: a side's settings, and an engine's message about a repro.

A setting is public if it is written in the engines' own words. For messages, see `public_message`.
"""

import contextlib
import getpass
import itertools
import math
import os
import re
import socket
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from ..model import graph
from ..model.case import Case
from ..runtime.providers import NO_TF32_ANYWHERE, Setting
from ..runtime.sides import Side
from ..standalone.settings import split_key
from ..values import policy, slots
from . import vocabulary
from .vocabulary import NAME, NUMBER, SPACE, WordPair, has_only_listed_words

OF_THIS_MACHINE = ("python", "ort", "browser")  # these settings say where the engine is, and not how it runs
ENGINE_KEY = re.compile(
    r"env\.(ORT|CUDA|CUDNN|CUBLAS|NVIDIA|TRT|OMP|MKL)_[A-Z0-9_]+|config\.(session|optimization|ep|mlas)\.[\w.]+"
    r"|(cuda\.)?[A-Za-z][A-Za-z0-9_]*"
)
ENGINE_VALUE = re.compile(
    r"|-?\d{1,12}(\.\d{1,4})?|true|false|none|basic|extended|default|exhaustive|heuristic|kSameAsRequested"
    r"|kNextPowerOfTwo|nchw|nhwc|cpu|gpu|npu|fp16|fp32|accuracy|disabled|lazy|eager|binding|run"
    r"|f16|f32|bf16|latency|throughput|performance|CPUOnly|wasm|webgpu|jsep|native",
    re.IGNORECASE,
)
PROFILE_OF_A_REPRO = re.compile(r"(x\d+:[\dx-]+,?)+")
OPTIMIZER_NAME = re.compile(r"[A-Z][\w:]*")

GAP = "<private>"
SOURCE_FILE = re.compile(r"(?:[A-Za-z]:)?[\w.+~/\\-]*?(?P<name>[\w-]+)\.(?P<suffix>cc|cpp|cu|cuh|h|hpp)\b")
QUOTED = re.compile(r"""(?<![A-Za-z])'[^']*'(?![A-Za-z])|"[^"]*\"""")
NEUTRAL_NAME = re.compile(r"(?<![A-Za-z0-9])[xywtndfags]\d{1,4}(?![A-Za-z0-9])")
# Line numbers and status codes, which are known to be the engine's from the text before them.
LINE_OR_STATUS = re.compile(
    r"(\.(cc|cpp|cu|cuh|h|hpp)[:(] ?|\bline[= ]|\b(CUDA|CUDNN|CUBLAS|CUFFT|CURAND|CUSPARSE|HIP) failure )\d{1,5}\b"
)
FUNCTION_AFTER_LINE = re.compile(r"(\.(?:cc|cpp|cu|cuh|h|hpp):\d+ \w+) ")  # a message of ONNX Runtime follows it
ADDRESS = re.compile(r"(?<![\w:])(?=[\w:-]*\d)([0-9a-f]{0,4}[:-]){2,}[0-9a-f]{1,4}\b", re.IGNORECASE)
DIGITS = r"\d+(?:\.\d+)?(?:e[-+]?\d+)?"
NUMBERS_IN_A_ROW = re.compile(rf"{DIGITS}(?:[-:. ()/_h]{{1,2}}{DIGITS})*")  # as in an address, a date or a licence
LISTED_NUMBERS = re.compile(r"\d+(?:[,;] ?\d+){2,}")
SHAPE = re.compile(r"\b\d+(?:x\d+)+\b")
ARTICLES = ("the", "a", "an")
MOST_DIGITS = 2  # any number with this many digits may stay, such as an opset, a rank or an error's code
MOST_OWN_VALUES = 4096  # a message may quote from a tensor up to this size; a larger one holds nearly any number


@dataclass(frozen=True)
class PublicSide:
    """This holds a side with only its public settings, and the settings that were withheld."""

    side: Side
    withheld: tuple[Setting, ...]  # private; repro.py takes them as arguments


def public_side(side: Side) -> PublicSide:
    """Split a side's settings into the public ones and the withheld ones."""
    settings = [setting for setting in side.settings() if setting[0] not in OF_THIS_MACHINE]
    withheld = tuple(setting for setting in settings if not is_public(setting))
    return PublicSide(Side(side.provider).with_settings(filter(is_public, settings)), withheld)


def is_public(setting: Setting) -> bool:
    """Return whether a setting is written only in the engines' own words."""
    key, value = setting
    if key == "disable":
        return bool(OPTIMIZER_NAME.fullmatch(value)) and has_only_listed_words(value)
    if key == "ops" or not ENGINE_KEY.fullmatch(key) or not has_only_listed_words(key):
        return False
    if key.lower().endswith("_shapes") and PROFILE_OF_A_REPRO.fullmatch(value):
        return True
    takes_any_text = split_key(key)[0] in ("env", "config")  # so a number there may be a licence or an account
    if takes_any_text and not all(map(is_common_number, re.findall(r"\d+", value))):
        return False
    return bool(ENGINE_VALUE.fullmatch(value))


def is_in_doubt(setting: Setting) -> bool:
    """Return whether a setting may be the user's own text.

    An engine takes any variable, entry or optimizer without complaint.
    """
    part, _ = split_key(setting[0])
    if setting[0] in OF_THIS_MACHINE or setting == NO_TF32_ANYWHERE:
        return False
    return part in ("env", "config", "disable") or not is_public(setting)


class Own(NamedTuple):
    """This holds the words and numbers of the repro itself, which a message may therefore quote."""

    words: Collection[str] = ()
    numbers: Collection[float] = ()


def own_to(repro: Case) -> Own:
    """Collect a repro's operators, attributes, types, sizes and values."""
    words = {name.lower() for name, _ in TensorProto.DataType.items()}
    for node in graph.all_nodes(repro.model):
        schema = repro.schema(node)
        words |= {node.op_type, node.domain, *(one.name for one in node.attribute)}
        words.update([*schema.inputs, *schema.attributes] if schema else ())
    numbers: set[float] = set()
    for slot in slots.slots(repro):
        numbers.update(size for shape in slot.shapes for size in (*shape, math.prod(shape)))
        if slot.size <= MOST_OWN_VALUES and slot.flat.dtype.kind == "U":
            words.update(slot.flat.tolist())
        elif slot.size <= MOST_OWN_VALUES:
            numbers.update(np.abs(slot.flat.astype(float)).tolist())
    return Own(words - {""}, numbers)


def public_message(message: str, own: Own, private: Sequence[str], forbidden: Sequence[str]) -> str:
    """Return the engine's own words in a message about a repro, with gaps for all else.

    Nothing is searched for and taken out. A word is put in only if it is the repro's own, or if an engine uses it
    together with a word that stands next to it: `bank` and `core` are each on the engines' list, but `bank-core` is
    not. A number is put in only if it is the repro's own, tiny, one that everybody uses, or the line of a source file.

    `private` and `forbidden` texts stay out even if an engine has the same words.
    """
    text = "\n".join(_public_line(line, own) for line in message.splitlines())
    for name in [*private, *_texts_of_this_machine()]:
        # Anybody can look a fixed message up, so a gap for a single word would spell that word out.
        if len(name) > 2 and vocabulary.parts(name) != [name.lower()] and name in text:
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", GAP, text)
    for word in forbidden:
        text = re.sub(re.escape(word.strip()), GAP, text, flags=re.IGNORECASE)
    return re.sub(rf"{GAP}(\s+{GAP})+", GAP, text).strip()


def is_common_number(text: str) -> bool:
    """Return whether a number, as it is written, is too short or too widely used to be anybody's own."""
    if len(re.sub(r"e.*|\D", "", text).lstrip("0")) <= MOST_DIGITS and not re.match(r"0\d", text):
        return True
    whole = int(text) if text.isdigit() and len(text) <= 20 and text[0] != "0" else 0
    return bool(whole) and (policy.is_public(np.array(float(whole))) or (whole + 1).bit_count() == 1)


def _public_line(line: str, own: Own) -> str:
    line = " ".join(SOURCE_FILE.sub(lambda path: f"{path['name']}.{path['suffix']}", line).split())
    is_private = _private_characters(line, own)
    for quote in QUOTED.finditer(line):  # a quote is one text, whatever spaces it has
        if is_private[quote.start() : quote.end()].any():
            return _public_line(f"{line[: quote.start()]}\0{line[quote.end() :]}", own)
    shared, is_in_path = [], False
    for word in re.finditer(r"\S+", line):
        if is_in_path or is_private[word.start() : word.end()].any():
            shared.append(GAP)
            # A path may hold spaces, so only a colon tells where it ends.
            is_in_path = (is_in_path or re.search(r"[/\\]", word[0]) is not None) and not word[0].endswith(":")
        else:
            shared.append(word[0].replace("\0", GAP))
    return " ".join(shared)


def _private_characters(line: str, own: Own) -> np.ndarray:
    """Mark the characters of a line that may not be shared. A zero byte stands for a gap that is already there."""
    marked = np.array([not (one.isascii() and one.isprintable()) and one != "\0" for one in line], bool)
    # A slash that is neither inside a name nor alone, as in a division, begins or ends a path.
    stray = re.finditer(r"(?<![A-Za-z0-9 ])[/\\]|[/\\](?![A-Za-z0-9 ])|(?:^| )[/\\]\S|\S[/\\](?: |$)|hostname=", line)
    spans = [(found.start() + found[0].startswith(" "), found.end() - found[0].endswith(" ")) for found in stray]
    for start, end in (*spans, *_private_numbers(line, own), *_private_names(line, own)):
        marked[start:end] = True
    return marked


def _private_numbers(line: str, own: Own) -> list[tuple[int, int]]:
    def is_own(number: str) -> bool:
        return not re.match(r"0\d", number) and any(
            math.isclose(float(number), one, rel_tol=1e-5) for one in own.numbers
        )

    def may_stay(row: str) -> bool:
        numbers = re.findall(DIGITS, row)
        if len(numbers) == 1:
            return is_own(row) or is_common_number(row)
        is_range = len(numbers) == 2 and not re.search(r"\d[_:h]\d", row) and max(map(len, numbers)) <= MOST_DIGITS
        return is_range or all(map(is_own, numbers))

    def tells_something(listed: str) -> bool:
        """Return whether a list has several numbers that are neither the repro's own nor public.

        Short numbers are harmless one by one, but several make an address or a date.
        """
        long = [number for number in re.findall(r"\d\d+", listed) if not is_own(number)]
        return sum(not policy.is_public(np.array(float(number))) for number in long) > 1

    line = LINE_OR_STATUS.sub(lambda found: "," * len(found[0]), line)
    line = NEUTRAL_NAME.sub(lambda found: "," * len(found[0]), line)
    rows = [row for row in NUMBERS_IN_A_ROW.finditer(line) if not may_stay(row[0])]
    rows += [row for row in LISTED_NUMBERS.finditer(line) if tells_something(row[0])]
    return [found.span() for found in (*rows, *ADDRESS.finditer(line))]


def _private_names(line: str, own: Own) -> list[tuple[int, int]]:
    """Return the spans of the names in a line that are not the engine's.

    A name of several parts needs each of its links on the list. A single word needs a listed link to a word next to it.
    """
    longest_first = sorted((word for word in own.words if len(word) > 1), key=len, reverse=True)
    own_words = [rf"(?<![A-Za-z]){re.escape(word)}(?![a-z])" for word in longest_first]
    # What is the repro's own is treated like a number, which goes with any word.
    patterns = [LINE_OR_STATUS.pattern, SHAPE.pattern, NEUTRAL_NAME.pattern, *own_words]
    line = re.sub("|".join(patterns), lambda found: "0" * len(found[0]), FUNCTION_AFTER_LINE.sub(r"\1,", line))
    names = list(NAME.finditer(line))
    to_neighbours: list[list[WordPair]] = [[] for _ in names]
    for at, (first, second) in enumerate(itertools.pairwise(names)):
        # A number or an identifier is filled in as the message is made, so it says nothing about the word beside it.
        words = [*vocabulary.pieces(first[0]), *vocabulary.pieces(second[0])]
        if line[first.end() : second.start()] == SPACE and len(words) == 2 and NUMBER not in words:
            link = WordPair(words[0], SPACE, words[1])
            to_neighbours[at].append(link)
            to_neighbours[at + 1].append(link)
    return [name.span() for name, links in zip(names, to_neighbours) if not _is_engines_name(name[0], links)]


def _is_engines_name(name: str, to_neighbours: Sequence[WordPair]) -> bool:
    inside = [link for link in vocabulary.links(name) if not (NUMBER in link and link.joint in "_.")]
    # A name that is filled into a sentence is not followed by an article, as a verb is.
    is_before_article = name.islower() and any(link.second in ARTICLES for link in to_neighbours)
    fits_in = not to_neighbours or is_before_article or any(map(vocabulary.is_listed_link, to_neighbours))
    return vocabulary.has_only_listed_words(name) and all(map(vocabulary.is_listed_link, inside)) and fits_in


def _texts_of_this_machine() -> list[str]:
    """Return the host's name, the user's name, and the values of the environment variables with several words."""
    texts = [socket.gethostname(), socket.gethostname().partition(".")[0]]
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        texts.append(getpass.getuser())
    return [*texts, *(value for value in os.environ.values() if len(vocabulary.parts(value)) > 1)]
