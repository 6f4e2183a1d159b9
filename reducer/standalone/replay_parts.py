"""What a repro.py is made of besides `replay`: a way to run each side, and a way to judge. It gets only those it needs.

A way to run takes the side, the model's path, the feeds, and a function to call once its engine is imported.
"""

from __future__ import annotations

import importlib
import os
from typing import Any

import numpy as np

from .compare import Tolerance, alike, difference
from .engines.session import CannotTell, Session, outline
from .feeding import Feeder
from .replay import Ending
from .settings import LEVELS


def run_plainly(side: dict[str, Any], model: str, feeds: list[Any], on_start: Any, place: Any = None) -> list[Any]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    print(f"{side['provider']},opt={side['opt']}: ONNX Runtime {ort.__version__}", flush=True)
    if side["feeding"]:
        raise CannotTell(f"this script only calls run(), so it takes no {side['feeding']}")
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, "ORT_" + LEVELS[side["opt"]])
    for key, value in side["config"].items():
        options.add_session_config_entry(key, value)
    for library in side["ops"]:
        options.register_custom_ops_library(library)
    name, providers = place(ort, options, side)
    on_start()
    disabled = set(side["disable"])
    session = ort.InferenceSession(model, options, providers, disabled_optimizers=disabled, enable_fallback=0)
    session.disable_fallback()
    if name not in session.get_providers():
        raise CannotTell(f"{name} did not load")
    return [output for feed in feeds for output in session.run(None, feed)]


def on_built_in(ort: Any, options: Any, side: dict[str, Any]) -> tuple[str, Any]:
    name = f"{side['provider'].upper()}ExecutionProvider"
    if side["provider"] == "cuda" and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    return name, [(name, side["options"])]


def on_plugin(ort: Any, options: Any, side: dict[str, Any]) -> tuple[str, Any]:
    plugin = importlib.import_module(f"onnxruntime_ep_{side['provider']}")
    name = plugin.get_ep_name()
    if all(device.ep_name != name for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(name, plugin.get_library_path())
    options.add_provider_for_devices([one for one in ort.get_ep_devices() if one.ep_name == name][:1], side["options"])
    return name, None


def run_on(
    side: dict[str, Any], model: str, feeds: list[Any], on_start: Any, engine: type[Session] = Session
) -> list[Any]:
    print(f"{side['provider']},opt={side['opt']}: {engine.__name__} {engine.about()['version']}", flush=True)
    on_start()
    runs = Feeder(engine(model, {**side, "fed": outline(feeds)}), side).run(feeds, side["state"])
    return [output.view(output.dtype.str) for outputs in runs for output in outputs]  # a map's keys cannot be saved


def is_plainly_wrong(settings: dict[str, Any], expected: list[np.ndarray], target: Ending) -> bool:
    def differs(wanted: np.ndarray, got: np.ndarray, share: float, atol: float, rtol: float) -> bool:
        largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0)) if wanted.dtype.kind == "f" else 0
        return wanted.shape != got.shape or not np.allclose(got, wanted, rtol, atol + share * largest, equal_nan=True)

    return any(differs(wanted, got, **settings["tolerance"]) for wanted, got in zip(expected, target.outputs))


def is_wrong(settings: dict[str, Any], expected: list[np.ndarray], target: Ending) -> bool:
    tolerance = Tolerance(**settings["tolerance"])
    return any(difference(wanted, got, tolerance).kind for wanted, got in zip(expected, target.outputs))


def is_same_error(settings: dict[str, Any], expected: list[np.ndarray], target: Ending) -> bool:
    return target.kind == "error" and alike(target.text, settings["message"])


def is_same_ending(settings: dict[str, Any], expected: list[np.ndarray], target: Ending) -> bool:
    return target.kind == settings["failure"]
