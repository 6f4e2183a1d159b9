"""Failures that a plain run() does not show."""

from pathlib import Path

import numpy as np
import pytest

import reducer
from tests import support
from tests.support import SOFTSIGN, assert_clean_repro, needs_gpu, noise, parse, standin

ANYWHERE = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.mark.parametrize(("effect", "key"), [("accumulates", "io=binding"), ("race", "threads=3")])
@pytest.mark.processes
def test_a_failure_that_needs_a_way_of_feeding(effect, key):
    given, target = support.hidden(SOFTSIGN, blocks=3), standin(effect=effect)
    assert reducer.reduce(**given, target=target).verdict == "agree"
    result = reducer.reduce(**given, target=f"{target},{key}")
    assert_clean_repro(result, ["Softsign"])
    assert result.findings["needs"] == {key: True}
    term = "I/O binding" if key == "io=binding" else "3 threads that call one session"
    assert f"It needs {term}: it passes without." in Path("repro.md").read_text()
    support.assert_script_tells_them_apart(target)


@pytest.mark.processes
def test_a_failure_that_needs_neither():
    given = support.real_bug(blocks=3)
    result = reducer.reduce(**{**given, "target": given["target"] + ",io=binding,threads=2"})
    assert_clean_repro(result, ["Transpose", "MatMul"])
    assert result.findings["needs"] == {"io=binding": False, "threads=2": False}
    assert "binding" not in support.issue_script() and "Thread" not in support.issue_script()


@pytest.mark.parametrize("provider", ANYWHERE)
@pytest.mark.parametrize("keys", ["io=binding", "threads=4", "io=binding,threads=4"])
def test_outputs_whose_shapes_depend_on_values_are_no_failure(provider, keys):
    model = parse("g (float[N,6] x) => (int64[2,?] y, float[N,6] z) { z = Relu (x) y = NonZero (z) }")
    samples = [{"x": noise(4, 6, seed=seed)} for seed in range(3)]
    assert reducer.reduce(model, inputs=samples, target=f"{provider},{keys}").verdict == "agree"


def test_strings_cannot_be_bound_and_are_fed_plainly():
    model = parse("g (string[2] x) => (string[2] y) { y = Identity (x) }")
    assert reducer.reduce(model, inputs={"x": np.array(["a", "bc"])}, target="cpu,io=binding").verdict == "agree"


def test_build_only_finds_a_failure_at_load_and_runs_nothing():
    result = reducer.reduce(**support.hidden(SOFTSIGN, blocks=3), target=standin(effect="crash") + ",build_only=1")
    assert (result.exit_code, result.findings["explanation"]) == (1, "Default CPU builds the model. It was not run.")


@pytest.mark.parametrize(
    ("sides", "complaint"),
    [
        ({"target": "cpu,threads=0"}, "from 1 to 256"),
        ({"target": "cpu,io=bindng"}, "did you mean 'binding'"),
        ({"target": "onnx-reference,io=binding"}, "has no option 'io'"),
        ({"reference": "cpu,build_only=1"}, "has to run the model"),
    ],
)
def test_bad_keys(sides, complaint):
    with pytest.raises(reducer.UsageError, match=complaint):
        reducer.reduce(SOFTSIGN, **sides)


def test_a_cuda_graph_is_refused_samples_of_several_shapes():
    model = parse("g (float[N] x) => (float[N] y) { y = Relu (x) }")
    with pytest.raises(reducer.UsageError, match="samples differ in shape"):
        reducer.reduce(
            model, inputs=[{"x": noise(2)}, {"x": noise(3)}], target=standin(provider="cuda") + ",enable_cuda_graph=1"
        )


@needs_gpu
def test_a_healthy_model_in_a_cuda_graph():
    result = reducer.reduce(**support.hidden(), target="cuda,enable_cuda_graph=1,use_tf32=0")
    assert (result.verdict, "io=binding" in result.findings["target"]) == ("agree", True)


@needs_gpu
@pytest.mark.parametrize("keys", ["io=binding", "threads=4"])
def test_a_real_cuda_bug_is_still_reduced(keys):
    given = support.real_bug("cuda_max_pool_ties")
    result = reducer.reduce(**{**given, "target": f"{given['target']},{keys}"})
    assert result.exit_code == 0, result.summary
    assert (len(support.operators()), result.findings["needs"]) == (1, {keys: False})
