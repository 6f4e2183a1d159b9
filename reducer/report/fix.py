"""What the summary, the private page and JSON say of a fixed model."""

import math
from dataclasses import replace
from typing import Any

from ..cure.workarounds import Workaround
from ..explain import shares
from ..explain.findings import Fix, Measured
from ..runtime.api_lines import provider_list
from ..runtime.native_tool import opening_lines
from ..runtime.sides import Side
from ..standalone.plugins import installed_plugins
from . import wording

NODES_NAMED = 8


def rows(fix: Fix) -> list[tuple[str, str]]:
    """For a table; a row without a label goes on from the one before."""
    claim = f"is right on {fix.side}, checked in a new process on all your samples"
    if fix.side.build_only:
        claim = f"builds on {fix.side}; its outputs were checked on the reference only"
    found = [("Fixed", f"{fix.files[0]} (private) {claim}")]
    for nodes, what in (
        (fix.in_float32, "in float32"),
        (fix.on_cpu, "on the CPU"),
        (fix.expanded, "replaced by ONNX's definition of their operator"),
        (fix.restored, "replaced by the original's"),
    ):
        if nodes:
            found.append(("", f"{wording.count(len(nodes), 'node')} {what}: {wording.some(nodes, NODES_NAMED)}"))
    found += [("Before", _measured(fix.before)), ("After", _measured(fix.after))]
    if not fix.within_bar:
        found.append(
            ("", "What is left goes away when operators that compare, round or draw at random get equal values.")
        )
    first, *others = python_lines(fix)
    found += [("Load it", first), *(("", line) for line in others)]
    if fix.in_float32:
        found.append(("Converter", f"node_block_list={list(fix.in_float32)!r}"))
    return found


def python_lines(fix: Fix) -> list[str]:
    """They use the `providers` of the user's own program, unless the cure is in a provider's options."""
    if native := opening_lines(fix.side, str(fix.files[0])):
        return native
    lines = ["options = onnxruntime.SessionOptions()", *_setting_lines(fix.change, fix.side)]
    arguments = [repr(str(fix.files[0])), "options", "providers"]
    if fix.side.disable:
        arguments.append(f"disabled_optimizers={list(fix.side.disable)!r}")
    return [*lines, f"session = onnxruntime.InferenceSession({', '.join(arguments)})"]


def _setting_lines(change: Workaround, side: Side) -> list[str]:
    of_session = [(key, value) for key, value in change.added if key not in side.options]
    is_built_in = side.facts.full_name and side.provider not in installed_plugins()
    if len(of_session) == len(change.added) or not is_built_in:
        return wording.setting_lines(change)
    return [*wording.setting_lines(replace(change, added=of_session)), f"providers = {provider_list(side)}"]


def as_json(fix: Fix) -> dict[str, Any]:
    return {
        "side": str(fix.side),
        "nodes": [*fix.in_float32, *fix.on_cpu, *fix.expanded, *fix.restored],
        "share": finite(fix.after.share),
        "share_before": finite(fix.before.share),
        "seconds": fix.after.seconds,
        "seconds_before": fix.before.seconds,
        "python": python_lines(fix),
    }


def finite(share: float | None) -> float | None:
    return share if share is not None and math.isfinite(share) else None


def _measured(run: Measured) -> str:
    if run.seconds is None:
        return "it does not run"
    speed = f"one run takes {run.seconds * 1000:,.1f} ms"
    return speed if run.share is None else f"{shares.error(run.share)}; {speed}"
