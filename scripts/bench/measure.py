"""Save a model into a folder, time the floor, ortreduce and Polygraphy on it, and print the figures.

The floor is the time that it takes to run the model once on each side, each in a new process.
"""

import contextlib
import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import psutil

from corpus import bugs
from corpus.bugs import Bug

from . import run_side

QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
RUN_SIDE = [sys.executable, run_side.__file__]
POLYGRAPHY_SECONDS = 600
PLANTED = bugs.load("transposed_times_vector")  # the bug that most parts hide in their models


@dataclass(frozen=True)
class Reduction:
    """A Reduction holds what one tool's reduction cost, and how many nodes it left."""

    seconds: float
    nodes: int | None  # None if it did not finish
    sessions: int = 0
    private_bytes: int = 0


class Ran(NamedTuple):
    """A Ran holds the time, the findings and the peak memory of one ortreduce command."""

    seconds: float
    found: dict[str, Any]  # the JSON
    private_bytes: int


def row(name: str, value: str, goal: str = "") -> None:
    """Print one figure beside its goal."""
    print(f"{name:60}{value:46}{goal and 'goal: ' + goal}", flush=True)


def save(folder: Path, model: onnx.ModelProto, feed: dict[str, np.ndarray], external: bool = False) -> None:
    """Write model.onnx and inputs.npz. With `external`, the weights go into weights.bin."""
    (folder / "weights.bin").unlink(missing_ok=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=external, location="weights.bin")
    np.savez(folder / "inputs.npz", **feed)


def seconds_of(*commands: list[str], tries: int = 2, folder: Path | None = None) -> float:
    """Return the time that the commands take together. It is the best of some tries, as the first fills the cache."""
    times = []
    for _ in range(tries):
        started = time.perf_counter()
        for command in commands:
            subprocess.run(command, cwd=folder, **QUIET)
        times.append(time.perf_counter() - started)
    return min(times)


def floor(folder: Path, reference: str, target: str) -> float:
    """Return the time that it takes to run the model once on each side."""
    runs = ([*RUN_SIDE, "once", "model.onnx", "inputs.npz", side] for side in (reference, target))
    return seconds_of(*runs, folder=folder)


def run(folder: Path, flags: list[str], watch_memory: bool = False) -> Ran:
    """Run ortreduce on model.onnx with these flags."""
    command = [sys.executable, "-m", "reducer", "model.onnx", *flags, "--json"]
    started, peak = time.perf_counter(), 0
    with (folder / "findings.json").open("wb") as findings:
        process = psutil.Popen(command, cwd=folder, stdout=findings, stderr=subprocess.DEVNULL)
        while watch_memory and process.poll() is None:
            with contextlib.suppress(psutil.Error):
                usage = [member.memory_info() for member in (process, *process.children(recursive=True))]
                peak = max(peak, sum(getattr(one, "private", one.rss - getattr(one, "shared", 0)) for one in usage))
            time.sleep(0.05)
        process.wait()
    return Ran(time.perf_counter() - started, json.loads((folder / "findings.json").read_bytes()), peak)


def ortreduce(folder: Path, bug: Bug, watch_memory: bool = False, fix: bool = False) -> Reduction:
    """Reduce the model with ortreduce. Exit if it misses the bug's known minimum, or a fix that was asked for."""
    flags = ["--inputs", "inputs.npz", "--target", bug.target, *(["--fix", "fixed.onnx"] if fix else [])]
    seconds, found, peak = run(folder, flags, watch_memory)
    if found["exit_code"] or found["nodes_after"] != len(bug.repro):
        sys.exit(f"{bug.name} did not reduce to its minimum:\n{found['summary']}")
    if fix and not found["fix"]:
        sys.exit(f"{bug.name} was not cured:\n{found['summary']}")
    return Reduction(seconds, found["nodes_after"], found["target_sessions"], peak)


def polygraphy(folder: Path, bug: Bug) -> Reduction:
    """Reduce the model with Polygraphy at its best.

    It gets fixed shapes, true values at every cut and a check that knows the failure, and runs bisect and then linear.
    Recording those values is not counted in its time.
    """
    model, feed = onnx.load(folder / "model.onnx"), dict(np.load(folder / "inputs.npz"))
    names = [name for node in model.graph.node for name in node.output if name]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = feed | dict(zip(names, run_side.run(model.SerializeToString(), folder / "inputs.npz", bug.reference)))
    np.savez(folder / "values.npz", **values)
    (folder / "loader.py").write_text("import numpy\n\ndef load_data():\n    yield dict(numpy.load('feed.npz'))\n")
    tool = [sys.executable, "-c", "import sys, polygraphy.tools as t; sys.exit(t.main())", "debug", "reduce"]
    check = [
        "--check",
        *RUN_SIDE,
        "check",
        "polygraphy_debug.onnx",
        "values.npz",
        bug.reference,
        bug.target,
        bug.failure,
    ]
    seconds, source = 0.0, "model.onnx"
    for mode in ("bisect", "linear"):
        (folder / f"{mode}.onnx").unlink(missing_ok=True)
        fed = {value.name: values[value.name] for value in onnx.load(folder / source).graph.input}
        np.savez(folder / "feed.npz", **fed)
        shapes = [f"{name}:[{','.join(map(str, array.shape))}]" for name, array in fed.items()]
        options = [
            "--mode",
            mode,
            "-o",
            f"{mode}.onnx",
            "--data-loader-script",
            "loader.py",
            "--model-input-shapes",
            *shapes,
        ]
        started = time.perf_counter()
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run([*tool, source, *options, *check], cwd=folder, timeout=POLYGRAPHY_SECONDS, **QUIET)
        seconds, source = seconds + time.perf_counter() - started, f"{mode}.onnx"
        if not (folder / source).exists():
            return Reduction(seconds, None)
    return Reduction(seconds, len(onnx.load(folder / source).graph.node))
