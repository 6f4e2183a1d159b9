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


def torch_model(original: Any, python: str) -> TorchModel | None:
    """Return the PyTorch model that --original names, or None if it is an ONNX model."""
    if not isinstance(original, str | os.PathLike):
        return None if hasattr(original, "SerializeToString") else TorchModel(None, module=original)
    named = FUNCTION_IN_A_FILE.fullmatch(str(original).strip())
    path = Path(os.path.expanduser(named[1] if named else str(original).strip()))
    if not named and path.suffix.lower() in (".py", ".pt", ".pth", ".safetensors"):
        raise UsageError(
            f"--original {path} gives no module; write FILE.py:FUNCTION, or save it with torch.export.save"
        )
    if not named and path.suffix.lower() != ".pt2":
        return None
    if not path.is_file():
        raise UsageError(f"{path} is not a file; --original takes MODEL.onnx, MODEL.pt2 or FILE.py:FUNCTION")
    return TorchModel(path, named[2] if named else "", python=os.path.expanduser(python))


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

    def __post_init__(self) -> None:
        for name in ("atol", "rtol", "seed", "time_limit"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise UsageError(f"--{name.replace('_', '-')} must be zero or more")
        if self.repeat < 1 or not (self.timeout is None or 0 < self.timeout < math.inf):
            raise UsageError("--repeat and --timeout must be more than zero")
        if self.check is not None and self.target:
            raise UsageError("--check replaces the target, so it does not go with --target")
        for flag in ("observed", "fix", "state", "original", "metric", "outputs", "mask"):
            if self.check is not None and "{outputs}" not in self.check and getattr(self, flag):
                raise UsageError(f"--{flag} needs outputs; have the --check command write them into {{outputs}}")
        if self.match is not None and self.check is None:
            raise UsageError("--match looks at the output of a --check command; give one")
        if any(len(word.strip()) < 2 for word in self.forbid):
            raise UsageError("a word for --forbid needs at least two characters")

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
        return frozenset(f"--{name.replace('_', '-')}" for name in given)

    @property
    def out_to_resume(self) -> Path:
        """This is the --out for a command that continues this one, and that must not replace its files."""
        return self.out.with_name(f"{self.out.stem}-resumed.onnx")

    def words_to_reduce(self, target: str) -> list[str]:
        """Return the words of the command that reduces this model with these options, without --out."""
        words = ["ortreduce", str(self.model), *([] if self.check else ["--target", target])]
        defaults = Options(self.model, self.out)
        for flag in ("reference", "check", "match", "original", "atol", "rtol", "timeout", "repeat", "seed"):
            if getattr(self, flag) != getattr(defaults, flag):
                words += [f"--{flag}", str(getattr(self, flag))]
        if isinstance(self.original, TorchModel) and self.original.python:
            words += ["--torch-python", self.original.python]
        metrics = [spec if isinstance(spec, str) else "FILE.py:FUNCTION" for spec in self.metric]
        repeated = {"--shape": self.shapes, "--state": self.state, "--forbid": self.forbid, "--metric": metrics}
        for flag, values in {**repeated, "--outputs": self.outputs, "--mask": self.mask}.items():
            for value in values:
                words += [flag, value]
        for flag in ("allow_real_values", "allow_custom_ops"):
            if getattr(self, flag):
                words.append(f"--{flag.replace('_', '-')}")
        if self.inputs:
            specs = (str(spec) if isinstance(spec, str | os.PathLike) else "INPUTS.npz" for spec in self.inputs)
            words += ["--inputs", *specs]
        return words
