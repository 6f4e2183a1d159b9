import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import reducer
from reducer.explain import evidence
from reducer.report import snippet
from reducer.report.issue import readable_model
from tests import support
from tests.support import SOFTSIGN, noise, parse, standin

FORM = [
    *("Describe the issue", "To reproduce", "Urgency", "Platform", "OS Version", "ONNX Runtime Installation"),
    *("ONNX Runtime Version or Commit ID", "ONNX Runtime API", "Architecture", "Execution Provider"),
    "Execution Provider Library Version",
]
HOSTILE = "</td></title><script>document.title='owned'</script><img src=x onerror=\"document.title='owned'\">"


def issue():
    return Path("repro.md").read_text("utf-8")


@pytest.mark.processes
def test_the_issue_speaks_the_runtimes_language_and_needs_no_attachment():
    result = reducer.reduce(**support.real_bug())
    assert re.findall(r"^### (.*)", issue(), re.MULTILINE) == FORM
    assert "\n# Transpose, MatMul: CPUExecutionProvider gives wrong values with ORT_ENABLE_ALL\n" in issue()
    assert "opt=" not in issue() and "disable=" not in issue()
    assert "= com.microsoft.FusedMatMul <" in issue() and "`MatmulTransposeFusion` in `disabled_optimizers`" in issue()
    assert "AssertionError" in support.pasted_script().stderr
    last = result.summary.splitlines()[-1]
    assert last.startswith("Next") and "microsoft/onnxruntime/issues?q=is%3Aissue+Transpose+MatMul " in last


@pytest.mark.processes
def test_a_reference_of_another_kind_gives_the_script_its_numbers():
    given = {**support.hidden(SOFTSIGN, blocks=2), "reference": "onnx-reference", "target": standin(provider="cuda")}
    assert "Softsign+CUDA" in reducer.reduce(**given).summary
    assert re.search(r"^expected = np.array\(.*# from ONNX ", issue(), re.MULTILINE)


@pytest.mark.processes
def test_the_script_for_an_error_ends_in_an_assertion_too():
    reducer.reduce(**support.hidden(SOFTSIGN, blocks=2), target=standin(effect="error", message="no such kernel"))
    assert 'raise AssertionError("the model does not run") from error' in issue()


def test_a_script_that_does_not_fail_is_not_published():
    target = standin(when="'snippet' not in __import__('sys').argv[0]")
    assert reducer.reduce(**support.hidden(SOFTSIGN, blocks=2), target=target).exit_code == 0
    assert "```python" not in issue() and "y0 = Softsign (x0)" in issue()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64", "bool"])
def test_the_scripts_numbers_have_the_repros_bits(dtype):
    with np.errstate(invalid="ignore"):
        array = np.array([[*noise(5) * 1e-6, *noise(5) * 99, -0.0, np.inf, -np.inf, np.nan]]).astype(dtype)
    for written in (array, array[0, 0, ...], array[:, :0]):
        read = eval(snippet._literal(written), {"np": np})
        assert (read.shape, read.tobytes()) == (written.shape, written.tobytes())


@pytest.mark.parametrize("type_name", ["FLOAT16", "BFLOAT16", "FLOAT8E4M3FN"])
def test_narrow_floats_are_shown_as_numbers(type_name):
    model = parse("g (float[2] x) => (float[2] y) { y = Neg (x) }")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, type_name))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([3, -0.5], dtype), "w0"))
    assert "{3.0,-0.5}" in readable_model(model)


def test_a_twin_takes_only_its_own_attributes_choices():
    resize = onnx.defs.get_schema("Resize", 19)
    assert evidence._alternatives(resize, "nearest_mode", "floor") == [
        "round_prefer_floor",
        "round_prefer_ceil",
        "ceil",
    ]


def test_an_invalid_model_goes_to_its_converters_authors():
    model = parse("g (float[3] x) => (float[3] y) { a = Neg (x) y = Add (a, w) }", w=np.float16([1, 2, 3]))
    result = reducer.reduce(**support.write(model, {"x": noise(3)}), target="cpu")
    assert result.verdict == "fails_on_both" and "ONNX's checker says" in result.summary
    assert "exporter or converter" in result.summary.splitlines()[-1] and "github.com" not in result.summary
    assert "ONNX's checker refuses this model" in issue()


def test_a_run_with_nothing_to_reduce_gets_a_page_and_spares_an_earlier_repro():
    given = support.real_bug()
    reducer.reduce(**given)
    earlier = {name: Path(name).read_bytes() for name in support.files()}
    result = reducer.reduce(**{**given, "target": "cpu,opt=none"})
    assert (result.exit_code, [path.name for path in result.private]) == (1, ["private-repro.latest.html"])
    assert earlier == {name: Path(name).read_bytes() for name in earlier}


def in_browser(folder):
    browser = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("needs Chromium on the PATH")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={folder / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    address = Path("private-repro.html").resolve().as_uri()
    dom = subprocess.run([browser, *flags, "--dump-dom", address], capture_output=True, text=True, timeout=120).stdout
    assert "<title>Private: " in dom
    assert "<script" not in dom and "<img" not in dom and "http://" not in dom and "https://" not in dom
    return dom


def with_hostile_names(given):
    model = onnx.load("model.onnx")
    for node in model.graph.node:
        node.name += HOSTILE
    onnx.save(model, "model.onnx")
    return given


def test_the_page_of_a_healthy_model_in_a_real_browser(tmp_path):
    given = with_hostile_names(support.hidden(SOFTSIGN))
    assert reducer.reduce(**given, target=standin(gain=1.0005)).exit_code == 1
    dom = in_browser(tmp_path)
    assert re.search(r"<td>/acme_nightjar/\w+</td><td>the relative error is 0\.0\d+%", dom)
    assert dom.count("<circle") > 8 and "Your file ran on your 1 sample" in dom and "--atol" in dom


def test_the_page_in_a_real_browser(tmp_path):
    reducer.reduce(**with_hostile_names(support.real_bug()))
    dom = in_browser(tmp_path)
    in_model, in_repro = re.findall(r'<svg class="graph".*?</svg>', dom, re.DOTALL)
    assert in_model.count('<g class="blamed"') == 2 and in_model.count('<g class="other"') >= 4
    assert re.findall(r'class="title"[^>]*>(\w+)', in_repro) == ["x0", "w0", "Transpose", "MatMul", "y0"]
    assert in_repro.count("<path") == 4
    assert "Transpose_columns&lt;/td&gt;" in dom
    heights = [float(y) for y in re.findall(r'<circle cx="[\d.]+" cy="([\d.]+)"', dom)]
    assert len(heights) > 8 and min(heights) < heights[0] - 40  # the error peaks far above the rounding at the start
    assert all(part in dom for part in ('<line class="fault"', "Reference: cpu", "Target: cpu", "real values"))
