"""What a TensorRT side needs before it may run models other than the user's own."""

import re
from pathlib import Path

from .sides import TRUE, Side

# The engine cache is keyed by names alone, so it would serve one candidate's engine to the next. Dumps would leave
# private models in the current folder. Shape profiles name inputs that a cut no longer has; without them the
# provider builds its profile from the shapes that it is fed.
_BOUND_TO_ONE_MODEL = re.compile(
    r"(trt_|env\.ORT_TENSORRT_)(engine_(cache|decryption)_\w+|cache_(path|prefix)|weight_stripped_\w+"
    r"|onnx_model_folder_path|dump_\w+|ep_context_\w+|profile_\w+_shapes)|config\.ep\.context_\w+",
    re.IGNORECASE,
)
VARIABLE_PREFIX = "ORT_TENSORRT_"


def for_any_model(side: Side) -> Side:
    """The side without the settings that belong to one model. Variables are unset, since a worker inherits them."""
    bound = [key for key, _ in side.settings() if _BOUND_TO_ONE_MODEL.fullmatch(key)]
    cleared = side.without(bound).with_settings((key, "") for key in bound if key.startswith("env."))
    if side.provider == "tensorrt" and side.options and not cleared.options:
        # Any option at all switches the variables off, and they must stay off.
        return cleared.with_settings([("device_id", "0")])
    return cleared


def uses_engine_cache(side: Side) -> bool:
    switch = (
        side.options.get("trt_engine_cache_enable")
        if side.options
        else side.env.get(VARIABLE_PREFIX + "ENGINE_CACHE_ENABLE")
    )
    return side.provider == "tensorrt" and (switch or "").lower() in TRUE


def variables(side: Side) -> list[str]:
    return [name for name, value in side.env.items() if name.startswith(VARIABLE_PREFIX) and value]


def with_timing_cache(side: Side, folder: Path) -> Side:
    """Share kernel timings between builds. They depend on the GPU alone, and are most of a build's time."""
    if side.provider != "tensorrt":
        return side
    if side.options:
        return side.with_settings([("trt_timing_cache_enable", "True"), ("trt_timing_cache_path", str(folder))])
    variables = {"TIMING_CACHE_ENABLE": "1", "GLOBAL_CACHE_PATH": str(folder)}
    return side.with_settings((f"env.{VARIABLE_PREFIX}{name}", value) for name, value in variables.items())


def without_engine_cache(side: Side) -> Side:
    switch = ("trt_engine_cache_enable", "False") if side.options else (f"env.{VARIABLE_PREFIX}ENGINE_CACHE_ENABLE", "")
    return side.with_settings([switch])
