"""ONNX's own evaluator as a side, and the rule that only runtime/ knows engines and providers by name."""

import ast
import re
from pathlib import Path

import ml_dtypes
import pytest

import reducer
from reducer.runtime import providers
from tests import support
from tests.support import SOFTSIGN, assert_clean_repro, hidden, noise, parse, standin

pytestmark = pytest.mark.processes


def test_as_the_reference_it_finds_a_kernel_that_is_wrong_at_every_level():
    given, wrong = hidden(SOFTSIGN, width=64), standin(gain=1.3)
    assert reducer.reduce(**given, reference=f"{wrong},opt=none", target=wrong).exit_code == 1
    assert_clean_repro(reducer.reduce(**given, reference="onnx-reference", target=wrong), ["Softsign"])
    assert "numpy, onnx and onnxruntime" in Path("repro.md").read_text()
    assert support.run_script("repro.py", "--target-python", support.interpreter_of(wrong)) == (1, "REPRODUCED")
    assert support.run_script("repro.py") == (0, "NOT REPRODUCED")


def test_as_the_target():
    assert reducer.reduce(**hidden(SOFTSIGN), target="onnx-reference").verdict == "agree"
    assert_clean_repro(reducer.reduce(**hidden(SOFTSIGN), reference=standin(), target="onnx-reference"), ["Softsign"])


def test_types_that_numpy_lacks_cross_it():
    model = parse("g (bfloat16[4] x) => (bfloat16[4] y) { y = Identity (x) }")
    feed = {"x": noise(4).astype(ml_dtypes.bfloat16)}
    assert "identical" in reducer.reduce(model, inputs=feed, reference="onnx-reference", target="cpu").summary


def test_it_is_stopped_like_any_other_side():
    text = """g (float[2] x) => (float[2] y) { y = Loop (n, go, x) <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w) {
        d = Identity (c) w = Neg (v) }> }"""
    given = support.write(parse(text, n=10**15, go=True))
    result = reducer.reduce(**given, reference="none", target="onnx-reference", timeout=1, time_limit=0)
    assert result.findings["failure"]["kind"] == "hang"


@pytest.mark.parametrize("key", ["opt=none", "ort=1.20.1", "use_tf32=0"])
def test_it_takes_no_settings_of_onnx_runtime(key):
    with pytest.raises(reducer.UsageError, match="'onnx-reference' has no option"):
        reducer.reduce(**support.write(SOFTSIGN), reference=f"onnx-reference,{key}")


def test_nothing_above_runtime_names_a_provider_or_a_runners_class():
    labels = [provider.label for provider in providers.PROVIDERS.values() if provider.engine.optimizes]
    named = re.compile(rf"^({'|'.join(providers.NAMES)})(,|$)|\b({'|'.join(labels)})\b(?!\|)")
    found = []
    for layer in ("pipeline", "report", "explain", "privacy", "search", "rounding", "oracle"):
        for path in (support.ROOT / "reducer" / layer).rglob("*.py"):
            source = path.read_text("utf-8")
            constants = [node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)]
            found += [(path.name, text) for text in constants if isinstance(text, str) and named.search(text)]
            found += [(path.name, name) for name in re.findall(r"WorkerRunner|CommandRunner", source)]
    assert found == []
