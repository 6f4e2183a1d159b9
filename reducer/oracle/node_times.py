"""Read ONNX Runtime's profile, and give each of its kernels' times to a node of the case.

The profiler adds more than a fast node takes, and a fused kernel keeps few names. So this only ranks nodes.
"""

import json
import re
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..model import graph
from ..model.case import Case
from ..runtime.providers import CPU
from ..standalone.settings import short_name
from .cost import CannotMeasure, Gauge, Subject

KERNEL = "_kernel_time"
COPIES = ("MemcpyFromHost", "MemcpyToHost")
REACH = 64  # nodes; a kernel without a name is looked for so far behind the last one that had a name


class Kernel(NamedTuple):
    name: str
    operator: str
    provider: str
    seconds: float


@dataclass
class NodeTimes:
    """This holds one side's profile, by the indices of the case's nodes."""

    seconds: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    on_cpu: list[int] = field(default_factory=list)
    copies: list[float] = field(default_factory=list)  # the seconds of each copy between the CPU and the device


def profile(gauge: Gauge, role: str, subject: Subject) -> NodeTimes | None:
    """Return the time of each node on one side, or None if its engine does not tell."""
    runner = subject.runner
    if not runner.side.engine.optimizes:
        return None
    try:
        path = gauge.profile(role, subject, runner.pool.folder / uuid.uuid4().hex)
    except CannotMeasure:
        return None
    return assign(read_kernels(path), subject.case)


def read_kernels(path: Path) -> list[Kernel]:
    """Return the kernels of a profile in the order of a run, each with its least time in any run."""
    runs: list[dict[str, Kernel]] = [{}]
    for event in json.loads(path.read_text("utf-8", errors="replace"), strict=False):
        if event["name"] == "model_run":
            runs.append({})
        elif event.get("cat") == "Node" and event["name"].endswith(KERNEL):
            name, about = event["name"].removesuffix(KERNEL), event["args"]
            so_far = runs[-1][name].seconds if name in runs[-1] else 0
            runs[-1][name] = Kernel(name, about["op_name"], short_name(about["provider"]), so_far + event["dur"] / 1e6)
    least: dict[str, Kernel] = {}
    for kernel in (kernel for run in runs for kernel in run.values()):
        least[kernel.name] = min(kernel, least.get(kernel.name, kernel), key=lambda one: one.seconds)
    return list(least.values())


def assign(kernels: Sequence[Kernel], case: Case) -> NodeTimes:
    """Give each kernel to the node whose name or result it bears, or else to a likely node near its neighbours."""
    places = {node.name: index for index, node in enumerate(case.nodes)} | case.producers
    inner = {node.name for node in graph.all_nodes(case.model)} - places.keys()  # their time is in their holder's
    kernels = [kernel for kernel in kernels if kernel.name not in inner]
    named = [next(_named_nodes(kernel.name, places), None) for kernel in kernels]
    times, taken, last = NodeTimes(), set(named), None
    for kernel, index in zip(kernels, named):
        index = _likely_node(kernel, case, last, taken) if index is None else index
        times.seconds[index] += kernel.seconds
        if kernel.operator in COPIES:
            times.copies.append(kernel.seconds)
            continue
        if kernel.provider == CPU:
            times.on_cpu.append(index)
        last = index
        taken.add(index)
    return times


def _named_nodes(name: str, places: dict[str, int]) -> Iterator[int]:
    """Yield the nodes that a kernel's name points at. A fusion adds words around a node's or a result's name."""
    bare = name.removeprefix("fused ")
    starts = (bare[: joint.start()] for joint in reversed(list(re.finditer(r"[_/]", bare))))
    for word in (bare, *starts, *re.findall(r"(?<![A-Za-z0-9])[nv]\d+", name)):
        if word in places:
            yield places[word]


def _likely_node(kernel: Kernel, case: Case, last: int | None, taken: set[int | None]) -> int:
    """Return the nearest free node whose operator is a part of the kernel's, or else the node of the last kernel."""
    free = [index for index, node in enumerate(case.nodes) if index not in taken and node.op_type in kernel.operator]
    nearest = min(free, key=lambda index: abs(index - (last or 0) - 1), default=None)
    if nearest is not None and (last is None or abs(nearest - last) <= REACH):
        return nearest
    return last or 0
