"""Each kind of conversion gets the tolerance of the coarsest type that it has added."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from reducer.conversion import tolerance
from reducer.model.case import Case
from reducer.standalone.compare import Tolerance
from tests.conversion.models import layers, layers_in_float16, quantized
from tests.support import parse


def case(model):
    return Case(model, ({},))


def in_bfloat16():
    return parse("g (float[4] x) => (bfloat16[4] y) { y = Cast <to = 16> (x) }")


def in_four_bits():
    text = "g (float[4] x) => (float[4] y) { w = DequantizeLinear (codes, step) y = Mul (x, w) }"
    return parse(text, 21, 10, codes=np.ones(4, ml_dtypes.int4), step=np.float32(1))


def packed(bits):
    node = f"y = com.microsoft.MatMulNBits <K = 32, N = 1, bits = {bits}, block_size = 32> (x, codes, steps)"
    weights = {"codes": np.ones((1, 1, 4 * bits), np.uint8), "steps": np.float32([1])}
    return parse(f"g (float[1,32] x) => (float[1,1] y) {{ {node} }}", domains={"com.microsoft": 1}, **weights)


CONVERSIONS = {
    "copy": (layers, "other", 0),
    "float16": (layers_in_float16, "float16", 0.01),
    "bfloat16": (in_bfloat16, "float16", 0.05),
    "dynamic": (lambda: quantized(layers(), "dynamic"), "quantization", 0.15),
    "QDQ": (lambda: quantized(layers(), "QDQ"), "quantization", 0.15),
    "QOperator": (lambda: quantized(layers(), "QOperator"), "quantization", 0.15),
    "packed in 8 bits": (lambda: packed(8), "quantization", 0.15),
    "packed in 4 bits": (lambda: packed(4), "quantization", 0.5),
    "int4": (in_four_bits, "quantization", 0.5),
}


@pytest.mark.parametrize(("convert", "kind", "added"), CONVERSIONS.values(), ids=CONVERSIONS)
def test_a_conversion_gets_its_kind_and_tolerance_and_a_copy_of_it_gets_none(convert, kind, added):
    original, converted = case(layers()), case(convert())
    assert (tolerance.kind_of(original, converted), tolerance.added_tolerance(original, converted)) == (kind, added)
    assert (tolerance.kind_of(converted, converted), tolerance.added_tolerance(converted, converted)) == ("other", 0)


def test_going_from_eight_bits_to_four_is_a_quantization():
    assert tolerance.added_tolerance(case(packed(8)), case(packed(4))) == 0.5


def test_widening_adds_no_tolerance():
    assert tolerance.added_tolerance(case(layers_in_float16()), case(layers())) == 0


@pytest.mark.parametrize(("make", "expected"), [(layers, 0.001), (layers_in_float16, 0.01)])
def test_a_copy_keeps_the_tolerance_of_its_types(make, expected):
    assert tolerance.default_tolerance(case(make()), case(make())) == expected


@pytest.mark.parametrize(("convert", "share", "is_lossy"), [(layers, 0.001, False), (layers_in_float16, 0.01, True)])
def test_only_a_coarser_conversion_is_judged_as_lossy(on_cpu, convert, share, is_lossy):
    comparator = tolerance.for_conversion(on_cpu, case(layers()), case(convert()))
    assert (comparator.tolerance, comparator.metric.is_lossy) == (Tolerance(share), is_lossy)


def test_the_users_own_tolerance_stays(on_cpu):
    users = replace(on_cpu, tolerance=Tolerance(atol=1e-4))
    comparator = tolerance.for_conversion(users, case(layers()), case(in_four_bits()))
    assert (comparator.tolerance, comparator.metric.is_lossy) == (Tolerance(atol=1e-4), False)


@pytest.mark.parametrize(("form", "expected"), [("dynamic", (True, False)), ("QDQ", (False, True))])
def test_dynamic_and_calibrated_quantizers_are_told_apart(form, expected):
    converted = case(quantized(layers(), form))
    assert (tolerance.is_dynamic(converted), tolerance.is_calibrated(converted)) == expected
