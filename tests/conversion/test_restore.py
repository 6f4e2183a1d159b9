"""A restored region computes what the original does, and the rest of the conversion stays."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from reducer.conversion import eight_bits
from reducer.model.case import Case
from tests.conversion.models import (
    WEIGHTS,
    in_both_layouts,
    layers,
    layers_in_float16,
    of_original,
    output_of,
    quantized,
    regions_of,
)
from tests.support import noise, parse


@pytest.mark.parametrize(("region", "still_wrong"), [("a", "w"), ("c", "u")])
def test_restoring_a_region_takes_away_its_fault_and_no_other(on_cpu, region, still_wrong):
    wrong = {name: weight * 1.2 for name, weight in WEIGHTS.items()}
    restored = regions_of(on_cpu, layers(), layers(**wrong)).restore(of_original(region)).model
    np.testing.assert_allclose(output_of(restored), output_of(layers(**{still_wrong: wrong[still_wrong]})), atol=1e-5)
    assert {tensor.name for tensor in restored.graph.initializer} == {
        still_wrong,
        "u_original" if region == "a" else "w_original",
    }


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator", "float16"])
def test_restoring_all_regions_gives_the_originals_values(on_cpu, form):
    converted = layers_in_float16() if form == "float16" else quantized(layers(), form)
    regions, right = regions_of(on_cpu, layers(), converted), output_of(layers())
    assert np.abs(output_of(converted) - right).max() > 1e-4
    restored = regions.restore(list(regions.in_original)).model
    np.testing.assert_allclose(output_of(restored), right, atol=1e-5)
    assert [node.op_type for node in restored.graph.node if node.op_type != "Identity"] == [
        "MatMul",
        "Sin",
        "MatMul",
        "Cos",
    ]


def test_a_region_is_restored_across_a_transposed_layout(on_cpu):
    original, converted, feed = in_both_layouts(gain=1.03)
    restored = regions_of(on_cpu, original, converted, feed).restore(of_original("b")).model
    np.testing.assert_allclose(output_of(restored, feed), np.cos(3 * np.sin(feed["x"])), atol=1e-5)


def test_a_weight_that_the_conversion_still_has_is_not_copied(on_cpu):
    regions = regions_of(on_cpu, layers(), layers(w=WEIGHTS["w"] * 1.2))
    assert [tensor.name for tensor in regions.own_weights(of_original("ac"))] == ["w_original"]


def test_a_restored_weight_can_be_stored_in_8_bits(on_cpu):
    regions = regions_of(on_cpu, layers(), layers(w=WEIGHTS["w"] * 1.2))
    restored = regions.restore(of_original("c"), in_8_bits=["w_original"]).model
    large = {tensor.name: tensor.data_type for tensor in restored.graph.initializer if list(tensor.dims) == [32, 32]}
    assert large == {"u": TensorProto.FLOAT, "w_original_codes": TensorProto.INT8}
    np.testing.assert_allclose(output_of(restored), output_of(layers()), atol=0.03)


def test_8_bits_keep_tiny_rows_huge_columns_and_zeros():
    rows, columns = np.ones((32, 1), np.float32), np.ones(32, np.float32)
    rows[3], rows[4], columns[7] = 1e-3, 0, 100
    weight = noise(32, 32) * rows * columns
    model = parse("g (float[32,32] x) => (float[32,32] y) { y = Mul (x, w) }", w=weight)
    feed = {"x": np.ones((32, 32), np.float32)}
    stored = output_of(eight_bits.store_in_8_bits(Case(model, (feed,)), ["w"], {}).model, feed)
    assert (np.abs(stored - weight) <= 0.1 * rows * columns).all()


def test_only_large_matrices_of_float32_are_fit_for_8_bits():
    arrays = {
        "larger": noise(64, 32),
        "large": noise(32, 32),
        "small": noise(31, 32),
        "vector": noise(2048),
        "half": noise(32, 32).astype(np.float16),
    }
    weights = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    assert eight_bits.weights_fit_for_8_bits(weights) == ["large", "larger"]
