"""Follow one session of the program: the options that it was given, and the side that it really runs on."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path
from typing import Any, Dict, Mapping, Sequence

import numpy as np

from ..settings import BEHIND, LEVELS, runtime_variables, short_name
from . import record
from .record import MODEL_FOLDER, WEIGHTS_FILE, Record, note_missed, save

WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
# Config entries cannot be listed. These keys are looked up, for options that were made before the capture began.
COMMON_CONFIG_KEYS = (
    *("session.disable_prepacking", "session.set_denormal_as_zero", "session.disable_quant_qdq"),
    *("session.qdqisint8allowed", "session.x64quantprecision", "session.qdq_matmulnbits_accuracy_level"),
    *("optimization.enable_gelu_approximation", "optimization.disable_specified_optimizers", WEIGHTS_FOLDER),
)
ADDRESS_OPTIONS = ("user_compute_stream", "has_user_compute_stream", "gpu_external_")  # meaningless in another process
CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))

Providers = Dict[str, Dict[str, str]]  # each provider's options, in the session's order of providers


class Told:
    """A Told holds what a program has set on one SessionOptions."""

    def __init__(self) -> None:
        self.config_keys = list(COMMON_CONFIG_KEYS)
        self.libraries: list[str] = []
        self.plugins: Providers = {}
        self.weights: dict[str, Any] = {}  # the program's own OrtValues
        self.weight_files: dict[str, bytes] = {}
        self.missed: list[str] = []


class ProgramSession:
    """A ProgramSession turns one session's options and providers into a side, and keeps its Record up to date."""

    def __init__(self, root: Path, max_runs: int, wished: Providers) -> None:
        self.root, self.wished = root, wished
        self.record = Record(root, max_runs)
        self.settings: list[str] = []
        self.running_on: list[str] = []

    def describe(self, model: Any, options: Any, told: Told, more: Sequence[str]) -> None:
        """Save the session's model and settings before the session is created, which may crash.

        `more` has the settings that its options do not hold.
        """
        config = {}
        for key in told.config_keys:
            with contextlib.suppress(RuntimeError):  # not set
                config[key] = options.get_session_config_entry(key)
        level = next((name for name in LEVELS if str(options.graph_optimization_level).endswith(LEVELS[name])), "all")
        weights_folder = config.pop(WEIGHTS_FOLDER, "")
        self.settings = [
            f"opt={level}",
            *(f"env.{name}={value}" for name, value in runtime_variables().items()),
            *(f"config.{key}={value}" for key, value in config.items()),
            *(f"ops={library}" for library in told.libraries),
            *more,
        ]
        for line in told.missed:
            self.miss(line)
        path = record.keep(model, weights_folder, told.weight_files, self.record.folder / MODEL_FOLDER)
        self.record.describe(path, self.side_for(self.wished or {CPU: {}}))

    def add_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        save(weights, self.record.folder / WEIGHTS_FILE)

    def follow(self, session: Any) -> None:
        """Update the record to the providers that the session now runs on.

        The runtime moves a session to other providers when one does not load, or raises an error.
        """
        names = list(session.get_providers())
        if names == self.running_on or self.record.model is None:
            return
        self.running_on, used = names, {name: self.wished.get(name, {}) for name in names}
        first_wish, model = next(iter(self.wished), names[0]), self.record.model
        if first_wish != names[0]:  # after an error, the runtime has also dropped every option
            told = session.get_provider_options()
            used = {name: {key: told.get(name, {}).get(key, used[name][key]) for key in used[name]} for name in names}
        if self.record.feeds and self.side_for(used) != self.record.side:
            earlier, self.record = self.record, Record(self.root, self.record.max_runs)
            if (earlier.folder / WEIGHTS_FILE).exists():
                shutil.copy(earlier.folder / WEIGHTS_FILE, self.record.folder)
        self.record.describe(model, self.side_for(used))
        if first_wish != names[0]:
            self.miss(f"It asked for {first_wish}, which did not load or has failed, and ran on {names[0]}.")
        self.miss_other_providers(used)

    def side_for(self, providers: Providers) -> str:
        """Return the text of the side for these providers."""
        first = next(iter(providers))
        options = {} if first == CPU else dict(providers[first])
        if first == TENSORRT:
            options.update({BEHIND + key: value for key, value in providers.get(CUDA, {}).items()})
        return ",".join([short_name(first), *self.settings, *(f"{key}={value}" for key, value in options.items())])

    def miss_other_providers(self, used: Providers) -> None:
        """Note the providers and options that the side cannot express.

        A side is one provider and the CPU, with CUDA in between for TensorRT.
        """
        first = next(iter(used))
        in_side = {first, CUDA} if first == TENSORRT else {first}
        for name, options in used.items():
            listed = ", ".join(f"{key}={value}" for key, value in options.items())
            if name == CPU and options:
                self.miss(f"The command lacks the options of {name}: {listed}.")
            elif name not in (*in_side, CPU):
                self.miss(f"The command lacks {name}{f' ({listed})' if listed else ''}, which was behind {first}.")
        if first == TENSORRT and CUDA not in used:
            self.miss("The command gives CUDA the nodes that TensorRT leaves, and the program gave them to the CPU.")

    def miss(self, what: str) -> None:
        """Note a way in which the command differs from what the program did."""
        note_missed(self.record.folder, what)


def providers_in(providers: Any, provider_options: Any) -> Providers:
    """Return each provider's options from the arguments of InferenceSession.

    There a provider is a name, or a name with its options.
    """
    found: Providers = {}
    for position, entry in enumerate(providers or ()):
        separate = provider_options[position] if provider_options else {}
        name, options = (entry, separate) if isinstance(entry, str) else entry
        found.setdefault(name, {k: str(value) for k, value in options.items() if not k.startswith(ADDRESS_OPTIONS)})
    return found
