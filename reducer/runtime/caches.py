"""Caches and other settings that belong to one model, which a side must lose before it runs our candidates."""

import re
from pathlib import Path

from .providers import PROVIDERS, Setting
from .sides import TRUE, Side

# The engine cache is keyed by names alone, so it would serve one candidate's engine to the next. Dumps would leave
# private models in the current folder. Shape profiles name inputs that a cut no longer has; without them the
# provider builds its profile from the shapes that it is fed.
_BOUND_TO_ONE_MODEL = re.compile(
    r"(trt_|env\.ORT_TENSORRT_)(engine_(cache|decryption)_\w+|cache_(path|prefix)|weight_stripped_\w+"
    r"|onnx_model_folder_path|dump_\w+|ep_context_\w+|profile_\w+_shapes)|config\.ep\.context_\w+",
    re.IGNORECASE,
)
TENSORRT = "tensorrt"
VARIABLE_PREFIX = PROVIDERS[TENSORRT].variable_prefix


def for_any_model(side: Side) -> Side:
    """The side without the settings that belong to one model. Variables are unset, since a worker inherits them."""
    bound = [key for key, _ in side.settings() if _BOUND_TO_ONE_MODEL.fullmatch(key)]
    cleared = side.without(bound).with_settings((key, "") for key in bound if key.startswith("env."))
    if side.provider == TENSORRT and side.options and not cleared.options:
        # Any option at all switches the variables off, and they must stay off.
        return cleared.with_settings([("device_id", "0")])
    return cleared


def engine_cache_off(side: Side) -> Setting | None:
    """The setting that would switch the side's engine cache off; None if it uses none."""
    if side.provider != TENSORRT:
        return None
    key, off = (
        ("trt_engine_cache_enable", "False") if side.options else (f"env.{VARIABLE_PREFIX}ENGINE_CACHE_ENABLE", "")
    )
    return (key, off) if dict(side.settings()).get(key, "").lower() in TRUE else None


def with_timing_cache(side: Side, folder: Path) -> Side:
    """Share kernel timings between builds. They depend on the GPU alone, and are most of a build's time."""
    if side.provider != TENSORRT:
        return side
    if side.options:
        return side.with_settings([("trt_timing_cache_enable", "True"), ("trt_timing_cache_path", str(folder))])
    variables = {"TIMING_CACHE_ENABLE": "1", "GLOBAL_CACHE_PATH": str(folder)}
    return side.with_settings((f"env.{VARIABLE_PREFIX}{name}", value) for name, value in variables.items())
