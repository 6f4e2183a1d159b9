import numpy as np
import pytest
from onnx import TensorProto, helper

from reducer.standalone import compare, packed_types
from reducer.standalone.compare import Tolerance
from reducer.standalone.engines import onnx_runtime
from tests.support import parse

SIDE = {"provider": "cpu", "opt": "none", "options": {}, "config": {}, "disable": [], "ops": []}


@pytest.mark.parametrize("name", packed_types.PACKED_TYPES)
def test_narrow_types_decode_as_onnx_does_and_cross_a_session_unchanged(name):
    number, width = packed_types.PACKED_TYPES[name]
    bits = np.arange(1 << width).astype(np.uint16 if width == 16 else np.uint8)
    table = packed_types.value_table(name)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(table, bits.view(helper.tensor_dtype_to_np_dtype(number)).astype(table.dtype))
    kind = TensorProto.DataType.Name(number).lower()
    model = parse(
        f"g ({kind}[N] x) => (float[N] y, {kind}[N] z) {{ y = Cast <to = 1> (x) z = Cast <to = {number}> (y) }}", 21, 10
    )
    values = table[np.isfinite(table)][:-1]
    for result in onnx_runtime.OnnxRuntime(model.SerializeToString(), SIDE).run({"x": values}):
        np.testing.assert_array_equal(result, values)


@pytest.mark.parametrize(
    ("expected", "actual", "kind"),
    [
        ([1.0, 100.0], [1.04, 100.0], ""),
        ([0.5, 600.0], [0.6, 600.0], "values"),
        ([1.0, 100.0], [1.5, 100.0], "values"),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], ""),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 2.0], "values"),
        ([np.inf], [-np.inf], "nonfinite"),
        ([1.0], [np.nan], "nonfinite"),
        ([1.0], [[1.0]], "shape"),
        ([2**62], [2**62 + 1], "values"),
        (["a"], ["b"], "values"),
        (0.0, 1e-9, "values"),
    ],
)
def test_difference(expected, actual, kind):
    assert compare.difference(np.array(expected), np.array(actual), Tolerance(share=1e-3)).kind == kind


def test_an_errors_gist_has_no_names_numbers_or_paths():
    first = "Non-zero status in Gather node. Name:'n12' /src/gather.cc:57 idx=31 must be within [-9,8] ; hostname=abc"
    second = "Non-zero status in Gather node. Name:'' C:\\a\\gather.cc:61 idx=4 must be within [-2,1] ; hostname=xyz"
    assert compare.gist(first) == compare.gist(second) != compare.gist(first.replace("Gather", "Scatter"))


def test_a_feature_that_is_zero_in_all_but_name_has_no_scale_of_its_own():
    expected = np.random.default_rng(0).normal(size=(16, 8)).astype(np.float32)
    expected[:, 3] *= 1e-33
    assert not compare.difference(expected, expected + np.float32(6e-8), Tolerance(share=1e-3)).kind
