"""Each part of the benchmark builds its models, measures, and prints its figures beside the goal."""

import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from corpus import bugs, network

from . import measure
from .measure import PLANTED, row, save


def spread(values: list[float], worst: Callable[[list[float]], float] = max) -> str:
    """Describe the median, the worst and the geometric mean of some figures."""
    mean = statistics.geometric_mean(values)
    return f"median {statistics.median(values):.1f}, worst {worst(values):.1f}, geometric mean {mean:.1f}"


def corpus(folder: Path, provider: str, with_polygraphy: bool) -> None:
    """Measure each bug of the installed release, in a network of some 600 nodes and 70 MB, on 64 rows."""
    multiples, multiples_with_fix, speedups, sessions = [], [], [], []
    for bug in map(bugs.load, bugs.names()):
        if bug.provider != provider or "ort=" in bugs.target_with_bug(bug):
            continue
        save(folder, *network.hide([bug.model], blocks=120, width=384, rows=64))
        floor, ours = measure.floor(folder, bug.reference, bug.target), measure.ortreduce(folder, bug)
        multiples.append(ours.seconds / floor)
        multiples_with_fix.append(measure.ortreduce(folder, bug, fix=True).seconds / floor)
        sessions.append(ours.sessions)
        line = f"floor {floor:.2f} s; ortreduce {ours.seconds:.1f} s, {ours.nodes} nodes"
        if with_polygraphy:
            theirs = measure.polygraphy(folder, bug)
            line += f"; Polygraphy {theirs.seconds:.0f} s, {f'{theirs.nodes} nodes' if theirs.nodes else 'no result'}"
            if theirs.nodes:
                speedups.append(theirs.seconds / ours.seconds)
        row(f"  {bug.name}", line)
    on_cpu = provider == "cpu"
    row("times the floor", spread(multiples), f"a mean of at most {2.3 if on_cpu else 1.9}")
    row("  with --fix", spread(multiples_with_fix), f"a mean of at most {3.2 if on_cpu else 2.6}")
    if speedups:
        row("times faster than Polygraphy", spread(speedups, worst=min), f"at least {10 if on_cpu else 6}")
    row("target sessions before the explanation", spread(sessions), "median 16, worst 40")


def large(folder: Path) -> None:
    """Measure the time and memory for a model with gigabytes of weights."""
    save(folder, *network.hide([PLANTED.model], blocks=40, width=4096), external=True)
    size = (folder / "weights.bin").stat().st_size
    floor = measure.floor(folder, PLANTED.reference, PLANTED.target)
    ours = measure.ortreduce(folder, PLANTED, watch_memory=True)
    row(
        f"a {size / 1e9:.1f} GB model: times the floor",
        f"{ours.seconds / floor:.1f} ({ours.seconds:.1f} s)",
        "at most 4",
    )
    row("  private memory, as a share of the model", f"{ours.private_bytes / size:.2f}", "at most 1.5")
    fixed = measure.ortreduce(folder, PLANTED, fix=True)
    row("  with --fix: times the floor", f"{fixed.seconds / floor:.1f} ({fixed.seconds:.1f} s)", "at most 4")


def slow(folder: Path) -> None:
    """Measure the reduction of a real slowdown in a network of some 600 nodes."""
    bug = bugs.load("slow/average_pool_with_ceil_mode")
    # With a larger window the pooling takes most of the network's time, as it has to for the whole to be slow.
    pooling = next(node for node in bug.model.graph.node if node.op_type == "AveragePool")
    next(one for one in pooling.attribute if one.name == "kernel_shape").ints[:] = [16, 16]
    save(folder, *network.hide([bug.model], blocks=120, width=8))
    flags = ["--inputs", "inputs.npz", "--reference", bug.reference, "--target", bug.target, "--slower", "2"]
    timing = [sys.executable, "-m", "reducer", "compare", "model.onnx", *flags]
    subprocess.run(timing, cwd=folder, **measure.QUIET)  # it installs the other release
    once = measure.seconds_of(timing, folder=folder)
    seconds, found, _ = measure.run(folder, flags)
    if found["verdict"] != "slow" or found["nodes_after"] != len(bug.repro):
        sys.exit(f"{bug.name} did not reduce to its minimum:\n{found['summary']}")
    row(f"a slowdown in {found['nodes_before']} nodes", f"{seconds:.1f} s", "at most 30 s")
    row("  times the cost of `compare --slower`", f"{seconds / once:.1f}", "at most 10")


def deep(folder: Path) -> None:
    """Measure how the time grows from 2,000 nodes to 20,000."""
    seconds = []
    for blocks in (400, 4000):
        save(folder, *network.hide([PLANTED.model], blocks=blocks, width=16))
        seconds.append(measure.ortreduce(folder, PLANTED).seconds)
    ratio = f"{seconds[1] / seconds[0]:.1f} ({seconds[1]:.1f} s against {seconds[0]:.1f} s)"
    row("20,000 nodes against 2,000", ratio, "at most 10")


def activations(folder: Path) -> None:
    """Measure the time and memory for a model with very large intermediate values."""
    rows, width, blocks = 1 << 20, 32, 60
    save(folder, *network.hide([PLANTED.model], blocks=blocks, width=width, rows=rows))
    floor = measure.floor(folder, PLANTED.reference, PLANTED.target)
    ours = measure.ortreduce(folder, PLANTED, watch_memory=True)
    value = f"{ours.seconds / floor:.1f}x floor ({ours.seconds:.0f} s), {ours.private_bytes / 1e9:.1f} GB private"
    row(f"{5 * blocks * rows * width * 4 / 1e9:.0f} GB of intermediate values", value)


def decoder(folder: Path) -> None:
    """Measure a real language model into which a bug is spliced."""
    from . import smollm  # this part needs a download

    save(folder, *smollm.with_part(PLANTED.model))
    floor, ours = measure.floor(folder, PLANTED.reference, PLANTED.target), measure.ortreduce(folder, PLANTED)
    row("SmolLM2-135M with its cache: times the floor", f"{ours.seconds / floor:.1f} ({ours.seconds:.1f} s)")


def generation(folder: Path) -> None:
    """Measure `compare --generate` on a real language model, against a plain greedy loop on each side."""
    from . import smollm

    save(folder, smollm.build(smollm.read_weights(), None), {"input_ids": np.array([smollm.prompt_tokens()])})
    loops = (
        [*measure.RUN_SIDE, "decode", "model.onnx", "inputs.npz", f"cpu,opt={level}", "32"] for level in ("none", "all")
    )
    floor = measure.seconds_of(*loops, folder=folder)
    flags = ["--inputs", "inputs.npz", "--target", "cpu", "--generate", "32"]
    command = [sys.executable, "-m", "reducer", "compare", "model.onnx", *flags]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)  # a run that fails would be quick
    seconds = measure.seconds_of(command, folder=folder)
    row("32 tokens of SmolLM2-135M: times the floor", f"{seconds / floor:.2f} ({seconds:.1f} s)", "at most 1.5")


def conversion(folder: Path) -> None:
    """Measure the diagnosis and the fix of a statically quantized MiniLM."""
    from . import minilm  # this part needs a download too

    minilm.write(folder)
    floor = measure.seconds_of(
        *(
            [*measure.RUN_SIDE, "once", model, "samples/0.npz", side]
            for model, side in (("original.onnx", "cpu,opt=none"), ("model.onnx", "cpu,opt=all"))
        ),
        folder=folder,
    )
    flags = ["--original", "original.onnx", "--inputs", "samples", "--target", "cpu", "--fix", "fixed.onnx"]
    seconds, found, _ = measure.run(folder, flags)
    if not found["fix"]:
        sys.exit(f"MiniLM was not cured:\n{found['summary']}")
    products = {node.name for node in onnx.load(folder / "original.onnx").graph.node if node.op_type == "MatMul"}
    quantized = products - set(found["conversion"]["original_nodes"])
    row("statically quantized MiniLM: times the floor", f"{seconds / floor:.0f} ({seconds:.0f} s)", "at most 15")
    row("  sessions", str(found["target_sessions"]), "at most 60")
    row("  error before and after", f"{found['conversion']['share']:.2g} and {found['fix']['share']:.2g}")
    row("  MatMuls that stay quantized", f"{len(quantized)} of {len(products)}")
    weights = [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(folder / "fixed.onnx").graph.initializer]
    share = sum(array.size for array in weights if array.itemsize == 1) / sum(array.size for array in weights)
    sizes = f"{found['fix']['bytes'] / 1e6:.0f} MB, from {found['fix']['bytes_before'] / 1e6:.0f}"
    row("  weights that stay in 8 bits", f"{share:.0%}; {sizes}")


def tasks(folder: Path) -> None:
    from . import tasks  # it needs PyTorch, and downloads

    tasks.measure_all(folder)


def export(folder: Path) -> None:
    from . import export  # it needs PyTorch

    export.measure_all(folder)


def browser(folder: Path) -> None:
    from . import browser  # it needs a browser, and npm

    browser.measure_all(folder)


def start_up(_: Path) -> None:
    row(
        "ortreduce --help",
        f"{measure.seconds_of([sys.executable, '-m', 'reducer', '--help'], tries=5):.2f} s",
        "under 0.3 s",
    )
