"""Hold what the user asked for. Both the command line and the Python functions fill in the options."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from .errors import UsageError

if TYPE_CHECKING:
    import numpy as np

InputSpec: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | np.ndarray"
MetricSpec: TypeAlias = str | Callable[..., Any]
NO_REFERENCE = "none"
DYNAMO, TRACE = "dynamo", "trace"  # PyTorch's exporters
MOST_TOKENS = 4096
# These may be given several times. Each has the flag of its name.
REPEATED = ("state", "forbid", "outputs", "mask", "padding", "class_axis", "threshold", "prompt")
FUNCTION_IN_A_FILE = re.compile(r"(.+\.py)\s*:\s*(\w+)", re.IGNORECASE)


@dataclass(frozen=True)
class TorchModel:
    """This is a PyTorch model for --original: an archive, a function in a file, or the module itself."""

    path: Path | None
    function: str = ""
    module: Any = None
    python: str = ""

    def __str__(self) -> str:
        return f"{self.path}:{self.function}" if self.function else str(self.path or "FILE.py:FUNCTION")


def torch_model(original: Any, python: str, role: str = "--original") -> TorchModel | None:
    """Return the PyTorch model that an argument names, or None if it is an ONNX model."""
    if not isinstance(original, str | os.PathLike):
        return None if hasattr(original, "SerializeToString") else TorchModel(None, module=original)
    named = FUNCTION_IN_A_FILE.fullmatch(str(original).strip())
    path = Path(os.path.expanduser(named[1] if named else str(original).strip()))
    if not named and path.suffix.lower() in (".py", ".pt", ".pth", ".safetensors"):
        raise UsageError(f"{role} {path} gives no module; write FILE.py:FUNCTION, or save it with torch.export.save")
    if not named and path.suffix.lower() != ".pt2":
        return None
    if not path.is_file():
        raise UsageError(f"{path} is not a file; {role} takes MODEL.onnx, MODEL.pt2 or FILE.py:FUNCTION")
    return TorchModel(path, named[2] if named else "", python=os.path.expanduser(python))


def model_to_export(model: Any, python: str) -> TorchModel | None:
    """Return the PyTorch model that the user has given in the place of an ONNX model, if they have."""
    if not isinstance(model, str | os.PathLike):
        return TorchModel(None, module=model) if hasattr(model, "named_modules") else None
    if str(model).strip().lower().endswith(".py"):
        raise UsageError(f"{model} gives no module; name the function that returns it, as in {model}:build")
    return torch_model(model, python, "MODEL") if FUNCTION_IN_A_FILE.fullmatch(str(model).strip()) else None


@dataclass(frozen=True)
class Options:
    """This holds the arguments of one command. Invalid arguments raise UsageError when it is made."""

    model: Path
    out: Path
    inputs: Sequence[InputSpec] = ()
    shapes: Sequence[str] = ()
    observed: Sequence[InputSpec] = ()
    reference: str | None = None
    target: str | None = None
    check: str | None = None
    match: str | None = None
    atol: float | None = None
    rtol: float | None = None
    repeat: int = 1
    jobs: int | None = None
    timeout: float | None = None
    time_limit: float | None = None
    seed: int = 0
    forbid: Sequence[str] = ()
    allow_real_values: bool = False
    allow_custom_ops: bool = False
    shares_shapes: bool = False  # generated inputs are published at their size, so names should not set that
    fix: Path | None = None
    state: Sequence[str] = ()
    original: Path | TorchModel | None = None
    metric: Sequence[MetricSpec] = ()
    outputs: Sequence[str] = ()
    mask: Sequence[str] = ()
    padding: Sequence[str] = ()
    class_axis: Sequence[str | int] = ()
    threshold: Sequence[str | float] = ()
    generate: int | None = None
    prompt: Sequence[str] = ()
    slower: float | None = None
    memory: float | None = None
    exporter: str | None = None  # set only if we export the `original` ourselves, to the path `model`
    opset: int | None = None

    def __post_init__(self) -> None:
        for name in ("atol", "rtol", "seed", "time_limit"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise UsageError(f"{_flag(name)} must be zero or more")
        if self.repeat < 1 or not (self.timeout is None or 0 < self.timeout < math.inf):
            raise UsageError("--repeat and --timeout must be more than zero")
        if self.jobs is not None and self.jobs < 1:
            raise UsageError("--jobs must be more than zero")
        if self.check is not None and self.target:
            raise UsageError("--check replaces the target, so it does not go with --target")
        for flag in ("observed", "fix", "state", "original", "metric", "outputs", "mask", "padding", "generate"):
            if self.check is not None and "{outputs}" not in self.check and getattr(self, flag):
                raise UsageError(f"--{flag} needs outputs; have the --check command write them into {{outputs}}")
        if self.generate is not None and not 1 <= self.generate <= MOST_TOKENS:
            raise UsageError(f"--generate takes a number of tokens from 1 to {MOST_TOKENS:,}")
        if self.generate and not (self.prompt or self.inputs):
            raise UsageError("--generate continues a text; give --prompt TEXT, or input_ids with --inputs")
        for flag in ("outputs", "mask", "padding", "class_axis", "threshold", "observed", "shapes"):
            if self.generate and getattr(self, flag):
                raise UsageError(f"--generate judges the next token, so it does not go with {_flag(flag)}")
        self._refuse_what_cannot_be_measured()
        if self.exporter not in (None, DYNAMO, TRACE):
            raise UsageError(f"--exporter is {DYNAMO} or {TRACE}")
        if self.opset is not None and self.opset < 1:
            raise UsageError("--opset must be more than zero")
        if self.match is not None and self.check is None:
            raise UsageError("--match looks at the output of a --check command; give one")
        if any(len(word.strip()) < 2 for word in self.forbid):
            raise UsageError("a word for --forbid needs at least two characters")

    def _refuse_what_cannot_be_measured(self) -> None:
        if self.slower is not None and self.memory is not None:
            raise UsageError("--slower and --memory are two questions; ask one at a time")
        for flag, ratio in (("--slower", self.slower), ("--memory", self.memory)):
            if ratio is not None and not 1 < ratio < math.inf:
                raise UsageError(f"{flag} takes a ratio above 1, such as 2 for twice as much or 1.3 for 30% more")
            clashing = [name for name in ("check", "generate", "observed") if ratio and getattr(self, name)]
            if clashing:
                raise UsageError(
                    f"{flag} measures single runs of an engine, so it does not go with {_flag(clashing[0])}"
                )
            if ratio and isinstance(self.original, TorchModel):
                raise UsageError(f"{flag} compares ONNX models, so it takes no PyTorch model")

    @property
    def ratio(self) -> float | None:
        """This is the ratio of --slower or of --memory, or None if the run is about the outputs."""
        return self.slower or self.memory

    @property
    def files_read(self) -> list[Path]:
        """These are the model's path, and whatever in the other arguments may be a path."""
        specs = [str(spec).strip() for spec in (*self.inputs, *self.observed) if isinstance(spec, str | os.PathLike)]
        texts = [text for spec in specs for text in (spec, spec.partition("=")[2], spec.rpartition("=")[2])]
        original = self.original.path if isinstance(self.original, TorchModel) else self.original
        models = [self.model, original] if original else [self.model]
        return [*models, *(Path(os.path.expanduser(text.strip())) for text in texts if text.strip())]

    @property
    def given_flags(self) -> frozenset[str]:
        """These are the flags that differ from their defaults, so that no advice asks for one of them."""
        defaults = Options(self.model, self.out)
        names = ("fix", "atol", "rtol", "metric", "reference", "time_limit", "original")
        given = (name for name in names if getattr(self, name) not in (getattr(defaults, name), []))
        return frozenset(map(_flag, given))

    @property
    def out_to_resume(self) -> Path:
        """This is the --out for a command that continues this one, and that must not replace its files."""
        return self.out.with_name(f"{self.out.stem}-resumed.onnx")

    def words_to_reduce(self, target: str) -> list[str]:
        """Return the words of the command that reduces this model with these options, without --out."""
        words = ["ortreduce", str(self.model), *([] if self.check else ["--target", target])]
        defaults = Options(self.model, self.out)
        for name in (
            *("reference", "check", "match", "original", "atol", "rtol", "timeout", "repeat", "seed", "generate"),
            *("slower", "memory", "jobs"),
        ):
            if getattr(self, name) != getattr(defaults, name):
                words += [_flag(name), str(getattr(self, name))]
        if isinstance(self.original, TorchModel) and self.original.python:
            words += ["--torch-python", self.original.python]
        metrics = [spec if isinstance(spec, str) else "FILE.py:FUNCTION" for spec in self.metric]
        repeated = {"shapes": self.shapes, "metric": metrics} | {name: getattr(self, name) for name in REPEATED}
        for name, values in repeated.items():
            for value in map(str, values):
                words += [f"{_flag(name)}={value}"] if value.startswith("-") else [_flag(name), value]
        words += [_flag(name) for name in ("allow_real_values", "allow_custom_ops") if getattr(self, name)]
        if self.inputs:
            specs = (str(spec) if isinstance(spec, str | os.PathLike) else "INPUTS.npz" for spec in self.inputs)
            words += ["--inputs", *specs]
        return words


def _flag(name: str) -> str:
    """Return the command line's flag for a field of the options."""
    return "--shape" if name == "shapes" else f"--{name.replace('_', '-')}"
