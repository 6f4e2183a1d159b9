"""Each tensor of an original is found in its conversion."""

import numpy as np
import pytest
from onnx import TensorProto

from reducer.conversion import match
from tests.conversion.models import FEED, WEIGHTS, in_both_layouts, layers, layers_in_float16, quantized, regions_of
from tests.support import noise, parse


def places(regions):
    return {regions.pair.users_name(name): tap.written for name, tap in regions.matches.taps.items()}


def above(limit, errors):
    return {name.removesuffix("_original") for name, error in errors.items() if error > limit}


def test_names_match_a_wrong_tensor_and_its_error_shows_only_where_it_arises(on_cpu):
    regions = regions_of(on_cpu, layers(), layers(u=WEIGHTS["u"] * 1.5))
    assert places(regions) == {"x": "x", "a": "a", "b": "b", "c": "c", "y": "y"}
    assert regions.matches.local_errors["a_original"] == pytest.approx(0.5, rel=1e-4)
    assert above(1e-5, regions.matches.local_errors) == {"a"}
    assert above(1e-5, regions.matches.errors) == {"a", "b", "c", "y"}


@pytest.mark.parametrize("names", ["pqr", "bca"], ids=["new names", "old names for other tensors"])
def test_renamed_tensors_are_matched_by_value(on_cpu, names):
    assert places(regions_of(on_cpu, layers(), layers(names))) == {"x": "x", **dict(zip("abc", names)), "y": "y"}


def test_renamed_tensors_behind_a_fault_are_matched_by_weights_and_operators(on_cpu):
    regions = regions_of(on_cpu, layers(), layers("pqr", u=noise(32, 32, seed=5) / 6))
    assert places(regions).items() >= {"b": "q", "c": "r"}.items()
    assert above(1e-5, regions.matches.local_errors) in ({"a"}, {"b"})


def test_tensors_are_matched_across_a_transposed_layout(on_cpu):
    regions = regions_of(on_cpu, *in_both_layouts())
    assert places(regions) == {"x": "x", "a": "p", "b": "q", "y": "y"}
    assert [tap.axes for tap in regions.matches.taps.values()] == [(), (0, 2, 3, 1), (0, 2, 3, 1), ()]
    assert not above(1e-5, regions.matches.local_errors)


def test_casts_only_carry_a_tensor(on_cpu):
    regions = regions_of(on_cpu, layers(), layers_in_float16())
    assert places(regions) == {"x": "x", "a": "a", "b": "b", "c": "c", "y": "d"}
    last = regions.matches.taps["y_original"]
    assert (last.element_type, last.carried) == (TensorProto.FLOAT16, ("y",))


def test_a_quantized_tensor_is_written_before_its_quantizer_and_read_behind_it(on_cpu):
    regions = regions_of(on_cpu, layers(), quantized(layers(), "QDQ"))
    tap, exact = regions.matches.taps["a_original"], FEED["x"] @ WEIGHTS["u"]
    assert (tap.written, tap.read, tap.is_whole) == ("a", "a_DequantizeLinear_Output", False)
    assert tap.grid.scale == pytest.approx(np.ptp(exact) / 255, rel=1e-4)
    assert not above(0.05, regions.matches.local_errors)


def test_a_tensor_that_is_left_only_as_whole_numbers_is_matched_through_its_grid(on_cpu):
    original = parse("g (float[16,32] x) => (float[16,32] y) { a = MatMul (x, u) y = MatMul (a, w) }", **WEIGHTS)
    matches = regions_of(on_cpu, original, quantized(original, "QOperator")).matches
    tap = matches.taps["a_original"]
    assert (tap.written, tap.element_type, tap.is_whole) == ("a_quantized", TensorProto.UINT8, True)
    np.testing.assert_allclose(matches.local_values["a_original"][1], FEED["x"] @ WEIGHTS["u"], atol=0.08)


def test_a_tensor_that_was_fused_away_lies_inside_a_region(on_cpu):
    ports, weights = "g (float[16,32] x) => (float[16,32] y)", {"u": WEIGHTS["u"], "bias": noise(32)}
    original = parse(ports + "{ a = MatMul (x, u) b = Add (a, bias) y = Sin (b) }", **weights)
    regions = regions_of(on_cpu, original, parse(ports + "{ p = Gemm (x, u, bias) y = Sin (p) }", **weights))
    assert regions.in_original == {"b_original": {0, 1}, "y_original": {2}}
    assert regions.in_converted == {"b_original": {0}, "y_original": {1}}


def test_values_match_only_if_they_are_near_and_telling():
    varied, flat = noise(50), np.ones(50, np.float32)
    original = {"near": varied, "far": noise(50, seed=1), "flat": flat}
    converted = {"p": varied * 1.04, "q": original["far"] * 1.06, "r": flat}
    assert list(match.by_value(original, converted, 0.05)) == [("near", "p", ())]
