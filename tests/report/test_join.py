import ast
import subprocess
import sys
from collections import Counter

import pytest

from reducer.report.script import join_definitions
from reducer.runtime.providers import PROVIDERS, PYTORCH

IN_SCRIPTS = [one.engine for one in PROVIDERS.values() if one.engine is not PYTORCH]  # a module is never a repro's side
ENGINES = sorted({(f"engines.{engine.module}", engine.session_class) for engine in IN_SCRIPTS})


def defined_by(wanted):
    imports, code = join_definitions(wanted)
    defined = Counter()
    for statement in ast.parse("\n".join([*imports, code])).body:
        assert not getattr(statement, "level", 0)
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            defined[statement.name] += 1
        elif isinstance(statement, ast.Assign):
            defined.update(name.id for name in ast.walk(statement.targets[0]) if isinstance(name, ast.Name))
    return defined


def test_all_engines_fit_in_one_script():
    defined = defined_by([("replay", "replay"), ("replay", "run_on"), ("replay", "is_wrong"), *ENGINES])
    assert [name for name, count in defined.items() if count > 1] == []
    assert {"replay", "OnnxRuntime", "OnnxReference", "read_feeds"} <= defined.keys()


def test_what_is_not_used_is_left_out():
    defined = defined_by([("replay", "replay"), ("replay", "run_plainly")])
    assert "run_plainly" in defined and defined.keys().isdisjoint({"Feeder", "difference", "OnnxRuntime"})


@pytest.mark.parametrize("engine", [one for one in ENGINES if one[1]], ids=str)
def test_nothing_that_is_used_is_left_out(engine, tmp_path):
    imports, code = join_definitions([("replay", "replay"), ("replay", "run_on"), engine])
    (tmp_path / "joined.py").write_text("\n".join(["from __future__ import annotations", *imports, code]), "utf-8")
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821", tmp_path / "joined.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
