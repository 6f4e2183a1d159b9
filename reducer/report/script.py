"""repro.py: the standalone modules that the workers run, joined into one file, and the repro's settings."""

import ast
import contextlib
import pprint
import re
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..explain.findings import PublicSetup, Repro
from ..model.io.save import MARKER
from . import wording
from .join import join

SETTINGS_VERSION = 1
HEAD = f'''# {MARKER}
"""Shows a failure on the .onnx and .npz files beside this one. Needs {{needs}}.

The last line is REPRODUCED (exit status 1) or NOT REPRODUCED (0). Status 2 means that it cannot tell.
"""

from __future__ import annotations

'''


def script(repro: Repro) -> str:
    engines = {role: setup.side.engine for role, setup in repro.setups.items()}
    if engines:
        modules = [*(f"engines.{engine.module}" for engine in engines.values()), "replay"]
        classes = ", ".join(f'"{role}": {engine.session_class}' for role, engine in engines.items())
        call = f"replay(SETTINGS, {{{classes}}})"
    else:
        modules, call = ["engines.command"], "replay_command(SETTINGS)"
    imports, sections = join(modules)
    head = HEAD.format(needs=wording.needs(engines.values())) + "\n".join(imports)
    settings = pprint.pformat(settings_of(repro), width=110, sort_dicts=False)
    ending = f'if __name__ == "__main__":\n    sys.exit({call})\n'
    return "\n\n\n".join([f"{head}\n\nSETTINGS = {settings}", *sections, ending])


def read_settings(path: Path) -> dict[str, Any]:
    """The settings in a repro.py, which is parsed and never run."""
    with contextlib.suppress(SyntaxError, ValueError, KeyError, TypeError):
        for statement in ast.parse(path.read_bytes()).body:
            if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "SETTINGS":
                settings = ast.literal_eval(statement.value)
                sides_are_plain = _is_plain(settings["reference"]) and _is_plain(settings["target"])
                if settings["version"] <= SETTINGS_VERSION and sides_are_plain:
                    return settings
    raise UsageError(f"{path} is not a script that this ortreduce knows; upgrade, or give --reference and --target")


def _is_plain(side: dict[str, Any] | None) -> bool:
    """A repro may come from a stranger, and these words end up in a side."""
    return side is None or all(re.fullmatch(r"[\w.+-]+", side[key]) for key in ("provider", "opt", "seen_with"))


def settings_of(repro: Repro) -> dict[str, Any]:
    def side(setup: PublicSetup | None) -> dict[str, Any] | None:
        return {**setup.side.for_session(), "seen_with": setup.release} if setup else None

    return {
        "version": SETTINGS_VERSION,
        "failure": repro.failure.category,
        "message": repro.failure.text,
        "reference": side(repro.reference),
        "target": side(repro.target),
        "tolerance": repro.tolerance._asdict(),
        "timeout": repro.timeout,
        "sessions": repro.sessions,
        "state": repro.case.state_positions,
    }
