"""Join modules of the `standalone` package, and all that they import from it, into one file."""

import ast
from collections.abc import Iterable
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

from .. import standalone


class Joined(NamedTuple):
    imports: list[str]  # of other packages
    sections: list[str]  # the rest of each module, after those that it needs


def join(modules: Iterable[str]) -> Joined:
    """`modules` are named from the package, as in "engines.command"."""
    imports: set[str] = set()
    sections: dict[str, str] = {}
    for module in modules:
        _add(module, imports, sections)
    plain_first = sorted(imports, key=lambda line: (line.startswith("from"), line))
    return Joined(plain_first, list(sections.values()))


def _add(module: str, imports: set[str], sections: dict[str, str]) -> None:
    if module in sections:
        return
    source = Path(standalone.__file__).parent.joinpath(*module.split(".")).with_suffix(".py").read_text("utf-8")
    tree = ast.parse(source)
    head = [statement for statement in tree.body if isinstance(statement, ast.Import | ast.ImportFrom)]
    for statement in head:
        if isinstance(statement, ast.Import):
            imports.add(ast.unparse(statement))
        elif statement.level:
            _add(_sibling(module, statement), imports, sections)
        elif statement.module != "__future__":
            imports.update(f"from {statement.module} import {ast.unparse(name)}" for name in statement.names)
    title = [f"# {line}" for line in (ast.get_docstring(tree) or "").splitlines()]
    code = "\n".join(source.splitlines()[head[-1].end_lineno :]).strip()
    sections[module] = "\n".join([*title, code])


def _sibling(module: str, statement: ast.ImportFrom) -> str:
    package = f"standalone.{module}".rpartition(".")[0]
    return resolve_name("." * statement.level + (statement.module or ""), package).removeprefix("standalone.")
