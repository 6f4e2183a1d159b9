"""The only texts in shared files that are not our own: a side's settings, and an engine's message.

Nothing is searched for and taken out of them. A word is put in if it is on the engines' list, and else it is not.
"""

import contextlib
import getpass
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from ..runtime.providers import NO_TF32_ANYWHERE, Setting
from ..runtime.sides import Side
from ..standalone.settings import split_key
from .vocabulary import has_only_listed_words, parts

OF_THIS_MACHINE = ("python", "ort", "browser")  # they say where the engine is, and not how it runs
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
PATH_AND_ALL_AFTER = re.compile(r"""[^\s=]*[/\\].*""")  # nothing tells where a path with spaces ends
KNOWN_DOTTED = re.compile(r"\b(ai\.onnx|com\.microsoft)(\.[a-z]+)?|\.(cc|cpp|cu|cuh|h|hpp)\b|\b(e\.g|i\.e)\.")
# Files, hosts, accounts, addresses and identifiers, which can be spelled with any words.
NAME_OF_A_THING = re.compile(r"[/\\@]|\w\.[A-Za-z]+\b(?!\()|hostname=|\d{7}|\d+(\.\d+){3}|0x[0-9a-fA-F]{5}")


@dataclass(frozen=True)
class PublicSide:
    side: Side
    withheld: tuple[Setting, ...]  # private; repro.py takes them as arguments


def public_side(side: Side) -> PublicSide:
    settings = [setting for setting in side.settings() if setting[0] not in OF_THIS_MACHINE]
    withheld = tuple(setting for setting in settings if not is_public(setting))
    return PublicSide(Side(side.provider).with_settings(filter(is_public, settings)), withheld)


def is_public(setting: Setting) -> bool:
    key, value = setting
    if key == "disable":
        return bool(OPTIMIZER_NAME.fullmatch(value)) and has_only_listed_words(value)
    if key == "ops" or not ENGINE_KEY.fullmatch(key) or not has_only_listed_words(key):
        return False
    is_profile = key.lower().endswith("_shapes") and PROFILE_OF_A_REPRO.fullmatch(value)
    return bool(is_profile or ENGINE_VALUE.fullmatch(value))


def is_in_doubt(setting: Setting) -> bool:
    """Whether it may be the user's own text. An engine takes any variable, entry or optimizer without complaint."""
    part, _ = split_key(setting[0])
    if setting[0] in OF_THIS_MACHINE or setting == NO_TF32_ANYWHERE:
        return False
    return part in ("env", "config", "disable") or not is_public(setting)


def public_message(message: str, private: Sequence[str], forbidden: Sequence[str]) -> str:
    """The engine's own words in a message about a repro, with gaps for all else.

    `private` and `forbidden` texts stay out even if each of their words is on the list.
    """
    lines = [_public_line(line) for line in message.splitlines()]
    text = "\n".join(lines)
    for name in [*private, *_names_of_this_machine()]:
        # Anybody can look a fixed message up, so a gap for a single word would spell that word out.
        if len(name) > 2 and parts(name) != [name.lower()]:
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", GAP, text)
    for word in forbidden:
        text = re.sub(re.escape(word.strip()), GAP, text, flags=re.IGNORECASE)
    return re.sub(rf"{GAP}(\s+{GAP})+", GAP, text).strip()


def _public_line(line: str) -> str:
    line = SOURCE_FILE.sub(lambda path: f"{path['name']}.{path['suffix']}", line)
    line = QUOTED.sub(lambda quote: quote[0] if _is_engines(quote[0]) else GAP, line)
    line = PATH_AND_ALL_AFTER.sub(GAP, line)
    return " ".join(word if _is_engines(word.replace(GAP, " ")) else GAP for word in line.split())


def _is_engines(text: str) -> bool:
    names_a_thing = NAME_OF_A_THING.search(KNOWN_DOTTED.sub(" ", text))
    return text.isprintable() and has_only_listed_words(text) and not names_a_thing


def _names_of_this_machine() -> list[str]:
    names = [socket.gethostname(), socket.gethostname().partition(".")[0]]
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    return names
