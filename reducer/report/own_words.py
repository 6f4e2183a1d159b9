"""Collect the words that our shared files hold whatever the model is.

A user's name that is also such a word gives nothing away.
"""

import ast
from functools import cache
from pathlib import Path
from types import ModuleType

from .. import standalone
from ..cure import workarounds
from ..explain import evidence
from ..export import narrow, program, trials
from ..model import save
from ..runtime import api_lines, machine, trackers
from ..standalone import compare
from . import costs, issue, script, snippet, torch_repro, web_page, wording


@cache
def by_suffix() -> dict[str, str]:
    """Return, for each kind of shared file, a text with all the words that our own code can put into it."""
    issue_writers = (issue, costs, snippet, api_lines, trackers, wording, compare, machine)
    experiments = (evidence, workarounds)
    folder = Path(standalone.__file__).parent
    copied = [path.read_text("utf-8") for path in (*folder.glob("*.py"), *folder.glob("engines/*.py"))]
    return {
        ".md": "\n".join(map(_literals, (*issue_writers, *experiments))),
        ".py": "\n".join([_literals(script), *copied]),
        ".html": "\n".join([_literals(web_page), web_page.TEMPLATE.read_text("utf-8"), *map(_literals, issue_writers)]),
    }


@cache
def of_torch_repro() -> str:
    """Return a text with all the words that our own code can put into a repro for PyTorch."""
    return "\n".join(map(_literals, (torch_repro, program, narrow, trials, wording, save)))


@cache
def _literals(module: ModuleType) -> str:
    """Return the strings in a module's code. Its names, comments and docstrings are never printed."""
    nodes = list(ast.walk(ast.parse(Path(module.__file__ or "").read_bytes())))
    doc_strings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in doc_strings)
    return "\n".join(value for value in constants if isinstance(value, str))
