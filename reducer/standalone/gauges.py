"""Measure the time and the memory of a session's runs, inside the process that holds the session."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import platform
import re
import sys
import time
from pathlib import Path
from typing import Any, Callable, Sequence

from .engines.onnx_runtime import ON_NVIDIA, Binding, import_runtime
from .engines.session import Feed

Call = Callable[[], Any]
RUNS_FOR_PEAK = 3  # an arena takes its second step in the second run
LEAST_RUNS_FOR_GROWTH, MOST_RUNS_FOR_GROWTH = 12, 2000


def calls_of(session: Any, feeds: Sequence[Feed], is_resident: bool) -> list[Call]:
    """One call for each feed. With `is_resident`, inputs and outputs stay on the GPU, so that no copy is timed."""
    if not is_resident or getattr(session, "provider", "") not in ON_NVIDIA:
        return [functools.partial(session.caller(), feed) for feed in feeds]
    device = int(session.side["options"].get("device_id", 0))
    bindings = [Binding(import_runtime(), session.session, "cuda", device) for _ in feeds]

    def run_in_place(bound: Binding) -> None:
        bound.session.run_with_iobinding(bound.binding)
        bound.binding.synchronize_outputs()

    for bound, feed in zip(bindings, feeds):
        bound.run(feed)
    return [functools.partial(run_in_place, bound) for bound in bindings]


def best_seconds(calls: Sequence[Call], seconds: float) -> float:
    """Keep calling for so long, and give the least time of a run. Whatever disturbs a run can only make it longer."""
    least, end = [float("inf")] * len(calls), time.perf_counter() + seconds
    while True:
        for position, call in enumerate(calls):
            started = time.perf_counter()
            call()
            least[position] = min(least[position], time.perf_counter() - started)
        if time.perf_counter() > end:
            return sum(least) / len(least)


def wait_until_quiet() -> None:
    """An engine's threads go on spinning after a run, and would take the cores from the other side."""
    for _ in range(500):
        before = time.process_time()
        time.sleep(0.016 if sys.platform == "win32" else 0.002)  # Windows counts processor time in such steps
        if time.process_time() - before < 0.0005:
            return


def host_memory() -> tuple[int, int]:
    """The bytes that this process holds now, and the most that it has held."""
    if sys.platform == "linux":
        status = Path("/proc/self/status").read_text()
        now, peak = (1024 * int(re.findall(rf"{key}:\s+(\d+)", status)[0]) for key in ("VmRSS", "VmHWM"))
        return now, peak
    if sys.platform == "win32":
        counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS
        ctypes.WinDLL("kernel32").K32GetProcessMemoryInfo(ctypes.c_void_p(-1), counters, ctypes.sizeof(counters))
        return counters[2], counters[1]
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak, peak


def device_memory(device: int) -> tuple[int, int]:
    """The bytes in use on an NVIDIA GPU, twice: an arena keeps what it has taken, so that is the peak too."""
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    driver.cuInit(0)
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    driver.cuCtxSetCurrent(context)
    if driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)):
        raise RuntimeError("the driver does not tell the GPU's memory")
    return total.value - free.value, total.value - free.value


class MemoryGauge:
    """It tells how much memory a session adds to a process, or to its GPU, from the moment at which it is made."""

    def __init__(self, device: int | None) -> None:
        self.read = host_memory if device is None else functools.partial(device_memory, device)
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Linux then forgets the peak so far
        self.before = self.read()[0]

    def over_runs(self, calls: Sequence[Call], seconds_for_growth: float) -> list[int]:
        """The peak after loading and after each first run. Then what later runs have kept adding, and their number."""
        peaks = [self.read()[1] - self.before]
        for _ in range(RUNS_FOR_PEAK):
            for call in calls:
                call()
            peaks.append(self.read()[1] - self.before)
        held, end = [self.read()[0]], time.perf_counter() + seconds_for_growth
        while seconds_for_growth and len(held) <= MOST_RUNS_FOR_GROWTH:
            calls[len(held) % len(calls)]()
            held.append(self.read()[0])
            if len(held) > LEAST_RUNS_FOR_GROWTH and time.perf_counter() > end:
                break
        # A leak grows in each third of the runs. A step of an arena, or a cache that fills, does not.
        marks = [held[(len(held) - 1) * third // 3] for third in range(4)]
        growth = 3 * min(later - earlier for earlier, later in zip(marks, marks[1:]))
        return [*peaks, max(growth, 0), len(held) - 1]


def processor_name() -> str:
    with contextlib.suppress(OSError, IndexError):
        return str(re.findall(r"model name\s*:\s*(.*)", Path("/proc/cpuinfo").read_text())[0])
    return platform.processor() or platform.machine()
