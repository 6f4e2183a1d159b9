"""With no --target, several are tried in turn. The page and the fixed model are about the one that is reported."""

from pathlib import Path

import pytest

import reducer
from reducer.runtime import defaults, sides
from tests import support
from tests.support import noise, parse, standin


@pytest.fixture
def machine_has(monkeypatch):
    def have(*targets):
        plan = defaults.Plan(None, [sides.parse(target) for target in targets])
        monkeypatch.setattr(defaults, "_whatever_this_machine_has", lambda: plan)

    return have


def test_the_page_shows_the_errors_of_the_gravest_target(machine_has):
    model = parse("g (float[50] x) => (float[50] y, float[50] r) { r = RandomUniformLike (x) y = Softsign (x) }")
    machine_has("cpu", standin(when="session.model.graph.node[0].op_type == 'RandomUniformLike'"))
    result = reducer.reduce(**support.write(model))
    assert result.verdict == "unexplained" and "Also tried cpu,opt=all:" in result.summary
    assert "The error of each output" in Path("private-repro.html").read_text("utf-8")


def test_no_model_is_fixed_for_a_target_that_is_not_reported(machine_has):
    """The first target only rounds in TF32, which has a cure. The second has a bug that has none."""
    model = parse("g (float[4,6] x) => (float[4,6] y) { y = MatMul (x, w) }", w=noise(6, 6))
    given = support.write(model, {"x": noise(4, 6)})
    rounds = standin(op="MatMul", provider="cuda", gain=1.0005, when="session.options.get('use_tf32') != '0'")
    alone = reducer.reduce(**given, target=rounds, fix="alone.onnx")
    assert alone.verdict == "tf32" and Path("alone.onnx").exists(), alone.summary

    machine_has(rounds, standin(op="MatMul", effect="error", message="no kernel"))
    result = reducer.reduce(**given, fix="fixed.onnx")
    assert result.verdict == "bug" and "No fixed model was written" in result.summary
    assert not Path("fixed.onnx").exists()
