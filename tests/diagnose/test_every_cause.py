"""A run goes on after the first cause, and loses nothing that it has found."""

import errno
from pathlib import Path

import numpy as np
import onnx
import pytest

import reducer
from corpus import bugs
from tests import support
from tests.support import noise, parse, standin

FUSED = "t{n} = Transpose <perm = [1, 0]> ({x}) m{n} = MatMul (t{n}, v)"
needs_the_fusion_bug = pytest.mark.skipif(
    not bugs.is_live("transposed_times_vector"), reason="the installed release has the fix"
)


def two_bugs():
    """One is in two places."""
    fused = " ".join(FUSED.format(n=n, x=x) for n, x in enumerate(["s", "c"]))
    body = f"s = Sin (x) c = Cos (x) {fused} y = Add (m0, m1) [soft] p = Softsign (x) z = Neg (p)"
    model = parse(f"g (float[6,5] x) => (float[5] y, float[6,5] z) {{ {body} }}", v=noise(6))
    return support.write(model, {"x": noise(6, 5, seed=1)})


@needs_the_fusion_bug
def test_each_bug_gets_a_repro_and_the_fix_cures_all():
    target = standin(gain=1.05)
    result = reducer.reduce(**two_bugs(), target=target, fix="fixed.onnx")
    causes = result.findings["causes"]
    assert result.summary.count("% of the error. A bug") == len(causes)
    assert [support.operators(name) for name in ("repro.onnx", "repro-2.onnx")] == [
        ["Transpose", "MatMul"],
        ["Softsign"],
    ]
    assert [cause["verdict"] for cause in causes] == ["bug", "bug"] and causes[1]["nodes"] == ["soft"]
    assert causes[0]["share"] > causes[1]["share"] and sum(cause["share"] for cause in causes) == pytest.approx(1)
    assert "repro-2.zip" in causes[1]["files"] and Path("repro-2.md") in result.shareable
    assert support.files("repro-3*") == []


@needs_the_fusion_bug
def test_a_second_repro_does_not_outlive_its_run():
    given = two_bugs()
    reducer.reduce(**given, target=standin())
    assert len(reducer.reduce(**given, target="cpu").findings["causes"]) == 1
    assert support.files("repro-2*") == []


def test_a_broken_conversion_does_not_hide_the_runtimes_bug():
    text = "g (float[4,6] x) => (float[4,6] y) { [scale] a = Mul (x, k) b = Sin (a) [soft] y = Softsign (b) }"
    onnx.save(parse(text, opset=18, k=np.float32(2)), "original.onnx")
    given = support.write(parse(text, opset=18, k=np.float32(3)), {"x": noise(4, 6)})
    result = reducer.reduce(**given, original="original.onnx", target=standin(), fix="fixed.onnx")
    found = [(cause["verdict"], cause["nodes"]) for cause in result.findings["causes"]]
    assert found == [("bug", ["soft"]), ("conversion", ["scale"])]
    assert result.findings["fix"]["share"] < 1e-6


def test_the_repro_is_delivered_when_the_disk_has_no_room_for_the_fixed_model(monkeypatch):
    def fill_disk(*given):
        assert Path("repro.zip").exists()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("reducer.report.fixed_file.write", fill_disk)
    result = reducer.reduce(**support.real_bug(blocks=3), fix="fixed.onnx")
    assert (result.exit_code, result.findings["fix"]) == (0, None) and "no room" in result.summary


def test_a_bug_that_later_nodes_damp_is_no_rounding():
    text = "g (float[4,6] x) => (float[4,6] y) { [soft] s = Softsign (x) d = Mul (s, faint) y = Add (x, d) }"
    given = support.write(parse(text, faint=np.float32(0.004)), {"x": noise(4, 6)})
    result = reducer.reduce(**given, target=standin(gain=1.25))
    assert (result.verdict, result.findings["nodes"]) == ("bug", ["soft"])


def test_one_step_among_the_smallest_numbers_of_float16_is_no_bug():
    text = "g (float16[64,8] x) => (float16[64,8] y) { s = Softsign (x) y = Mul (s, half) }"
    tiny = (noise(64, 8) * 1e-6).astype(np.float16)
    given = support.write(parse(text, half=np.float16(0.5)), {"x": tiny})
    assert reducer.reduce(**given, target=standin(op="Mul", gain=1.001)).verdict == "fp16_rounding"
