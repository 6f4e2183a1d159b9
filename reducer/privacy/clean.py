"""Make sides and error messages fit to publish."""

import contextlib
import getpass
import re
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..runtime.sides import Side
from .runtime_text import in_runtime, stands_in

PUBLIC_KEY = re.compile(
    r"env\.(ORT|CUDA|CUDNN|CUBLAS|NVIDIA|TRT|OMP|MKL)_[A-Z0-9_]+|config\.(session|optimization|ep|mlas)\.[\w.]+"
    r"|[A-Za-z][A-Za-z0-9_]*"
)
PUBLIC_VALUE = re.compile(
    r"|-?\d{1,12}(\.\d{1,4})?|true|false|none|basic|extended|default|exhaustive|heuristic|kSameAsRequested"
    r"|kNextPowerOfTwo|nchw|nhwc|cpu|gpu|npu|fp16|fp32|accuracy|disabled|lazy|eager|binding|run"
    r"|f16|f32|bf16|latency|throughput|performance|CPUOnly",
    re.IGNORECASE,
)
PROFILE_OF_A_REPRO = re.compile(r"(x\d+:[\dx-]+,?)+")
OPTIMIZER_NAME = re.compile(r"[A-Z][\w:]*")
PATH = re.compile(r"""(?:(?<![\w./])(?:/|~/)|\b[A-Za-z]:[\\/]|\\\\)[^\s'"(),;]*[\w]""")
SOURCE_FILE = re.compile(r"[\w-]+\.(cc|cpp|cu|cuh|h|hpp)(:\d+)?$")


@dataclass(frozen=True)
class PublicSide:
    side: Side
    withheld: tuple[tuple[str, str], ...]  # private; repro.py takes them as arguments


def public_side(side: Side) -> PublicSide:
    """Keep numbers, switches and the runtime's own words. Paths and free text are withheld."""
    kept: list[tuple[str, str]] = []
    withheld: list[tuple[str, str]] = []
    for key, value in side.settings():
        if key in ("python", "ort"):
            continue
        if _is_public(key, value) or (key.lower().endswith("_shapes") and PROFILE_OF_A_REPRO.fullmatch(value)):
            kept.append((key, value))
        else:
            withheld.append((key, value))
    return PublicSide(Side(side.provider).with_settings(kept), tuple(withheld))


def _is_public(key: str, value: str) -> bool:
    if key == "ops" or not PUBLIC_KEY.fullmatch(key):
        return False
    return bool(OPTIMIZER_NAME.fullmatch(value) if key == "disable" else PUBLIC_VALUE.fullmatch(value))


def clean_text(text: str, private: Sequence[str], forbidden: Sequence[str]) -> str:
    """Take this machine, `private` settings and paths, and `forbidden` words out of a message from the runtime."""
    places = [str(Path.cwd()), str(Path.home()), sys.prefix]
    paths = [secret for secret in {*private, *places} if len(secret) > 1 and re.search(r"[\\/]", secret)]
    for path in sorted(paths, key=len, reverse=True):  # PATH cannot find the end of one that has spaces
        text = re.sub(re.escape(path) + r"(?![\w-])", "/private", text)
    text = PATH.sub(_source_file_or_placeholder, text)
    text = re.sub(r"hostname=\S*", "hostname=<host>", text)
    text = re.sub(r"\b0x[0-9a-fA-F]{9,}\b", "<address>", text)
    words = [*private, socket.gethostname(), socket.gethostname().partition(".")[0]]
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        words.append(getpass.getuser())
    for word in words:
        # Anybody can look a fixed message up, so a gap in one would spell out the word that it hides.
        if len(word) > 2 and stands_in(word, text) and not in_runtime(word):
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(word)}(?![A-Za-z0-9])", "<name>", text)
    for word in forbidden:
        text = re.sub(re.escape(word.strip()), "<name>", text, flags=re.IGNORECASE)
    return "".join(character for character in text if character.isprintable() or character == "\n").strip()


def _source_file_or_placeholder(path: re.Match[str]) -> str:
    """The name of one of the runtime's source files helps a maintainer."""
    source = SOURCE_FILE.search(path.group())
    return source.group() if source else "<path>"
