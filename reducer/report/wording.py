"""Sentences that the summary, the issue text and the page share."""

import math
from collections.abc import Iterable, Sequence

from ..explain.findings import Explanation, Workaround
from ..oracle.failure import Failure
from ..privacy.disclosure import MANY_NODES, Disclosure
from ..runtime.providers import Engine
from ..standalone.settings import LEVELS

ITEMS_IN_A_ROW = 16
ITEM_WIDTH = 60


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def some(items: Sequence[str], most: int = ITEMS_IN_A_ROW) -> str:
    return ", ".join(items[:most]) + (f", and {len(items) - most} more" if len(items) > most else "")


def needs(engines: Iterable[Engine]) -> str:
    """The packages that repro.py imports."""
    *others, last = dict.fromkeys(["numpy", *(package for engine in engines for package in engine.packages)])
    return f"{', '.join(others)} and {last}" if others else last


def failure(found: Failure) -> str:
    """What the target does, as in "cuda ..."."""
    when = (
        "while the session is created"
        if found.stage == "load"
        else f"in run {found.run + 1} of a session"
        if found.run
        else "while running"
    )
    size = f" (off by {found.share:.2g} of the output's scale)" if math.isfinite(found.share) else ""
    later = f" {when}" * bool(found.run)
    return {
        "values": f"gives wrong values{later}{size}",
        "nonfinite": f"differs in NaN or infinity{later}",
        "shape": f"gives a wrong shape{later}",
        "error": f"raises an error {when}",
        "crash": f"crashes {when} ({found.text})",
        "hang": f"hangs {when}",
        "check": f"fails with {'a ' * (found.text == 'timeout')}{found.text}",
    }[found.kind]


def workaround_lines(change: Workaround) -> list[str]:
    """Python to paste, for a session made with SessionOptions `options`."""
    lines = [f"# leave out the setting {key}" for key in change.removed]
    disabled = [value for key, value in change.added if key == "disable"]
    for key, value in change.added:
        group, _, name = key.partition(".")
        if key == "opt":
            lines.append(f"options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_{LEVELS[value]}")
        elif group == "config":
            lines.append(f"options.add_session_config_entry({name!r}, {value!r})")
        elif group == "env":
            statement = f"os.environ[{name!r}] = {value!r}" if value else f"os.environ.pop({name!r}, None)"
            lines.append(f"{statement}  # before onnxruntime is imported")
        elif key != "disable":
            lines.append(f"provider_options[{key!r}] = {value!r}")
    return lines + [
        f"onnxruntime.InferenceSession(model, options, providers, disabled_optimizers={disabled!r})"
    ] * bool(disabled)


def workaround(change: Workaround) -> str:
    added = [f"{key}={value}" if value else f"unsetting {key.removeprefix('env.')}" for key, value in change.added]
    return ", ".join([*added, *(f"leaving out {key}" for key in change.removed)])


def evidence(found: Explanation) -> list[str]:
    lines = [found.opinion.text] if found.opinion else []
    if found.rate:
        lines.append(f"It fails in {found.rate[0]} of {found.rate[1]} sessions.")
    if found.fails_on_cuda is not None:
        lines.append("CUDA shows the failure too." if found.fails_on_cuda else "CUDA does not show the failure.")
    return lines


def real_values(subject: str, number: int) -> str:
    return f"This {subject} holds {count(number, 'real value')} from the original, as --allow-real-values permits."


def warnings(told: Disclosure) -> list[str]:
    real = real_values("repro", told.real_values)
    large = f"This repro has {told.nodes} nodes, so it shows part of the original's architecture."
    return [real] * bool(told.real_values) + [large] * (told.nodes > MANY_NODES)


def disclosure(told: Disclosure, in_full: bool = False) -> list[tuple[str, str]]:
    topics = {
        "operators": told.operators,
        **({"custom operators": told.custom_operators} if told.custom_operators else {}),
        "attributes": told.attributes,
        "sizes": told.sizes,
        "constants": told.constants,
        "statistics": told.statistics,
    }
    rows = []
    for topic, items in topics.items():
        short = [item if len(item) <= ITEM_WIDTH else f"{item[: ITEM_WIDTH - 3]}..." for item in items]
        rows.append((topic, (", ".join(items) if in_full else some(short)) or "none"))
    return [*rows, ("real values", str(told.real_values))]
