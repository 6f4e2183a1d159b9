import os
import re
import shutil
import subprocess
from pathlib import Path

import onnx
import pytest

import reducer
from tests import support

FORM = [
    *("Describe the issue", "To reproduce", "Urgency", "Platform", "OS Version", "ONNX Runtime Installation"),
    *("ONNX Runtime Version or Commit ID", "ONNX Runtime API", "Architecture", "Execution Provider"),
    "Execution Provider Library Version",
]
HOSTILE = "</td></title><script>document.title='owned'</script><img src=x onerror=\"document.title='owned'\">"


def test_the_issue_has_the_forms_fields_and_a_model_that_parses():
    reducer.reduce(**support.real_bug())
    text = Path("repro.md").read_text()
    assert re.findall(r"^### (.*)", text, re.MULTILINE) == FORM
    assert "\n# [Default CPU] Transpose, MatMul: gives wrong values\n" in text
    assert [node.op_type for node in onnx.parser.parse_model(text.split("```")[1]).graph.node] == support.operators()


def test_the_page_in_a_real_browser(tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("needs Chromium on the PATH")
    given = support.real_bug()
    model = onnx.load("model.onnx")
    for node in model.graph.node:
        node.name += HOSTILE
    onnx.save(model, "model.onnx")
    reducer.reduce(**given)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    address = Path("private-repro.html").resolve().as_uri()
    dom = subprocess.run([browser, *flags, "--dump-dom", address], capture_output=True, text=True, timeout=120).stdout

    assert "<title>Private: cpu" in dom
    assert "<script" not in dom and "<img" not in dom and "http://" not in dom and "https://" not in dom
    assert "Transpose_columns&lt;/td&gt;" in dom
    heights = [float(y) for y in re.findall(r'<circle cx="[\d.]+" cy="([\d.]+)"', dom)]
    assert len(heights) > 8 and min(heights) < heights[0] - 40  # the error peaks far above the rounding at the start
    assert all(part in dom for part in ('<line class="fault"', "Reference: cpu", "Target: cpu", "real values"))
