"""Make the phrases that the summary, the issue text and the private page have in common.

The `name_` functions describe a side in the words of its engine's own documentation, since a maintainer does not know
our grammar.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ..cure.change import Change
from ..explain.findings import Explanation, Workaround
from ..oracle.failure import Failure
from ..privacy.receipt import MANY_NODES, Disclosure
from ..runtime.api_lines import opening_lines
from ..runtime.providers import WEB_RUNTIME, Engine, Setting
from ..runtime.sides import Side
from ..standalone.settings import LEVELS, SESSION_OPTIONS, session_attributes, split_key

ITEMS_IN_A_ROW = 16
ITEM_WIDTH = 60
WITHOUT = {"io": "call run() in place of run_with_iobinding()", "threads": "call the session from one thread at a time"}


BEYOND_PERCENT = 10  # a relative error of this size or more is not printed exactly


def percent(relative_error: float) -> str:
    """Return a fraction as a percentage with two significant digits."""
    return np.format_float_positional(100 * relative_error, precision=2, fractional=False, trim="-") + "%"


def times(ratio: float) -> str:
    """Return a ratio as in "4.2 times"."""
    return f"{ratio:.0f} times" if ratio >= 10 else f"{ratio:.2f} times" if ratio < 2 else f"{ratio:.1f} times"


def describe_error(relative_error: float) -> str:
    """Word the largest error of an output, which is relative to its largest values; see `compare.scales`."""
    if not math.isfinite(relative_error):
        return "a shape, a whole number, a NaN or an infinity differs"
    if relative_error >= BEYOND_PERCENT:  # only beside values near zero is it so large, and its exact size says nothing
        return f"the relative error is over {BEYOND_PERCENT * 100:,}%"
    return f"the relative error is {percent(relative_error)}" if relative_error else "there is no difference"


def count(number: int, noun: str) -> str:
    """Return a number with its noun, as in "1 node" and "2 nodes"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def some(items: Sequence[str], most: int = ITEMS_IN_A_ROW) -> str:
    """List the first few items, and say how many more there are."""
    named = ", ".join(items[:most])
    return f"{named}, and {len(items) - most} more" if len(items) > most else named


def shapes(feed: Mapping[str, np.ndarray]) -> str:
    """List the first inputs of a feed with their shapes, as in "x[3, 16], mask[3]"."""
    return some([f"{name}{list(array.shape)}" for name, array in feed.items()], 3)


def name_functions(functions: Sequence[str]) -> list[str]:
    """Return the names of PyTorch's functions as people say them, where Python has a special method."""
    special = {"__bool__": "a branch on a tensor", "__getitem__": "indexing", "__setitem__": "assignment by index"}
    return [special.get(name) or (name.strip("_") if name.startswith("__") else name) for name in functions]


def needs(engines: Iterable[Engine]) -> str:
    """List the packages that repro.py imports for these engines."""
    packages = ["numpy", *(package for engine in engines for package in engine.packages)]
    return list_settings(dict.fromkeys(packages))


def size(found: Failure) -> str:
    """Describe a failure's relative error, or return "" if it has none."""
    return (
        describe_error(found.relative_error) if found.kind == "values" and math.isfinite(found.relative_error) else ""
    )


def failure(found: Failure, with_size: bool = True) -> str:
    """Return what the failing side does, as a phrase that follows its name, such as "gives a wrong shape"."""
    in_later_run = f" in run {found.run + 1} of a session" if found.run else ""
    before_runs = {"load": " while the session is created", "build": " while the engine is built"}
    when = before_runs.get(found.stage) or in_later_run or " while running"
    how_far = f" ({size(found)})" if with_size and size(found) else ""
    return {
        "values": f"gives wrong values{in_later_run}{how_far}",
        "nonfinite": f"differs in NaN or infinity{in_later_run}",
        "shape": f"gives a wrong shape{in_later_run}",
        "error": f"raises an error{when}",
        "crash": f"crashes{when} ({found.text})",
        "hang": f"hangs{when}",
        "slow": f"takes {times(found.ratio)} as long" if with_size else "is slow",
        "memory": "takes too much memory",
        "check": "fails with a timeout" if found.text == "timeout" else f"fails with {found.text}",
    }[found.kind]


def workaround_lines(found: Workaround) -> list[str]:
    """Return Python that applies a workaround, for a session made with the user's own SessionOptions `options`."""
    if native := opening_lines(found.side, "model.onnx"):
        return native
    lines = [f"# {WITHOUT.get(key) or f'leave out the setting {key}'}" for key in found.change.removed]
    lines += setting_lines(found.change.added)
    if any(key == "disable" for key, _ in found.change.added):
        disabled = list(found.side.disable)
        lines.append(f"onnxruntime.InferenceSession(model, options, providers, disabled_optimizers={disabled!r})")
    return lines


def setting_lines(settings: Iterable[Setting]) -> list[str]:
    """Return Python that applies these settings, except disable=, which is an argument of the session."""
    lines = []
    for key, value in settings:
        part, name = split_key(key)
        if part == "opt":
            lines.append(f"options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_{LEVELS[value]}")
        elif part == "config":
            lines.append(f"options.add_session_config_entry({name!r}, {value!r})")
        elif part == "env":
            statement = f"os.environ[{name!r}] = {value!r}" if value else f"os.environ.pop({name!r}, None)"
            lines.append(f"{statement}  # before onnxruntime is imported")
        elif part == "ops":
            lines.append(f"options.register_custom_ops_library({value!r})")
        elif key in SESSION_OPTIONS:
            lines.append("options.{} = {}".format(*session_attributes({key: value}).popitem()))
        elif part == "options":
            lines.append(f"provider_options[{name!r}] = {value!r}")
    return lines


def workaround(change: Change) -> str:
    """Describe a change of settings in our own grammar, for the user."""
    added = [f"{key}={value}" if value else f"unsetting {key.removeprefix('env.')}" for key, value in change.added]
    return ", ".join([*added, *(f"leaving out {key}" for key in change.removed)])


def what_it_cures(found: Workaround) -> str:
    """Say whether a workaround cures the user's full model or only the repro."""
    if found.cures_model is None:
        return "cures the repro"
    return "cures your full model" if found.cures_model else "cures the repro, but not your full model"


def error_left(found: Workaround) -> str:
    """Return a sentence on the error that is left with a workaround, or "".

    It is a figure of the user's model, so it is for the private reports alone.
    """
    return "" if found.error_left is None else f"With it, {describe_error(found.error_left)}."


def evidence(found: Explanation) -> list[str]:
    """Return the sentences on the third opinion, if there is one, and on the circumstances of a failure."""
    return [found.opinion.text, *circumstances(found)] if found.opinion and found.opinion.text else circumstances(found)


def circumstances(found: Explanation) -> list[str]:
    """Return sentences on how often a repro fails, on the provider behind the target, and on the feeding it needs."""
    lines = []
    if found.rate:
        lines.append(f"It fails in {found.rate.failed} of {found.rate.sessions} sessions.")
    if found.behind and found.behind.fails:
        lines.append(f"{found.behind.label} shows the failure too.")
    elif found.behind:
        lines.append(f"{found.behind.label} does not show the failure.")
    for setting, is_needed in found.needs.items():
        key, _, value = setting.partition("=")
        term = name_setting((key, value))
        lines.append(f"It needs {term}: it passes without." if is_needed else f"It fails without {term} too.")
    return lines


def real_values(user_model: str, number: int) -> str:
    """Return the warning that a shared file holds some of the user's values."""
    return f"This {user_model} holds {count(number, 'real value')} from the original, as --allow-real-values permits."


def warnings(told: Disclosure) -> list[str]:
    """Return the warnings for a repro that holds real values or many nodes."""
    lines = []
    if told.real_values:
        lines.append(real_values("repro", told.real_values))
    if told.nodes > MANY_NODES:
        lines.append(f"This repro has {told.nodes} nodes, so it shows part of the original's architecture.")
    return lines


def disclosure(told: Disclosure, in_full: bool = False) -> list[tuple[str, str]]:
    """Return a row for each kind of fact that the shared files disclose. Without `in_full`, long lists are cut."""
    topics = {
        "operators": told.operators,
        "custom operators": told.custom_operators,
        "attributes": told.attributes,
        "sizes": told.sizes,
        "constants": told.constants,
        "statistics": told.statistics,
    }
    if not told.custom_operators:
        del topics["custom operators"]
    rows = []
    for topic, items in topics.items():
        short = [item if len(item) <= ITEM_WIDTH else f"{item[: ITEM_WIDTH - 3]}..." for item in items]
        rows.append((topic, (", ".join(items) if in_full else some(short)) or "none"))
    return [*rows, ("real values", str(told.real_values))]


def name_level(side: Side) -> str:
    return f"ORT_{LEVELS[side.opt]}"


def name_provider(side: Side) -> str:
    if side.engine is WEB_RUNTIME:
        return side.option("backend") or "wasm"
    return side.facts.full_name or side.facts.label


def name_side(side: Side) -> str:
    """Describe a side, as in "`CUDAExecutionProvider`, `ORT_ENABLE_ALL` and the option `use_tf32=0`"."""
    terms = [f"`{name_provider(side)}`", f"`{name_level(side)}`"] if side.engine.optimizes else []
    terms += [name_setting(setting) for setting in side.settings() if setting[0] not in ("opt", "backend")]
    return list_settings(terms) if terms else "its default settings"


def name_change(change: Change, side: Side) -> str:
    """Describe a change of settings, as a phrase that follows "It passes"."""
    before = dict(side.settings())
    added = [f"with {name_setting(setting)}" for setting in change.added]
    return list_settings([*added, *(f"without {name_setting((key, before.get(key, '')))}" for key in change.removed)])


def name_setting(setting: Setting) -> str:
    key, value = setting
    part, name = split_key(key)
    if part == "opt":
        return f"`ORT_{LEVELS[value]}`"
    if part == "disable":
        return f"`{value}` in `disabled_optimizers`"
    if part == "config":
        return f"the session config entry `{name}={value}`"
    if part == "env":
        return f"the environment variable `{name}={value}`" if value else f"`{name}` unset"
    if part == "feeding":
        if key in SESSION_OPTIONS:
            return "`{}={}`".format(*session_attributes({key: value}).popitem())
        return {"io": "I/O binding", "threads": f"{value} threads that call one session", "build_only": "no run"}[key]
    return f"the option `{key}={value}`"


def list_settings(items: Iterable[str]) -> str:
    """Join one or more items, as in "a, b and c"."""
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def finite(number: float | None) -> float | None:
    """Return the number if it is finite, and else None, since JSON has no infinity or NaN."""
    return number if number is not None and math.isfinite(number) else None
