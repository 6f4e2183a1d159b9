import ast
from collections import Counter

from reducer.report.join import join
from reducer.runtime.providers import PROVIDERS


def test_all_engines_fit_in_one_script():
    imports, sections = join(["replay", *(f"engines.{provider.engine.module}" for provider in PROVIDERS.values())])
    text = "\n".join(["from __future__ import annotations", *imports, *sections])
    defined = Counter()
    for statement in ast.parse(text).body:
        assert not getattr(statement, "level", 0)
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            defined[statement.name] += 1
        elif isinstance(statement, ast.Assign):
            defined.update(name.id for name in ast.walk(statement.targets[0]) if isinstance(name, ast.Name))
    assert [name for name, count in defined.items() if count > 1] == []
    assert {"replay", "replay_command", "OnnxRuntime", "OnnxReference", "read_feeds"} <= defined.keys()
