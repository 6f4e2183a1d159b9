import numpy as np
from onnx import TensorProto

from reducer.model import cut, tensors
from tests import support


def test_only_the_empty_axis_of_a_pinned_value_is_left_open():
    model = support.parse("g (float[N,3] x) => (float[N,3] y) { a = Sin (x) y = Cos (a) }")
    empty = np.zeros((0, 3), np.float32)
    case, _ = support.as_case(model, {"x": empty})
    name = case.nodes[0].output[0]
    pinned = cut.pin(case, [cut.Edge(1, name)], {name: cut.Value(TensorProto.FLOAT, [empty])})
    assert list(tensors.declared_dims(pinned.model.graph.input[-1])) == [None, 3]
