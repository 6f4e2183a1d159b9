import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto

from reducer.cure import change
from tests.support import noise, parse


def test_operands_that_must_be_float32_stay_so():
    text = """g (float[1,2,4,4] x) => (float[1,2,8,8] y, int64[1,1,8,8] best) {
        n = BatchNormalization (x, scale, bias, mean, spread) r = Resize (n, , twice) s = Mul (r, r) y = Sqrt (s)
        best = ArgMax <axis = 1> (r) }"""
    weights = {"scale": noise(2), "bias": noise(2), "mean": noise(2), "spread": np.float32([1, 2])}
    model = parse(text, twice=np.float32([1, 1, 2, 2]), **weights)
    feed = {"x": noise(1, 2, 4, 4) * 500}
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(["y"], feed)
    types = dict.fromkeys([*"xnrsy", "twice", *weights], TensorProto.FLOAT)
    change.narrow(model, TensorProto.FLOAT16, {"s", "y"}, types)
    onnx.checker.check_model(model, full_check=True)
    inputs = {node.op_type: list(node.input) for node in model.graph.node}
    assert (inputs["Resize"], inputs["Mul"], inputs["Sqrt"]) == (["n_float16", "", "twice"], ["r", "r"], ["s"])
    actual = onnxruntime.InferenceSession(model.SerializeToString()).run(["y"], feed)
    np.testing.assert_allclose(actual, expected, rtol=1e-2, atol=0.1)
