"""Write repro.py, and read the settings in one.

The script holds the repro's settings, and copies of just those definitions of the `standalone` package that it needs,
with all that they use.
"""

import ast
import contextlib
import os
import pprint
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from .. import standalone
from ..errors import UsageError
from ..explain.costs import ReproCost
from ..explain.findings import Repro
from ..model.save import MARKER
from ..oracle.cost import SECONDS_FOR_GROWTH
from ..oracle.failure import SLOW
from ..runtime import providers
from ..runtime.sides import Side
from ..standalone import replay
from ..standalone.gauges import processor_name
from ..standalone.replay import Ending
from . import wording

SETTINGS_VERSION = 1
PROCESSES_IF_FLAKY = 4  # a race can stay away from all sessions of one process
ROLES = ("reference", "target")
PARTS, COSTS, WIDTH = "replay", "replay_cost", 120
TURNS = 3  # how many processes of each side are timed
HEAD = f'''# {MARKER}
"""Shows a failure on the files beside this one. Needs {{needs}}.
The last line is REPRODUCED (exit status 1) or NOT REPRODUCED (0). Status 2 means that it cannot tell."""

from __future__ import annotations

'''

Place = tuple[str, str]  # a module, as in "engines.command", and a name in it


def script(repro: Repro) -> str:
    """Return the text of repro.py."""
    wanted, ending = _main(repro)
    imports, code = join_definitions(wanted)
    engines = [setup.side.engine for setup in repro.setups.values()]
    needs = "playwright, and Chrome, Edge or Chromium" if repro.is_in_browser else wording.needs(engines)
    imports = [*imports, "import sys", *(["from functools import partial"] if "partial(" in ending else [])]
    head = HEAD.format(needs=needs) + "\n".join(sorted(set(imports), key=_order))
    return f'{head}\n\nSETTINGS = {_literal(settings_of(repro))}\n{code}\n\n\nif __name__ == "__main__":\n{ending}\n'


def judge_of(repro: Repro) -> Callable[[dict[str, Any], list[Any], Ending], bool]:
    """Return the function with which repro.py decides whether the failure is there."""
    if repro.failure.is_mismatch:
        return replay.is_plainly_wrong if repro.is_plainly_wrong else replay.is_wrong
    return replay.is_same_error if repro.failure.kind == "error" else replay.is_same_ending


def _main(repro: Repro) -> tuple[list[Place], str]:
    """Return the definitions that the script needs, and its last lines."""
    if repro.failure.kind == "check":
        return [("engines.command", "replay_command")], "    sys.exit(replay_command(SETTINGS))"
    if repro.is_in_browser:
        return [("replay", "replay_page")], "    sys.exit(replay_page(SETTINGS))"
    if repro.cost:
        return _main_of_cost(repro, repro.cost)
    wanted, runners = [], []
    for role, side in _sides(repro).items():
        if place := _plain_place(side, repro):
            wanted += [(PARTS, "run_plainly"), (PARTS, place)]
            runners.append(f'"{role}": partial(run_plainly, place={place})')
        else:
            wanted += [(f"engines.{side.engine.module}", side.engine.session_class), (PARTS, "run_on")]
            runners.append(f'"{role}": partial(run_on, engine={side.engine.session_class})')
    judge = judge_of(repro).__name__
    ending = f"    runners = {{{', '.join(runners)}}}\n    sys.exit(replay(SETTINGS, runners, {judge}))"
    return [*wanted, (PARTS, judge), ("replay", "replay")], ending


def _main_of_cost(repro: Repro, cost: ReproCost) -> tuple[list[Place], str]:
    wanted, openers = [], []
    for role, side in _sides(repro).items():
        is_resident = cost.gauge.is_resident and side.facts.on_nvidia
        if not is_resident and (place := _plain_place(side, repro)):
            wanted += [(COSTS, "plain_calls"), (PARTS, place)]
            openers.append(f'"{role}": partial(plain_calls, place={place})')
        else:
            engine = side.engine.session_class
            wanted += [(f"engines.{side.engine.module}", engine), (COSTS, "engine_calls")]
            openers.append(f'"{role}": partial(engine_calls, engine={engine}, is_resident={is_resident})')
    measure = "measure_time" if cost.gauge.kind == SLOW else "measure_memory"
    listed = "".join(f"        {opener},\n" for opener in openers)
    ending = f"    openers = {{\n{listed}    }}\n    sys.exit(replay_cost(SETTINGS, openers, {measure}))"
    return [*wanted, (COSTS, measure), (COSTS, "replay_cost")], ending


def _sides(repro: Repro) -> dict[str, Side]:
    sides = {role: setup.side for role, setup in repro.setups.items()}
    return sides if repro.target or repro.failure.kind == "check" else {**sides, "target": Side(providers.PROGRAM)}


def _plain_place(side: Side, repro: Repro) -> str:
    """Return the name of the function with which `run_plainly` reaches the side's provider.

    Return "" if the few lines of `run_plainly` cannot run this repro on the side.
    """
    main = repro.case.model.graph
    types = [value.type.tensor_type.elem_type for value in (*main.input, *main.output)]
    are_numbers = all(
        kind and np.dtype(helper.tensor_dtype_to_np_dtype(kind)).type.__module__ == "numpy" for kind in types
    )
    if not are_numbers or TensorProto.STRING in types or side.feeding.keys() - {"cores"} or repro.case.state:
        return ""
    if f"onnxruntime-ep-{side.provider}" in repro.machine.libraries:
        return "on_plugin"
    return "on_built_in" if side.facts.full_name == f"{side.provider.upper()}ExecutionProvider" else ""


def _order(line: str) -> tuple[bool, bool, str]:
    """Return the sort key of an import line."""
    return "numpy" in line, line.startswith("from"), line


def _literal(settings: dict[str, Any]) -> str:
    """Return the settings as a Python literal, with several entries to a line where pprint would give each its own."""
    sides = {key: value for key, value in settings.items() if key in ROLES and value}
    lines = ["{", *_pack_entries({key: value for key, value in settings.items() if key not in sides}, "    ")]
    for role, side in sides.items():
        first, *others = _pack_entries(side, " " * len(f"    {role!r}: {{"))
        lines += [f"    {role!r}: {{{first.lstrip()}", *others]
        lines[-1] = lines[-1].removesuffix(",") + "},"
    return "\n".join([*lines, "}"])


def _pack_entries(entries: dict[str, Any], indent: str) -> list[str]:
    """Return the entries of a dictionary, as many to a line as fit."""
    lines: list[str] = []
    for key, value in entries.items():
        entry = f"{key!r}: {pprint.pformat(value, width=WIDTH - 20, sort_dicts=False)},"
        entry = entry.replace("\n", "\n" + indent * 2)
        if lines and len(lines[-1]) + len(entry) < WIDTH:
            lines[-1] += f" {entry}"
        else:
            lines.append(indent + entry)
    return lines


def read_settings(path: Path) -> dict[str, Any]:
    """Return the settings in a repro.py, which is parsed and never run."""
    with contextlib.suppress(SyntaxError, ValueError, KeyError, TypeError):
        for statement in ast.parse(path.read_bytes()).body:
            if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "SETTINGS":
                settings = ast.literal_eval(statement.value)
                sides_are_plain = _is_plain(settings["reference"]) and _is_plain(settings["target"])
                if settings["version"] <= SETTINGS_VERSION and sides_are_plain:
                    return settings
    raise UsageError(f"{path} is not a script that this ortreduce knows; upgrade, or give --reference and --target")


def _is_plain(side: dict[str, Any] | None) -> bool:
    """Return whether a stored side's provider, level and release are single words.

    A repro may come from a stranger, and these words end up in a side.
    """
    return side is None or all(re.fullmatch(r"[\w.+-]+", side[key]) for key in ("provider", "opt", "seen_with"))


def settings_of(repro: Repro) -> dict[str, Any]:
    """Return the dictionary that repro.py holds as SETTINGS."""
    sides = {role: side.for_session() for role, side in _sides(repro).items()}
    for role, side in sides.items():
        side["seen_with"] = repro.setups[role].release if role in repro.setups else "0"
        if repro.cost:
            side |= {"package": repro.setups[role].side.engine.packages[0], "device": repro.cost.devices[role]}
    return {
        "version": SETTINGS_VERSION,
        "failure": repro.failure.category,
        "message": repro.failure.text,
        "reference": sides.get("reference"),
        "target": sides.get("target"),
        "tolerance": repro.tolerance._asdict(),
        "timeout": repro.timeout,
        "sessions": repro.sessions,
        "processes": PROCESSES_IF_FLAKY if repro.sessions > 1 else 1,
        "state": repro.case.state_positions,
        **(_settings_of_cost(repro.cost) if repro.cost else {}),
    }


def _settings_of_cost(cost: ReproCost) -> dict[str, Any]:
    return {
        "ratio": cost.ratio,
        "turns": TURNS if cost.gauge.kind == SLOW else 1,
        "seconds_for_growth": SECONDS_FOR_GROWTH if cost.gauge.is_growth else 0,
        "is_resident": cost.gauge.is_resident,
        "recorded": float(f"{cost.reference:.4g}"),
        "machine": [processor_name(), os.cpu_count()],
        "drawn": dict(cost.drawn),
    }


class Definition(NamedTuple):
    """A Definition is one top-level function, class or constant of the `standalone` package."""

    source: str  # with the comments above it
    uses: frozenset[str]
    is_constant: bool


class SourceFile(NamedTuple):
    """A SourceFile holds the names that one module of `standalone` defines and imports."""

    defined: dict[str, Definition]
    borrowed: dict[str, Place]  # the names that it imports from other modules of `standalone`
    imports: dict[str, tuple[str, str]]  # from other packages: the package, and the name taken from it if any


def join_definitions(wanted: Iterable[Place]) -> tuple[list[str], str]:
    """Return the import lines and the code for the wanted definitions. Each definition follows those that it uses."""
    imports: set[tuple[str, str]] = set()
    found: dict[Definition, None] = {}
    seen: set[Place] = set()

    def add(module: str, name: str) -> None:
        if (module, name) in seen:
            return
        seen.add((module, name))
        defined, borrowed, foreign = _parse_module(module)
        if name in defined:
            for used in sorted(defined[name].uses):
                add(module, used)
            found[defined[name]] = None
        elif name in borrowed:
            add(*borrowed[name])
        elif name in foreign:
            imports.add(foreign[name])

    for place in wanted:
        add(*place)
    # A constant that uses no definition can stand with the others at the top.
    names = {name for module, name in seen if name in _parse_module(module).defined}
    first = [one for one in found if one.is_constant and names.isdisjoint(one.uses)]
    blocks = ["\n".join(one.source for one in first), *(one.source for one in found if one not in first)]
    return list(_import_lines(imports)), "\n\n\n".join(filter(None, blocks))


def _import_lines(imports: set[tuple[str, str]]) -> Iterator[str]:
    yield from sorted(f"import {package}" for package, name in imports if not name)
    for package in sorted({package for package, name in imports if name}):
        yield f"from {package} import {', '.join(sorted(name for other, name in imports if other == package and name))}"


@cache
def _parse_module(module: str) -> SourceFile:
    """Parse a module of `standalone`, such as "engines.command"."""
    text = Path(standalone.__file__).parent.joinpath(*module.split(".")).with_suffix(".py").read_text("utf-8")
    lines, found, start = text.splitlines(), SourceFile({}, {}, {}), 0
    for statement in ast.parse(text).body:
        source, start = "\n".join(lines[start : statement.end_lineno]).strip(), statement.end_lineno or 0
        if isinstance(statement, ast.Import):
            for one in statement.names:
                found.imports[one.asname or one.name.partition(".")[0]] = ast.unparse(one), ""
        elif isinstance(statement, ast.ImportFrom) and statement.level:
            found.borrowed.update({one.name: (_sibling(module, statement), one.name) for one in statement.names})
        elif isinstance(statement, ast.ImportFrom):
            found.imports.update({one.name: (statement.module or "", one.name) for one in statement.names})
        else:
            names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            uses = frozenset(node.id for node in names if isinstance(node.ctx, ast.Load))
            is_block = isinstance(statement, ast.FunctionDef | ast.ClassDef)
            if is_block:
                made = [getattr(statement, "name", "")]
            else:
                made = [node.id for node in names if isinstance(node.ctx, ast.Store)]
            found.defined.update(dict.fromkeys(made, Definition(source, uses, not is_block)))
    return found


def _sibling(module: str, statement: ast.ImportFrom) -> str:
    """Return the module of `standalone` that a relative import names."""
    package = f"standalone.{module}".rpartition(".")[0]
    return resolve_name("." * statement.level + (statement.module or ""), package).removeprefix("standalone.")
