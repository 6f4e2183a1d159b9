"""Say how many more workers fit on this machine, by its cores and by its free memory."""

import os
import sys

from . import machine
from .sides import Side

CORES_FOR_A_WORKER = 2
MOST_WORKERS = 8
MOST_ON_A_GPU = 4  # more of them only slow each other
SAFETY = 2  # a worker is given this many times the memory that one is known to need
BYTES_ON_A_GPU = 1 << 30  # for a context, and the handles of cuBLAS and cuDNN


def by_cores(side: Side) -> int:
    """Return how many workers of this side may be busy at once."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min(cores // CORES_FOR_A_WORKER, MOST_ON_A_GPU if side.facts.on_nvidia else MOST_WORKERS))


def by_memory(side: Side, bytes_each: int) -> int:
    """Return how many more workers of this size fit into the free memory, and into that of their GPU."""
    import psutil  # late, since the workers' start must not wait for it

    fitting = int(psutil.virtual_memory().available // (SAFETY * max(bytes_each, 1)))
    if side.facts.on_nvidia:
        return min(fitting, machine.free_on_nvidia_gpu() // (SAFETY * max(bytes_each, BYTES_ON_A_GPU)))
    return fitting
