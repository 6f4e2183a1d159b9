"""repro.py: the standalone modules that the workers run, joined into one file, and the repro's settings."""

import ast
import pprint
import re
from pathlib import Path
from typing import Any

from .. import standalone
from ..errors import UsageError
from ..explain.findings import PublicSetup, Repro
from ..model.io.save import MARKER

WITH_SIDES = ("lifetime", "archive", "packed_types", "engines/onnx_runtime", "compare", "replay")
WITH_COMMAND = ("lifetime", "archive", "engines/command")
SETTINGS_VERSION = 1
HEAD = f'''# {MARKER}
"""Shows a failure in ONNX Runtime on the .onnx and .npz files beside this one. Needs numpy and onnxruntime.

The last line is REPRODUCED (exit status 1) or NOT REPRODUCED (0). Status 2 means that it cannot tell.
"""

from __future__ import annotations

'''


def script(repro: Repro) -> str:
    imports, parts = set(), []
    for module in WITH_SIDES if repro.target else WITH_COMMAND:
        source = standalone_source(module)
        imports |= set(re.findall(r"^(?:import \w.*|from [a-z]+ import .*)$", source, re.MULTILINE))
        body = re.sub(r"^(import|from) .*\n", "", source, flags=re.MULTILINE)
        parts.append(re.sub(r'\A"""(.*)"""\n+', r"# \1\n", body).rstrip())
    settings = pprint.pformat(_settings(repro), width=110, sort_dicts=False)
    ending = 'if __name__ == "__main__":\n    sys.exit(main(SETTINGS))\n'
    ordered = sorted(imports, key=lambda line: (line.startswith("from"), line))
    return HEAD + "\n".join(ordered) + "\n\n\n".join([f"\n\nSETTINGS = {settings}", *parts, ending])


def standalone_source(module: str) -> str:
    return Path(standalone.__file__).parent.joinpath(f"{module}.py").read_text("utf-8")


def read_settings(path: Path) -> dict[str, Any]:
    """The settings in a repro.py, which is parsed and never run."""
    try:
        for statement in ast.parse(path.read_bytes()).body:
            if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "SETTINGS":
                settings = ast.literal_eval(statement.value)
                if settings["version"] <= SETTINGS_VERSION and all(
                    map(_is_plain, (settings["reference"], settings["target"]))
                ):
                    return settings
    except (SyntaxError, ValueError, KeyError, TypeError):
        pass
    raise UsageError(f"{path} is not a script that this ortreduce knows; upgrade, or give --reference and --target")


def _is_plain(side: dict[str, Any] | None) -> bool:
    """A repro may come from a stranger, and these words end up in a side."""
    return side is None or all(re.fullmatch(r"[\w.+]+", side[key]) for key in ("provider", "opt", "seen_with"))


def _settings(repro: Repro) -> dict[str, Any]:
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
    }
