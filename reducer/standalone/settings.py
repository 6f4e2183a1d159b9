"""Define what the KEY in a side's KEY=VALUE means, and find ONNX Runtime's plugin providers without importing it."""

from __future__ import annotations

import functools
import os
import pkgutil
import re
from typing import Any, Mapping

LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
SINGLE_KEYS = ("opt", "python", "ort")
REPEATED_KEYS = ("disable", "ops")
# Each of these keys sets an attribute of ONNX Runtime's SessionOptions.
SESSION_OPTIONS = {
    "cores": "intra_op_num_threads",
    "arena": "enable_cpu_mem_arena",
    "mem_pattern": "enable_mem_pattern",
}
FEEDING_KEYS = ("build_only", "io", "threads", "cores", "arena", "mem_pattern")
PREFIXES = ("env", "config")
BEHIND = "cuda."
# Variables that change what ONNX Runtime computes, and that people forget they have set.
RUNTIME_VARIABLES = re.compile(r"ORT_(?!DISABLE_TELEMETRY$)\w+|NVIDIA_TF32_OVERRIDE")

PLUGIN_PACKAGE = re.compile(r"onnxruntime_(?:ep_(\w+)|(qnn))")


def runtime_variables() -> dict[str, str]:
    return {name: value for name, value in sorted(os.environ.items()) if RUNTIME_VARIABLES.fullmatch(name) and value}


def split_key(key: str) -> tuple[str, str]:
    """The part of a side that the key sets, and the name within that part.

    env.HOME gives ("env", "HOME"), disable gives ("disable", ""), and use_tf32 gives ("options", "use_tf32").
    """
    prefix, _, name = key.partition(".")
    if prefix in PREFIXES and name:
        return prefix, name
    if key in SINGLE_KEYS or key in REPEATED_KEYS:
        return key, ""
    return "feeding" if key in FEEDING_KEYS else "options", key


def apply_setting(side: dict[str, Any], key: str, value: str) -> None:
    prefix, _, name = key.partition(".")
    if prefix in PREFIXES and name:
        side[prefix][name] = value
    elif key in SINGLE_KEYS or key in REPEATED_KEYS:
        side[key] = [*side[key], value] if key in REPEATED_KEYS else value
    else:
        side["feeding" if key in FEEDING_KEYS else "options"][key] = value


def session_attributes(feeding: Mapping[str, str]) -> dict[str, int]:
    found = {SESSION_OPTIONS[key]: int(value) for key, value in feeding.items() if key in SESSION_OPTIONS}
    return {name: bool(value) if name.startswith("enable") else value for name, value in found.items()}


def options_behind(options: Mapping[str, str]) -> dict[str, str]:
    """Of TensorRT's options, those for CUDA, which takes the nodes that it leaves."""
    device = {key: value for key, value in options.items() if key == "device_id"}
    return {**device, **{key[len(BEHIND) :]: value for key, value in options.items() if key.startswith(BEHIND)}}


def short_name(provider: str) -> str:
    return provider.lower().replace("executionprovider", "")


@functools.lru_cache(None)
def installed_plugins() -> dict[str, str]:
    """Each one's package, by the name that a side calls it."""
    matches = [PLUGIN_PACKAGE.fullmatch(module.name) for module in pkgutil.iter_modules()]
    return {match[1] or match[2]: match[0] for match in matches if match}


def plugin_versions(provider: str) -> dict[str, str]:
    """By the name that pip installs it under, which may end in a CUDA version."""
    if provider not in installed_plugins():
        return {}
    from importlib import metadata  # slow to import

    prefix = installed_plugins()[provider].replace("_", "-")
    found = {one.metadata["Name"].lower().replace("_", "-"): one.version for one in metadata.distributions()}
    return {name: version for name, version in found.items() if name.startswith(prefix)}
