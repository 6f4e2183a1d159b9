"""Watch a program's calls to ONNX Runtime, without any way of changing what those calls do.

The methods of the runtime's classes are replaced, which also reaches programs that have imported the classes by name.
"""

from __future__ import annotations

import contextlib
import functools
import re
import weakref
from pathlib import Path
from typing import Any, Callable, Dict, Generator, Generic, Mapping, Optional, Sequence, TypeVar

import numpy as np

from ..packed_types import from_ort_value
from .record import note_missed
from .session import ProgramSession, Told, providers_in

# These are the messages with which the runtime refuses a feed before any node has run.
REFUSED_FEED = re.compile(
    r"invalid dimensions for input|Invalid rank for input|Unexpected input data type|Invalid (Feed )?Input Name"
    r"|Required inputs|Missing Input|Model requires \d+ inputs",
    re.IGNORECASE,
)
Readers = Dict[str, Callable[[Any], np.ndarray]]  # for each bound input, reads its value, given the session

Value = TypeVar("Value")
# A watcher is a generator with the parameters of the method that it watches. It runs up to its `yield` before the call.
# After the call, the `yield` gives the call's error or None, so `if not (yield):` means "if the call succeeded".
Watcher = Generator[None, Optional[Exception], None]


class Capture:
    """A Capture records a program's sessions. Each `on_` method is a watcher of one of the runtime's methods."""

    def __init__(self, ort: Any, root: Path, max_runs: int, python: str = "") -> None:
        self.ort, self.root, self.max_runs, self.python = ort, root, max_runs, python
        self.sessions: ByObject[ProgramSession] = ByObject()
        self.told: ByObject[Told] = ByObject()
        self.bound: ByObject[Readers] = ByObject()
        self.replaced: list[tuple[type, str, Any]] = []

    def start(self) -> None:
        """Replace the runtime's methods with watched ones."""
        watchers: dict[type, dict[str, Callable[..., Watcher]]] = {
            self.ort.SessionOptions: {
                "add_session_config_entry": self.on_config_entry,
                "register_custom_ops_library": self.on_library,
                "add_provider_for_devices": self.on_plugin,
                "add_initializer": self.on_weight,
                "add_external_initializers": self.on_weights,
                "add_external_initializers_from_files_in_memory": self.on_weight_files,
                "add_free_dimension_override_by_name": self.on_fixed_size,
                "add_free_dimension_override_by_denotation": self.on_fixed_size,
            },
            self.ort.InferenceSession: {
                "__init__": self.on_session,
                "set_providers": self.on_providers,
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
        for owner, methods in watchers.items():
            for name in (name for name in methods if hasattr(owner, name)):  # old releases lack some
                self.replaced.append((owner, name, getattr(owner, name)))
                setattr(owner, name, watched(getattr(owner, name), methods[name], self.note_trouble))

    def stop(self) -> None:
        """Put the runtime's own methods back."""
        for owner, name, real in self.replaced:
            setattr(owner, name, real)

    def note_trouble(self, owner: Any, trouble: Exception) -> None:
        session = self.sessions.get(owner)
        note_missed(session.record.folder if session else self.root, f"A call was not recorded: {trouble}")

    def on_config_entry(self, options: Any, key: str, value: str) -> Watcher:
        yield
        self.told.setdefault(options, Told()).config_keys.append(key)

    def on_library(self, options: Any, path: str) -> Watcher:
        if not (yield):
            self.told.setdefault(options, Told()).libraries.append(str(Path(path).resolve()))

    def on_plugin(self, options: Any, devices: Sequence[Any], settings: Mapping[str, str]) -> Watcher:
        if not (yield):
            self.told.setdefault(options, Told()).plugins.update(providers_in([devices[0].ep_name], [settings]))

    def on_weight(self, options: Any, name: str, value: Any) -> Watcher:
        return self.on_weights(options, [name], [value])

    def on_weights(self, options: Any, names: Sequence[str], values: Sequence[Any]) -> Watcher:
        if not (yield):
            self.told.setdefault(options, Told()).weights.update(zip(names, values))

    def on_weight_files(self, options: Any, names: Sequence[str], buffers: Any, lengths: Sequence[int]) -> Watcher:
        if not (yield):
            contents = (memoryview(buffer).cast("B")[:length].tobytes() for buffer, length in zip(buffers, lengths))
            self.told.setdefault(options, Told()).weight_files.update(zip(names, contents))

    def on_fixed_size(self, options: Any, name: str, size: int) -> Watcher:
        if not (yield):
            self.told.setdefault(options, Told()).missed.append(f"The command leaves '{name}' open, and not {size}.")

    def on_session(
        self,
        session: Any,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **more: Any,
    ) -> Watcher:
        options = sess_options or self.ort.SessionOptions()
        told = self.told.get(options) or Told()
        settings = [f"disable={optimizer}" for optimizer in sorted(more.get("disabled_optimizers") or ())]
        wished = providers_in(providers, provider_options) or told.plugins
        seen = self.sessions.set(session, ProgramSession(self.root, self.max_runs, wished))
        seen.describe(path_or_bytes, options, told, [*settings, *([f"python={self.python}"] if self.python else [])])
        if told.weights:
            seen.add_weights({name: self.as_array(value) for name, value in told.weights.items()})
        if not (yield):
            seen.follow(session)

    def on_providers(self, session: Any, providers: Any = None, provider_options: Any = None) -> Watcher:
        seen = self.sessions.get(session)
        if not (yield) and seen:
            seen.wished, seen.running_on = providers_in(providers, provider_options), []
            seen.follow(session)

    def on_run(self, session: Any, output_names: Any, input_feed: Any, *rest: Any, **more: Any) -> Watcher:
        return self.running(session, lambda: {name: self.as_array(value) for name, value in input_feed.items()})

    def on_run_with_values(
        self, session: Any, output_names: Any, input_dict_ort_values: Any, run_options: Any = None
    ) -> Watcher:
        return self.on_run(session, output_names, input_dict_ort_values)

    def on_run_with_binding(self, session: Any, iobinding: Any, run_options: Any = None) -> Watcher:
        """Watch a run with I/O binding. The buffers are read now, since the program may refill them after binding."""
        readers = self.bound.get(iobinding) or {}
        return self.running(session, lambda: {name: read(session) for name, read in readers.items()}, True)

    def on_bind_array(self, binding: Any, name: str, arr_on_cpu: Any) -> Watcher:
        if not (yield):
            self.bound.setdefault(binding, {})[name] = lambda session: np.asarray(arr_on_cpu)

    def on_bind_value(self, binding: Any, name: str, ortvalue: Any) -> Watcher:
        if not (yield):
            self.bound.setdefault(binding, {})[name] = lambda session: self.as_array(ortvalue)

    def on_bind_address(self, binding: Any, name: str, *place: Any, **more: Any) -> Watcher:
        def read(session: Any) -> np.ndarray:
            """Read the buffer. The runtime copies from any device for us, if the address is bound as an output."""
            probe = session.io_binding()
            probe.bind_output(session.get_outputs()[0].name, *place, **more)
            return np.array(probe.copy_outputs_to_cpu()[0])

        if not (yield):
            self.bound.setdefault(binding, {})[name] = read

    def on_clear_inputs(self, binding: Any) -> Watcher:
        yield
        self.bound.set(binding, {})

    def as_array(self, value: Any) -> np.ndarray:
        if not isinstance(value, self.ort.OrtValue):
            return np.asarray(value)
        return from_ort_value(value, value.data_type()) if value.device_name() == "cpu" else value.numpy()

    def running(
        self, session: Any, read_feed: Callable[[], Mapping[str, np.ndarray]], through_binding: bool = False
    ) -> Watcher:
        """Watch one run: save its feed before the call, and forget that feed if the runtime refuses it."""
        seen = self.sessions.get(session)  # None for a session that was made before the capture began
        if seen is None or seen.record.model is None:
            return
        if others := [value.name for value in session.get_inputs() if not value.type.startswith("tensor(")]:
            seen.miss(f"Its runs were not kept: '{others[0]}' is no plain tensor, which ortreduce cannot feed.")
            return
        seen.follow(session)
        record = seen.record
        try:
            feed = record.begin_run(read_feed, through_binding)
            error = yield
        finally:
            record.end_run()
        if feed and error and REFUSED_FEED.search(str(error)):
            record.forget(feed)
            seen.miss("A feed that the runtime refused was left out.")


def watched(real: Any, watcher: Callable[..., Watcher], on_trouble: Callable[[Any, Exception], None]) -> Any:
    """Return a method that calls `real`, and runs the watcher around that call.

    `on_trouble` gets the method's owner and any error of the watcher's own, which never reaches the program.
    """

    def safely(owner: Any, step: Callable[[], Any]) -> Any:
        try:
            return step()
        except StopIteration:
            return None
        except Exception as trouble:
            with contextlib.suppress(Exception):
                on_trouble(owner, trouble)
            return None

    @functools.wraps(real)
    def method(owner: Any, *arguments: Any, **keywords: Any) -> Any:
        steps = safely(owner, lambda: watcher(owner, *arguments, **keywords))
        if steps is None:
            return real(owner, *arguments, **keywords)
        safely(owner, lambda: next(steps))
        raised = None
        try:
            return real(owner, *arguments, **keywords)
        except Exception as error:
            raised = error
            raise
        finally:
            safely(owner, lambda: steps.send(raised))
            raised = None  # its traceback would keep this frame, and so the program's arrays, alive

    return method


class ByObject(Generic[Value]):
    """A ByObject holds a value for each of the program's objects, for as long as that object lives.

    It goes by identity, since a subclass may have no hash, or a shared one.
    """

    def __init__(self) -> None:
        self.values: dict[int, Value] = {}

    def get(self, owner: Any) -> Value | None:
        return self.values.get(id(owner))

    def setdefault(self, owner: Any, value: Value) -> Value:
        return self.values[id(owner)] if id(owner) in self.values else self.set(owner, value)

    def set(self, owner: Any, value: Value) -> Value:
        if id(owner) not in self.values:
            weakref.finalize(owner, self.values.pop, id(owner), None)
        self.values[id(owner)] = value
        return value
