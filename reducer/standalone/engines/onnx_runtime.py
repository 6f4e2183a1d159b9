"""Run a model with ONNX Runtime, on one of its providers.

With I/O binding, the inputs and outputs are on the device, in buffers that stay from run to run.
"""

from __future__ import annotations

import functools
import importlib
import os
import re
from typing import Any, ContextManager

import numpy as np

from ..packed_types import PACKED_TYPES, from_ort_value, to_ort_value
from ..settings import (
    BEHIND,
    LEVELS,
    installed_plugins,
    options_behind,
    plugin_versions,
    session_attributes,
    short_name,
)
from .ort_tensorrt import apply_profile_variables, load_tensorrt, telling_build_errors
from .session import Caller, CannotStart, Feed, Session, as_array

ON_NVIDIA = ("cuda", "tensorrt", "nvtensorrtrtx")
REGISTERED_PLUGINS: set[str] = set()  # one without a device is not listed, and cannot be registered twice

OUTPUT_DOES_NOT_FIT = re.compile(r"shape verification failed|re-use buffer|Got invalid dimensions for|pre-allocated")


class OnnxRuntime(Session):
    """It never falls back to another provider as a whole."""

    def __init__(self, model: str | bytes, side: dict[str, Any], log_level: int = 3) -> None:
        ort, self.side = import_runtime(), side
        options = ort.SessionOptions()
        options.log_severity_level = log_level
        for attribute, setting in session_attributes(side.get("feeding", {})).items():
            setattr(options, attribute, setting)
        if side.get("profile_prefix"):
            options.enable_profiling, options.profile_file_prefix = True, side["profile_prefix"]
        if side.get("single_thread"):
            options.intra_op_num_threads = 1
        if side.get("optimized_path"):
            options.optimized_model_filepath = side["optimized_path"]
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, "ORT_" + LEVELS[side["opt"]])
        for key, value in side["config"].items():
            options.add_session_config_entry(key, value)
        for library in side["ops"]:
            options.register_custom_ops_library(library)
        if side["provider"] in built_in_providers():
            name = built_in_providers()[side["provider"]]
            providers = provider_list(name, side["options"])
        else:
            name = add_plugin(ort, options, side)
            providers = None
        if side["provider"] == "tensorrt":
            load_tensorrt(ort)
            apply_profile_variables(side)
        with self.watching():
            self.session = ort.InferenceSession(
                model, options, providers=providers, disabled_optimizers=set(side["disable"]), enable_fallback=0
            )
        self.session.disable_fallback()
        if name not in self.session.get_providers():
            raise CannotStart(f"{name} did not load")
        self.provider = short_name(name)

    @staticmethod
    def about() -> dict[str, Any]:
        ort = import_runtime()
        return {
            "version": ort.__version__,
            "cuda": getattr(ort, "cuda_version", None) or "",
            "providers": [*built_in_providers(), *installed_plugins()],
        }

    @staticmethod
    def libraries(side: dict[str, Any]) -> dict[str, str]:
        if side["provider"] == "tensorrt":
            return {"TensorRT": load_tensorrt(import_runtime())}
        return plugin_versions(side["provider"])

    @staticmethod
    def logs_placement(side: dict[str, Any]) -> bool:
        return side["provider"] != "cpu" and tuple(map(int, import_runtime().__version__.split(".")[:2])) < (1, 24)

    def watching(self) -> ContextManager[None]:
        return telling_build_errors() if self.side["provider"] == "tensorrt" else super().watching()

    def run(self, feed: Feed) -> list[np.ndarray]:
        session = self.session
        inputs = {value.name: value.type for value in [*session.get_inputs(), *session.get_overridable_initializers()]}
        outputs = [value.type for value in session.get_outputs()]
        if PACKED_TYPES.keys().isdisjoint([*inputs.values(), *outputs]):
            feed = {name: array.astype(object) if array.dtype.kind == "U" else array for name, array in feed.items()}
            return [as_array(result) for result in session.run(None, feed)]
        values = {name: to_ort_value(import_runtime(), array, inputs[name]) for name, array in feed.items()}
        results = session.run_with_ort_values(None, values)
        return [from_ort_value(result, type_name) for result, type_name in zip(results, outputs)]

    def caller(self) -> Caller:
        types = [value.type for value in [*self.session.get_inputs(), *self.session.get_outputs()]]
        if self.side["feeding"].get("io") != "binding" or not all(map(can_be_bound, types)):
            return self.run
        device = ("cuda", int(self.side["options"].get("device_id", 0))) if self.provider in ON_NVIDIA else ("cpu", 0)
        return Binding(import_runtime(), self.session, *device).run

    def declared(self) -> list[tuple[str, str, list[Any]]]:
        return [(value.name, value.type, value.shape) for value in self.session.get_outputs()]

    def placement(self) -> list[tuple[str, str]] | None:
        if not hasattr(self.session, "get_provider_graph_assignment_info"):
            return None
        parts = self.session.get_provider_graph_assignment_info()
        placed = [(node.name, short_name(part.ep_name)) for part in parts for node in part.get_nodes()]
        # A plugin's package need not be named like its provider, and a side may use either name.
        return [(node, self.side["provider"] if place == self.provider else place) for node, place in placed]

    @staticmethod
    def schemas(operators: list[str]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for schema in import_runtime().capi._pybind_state.get_all_operator_schema():
            if f"{schema.domain}:{schema.name}" in operators:
                entry = found.setdefault(f"{schema.domain}:{schema.name}", {"attributes": {}})
                entry["inputs"] = [operand.name for operand in schema.inputs]
                entry["attributes"].update({name: a.description for name, a in schema.attributes.items()})
        return found


def can_be_bound(type_name: str) -> bool:
    return type_name.startswith("tensor(") and type_name not in ("tensor(string)", *PACKED_TYPES)


def import_runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime


@functools.lru_cache(None)
def built_in_providers() -> dict[str, str]:
    """Asked once, because a plugin joins this list when it is registered."""
    return {short_name(name): name for name in import_runtime().get_available_providers()}


def provider_list(name: str, options: dict[str, str]) -> list[tuple[str, dict[str, str]]]:
    providers = [(name, {key: value for key, value in options.items() if not key.startswith(BEHIND)})]
    if name == "TensorrtExecutionProvider":
        providers.append(("CUDAExecutionProvider", options_behind(options)))
    if "CUDAExecutionProvider" in dict(providers):
        preload_cuda()
    return providers


@functools.lru_cache(None)
def preload_cuda() -> None:
    """From the libraries' pip packages. Once in a process is enough, and it is slow."""
    if hasattr(import_runtime(), "preload_dlls"):
        import_runtime().preload_dlls()


def add_plugin(ort: Any, options: Any, side: dict[str, Any]) -> str:
    """A plugin is chosen by device: named in `providers=`, it silently gives the CPU."""
    wanted = side["provider"]
    for package in [wanted] if wanted in installed_plugins() else installed_plugins():
        plugin = importlib.import_module(installed_plugins()[package])
        name = plugin.get_ep_name()
        if wanted in (package, short_name(name)):
            if name not in REGISTERED_PLUGINS and not any(one.ep_name == name for one in ort.get_ep_devices()):
                ort.register_execution_provider_library(name, plugin.get_library_path())
                REGISTERED_PLUGINS.add(name)
            devices = [device for device in ort.get_ep_devices() if device.ep_name == name]
            if not devices:
                raise CannotStart(f"{name} finds no device")
            options.add_provider_for_devices(devices[:1], side["options"])
            return name
    raise CannotStart(f"this ONNX Runtime has no provider '{wanted}'")


class Binding:
    def __init__(self, ort: Any, session: Any, device: str, device_id: int) -> None:
        self.ort, self.session, self.place = ort, session, (device, device_id)
        self.binding = session.io_binding()
        self.inputs: dict[str, Any] = {}
        self.has_outputs = False

    def run(self, feed: Feed) -> list[np.ndarray]:
        for name, array in feed.items():
            self.bind_input(name, array)
        if self.has_outputs:
            try:
                return self.call()
            except Exception as error:  # an output's shape may depend on values, and then its buffer cannot stay
                if not OUTPUT_DOES_NOT_FIT.search(str(error)):
                    raise
        self.binding.clear_binding_outputs()
        for output in self.session.get_outputs():
            self.binding.bind_output(output.name, *self.place)  # the first run allocates it, and later ones fill it
        self.has_outputs = True
        return self.call()

    def bind_input(self, name: str, array: np.ndarray) -> None:
        if name in self.inputs and tuple(self.inputs[name].shape()) == array.shape:
            self.inputs[name].update_inplace(array)
        else:
            self.inputs[name] = self.ort.OrtValue.ortvalue_from_numpy(array.copy(), *self.place)
            self.has_outputs = False
        # Each time, since binding copies an input that the model reads on another device.
        self.binding.bind_ortvalue_input(name, self.inputs[name])

    def call(self) -> list[np.ndarray]:
        self.binding.synchronize_inputs()
        self.session.run_with_iobinding(self.binding)
        self.binding.synchronize_outputs()
        return [np.array(array) for array in self.binding.copy_outputs_to_cpu()]
