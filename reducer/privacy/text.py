"""Decide which of a side's settings may be shared: those that are written in the engines' own words."""

import re
from dataclasses import dataclass

from ..runtime.providers import NO_TF32_ANYWHERE, Setting
from ..runtime.sides import Side
from ..standalone.settings import split_key
from .message import is_common_number
from .vocabulary import has_only_listed_words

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
    if key.lower().endswith("_shapes") and PROFILE_OF_A_REPRO.fullmatch(value):
        return True
    takes_any_text = split_key(key)[0] in ("env", "config")  # so a number there may be a licence or an account
    if takes_any_text and not all(map(is_common_number, re.findall(r"\d+", value))):
        return False
    return bool(ENGINE_VALUE.fullmatch(value))


def is_in_doubt(setting: Setting) -> bool:
    """Whether it may be the user's own text. An engine takes any variable, entry or optimizer without complaint."""
    part, _ = split_key(setting[0])
    if setting[0] in OF_THIS_MACHINE or setting == NO_TF32_ANYWHERE:
        return False
    return part in ("env", "config", "disable") or not is_public(setting)
