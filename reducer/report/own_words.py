"""What our shared reports say whatever the model is. A user's name that is also such a word gives nothing away."""

import ast
from functools import cache
from pathlib import Path
from types import ModuleType

from ..cure import workarounds
from ..explain import opinion, shares, twins
from ..runtime import api_lines, machine, native_tool, trackers
from ..runtime.providers import PROVIDERS
from ..standalone import compare
from . import engine_terms, issue, script, snippet, wording
from .join import join


@cache
def by_suffix() -> dict[str, str]:
    issue_writers = (issue, snippet, api_lines, engine_terms, trackers, wording, shares, compare, native_tool, machine)
    experiments = (opinion, twins, workarounds)
    engines = {f"engines.{provider.engine.module}" for provider in PROVIDERS.values()}
    imports, sections = join(["replay", *engines])
    copied = [*imports, *sections]
    return {
        ".md": "\n".join(map(_literals, (*issue_writers, *experiments))),
        ".py": "\n".join([_literals(script), *copied]),
    }


def _literals(module: ModuleType) -> str:
    """The strings in a module's code. Its names, comments and doc strings are never printed."""
    nodes = list(ast.walk(ast.parse(Path(module.__file__ or "").read_bytes())))
    doc_strings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in doc_strings)
    return "\n".join(value for value in constants if isinstance(value, str))
