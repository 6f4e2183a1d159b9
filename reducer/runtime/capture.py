"""Save what a Python program really feeds to ONNX Runtime, and with which settings."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..errors import UsageError
from ..model import tensors
from ..model.io import save
from ..standalone.plugins import short_name
from ..standalone.settings import LEVELS
from .providers import CPU
from .sides import Side, command_line

# Session options cannot be listed, so these are the entries that are looked up.
CONFIG_KEYS = (
    *("session.disable_prepacking", "session.set_denormal_as_zero", "session.disable_quant_qdq"),
    *("session.qdqisint8allowed", "session.x64quantprecision", "session.qdq_matmulnbits_accuracy_level"),
    *("optimization.enable_gelu_approximation", "optimization.disable_specified_optimizers"),
)
ADDRESS_OPTIONS = ("user_compute_stream", "has_user_compute_stream", "gpu_external_")  # meaningless in another process


@dataclass
class _Session:
    folder: Path
    model: Path
    side: Side
    feeds: list[Path] = field(default_factory=list)

    @property
    def command(self) -> str:
        words = ["ortreduce", str(self.model), "--target", str(self.side)]
        words += ["--inputs", *map(str, self.feeds)] if self.feeds else []
        return command_line(words)

    def write_command(self) -> None:
        (self.folder / "command.txt").write_text(self.command + "\n", "utf-8")

    def add(self, feed: Mapping[str, Any]) -> None:
        arrays = {n: tensors.portable(np.asarray(v.numpy() if hasattr(v, "numpy") else v)) for n, v in feed.items()}
        self.feeds.append(self.folder / f"run{len(self.feeds)}.npz")
        self.feeds[-1].write_bytes(save.npz_bytes([arrays], compress=False))
        self.write_command()


@contextlib.contextmanager
def capture(folder: str | os.PathLike[str] = "private-capture", max_runs: int = 16) -> Iterator[list[str]]:
    """Save the settings and first feeds of each session made inside the block.

    Yields a list that, after the block, holds one command line for each session. Everything is on disk before the
    runtime is called, so it survives a crash.
    """
    import onnxruntime as ort

    root = Path(folder).resolve()
    if root.exists() and any(root.iterdir()):
        raise UsageError(f"{root} is not empty; remove it or name another folder")
    root.mkdir(0o700, parents=True, exist_ok=True)
    made: list[_Session] = []
    live: WeakKeyDictionary[Any, _Session] = WeakKeyDictionary()

    class Capturing(ort.InferenceSession):
        """Lends its methods to the real class, so that programs which imported that by name are captured too."""

        def __init__(
            self,
            path_or_bytes: Any,
            sess_options: Any = None,
            providers: Any = None,
            provider_options: Any = None,
            **more: Any,
        ) -> None:
            place = root / f"session{len(made)}"
            place.mkdir()
            model = place / "model.onnx" if isinstance(path_or_bytes, bytes) else Path(path_or_bytes).resolve()
            if isinstance(path_or_bytes, bytes):
                model.write_bytes(path_or_bytes)
            side = _side(
                sess_options or ort.SessionOptions(), providers, provider_options, more.get("disabled_optimizers")
            )
            made.append(live.setdefault(self, _Session(place, model, side)))
            live[self].write_command()
            real["__init__"](self, path_or_bytes, sess_options, providers, provider_options, **more)
            if not providers:  # a plugin, or the runtime's own choice
                live[self].side = Side(short_name(self.get_providers()[0])).with_settings(side.settings())

        def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
            note(self, input_feed)
            return real["run"](self, output_names, input_feed, run_options)

        def run_with_ort_values(self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None) -> Any:
            note(self, input_dict_ort_values)
            return real["run_with_ort_values"](self, output_names, input_dict_ort_values, run_options)

    def note(session: Any, feed: Mapping[str, Any]) -> None:
        if session in live and len(live[session].feeds) < max_runs:
            live[session].add(feed)

    real = {name: getattr(ort.InferenceSession, name) for name in ("__init__", "run", "run_with_ort_values")}
    commands: list[str] = []
    for name in real:
        setattr(ort.InferenceSession, name, getattr(Capturing, name))
    try:
        yield commands
    finally:
        for name, method in real.items():
            setattr(ort.InferenceSession, name, method)
        commands += [session.command for session in made]
        print(*commands, sep="\n", file=sys.stderr)


def _side(settings: Any, providers: Any, provider_options: Any, disabled: Any) -> Side:
    """From the arguments of InferenceSession, where a provider is a name, or a name with its options."""
    first = providers[0] if providers else CPU
    if isinstance(first, tuple):
        name, options = first
    else:
        name, options = first, provider_options[0] if provider_options else {}
    level = next((k for k, v in LEVELS.items() if str(settings.graph_optimization_level).endswith(v)), "all")
    side = Side(short_name(name), level, disable=tuple(sorted(disabled or ())))
    if side.facts.takes_options:
        side = side.with_settings((key, str(options[key])) for key in options if not key.startswith(ADDRESS_OPTIONS))
    for key in CONFIG_KEYS:
        with contextlib.suppress(RuntimeError):  # not set
            side = side.with_settings([(f"config.{key}", settings.get_session_config_entry(key))])
    return side.inheriting()
