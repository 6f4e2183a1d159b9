"""Run the lines that export a model, and say in short why they have failed."""

from __future__ import annotations

import contextlib
import io
import re
import traceback
import warnings
from pathlib import Path
from typing import Any, Callable

import torch

COLOUR = re.compile(r"\x1b\[[0-9;]*m")
PATH = re.compile(r"""(?<![\w:/.])(?:[A-Za-z]:)?(?:[/\\][^\s/\\'"]+){2,}""")
MOST_CHARACTERS = 400


def run_quietly(code: str, names: dict[str, Any], model: Any) -> dict[str, Any] | None:
    """Run the code with these names. Return a description of its error, or None if it ends well.

    The exporters print the user's graph and paths, and none of that is passed on.
    """
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            with torch.enable_grad():
                exec(code, names)
        except Exception as error:
            return _describe(error, model)
    return None


def _describe(error: BaseException, model: Any) -> dict[str, Any]:
    """Return the first cause of an error. The errors around it hold advice to send in the model with its weights."""
    while error.__cause__ is not None:
        error = error.__cause__
    first_paragraph = COLOUR.sub("", str(error)).strip().split("\n\n")[0]
    # Tracing appends the node that it has stopped at, with the scopes and source lines around it.
    words = re.split(r"\s*\[Caused by the value|\nInputs:|\ngraph\(", first_paragraph)[0]
    text = PATH.sub(lambda path: re.split(r"[/\\]", path[0])[-1], " ".join(words.split()))
    names = {id(module): name for name, module in model.named_modules()}
    inside, line = [], ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        if id(frame.f_locals.get("self")) in names:
            inside.append(names[id(frame.f_locals["self"])])
            file = Path(frame.f_code.co_filename)
            line = line if Path(torch.__file__).parent in file.parents else f"line {number} of {file.name}"
    return {
        "kind": type(error).__name__,
        "text": text[:MOST_CHARACTERS],
        "inside": inside,
        "line": line,
        "lacks": error.name or "" if isinstance(error, ModuleNotFoundError) else "",
    }


def as_module(forward: Callable[..., Any], count: int, inner: Any) -> Any:
    """Return a module that owns `inner`, and passes its `count` arguments to `forward`.

    The exporters match sizes with named parameters, so `forward(self, *tensors)` would not do.
    """
    parameters = "".join(f"x{number}, " for number in range(count))
    method = eval(f"lambda self, {parameters}: forward({parameters})", {"forward": forward})
    module = type("Alone", (torch.nn.Module,), {"forward": method})().eval()
    module.inner = inner
    return module
