"""Word what was measured of time and memory: for the summary, for the private page, for an issue, and as JSON."""

import os
from html import escape
from typing import Any

from ..explain.costs import Costs, ReproCost
from ..explain.findings import Repro
from ..oracle.cost import Cost, Figures, Gauge
from ..oracle.failure import SLOW
from ..standalone.gauges import processor_name
from ..thresholds import LEAST_GROWTH, LEAST_MEMORY_GAP
from . import layout, wording
from .layout import Rows
from .wording import percent, times

NODES_NAMED = 6
ARENA_STEP = 1.3  # a peak that is this many times larger after the second run than after the first
LEAST_LOADING_GAP = 0.05  # seconds


def amount(gauge: Gauge, number: float) -> str:
    """Return seconds or bytes with their unit."""
    if gauge.kind != SLOW:
        return f"{number / 1e6:,.0f} MB"
    return f"{number:.3g} s" if number >= 1 else f"{number * 1000:.3g} ms"


def symptom(costs: Costs) -> str:
    """Return what the target does, as a phrase that follows its name."""
    gauge, whole = costs.gauge, costs.whole
    if gauge.is_growth:
        return f"keeps taking more memory ({amount(gauge, whole.target.growth)} in {whole.target.runs:,} runs)"
    if gauge.kind == SLOW:
        return f"takes {times(whole.ratio)} as long"
    return f"takes {times(whole.ratio)} as much {'GPU ' * costs.is_on_device}memory"


def both_sides(gauge: Gauge, cost: Cost) -> str:
    return f"{amount(gauge, cost.target.amount)} against {amount(gauge, cost.reference.amount)}"


def rows(costs: Costs, against: str = "reference") -> Rows:
    """Return the summary's rows: each side's figures, the noise, and what else the figures show."""
    gauge, whole = costs.gauge, costs.whole
    label = "Time" if gauge.kind == SLOW else "Memory"
    listed = [
        (label, f"target: {_describe(gauge, whole.target)}"),
        ("", f"{against}: {_describe(gauge, whole.reference)}"),
    ]
    if whole.noise is not None:
        listed.append(
            (
                "Noise",
                f"The {against}, measured against itself in a second process, varies by {percent(whole.noise - 1)}.",
            )
        )
    if costs.resident:
        listed.append(
            (
                "Feeding",
                f"With the inputs and outputs kept on the GPU, a run takes {both_sides(gauge, costs.resident)}.",
            )
        )
    if left := costs.left_on_cpu:
        copies = f"{left.copies} {'copy' if left.copies == 1 else 'copies'} between the CPU and the device"
        listed.append(("On the CPU", f"{wording.some(left.nodes, NODES_NAMED)}"))
        listed.append(
            ("", f"They cause {copies}, of about {amount(gauge, left.seconds_of_copies)}." if left.copies else "")
        )
    if costs.after_fix:
        listed.append(
            (
                "Now",
                f"The fixed model takes {both_sides(gauge, costs.after_fix)}, a ratio of {costs.after_fix.ratio:.2g}.",
            )
        )
    return [*listed, *(("Note", note) for note in _notes(costs))]


def _describe(gauge: Gauge, figures: Figures) -> str:
    load, first = amount(gauge, figures.load), amount(gauge, figures.first)
    if gauge.kind == SLOW:
        return f"a steady run takes {amount(gauge, figures.amount)}; the first run {first}; loading {load}"
    grows = f"{amount(gauge, figures.growth)} more" if figures.growth >= LEAST_GROWTH else "no growth"
    peaks = f"{load} after loading, {first} after the first run, {amount(gauge, figures.second)} after the second"
    return f"the peak is {peaks}; {grows} in {figures.runs:,} more runs"


def _notes(costs: Costs) -> list[str]:
    gauge, target, reference = costs.gauge, costs.whole.target, costs.whole.reference
    if gauge.kind == SLOW:
        stages = {"Loading": (target.load, reference.load), "The first run": (target.first, reference.first)}
        return [
            f"{stage} takes {times(ours / theirs)} as long, in one try. --slower judges only the steady runs."
            for stage, (ours, theirs) in stages.items()
            if not costs.fails and ours >= costs.asked * theirs > 0 and ours - theirs > LEAST_LOADING_GAP
        ]
    if gauge.is_growth:
        return ["The reference keeps growing too."] if reference.growth >= LEAST_GROWTH else []
    has_step = target.second > ARENA_STEP * target.first and target.second - target.first > LEAST_MEMORY_GAP
    return (
        ["The step in the second run is the arena's, which plans its memory then. It is no leak."] if has_step else []
    )


def section(costs: Costs, marked_ways: list[float]) -> list[str]:
    """Return the measurements on the private page, as pieces of HTML."""
    parts = ["<h2>What was measured</h2>", layout.html_table(row for row in rows(costs) if row[1])]
    if costs.times:
        lines = {
            "the target's time so far": [(one.way, one.node, one.target) for one in costs.times],
            "the reference's time so far": [(one.way, one.node, one.reference) for one in costs.times],
        }
        remark = "These times are the profiler's, which adds a little to each node."
        parts += ["<h2>Time along your model</h2>", layout.plot_times(lines, marked_ways), f"<p>{escape(remark)}</p>"]
    return parts


def as_json(costs: Costs | None) -> dict[str, Any] | None:
    if costs is None:
        return None
    gauge, whole, left = costs.gauge, costs.whole, costs.left_on_cpu

    def figures(one: Figures) -> dict[str, float]:
        if gauge.kind == SLOW:
            return {"steady": one.amount, "first": one.first, "load": one.load}
        peak = one.second if gauge.is_growth else one.amount
        return {
            "peak": peak,
            "load": one.load,
            "first": one.first,
            "second": one.second,
            "growth": one.growth,
            "runs": one.runs,
        }

    return {
        "kind": gauge.kind,
        "grows": gauge.is_growth,
        "ratio": whole.ratio,
        "noise": whole.noise,
        "reference": figures(whole.reference),
        "target": figures(whole.target),
        "ratio_without_feeding": costs.resident.ratio if costs.resident else None,
        "ratio_after_fix": costs.after_fix.ratio if costs.after_fix else None,
        "on_cpu": list(left.nodes) if left else [],
        "copies": left.copies if left else 0,
    }


def of_repro(repro: Repro, cost: ReproCost) -> list[str]:
    """Return the sentences of an issue that say what was measured, how, and on which machine."""
    unit = "ms" if cost.gauge.kind == SLOW else "MB"
    figures = f"{cost.target:.3g} {unit} against {cost.reference:.3g} {unit}"
    if cost.gauge.kind == SLOW:
        lines = [f"A steady run takes {figures}, which is {times(cost.target / cost.reference)} as long."]
        lines.append("Each is the fastest run after a warm-up, from processes that took turns.")
    elif cost.gauge.is_growth:
        lines = [
            f"After its first three runs, the session keeps growing, by {cost.target:.3g} MB within a second or so."
        ]
    else:
        lines = [f"Over loading and three runs, the session adds a peak of {figures}, each in a new process."]
    if cost.gauge.is_resident:
        lines.append("On the GPU, the inputs and outputs stay on the device, with I/O binding.")
    if cost.left_on_cpu:
        lines.append(f"The provider leaves {wording.list_settings(cost.left_on_cpu)} to the CPU.")
    cores = dict.fromkeys(setup.side.feeding.get("cores", "the default") for setup in repro.setups.values())
    gpu = f", and the GPU is {repro.machine.libraries['GPU']}" if "GPU" in repro.machine.libraries else ""
    lines.append(f"The processor is {processor_name()} with {os.cpu_count()} logical cores{gpu}.")
    return [*lines, f"The number of intra-op threads is {' against '.join(reversed(cores))}."]
