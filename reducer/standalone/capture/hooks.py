"""Wrap the methods of ONNX Runtime's classes, which also reaches programs that have imported those by name."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from ..packed_types import from_ort_value
from ..plugins import short_name
from ..settings import LEVELS, runtime_variables
from .record import Record

# Entries cannot be listed. These are looked up, for options that were made before the capture began.
COMMON_CONFIG_KEYS = (
    *("session.disable_prepacking", "session.set_denormal_as_zero", "session.disable_quant_qdq"),
    *("session.qdqisint8allowed", "session.x64quantprecision", "session.qdq_matmulnbits_accuracy_level"),
    *("optimization.enable_gelu_approximation", "optimization.disable_specified_optimizers"),
)
ADDRESS_OPTIONS = ("user_compute_stream", "has_user_compute_stream", "gpu_external_")  # meaningless in another process


class Told:
    """What a program has told one SessionOptions."""

    def __init__(self) -> None:
        self.config_keys = list(COMMON_CONFIG_KEYS)
        self.libraries: list[str] = []
        self.plugin: tuple[str, Mapping[str, Any]] | None = None


class Capture:
    """Each `on_` method is handed the real method, and has the parameters of that."""

    def __init__(self, ort: Any, root: Path, max_runs: int, python: str = "") -> None:
        self.ort, self.root, self.max_runs, self.python = ort, root, max_runs, python
        self.records: WeakKeyDictionary[Any, Record] = WeakKeyDictionary()
        self.told: WeakKeyDictionary[Any, Told] = WeakKeyDictionary()
        self.bound: WeakKeyDictionary[Any, dict[str, Callable[[Any], np.ndarray]]] = WeakKeyDictionary()
        self.replaced: list[tuple[type, str, Any]] = []

    def start(self) -> None:
        hooks: dict[type, dict[str, Callable[..., Any]]] = {
            self.ort.SessionOptions: {
                "add_session_config_entry": self.on_config_entry,
                "register_custom_ops_library": self.on_library,
                "add_provider_for_devices": self.on_plugin,
            },
            self.ort.InferenceSession: {
                "__init__": self.on_session,
                "run": self.on_run,
                "run_async": self.on_run,
                "run_with_ort_values": self.on_run_with_values,
                "run_with_iobinding": self.on_run_with_binding,
            },
            self.ort.IOBinding: {
                "bind_cpu_input": self.on_bind_array,
                "bind_ortvalue_input": self.on_bind_value,
                "bind_input": self.on_bind_address,
                "clear_binding_inputs": self.on_clear_inputs,
            },
        }
        for owner, methods in hooks.items():
            for name in (name for name in methods if hasattr(owner, name)):  # old releases lack some
                self.replaced.append((owner, name, getattr(owner, name)))
                setattr(owner, name, hooked(getattr(owner, name), methods[name]))

    def stop(self) -> None:
        for owner, name, real in self.replaced:
            setattr(owner, name, real)

    def on_config_entry(self, real: Any, options: Any, key: str, value: str) -> None:
        real(options, key, value)
        self.told.setdefault(options, Told()).config_keys.append(key)

    def on_library(self, real: Any, options: Any, path: str) -> None:
        real(options, path)
        self.told.setdefault(options, Told()).libraries.append(str(Path(path).resolve()))

    def on_plugin(self, real: Any, options: Any, devices: Sequence[Any], settings: Mapping[str, str]) -> None:
        real(options, devices, settings)
        told = self.told.setdefault(options, Told())
        told.plugin = told.plugin or (devices[0].ep_name, settings)

    def on_session(
        self,
        real: Any,
        session: Any,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **more: Any,
    ) -> None:
        options = sess_options or self.ort.SessionOptions()
        told = self.told.get(options) or Told()
        name, own_options = first_provider(providers, provider_options) or told.plugin or ("cpu", {})
        settings = side_settings(options, told, {} if short_name(name) == "cpu" else own_options)
        settings += [("disable", optimizer) for optimizer in sorted(more.get("disabled_optimizers") or ())]
        if self.python:
            settings.append(("python", self.python))
        record = self.records[session] = Record(self.root, path_or_bytes, self.max_runs)
        record.describe(short_name(name), settings)
        real(session, path_or_bytes, sess_options, providers, provider_options, **more)
        if not providers:  # the runtime's own choice
            record.describe(short_name(session.get_providers()[0]), settings)

    def on_run(self, real: Any, session: Any, output_names: Any, input_feed: Any, *rest: Any, **more: Any) -> Any:
        with self.running(session, lambda: {name: self.as_array(v) for name, v in input_feed.items()}):
            return real(session, output_names, input_feed, *rest, **more)

    def on_run_with_values(
        self, real: Any, session: Any, output_names: Any, input_dict_ort_values: Any, run_options: Any = None
    ) -> Any:
        return self.on_run(real, session, output_names, input_dict_ort_values, run_options)

    def on_run_with_binding(self, real: Any, session: Any, iobinding: Any, run_options: Any = None) -> Any:
        """The buffers are read now, since a program may have refilled them since it bound them."""
        readers = self.bound.get(iobinding, {})
        with self.running(session, lambda: {name: read(session) for name, read in readers.items()}, True):
            return real(session, iobinding, run_options)

    def on_bind_array(self, real: Any, binding: Any, name: str, arr_on_cpu: Any) -> None:
        real(binding, name, arr_on_cpu)
        self.bound.setdefault(binding, {})[name] = lambda session: np.asarray(arr_on_cpu)

    def on_bind_value(self, real: Any, binding: Any, name: str, ortvalue: Any) -> None:
        real(binding, name, ortvalue)
        self.bound.setdefault(binding, {})[name] = lambda session: self.as_array(ortvalue)

    def on_bind_address(self, real: Any, binding: Any, name: str, *place: Any, **more: Any) -> None:
        def read(session: Any) -> np.ndarray:
            """The runtime copies from any device for us, if the address is bound as an output."""
            probe = session.io_binding()
            probe.bind_output(session.get_outputs()[0].name, *place, **more)
            return np.array(probe.copy_outputs_to_cpu()[0])

        real(binding, name, *place, **more)
        self.bound.setdefault(binding, {})[name] = read

    def on_clear_inputs(self, real: Any, binding: Any) -> None:
        real(binding)
        self.bound.pop(binding, None)

    def as_array(self, value: Any) -> np.ndarray:
        if not isinstance(value, self.ort.OrtValue):
            return np.asarray(value)
        return from_ort_value(value, value.data_type()) if value.device_name() == "cpu" else value.numpy()

    @contextlib.contextmanager
    def running(
        self, session: Any, read_feed: Callable[[], Mapping[str, np.ndarray]], through_binding: bool = False
    ) -> Iterator[None]:
        record = self.records.get(session)  # None for one that was made before the capture began
        if record:
            record.begin_run(read_feed, through_binding)
        try:
            yield
        finally:
            if record:
                record.end_run()


def hooked(real: Any, hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def method(owner: Any, *arguments: Any, **keywords: Any) -> Any:
        return hook(real, owner, *arguments, **keywords)

    return method


def first_provider(providers: Any, provider_options: Any) -> tuple[str, Mapping[str, Any]] | None:
    """From the arguments of InferenceSession, where a provider is a name, or a name with its options."""
    if not providers:
        return None
    if isinstance(providers[0], str):
        return providers[0], provider_options[0] if provider_options else {}
    return providers[0]


def side_settings(options: Any, told: Told, provider_options: Mapping[str, Any]) -> list[tuple[str, str]]:
    level = next((name for name in LEVELS if str(options.graph_optimization_level).endswith(LEVELS[name])), "all")
    settings = [("opt", level), *((f"env.{name}", value) for name, value in runtime_variables().items())]
    for key in dict.fromkeys(told.config_keys):
        with contextlib.suppress(RuntimeError):  # not set
            settings.append((f"config.{key}", options.get_session_config_entry(key)))
    settings += [(key, str(value)) for key, value in provider_options.items() if not key.startswith(ADDRESS_OPTIONS)]
    return [*settings, *(("ops", library) for library in told.libraries)]
