"""Copy definitions of the `standalone` package, and all that they use, into one file."""

import ast
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

from .. import standalone

Place = tuple[str, str]  # a module, as in "engines.command", and a name in it


class Definition(NamedTuple):
    source: str  # with the comments above it
    uses: frozenset[str]
    is_constant: bool


class Module(NamedTuple):
    defined: dict[str, Definition]
    borrowed: dict[str, Place]  # from its siblings
    imports: dict[str, tuple[str, str]]  # of other packages: the package, and the name taken from it if any


def join(wanted: Iterable[Place]) -> tuple[list[str], str]:
    """The lines of imports, and the code, in which each definition follows those that it uses."""
    imports: set[tuple[str, str]] = set()
    found: dict[Definition, None] = {}
    seen: set[Place] = set()

    def add(module: str, name: str) -> None:
        if (module, name) in seen:
            return
        seen.add((module, name))
        defined, borrowed, foreign = _module(module)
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
    names = {name for module, name in seen if name in _module(module).defined}
    first = [one for one in found if one.is_constant and names.isdisjoint(one.uses)]
    blocks = ["\n".join(one.source for one in first), *(one.source for one in found if one not in first)]
    return list(_import_lines(imports)), "\n\n\n".join(filter(None, blocks))


def _import_lines(imports: set[tuple[str, str]]) -> Iterator[str]:
    yield from sorted(f"import {package}" for package, name in imports if not name)
    for package in sorted({package for package, name in imports if name}):
        yield f"from {package} import {', '.join(sorted(name for other, name in imports if other == package and name))}"


@cache
def _module(module: str) -> Module:
    text = Path(standalone.__file__).parent.joinpath(*module.split(".")).with_suffix(".py").read_text("utf-8")
    lines, found, start = text.splitlines(), Module({}, {}, {}), 0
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
            made = (
                [getattr(statement, "name", "")]
                if is_block
                else [one.id for one in names if isinstance(one.ctx, ast.Store)]
            )
            found.defined.update(dict.fromkeys(made, Definition(source, uses, not is_block)))
    return found


def _sibling(module: str, statement: ast.ImportFrom) -> str:
    package = f"standalone.{module}".rpartition(".")[0]
    return resolve_name("." * statement.level + (statement.module or ""), package).removeprefix("standalone.")
