"""A size that is computed from what the user fed is their data. test_twins.py has the runs that are stopped."""

import numpy as np
import onnx
import pytest

import reducer
from tests import support
from tests.support import parse, standin

COUNTING = "g (int64 days) => (float[?] y) { r = Range (zero, days, one) f = Cast <to = 1> (r) y = Softplus (f) }"


def counting(days):
    return support.write(parse(COUNTING, zero=np.array(0), one=np.array(1)), {"days": np.array(days)})


def fed_axes(text, name, rank, **feed):
    case, names = support.as_case(parse(text, rows=np.array([-1, 4]), three=np.array([3])), feed)
    return case.fed_shapes.axes(next(key for key, own in names.originals.items() if own == name), rank)


def test_only_the_axes_that_follow_from_values_are_fed():
    text = """g (float[9,4] x, bool[9] keep, int64[1] k) => (float[?,4] a, float[9,3] b, float[9,?] c, float[9,4] d) {
        kept = Compress <axis = 0> (x, keep) a = Tanh (kept) b, i = TopK (x, three) c, j = TopK (x, k)
        mean = ReduceMean <axes = [0]> (a) d = Add (x, mean) }"""
    feed = {"x": support.noise(9, 4), "keep": np.arange(9) < 5, "k": np.array([3])}
    found = {name: fed_axes(text, name, 2, **feed) for name in "abcd"}
    assert (found["a"], found["b"], found["d"]) == ([0], [], []) and 1 in found["c"]


@pytest.mark.parametrize("days", [4821, 7000])
def test_a_failure_from_some_size_on_gets_that_size_whatever_was_fed(days):
    assert reducer.reduce(**counting(days), target=standin(op="Softplus", when="x[0].size >= 4500")).exit_code == 0
    assert [array.shape for array in support.arrays()] == [(4500,)]


def test_a_failure_that_needs_the_very_size_needs_real_values():
    target = standin(op="Softplus", when="x[0].size == 4821")
    refused = reducer.reduce(**counting(4821), target=target)
    assert refused.exit_code == 3 and "the size 4821 of 'f', which follows from your inputs" in refused.summary

    resumed = reducer.reduce("private-repro.onnx", inputs="private-repro.npz", target=target, out="resumed.onnx")
    assert resumed.exit_code == 3

    allowed = reducer.reduce(**counting(4821), target=target, allow_real_values=True)
    assert allowed.exit_code == 0 and support.receipt(allowed, "real") == [["4821"]]


def test_a_size_that_the_exporter_took_from_the_users_example_is_left_open():
    model = parse(COUNTING.replace("float[?]", "float[4821]"), zero=np.array(0), one=np.array(1))
    assert reducer.anonymize(**support.write(model, {"days": np.array(4821)}), out="public.onnx").exit_code == 0
    assert "4821" not in onnx.printer.to_text(onnx.load("public.onnx"))
