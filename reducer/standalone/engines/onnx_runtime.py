"""Set up one side and run a model on it."""

from __future__ import annotations

import functools
import importlib
import os
import pkgutil
from typing import Any

import numpy as np

from ..packed_types import NARROW_TYPES, from_ort_value, to_ort_value

LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
PLUGIN_PREFIX = "onnxruntime_ep_"


class CannotStart(Exception):
    """The side does not work, whatever the model."""


def import_runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime


def short_name(provider: str) -> str:
    return provider.lower().replace("executionprovider", "")


@functools.lru_cache(None)
def built_in_providers() -> dict[str, str]:
    """Asked once, because a plugin joins this list when it is registered."""
    return {short_name(name): name for name in import_runtime().get_available_providers()}


@functools.lru_cache(None)
def installed_plugins() -> list[str]:
    return [m.name[len(PLUGIN_PREFIX) :] for m in pkgutil.iter_modules() if m.name.startswith(PLUGIN_PREFIX)]


def add_plugin(ort: Any, settings: Any, side: dict[str, Any]) -> str:
    """A plugin is chosen by device: named in `providers=`, it silently gives the CPU."""
    for package in sorted(installed_plugins(), key=lambda package: package != side["provider"]):
        plugin = importlib.import_module(PLUGIN_PREFIX + package)
        name = plugin.get_ep_name()
        if side["provider"] in (package, short_name(name)):
            if not any(device.ep_name == name for device in ort.get_ep_devices()):
                ort.register_execution_provider_library(name, plugin.get_library_path())
            devices = [device for device in ort.get_ep_devices() if device.ep_name == name]
            if not devices:
                raise CannotStart(f"{name} finds no device")
            settings.add_provider_for_devices(devices[:1], side["options"])
            return name
    raise CannotStart(f"this ONNX Runtime has no provider '{side['provider']}'")


def open_session(model: str | bytes, side: dict[str, Any], log_level: int = 3) -> Any:
    """A session on the side's provider. It never falls back to another provider as a whole."""
    ort = import_runtime()
    settings = ort.SessionOptions()
    settings.log_severity_level = log_level
    settings.graph_optimization_level = getattr(ort.GraphOptimizationLevel, "ORT_" + LEVELS[side["opt"]])
    for key, value in side["config"].items():
        settings.add_session_config_entry(key, value)
    for library in side["ops"]:
        settings.register_custom_ops_library(library)
    name, providers = built_in_providers().get(side["provider"]), None
    if name is None:
        name = add_plugin(ort, settings, side)
    else:
        providers = [(name, side["options"])]
    if side["provider"] == "tensorrt" and providers:
        device = {key: value for key, value in side["options"].items() if key == "device_id"}
        providers.append(("CUDAExecutionProvider", device))  # takes the nodes that TensorRT leaves
    if side["provider"] in ("cuda", "tensorrt") and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
        del ort.preload_dlls  # once in a process is enough, and it is slow
    session = ort.InferenceSession(
        model, settings, providers=providers, disabled_optimizers=set(side["disable"]), enable_fallback=0
    )
    session.disable_fallback()
    if name not in session.get_providers():
        raise CannotStart(f"{name} did not load")
    return session


def as_array(result: Any) -> np.ndarray:
    """Any output as one array: a sequence or a map is flattened."""
    if isinstance(result, dict):
        result = list(result.values())
    if isinstance(result, list):
        result = np.concatenate([as_array(item).ravel() for item in result]) if result else None
    array = np.zeros(0) if result is None else np.asarray(result)
    return array.astype(str) if array.dtype == object else array


def run_session(session: Any, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
    inputs = {value.name: value.type for value in [*session.get_inputs(), *session.get_overridable_initializers()]}
    outputs = [value.type for value in session.get_outputs()]
    if NARROW_TYPES.keys().isdisjoint([*inputs.values(), *outputs]):
        feed = {name: array.astype(object) if array.dtype.kind == "U" else array for name, array in feed.items()}
        return [as_array(result) for result in session.run(None, feed)]
    values = {name: to_ort_value(import_runtime(), array, inputs[name]) for name, array in feed.items()}
    return [from_ort_value(*pair) for pair in zip(session.run_with_ort_values(None, values), outputs)]
