"""Word the findings about a conversion or an export for the summary, for the private page, and as JSON."""

import math
from collections.abc import Sequence
from html import escape
from typing import Any

from ..explain.conversions import Conversion, Reason, Region, WrongModule
from . import fix, layout, measures, wording
from .layout import labelled

REGIONS_NAMED = 8
NODES_NAMED = 4
# Each of these follows one module, or a line that counts several.
REASONS = {
    Reason.TRAINING: "Exported in training mode. Call .eval() before you export.",
    Reason.RANDOM: "Random numbers are drawn here, so no two runs agree. Feed the noise as an input.",
    Reason.BRANCH: "Tracing froze a branch: its nodes are of a submodule that this input skips. Use torch.cond.",
    Reason.SIZE: (
        "The export froze a size: a new one with this input as the example is right. Keep Python numbers, such as "
        "len(x), out of shapes, or use the dynamo exporter."
    ),
    Reason.FROZEN: (
        "Tracing froze a branch, a size or a value: a new export with this input as the example is right. "
        "Keep decisions in tensors, as with torch.cond or torch.where."
    ),
    Reason.EXAMPLE: (
        "A new export with this input as the example is right. So yours froze a branch or a value, or it is from "
        "other weights, other code or another release of the exporter."
    ),
    Reason.OPERATOR: "The exporter gets this wrong: a new export is wrong too, and a second engine agrees.",
    Reason.OPSET: "The exporter gets this wrong at your opset. Without opset_version, a new export is right.",
    Reason.REFERENCE: "Another engine gives PyTorch's result, so it is the runtime that is wrong.",
    Reason.UNCONFIRMED: "A new export is wrong too, but no second engine has confirmed that, so it may be the runtime.",
    Reason.STATE: (
        "A buffer or an attribute changes from call to call, and the export has frozen it. Pass that state as an input "
        "and an output."
    ),
    Reason.CONVERTED: "A new export is right, so the quantizer or converter broke this. Leave these nodes out of it.",
    Reason.RAISES: "",
    Reason.UNKNOWN: "",
}


def size(found: Conversion) -> str:
    """Describe the error against the original, and the tolerance. Return "" if no error was measured."""
    if found.relative_error is None or found.measures is None:
        return ""
    tolerance = measures.describe_tolerance(found.measures.metric, found.measures.tolerance)
    return f"Against the original, {wording.describe_error(found.relative_error)}. {tolerance}"


def rows(found: Conversion) -> list[tuple[str, str]]:
    """Return the summary's rows: the error, the wrong modules, and the regions to restore."""
    listed = [
        ("Conversion", size(found)),
        *(("", line) for line in (measures.describe_outputs(found.measures) if found.measures else ())),
    ]
    lines = _describe_modules(found.modules[:REGIONS_NAMED])
    others = [module.name for module in found.modules[REGIONS_NAMED:]]
    if others:
        lines.append(f"And also {wording.some(others, NODES_NAMED)}.")
    listed += labelled("Modules", lines)
    if not found.regions:
        return listed
    state = "within your ratio" if found.regions[0].share_of_gap is not None else "right"
    listed.append(
        (
            "Restore",
            f"With {wording.count(len(found.regions), 'region')} of the original, it is {state}. The worst first:",
        )
    )
    shown = found.regions if len(found.regions) <= REGIONS_NAMED else found.regions[: REGIONS_NAMED - 1]
    for region in shown:
        nodes = wording.some(region.original, NODES_NAMED)
        if region.modules:
            nodes += f" in {wording.some(region.modules, 2)}"
        if region.converted != region.original:
            nodes += f" (now {wording.some(region.converted[::-1], 1)})"
        is_measured = region.error_left is not None or region.share_of_gap
        listed.append(("", f"  {nodes}: {_describe_error_left(region)}" if is_measured else f"  {nodes}"))
    if len(shown) < len(found.regions):
        listed.append(("", f"  {len(found.regions) - len(shown)} more: {_describe_error_left(found.regions[-1])}"))
    if found.option:
        listed += fix.converter_rows(found.option, found.original_nodes)
    if found.lacks_names:
        listed.append(("Converter", "These nodes have no names, so they go by their outputs here."))
        listed.append(("", "To exclude them in your converter, first give every node of the original a name."))
    return listed


def section(found: Conversion) -> list[str]:
    """Return the conversion's section of the private page, as pieces of HTML."""
    if found.modules:
        wrong = [
            (_title(module), " ".join(_describe_module(module)), ", ".join(module.nodes)) for module in found.modules
        ]
        table = layout.html_table(wrong, ("Module", "What is wrong", "Its nodes"))
        return [f"<p>{escape(size(found))}</p>", "<h2>The modules whose export is wrong</h2>", table]
    if not found.regions and not found.errors:
        return [f"<p>{escape(size(found))}</p>"]
    lines = {
        "the converted model against its original": found.errors,
        "the error that arises in each region, when it is fed the original's values": found.local_errors,
    }
    cells = [(", ".join(one.converted), ", ".join(one.original), _describe_error_left(one)) for one in found.regions]
    plot = f"<h2>Error along your model</h2>{layout.plot_errors(lines, found.region_ways, 'restored')}"
    parts = [
        f"<p>{escape(size(found))}</p>",
        plot if found.errors else "",
        "<h2>The regions to restore</h2>",
        layout.html_table(cells, ("In the converted model", "In the original", "With it and those above")),
    ]
    if found.option and found.regions:
        parts.append(f"<h2>For your converter</h2><pre>{escape(f'{found.option}={found.original_nodes!r}')}</pre>")
        parts += [f"<p>{escape(line)}</p>" for line in fix.after_converting(found.option, found.original_nodes)]
    return parts


def as_json(found: Conversion) -> dict[str, Any]:
    regions = [
        {
            "converted": list(one.converted),
            "original": list(one.original),
            "modules": list(one.modules),
            "share": wording.finite(one.error_left),
        }
        for one in found.regions
    ]
    return {
        "share": wording.finite(found.relative_error),
        "measures": measures.as_json(found.measures),
        "modules": [module.name for module in found.modules],
        "module_faults": [
            {
                "class": module.kind,
                "share": wording.finite(module.relative_error),
                "nodes": list(module.nodes),
                "reason": module.reason.name.lower(),
                "operators": list(module.operators),
            }
            for module in found.modules
        ],
        "regions": regions,
        "original_nodes": found.original_nodes,
        "option": found.option or None,
    }


def _describe_error_left(region: Region) -> str:
    """Describe the error that is left once this region and those before it are restored."""
    if region.share_of_gap:
        return f"about {wording.percent(region.share_of_gap)} of the gap"
    return "not measured" if region.error_left is None else f"then {wording.describe_error(region.error_left)}"


def _title(module: WrongModule) -> str:
    return f"{module.name} ({module.kind})" if module.name else f"The forward() of {module.kind} itself"


def _describe_modules(modules: Sequence[WrongModule]) -> list[str]:
    """Describe the modules in groups. One mistake, such as training mode, is said once for all that it has broken."""
    lines = []
    reasons = dict.fromkeys(module.reason for module in modules)
    # Modules with no known reason come last, or they would seem to belong to the group below them.
    for reason in sorted(reasons, key=lambda reason: not REASONS[reason]):
        group = [module for module in modules if module.reason is reason]
        lines += [line for module in group for line in _describe_module(module, with_reason=len(group) == 1)]
        if len(group) > 1 and REASONS[reason]:
            lines.append(f"{'Both' if len(group) == 2 else f'All {len(group)}'}: {REASONS[reason]}")
    return lines


def _describe_module(module: WrongModule, with_reason: bool = True) -> list[str]:
    """Describe one wrong module: its symptom, the reason, and the operators that it calls."""
    symptom = (
        wording.describe_error(module.relative_error)
        if math.isfinite(module.relative_error)
        else "its nodes do not run, or do not give the same shapes and finite values"
    )
    if not module.nodes:
        symptom = f"the export has lost it, so {symptom}"
    if module.reason is Reason.STATE:
        symptom = wording.describe_error(module.relative_error)
    elif module.reason is Reason.RAISES:
        symptom = "it raises that error when it is exported alone"
    else:
        symptom = f"on PyTorch's own inputs, {symptom}"
    lines = [
        f"{_title(module)}: {symptom}.",
        f"  {REASONS[module.reason]}" if with_reason else "",
    ]
    return [line for line in (*lines, *(f"  It calls {operator}" for operator in module.operators)) if line.strip()]
