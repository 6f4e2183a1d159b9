"""Word the findings about a fixed model for the summary, for the private page, and as JSON."""

from collections.abc import Sequence
from typing import Any

from ..explain.findings import Fix, Measured
from ..runtime import api_lines
from ..runtime.api_lines import opening_lines
from . import measures, wording
from .layout import labelled

NODES_NAMED = 8


def rows(fix: Fix) -> list[tuple[str, str]]:
    """Return the table rows that describe a fixed model. A row without a label continues the one before."""
    claim = f"is right on {fix.side}, checked in a new process on {fix.checked_on}"
    if not fix.is_right:
        claim = f"has its bugs cured on {fix.side}, but is still beyond the tolerance on {fix.checked_on}"
    if fix.side.build_only:
        claim = f"builds on {fix.side}; its outputs were checked on the reference only"
    found = [("Fixed", f"{fix.files[0]} (private) {claim}")]
    for what, nodes in fix.nodes.items():
        found.append(("", f"{wording.count(len(nodes), 'node')} {what}: {wording.some(nodes, NODES_NAMED)}"))
    if fix.weights_in_8_bits:
        found.append(
            ("", f"{fix.weights_in_8_bits} of their weights are stored in 8 bits, with scales for each channel")
        )
    found += [("Before", _describe_run(fix.before)), ("After", _describe_run(fix.after))]
    found += [("", line) for line in (measures.describe_outputs(fix.after.measures) if fix.after.measures else ())]
    if not fix.is_right:
        found.append(("", "What is left comes from rounding or from random numbers, and not from a bug."))
    first, *others = python_lines(fix)
    found += [("Load it", first), *(("", line) for line in others)]
    if fix.in_float32:
        found += converter_rows("node_block_list", fix.in_float32)
    return found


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
    if fix.side.check:
        return ["# your program opens it as it did your model"]
    return opening_lines(fix.side, str(fix.files[0])) or api_lines.opening_a_file(fix.side, str(fix.files[0]))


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
        "measures": measures.as_json(fix.after.measures),
        "python": python_lines(fix),
    }


def _describe_run(run: Measured) -> str:
    """Describe a model's error, time and size."""
    size = f"{run.size / 1e6:,.1f} MB" if run.size >= 1e6 else f"{run.size / 1e3:,.1f} kB"
    if run.seconds is None:
        return f"it does not run; {size}"
    cost = f"one run takes {run.seconds * 1000:,.1f} ms; {size}"
    return cost if run.relative_error is None else f"{wording.describe_error(run.relative_error)}; {cost}"
