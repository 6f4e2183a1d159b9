"""Word the findings about a fixed model for the summary, for the private page, and as JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..explain.findings import Fix, FixedPart, Measured
from ..export.lines import Way
from ..runtime import api_lines
from ..runtime.api_lines import opening_lines
from ..runtime.sides import Side
from . import measures, wording
from .layout import labelled

NODES_NAMED = 8


def rows(fix: Fix) -> list[tuple[str, str]]:
    """Return the table rows that describe a fixed model. A row without a label continues the one before."""
    found = [("Fixed", _claim(fix))]
    if fix.way:
        found.append(("", _describe_way(fix.way)))
    if fix.opset:
        found.append(("", f"the whole model is converted to opset {fix.opset}"))
    for what, nodes in fix.nodes.items():
        found.append(("", f"{wording.count(len(nodes), 'node')} {what}: {wording.some(nodes, NODES_NAMED)}"))
    if fix.is_about_cost and not (fix.nodes or fix.opset):
        found.append(("", "its nodes are unchanged, so the cure is in the settings under 'Load it'"))
    if fix.weights_in_8_bits:
        found.append(
            ("", f"{fix.weights_in_8_bits} of their weights are stored in 8 bits, with scales for each channel")
        )
    if fix.original:
        found.append(("Original", _describe_cost(fix.original)))
    found += [("Before", _describe_run(fix.before) if fix.before.size else ""), ("After", _describe_run(fix.after))]
    found += [("", line) for line in (measures.describe_outputs(fix.after.measures) if fix.after.measures else ())]
    if fix.is_about_cost:
        found.append(("Left", "" if fix.is_right else "It is clearly better, but still beyond your ratio."))
    elif fix.uncured is not None:
        found.append(("Left", f"No cure was found for {wording.some(fix.uncured, NODES_NAMED) or 'the rest'}."))
    elif not fix.is_right:
        found.append(("", "What is left comes from rounding or from random numbers, and not from a bug."))
    found += labelled("Made by", fix.export_lines)
    first, *others = python_lines(fix)
    found += [("Load it", first), *(("", line) for line in others)]
    if fix.in_float32:
        found += converter_rows("node_block_list", fix.in_float32)
    return found


def _claim(fix: Fix) -> str:
    """Return what the run of the written files has shown."""
    subject = f"{fix.files[0]} (private)"
    if fix.parts:
        subject = f"The chain of {', '.join(str(part.file) for part in fix.parts)} (private)"
    if fix.is_about_cost:
        return f"{subject} gives right outputs on {fix.side}, checked in a new process on {fix.checked_on}"
    if fix.uncured is not None and not fix.is_right:
        return f"{subject} holds the cures that were found, and is NOT yet right on {fix.side}"
    if fix.side.build_only:
        return f"{subject} builds on {fix.side}; its outputs were checked on the reference only"
    if not fix.is_right:
        return f"{subject} has its bugs cured on {fix.side}, but is still beyond the tolerance on {fix.checked_on}"
    return f"{subject} is right on {fix.side}, checked in a new process on {fix.checked_on}"


def _describe_way(way: Way) -> str:
    words = [f"a new export by {way.exporter.label}, in eval mode"]
    words += [f"{wording.some(way.in_other_terms)} in other terms"] if way.in_other_terms else []
    scripted = wording.some([name or "the whole model" for name in way.scripted], NODES_NAMED)
    return ", with ".join([*words, *([f"{scripted} scripted"] if scripted else [])])


def converter_rows(option: str, nodes: Sequence[str]) -> list[tuple[str, str]]:
    """Return the rows that tell the user which nodes to pass to their converter's option."""
    return labelled("Converter", [f"Untried: {option}={list(nodes)!r}", *after_converting(option, nodes)])


def after_converting(option: str, nodes: Sequence[str]) -> list[str]:
    """Return what else the user has to do. The float16 converter casts down and up again between two blocked nodes."""
    if option != "node_block_list" or len(nodes) < 2:
        return []
    return ["Then call OnnxModel(model).remove_cascaded_cast_nodes(), or values between these nodes stay float16."]


def python_lines(fix: Fix) -> list[str]:
    """Return the lines that open the session that was checked. They need nothing before them."""
    return _lines_for_parts(fix.parts) if fix.parts else _opening_lines(fix.side, fix.files[0])


def _opening_lines(side: Side, file: Path) -> list[str]:
    if side.check:
        return [f"# your program opens {str(file)!r} as it did your model"]
    return opening_lines(side, str(file)) or api_lines.opening_a_file(side, str(file))


def _lines_for_parts(parts: Sequence[FixedPart]) -> list[str]:
    """Return lines that define `run(feed)`. Where Python cannot run a side, comments say what each part passes on."""
    if not all(api_lines.bound_call(part.side) for part in parts):
        return [f"# run {part.file} on {part.side}: from {list(part.inputs)} to {list(part.outputs)}" for part in parts]
    lines = ["parts = []"]
    for part in parts:
        lines += [line for line in _opening_lines(part.side, part.file) if "import" not in line or line not in lines]
        lines.append(f"parts.append(({api_lines.bound_call(part.side)}, {list(part.inputs)}, {list(part.outputs)}))")
    return [
        *lines,
        "def run(feed):",
        "    values = dict(feed)",
        "    for call, inputs, outputs in parts:",
        "        values.update(zip(outputs, call({name: values[name] for name in inputs})))",
        "    return values",
    ]


def as_json(fix: Fix) -> dict[str, Any]:
    return {
        "side": str(fix.side),
        "nodes": list(dict.fromkeys(node for nodes in fix.nodes.values() for node in nodes)),
        "right": fix.is_right,
        "share": wording.finite(fix.after.relative_error),
        "share_before": wording.finite(fix.before.relative_error),
        "seconds": fix.after.seconds,
        "seconds_before": fix.before.seconds,
        "bytes": fix.after.size,
        "bytes_before": fix.before.size,
        "seconds_original": fix.original.seconds if fix.original else None,
        "bytes_original": fix.original.size if fix.original else None,
        "parts": [{"file": str(part.file), "side": str(part.side)} for part in fix.parts] or None,
        "uncured": list(fix.uncured or ()),
        "measures": measures.as_json(fix.after.measures),
        "python": python_lines(fix),
        "export": list(fix.export_lines) or None,
    }


def _describe_run(run: Measured) -> str:
    """Describe a model's error, time and size."""
    if run.seconds is None:
        return f"it does not run; {_describe_cost(run)}"
    error = "" if run.relative_error is None else f"{wording.describe_error(run.relative_error)}; "
    return error + _describe_cost(run)


def _describe_cost(run: Measured) -> str:
    size = f"{run.size / 1e6:,.1f} MB" if run.size >= 1e6 else f"{run.size / 1e3:,.1f} kB"
    return size if run.seconds is None else f"one run takes {run.seconds * 1000:,.1f} ms; {size}"
