"""Define the public Python functions. They start the workers first, so that those get ready while onnx is imported."""

import contextlib
import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from .control import Control
from .errors import UsageError
from .folders import claimed
from .options import DYNAMO, REPEATED, InputSpec, MetricSpec, Options, TorchModel, model_to_export, torch_model
from .result import Result, Verdict
from .runtime import defaults, pytorch, side_settings
from .runtime.owner import without_core_files
from .runtime.pool import Pool

if TYPE_CHECKING:
    from onnx import ModelProto

Model: TypeAlias = "str | os.PathLike[str] | ModelProto"
Module: TypeAlias = Any  # a PyTorch module; PyTorch need not be installed
Inputs: TypeAlias = "InputSpec | Sequence[InputSpec]"


def reduce(
    model: "Model | Module",
    *,
    out: str | os.PathLike[str] = "repro.onnx",
    inputs: Inputs = (),
    shapes: Sequence[str] = (),
    observed: Inputs = (),
    reference: str | None = None,
    target: str | None = None,
    check: str | None = None,
    match: str | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    slower: float | None = None,
    memory: float | None = None,
    repeat: int = 1,
    jobs: int | None = None,
    timeout: float | None = None,
    time_limit: float | None = None,
    seed: int = 0,
    forbid: Sequence[str] = (),
    allow_real_values: bool = False,
    allow_custom_ops: bool = False,
    fix: str | os.PathLike[str] | None = None,
    original: "Model | Module | None" = None,
    torch_python: str | None = None,
    state: Sequence[str] = (),
    metric: "MetricSpec | Sequence[MetricSpec]" = (),
    outputs: Sequence[str] = (),
    mask: Sequence[str] = (),
    padding: Sequence[str] = (),
    class_axis: int | Sequence[str | int] = (),
    threshold: float | Sequence[str | float] = (),
    generate: int | None = None,
    prompt: Sequence[str] = (),
    exporter: str | None = None,
    opset: int | None = None,
    verbose: bool = False,
) -> Result:
    """Reduce a failing model to a repro that is safe to post. The arguments are the command line's options.

    `inputs` also takes a dict of arrays, an array for a model with one input, or a list of those. Raises UsageError
    where the command would exit 2.
    """
    with _command(**locals()) as (options, pool, control), claimed(options.out):
        plan = _start_workers(options, pool, control)
        from .commands import reduce as flow

        result = flow.command(options, plan, pool, control)
        return replace(result, exit_code=Verdict.INTERRUPTED.exit_code) if control.interrupted else result


def compare(
    model: Model,
    *,
    inputs: "Inputs | None" = None,
    shapes: Sequence[str] = (),
    reference: str | None = None,
    target: str | None = None,
    check: str | None = None,
    original: "Model | Module | None" = None,
    torch_python: str | None = None,
    state: Sequence[str] = (),
    metric: "MetricSpec | Sequence[MetricSpec]" = (),
    outputs: Sequence[str] = (),
    mask: Sequence[str] = (),
    padding: Sequence[str] = (),
    class_axis: int | Sequence[str | int] = (),
    threshold: float | Sequence[str | float] = (),
    generate: int | None = None,
    prompt: Sequence[str] = (),
    atol: float | None = None,
    rtol: float | None = None,
    slower: float | None = None,
    memory: float | None = None,
    timeout: float | None = None,
    seed: int = 0,
    verbose: bool = False,
) -> Result:
    """Run every sample on both sides. The exit code is 0 if all are within the tolerance, and 1 if not."""
    with _command(**locals(), out="") as (options, pool, control):
        if inputs is not None and not options.inputs:
            raise UsageError("the list of samples is empty; give at least one, or leave it out to have one generated")
        plan = _start_workers(options, pool, control)
        from .commands import compare as flow

        return flow.command(options, plan, pool, control)


def anonymize(
    model: Model,
    *,
    out: str | os.PathLike[str],
    inputs: Inputs = (),
    shapes: Sequence[str] = (),
    reference: str | None = None,
    target: str | None = None,
    seed: int = 0,
    forbid: Sequence[str] = (),
    allow_real_values: bool = False,
    allow_custom_ops: bool = False,
    verbose: bool = False,
) -> Result:
    """Replace every learned value and name in a whole model. Its architecture remains visible."""
    with _command(**locals()) as (options, pool, control), claimed(options.out):
        from .commands import anonymize as flow

        return flow.command(options, defaults.plan_without_search(options), pool, control)


def bisect(
    model: Model,
    *,
    inputs: Inputs = (),
    reference: str | None = None,
    target: str | None = None,
    slower: float | None = None,
    memory: float | None = None,
    timeout: float | None = None,
    verbose: bool = False,
) -> Result:
    """Find the release of ONNX Runtime that brought a repro's failure, and the one that fixed it. It downloads them."""
    with _command(**locals(), out="") as (options, pool, control):
        from .commands import bisect as flow

        return flow.command(options, pool, control)


def _start_workers(options: Options, pool: Pool, control: Control) -> defaults.Plan:
    plan = defaults.plan(options)
    if isinstance(options.original, TorchModel):
        pytorch.start(options.original, pool)
    if any(side.release for side in plan.sides):
        control.show("install")
    if plan.reference:
        pool.process("reference", side_settings.for_any_model(plan.reference))
    if plan.targets[0].engine.builds_for_feeds or (options.exporter and plan.targets[0].engine.has_sessions):
        pool.process("target", plan.targets[0])
    elif plan.targets[0].engine.has_sessions:
        pool.load_early("target", plan.targets[0], options.model)
    return plan


@contextlib.contextmanager
def _command(model: Model, out: str | os.PathLike[str], **given: Any) -> Iterator[tuple[Options, Pool, Control]]:
    """Yield the options, the pool of workers and the control of one command.

    A lack of memory or disk space, or an error about a file, becomes a UsageError.
    """
    for name in given.keys() & {"inputs", "observed", "shapes", "metric", *REPEATED}:
        given[name] = _as_list(given[name])
    if given.get("fix") is not None:
        given["fix"] = Path(given["fix"])
    control = Control(given.get("time_limit"), given.pop("verbose"))
    try:
        with without_core_files(), Pool(given.get("timeout") is not None) as pool, control.watching(pool.meter):
            path = _settle_models(model, given, pool.folder)
            yield Options(path, Path(out), **given), pool, control
    except MemoryError:
        raise UsageError("this machine ran out of memory; free some, or use smaller inputs") from None
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if not full and error.filename is None:
            raise
        cause = "the disk is full; free some space, or point TMPDIR at a larger one" if full else error.strerror
        raise UsageError(f"{error.filename or 'cannot write'}: {cause}") from None


def _settle_models(model: Any, given: dict[str, Any], folder: Path) -> Path:
    """Return the path of the ONNX model, and put its original into `given`. A module that we export is both."""
    python, original = given.pop("torch_python", None) or "", given.get("original")
    if "exporter" in given and (to_export := model_to_export(model, python)):
        if original is not None:
            raise UsageError(f"{to_export} is exported and is its own original, so leave out --original")
        given |= {"original": to_export, "exporter": (given["exporter"] or DYNAMO).strip().lower()}
        path = folder / "export.onnx"
    elif given.get("exporter") or given.get("opset"):
        raise UsageError("--exporter and --opset are for a MODEL that is FILE.py:FUNCTION, which we export")
    else:
        if original is not None:
            given["original"] = torch_model(original, python) or _as_file(original, folder / "original.onnx")
        path = _as_file(model, folder / "given.onnx")
    if python and not getattr(given.get("original"), "python", ""):
        raise UsageError("--torch-python runs a model that is MODEL.pt2 or FILE.py:FUNCTION; give one")
    return path


def _as_list(given: Any) -> list[Any]:
    if given is None:
        return []
    is_single = (
        isinstance(given, str | int | float | os.PathLike | Mapping) or hasattr(given, "__array__") or callable(given)
    )
    return [given] if is_single else list(given)


def _as_file(model: Model, place: Path) -> Path:
    """Return the model's path. A model that is not a file yet is first written to `place`."""
    if isinstance(model, str | os.PathLike):
        if not os.path.isfile(model):
            raise UsageError(f"{model} is not a file; pass the path of an .onnx model")
        return Path(model)
    from .model import graph, save, tensors

    if any(map(tensors.is_external, graph.stored_tensors(model))):
        raise UsageError("this ModelProto was loaded without its external data; pass the file's path")
    save.write_model(model, place.parent, place)
    return place
