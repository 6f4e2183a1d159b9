"""--metric, --outputs and --mask, and the default for a lossy conversion."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import reducer
from reducer.oracle.metric import Metric, Ruling
from reducer.standalone.compare import Tolerance
from tests import support
from tests.support import noise, parse, standin

ENDS = "g (float[N,2] x, float[N,2] error, int64[N] real) => (float[N,2] y, float[N,2] z)"
RIGHT = np.float32([[10, 0], [0, 10], [1, 0], [3, 4]])
ERROR = np.float32([[0, 0], [0, 0], [0, 2], [1, -1]])  # the last two labels change


def compared(samples=None, command=reducer.compare, **flags):
    onnx.save(parse(ENDS + " { y = Identity (x) z = Neg (x) }"), "original.onnx")
    onnx.save(parse(ENDS + " { y = Add (x, error) z = Neg (x) }"), "model.onnx")
    samples = samples or [{"x": RIGHT, "error": ERROR, "real": [1, 1, 0, 0]}]
    return command("model.onnx", original="original.onnx", inputs=samples, target="cpu", **flags)


def test_each_kind_has_its_true_figure():
    def divergence(p, q):
        p, q = (np.exp(row) / np.exp(row).sum() for row in (p, q))
        return (p * np.log(p / q)).sum()

    figures = {"max": 0.2, "cosine": 5**-0.5, "top1": 0.5, "kl": np.mean(list(map(divergence, RIGHT, RIGHT + ERROR)))}
    assert compared(metric="max:1").findings["measures"]["y"] == pytest.approx(figures)
    for kind, figure in figures.items():
        loose, strict = (figure * 1.01, figure * 0.99)[:: 1 if kind in ("max", "kl") else -1]
        passing = 2 if kind == "top1" else 0  # a constant gets half of these labels right too
        assert [compared(metric=f"{kind}:{limit}").exit_code for limit in (loose, strict)] == [passing, 1]


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ({"outputs": "z"}, 0),
        ({"mask": "y=real"}, 0),
        ({"metric": "z=max:1"}, 1),
        ({"metric": [" y = MAX : 50% ", "z=max:0"]}, 0),
        ({"metric": "top1:0.5", "atol": 1}, 1),
        ({"metric": lambda expected, actual, inputs: (actual["y"] - expected["y"] == inputs["error"]).all()}, 0),
        ({"metric": lambda expected, actual, inputs: False, "outputs": "z"}, 1),
    ],
)
def test_what_counts_is_the_same_in_compare_and_in_a_reduction(flags, status):
    assert compared(**flags).exit_code == status
    assert (compared(command=reducer.reduce, **flags).verdict == "conversion") == bool(status)


def test_labels_are_counted_over_all_samples():
    samples = [{"x": RIGHT[rows], "error": ERROR[rows], "real": [1] * len(rows)} for rows in ([0, 1] * 4, [2])]
    passed, failed = (compared(samples, metric=f"top1:{limit}") for limit in (0.88, 0.9))
    assert [[one["ok"] for one in result.findings["samples"]] for result in (passed, failed)] == [[1, 1], [1, 0]]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"metric": "cosin:0.9"}, "did you mean 'cosine'"),
        ({"metric": "top1:99"}, "from 0 to 1"),
        ({"metric": "kl:nan"}, "needs a number"),
        ({"metric": "w=max:1"}, "no tensor 'w'"),
        ({"metric": "y=max:1", "outputs": "z"}, "not among --outputs"),
        ({"metric": "nowhere.py:f"}, "is not a file"),
        ({"metric": lambda *given: 1 / 0}, "has raised ZeroDivisionError"),
        ({"metric": lambda *given: 0.3}, "must return True or False"),
        ({"mask": "y"}, "OUTPUT=INPUT"),
        ({"mask": "y=unreal"}, "no tensor 'unreal'"),
    ],
)
def test_a_mistake_is_never_a_pass(flags, said):
    with pytest.raises(reducer.UsageError, match=said):
        compared(**flags)


def test_a_function_in_a_file_may_print_and_import_its_neighbours():
    Path("limits.py").write_text("MOST = 9")
    text = "import limits\ndef near(a, b, _):\n    print('hm')\n    return abs(a['y'] - b['y']).max() < limits.MOST"
    Path("judge.py").write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    support.write(support.SOFTSIGN)
    done = support.cli("compare", "model.onnx", "--target", standin(), "--metric", "judge.py:near", "--json")
    assert json.loads(done.stdout)["verdict"] == "within_bar"


def test_the_metric_says_whether_a_bug_is_looked_for_and_arithmetic_finds_it():
    given, target = support.write(support.SOFTSIGN, {"x": noise(4, 6)}), standin(gain=1.5)
    assert "meets your metric" in reducer.reduce(**given, target=target, metric="cosine:0.999").summary
    support.assert_clean_repro(reducer.reduce(**given, target=target, metric="max:0.1"), ["Softsign"])
    assert "max:0.1" not in Path("repro.md").read_text()
    faint = reducer.reduce(**given, target=standin(gain=1.0001), metric="max:1e-6", out="other.onnx")
    assert (faint.exit_code, faint.verdict) == (1, "amplified")


LOGITS, SURE = noise(200, 50), np.float32([3, -3]) * np.sign(noise(96, 1))


@pytest.mark.parametrize(
    ("expected", "actual", "ruling"),
    [
        (LOGITS, LOGITS + 0.02 * noise(200, 50, seed=1), Ruling.RIGHT),
        (LOGITS - 100, LOGITS - 100 + 0.8 * noise(200, 50, seed=1), Ruling.WRONG),
        (LOGITS - 100, LOGITS - 100 + 0.15 * noise(200, 50, seed=1), Ruling.MEASURES_DISAGREE),
        (SURE, SURE * (1 + 0.1 * noise(96, 1, seed=1)), Ruling.MEASURES_DISAGREE),
        (SURE, SURE * np.sign(noise(96, 1, seed=1) + 0.6), Ruling.WRONG),
        (SURE[:1], SURE[:1] / 20, Ruling.WRONG),
        (np.ones((1, 3, 8, 8), np.float32), 1 + 0.01 * noise(1, 3, 8, 8), Ruling.RIGHT),
        (np.arange(100), np.arange(100) % 99, Ruling.RIGHT),
        (np.arange(100), np.arange(100) % 90, Ruling.WRONG),
    ],
)
def test_the_default_for_eight_bits(expected, actual, ruling):
    metric, tolerance = Metric(is_lossy=True, feeds=[{}]), Tolerance(0.15)
    assert metric.ruling(metric.score(["y"], 0, [expected], [actual], tolerance), tolerance) is ruling


def test_where_the_measures_leave_it_open_the_flag_is_printed():
    text = "g (float[N,2] x) => (float[N,2] y) {{ {} }}"
    onnx.save(parse(text.format("y = Identity (x)")), "original.onnx")
    coarse = parse(
        text.format("q = QuantizeLinear (x, s, z) y = DequantizeLinear (q, s, z)"), s=np.float32(4), z=np.int8(0)
    )
    given = {**support.write(coarse, {"x": SURE}), "original": "original.onnx", "target": "cpu"}
    results = [reducer.compare(**given), reducer.reduce(**given)]
    assert [(result.exit_code, result.verdict) for result in results] == [(2, "undecided"), (1, "undecided")]
    assert all("y=top1:0.99" in result.summary and "96 of 96 labels" in result.summary for result in results)
    assert "96 of 96 labels" in Path("private-repro.html").read_text()
