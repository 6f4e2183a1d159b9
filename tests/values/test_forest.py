import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

from reducer.values import slots, trees
from tests import support
from tests.diagnose.test_values import forest, linked_forest, ml_model


@pytest.mark.parametrize(("node", "version"), [(forest(), 3), (linked_forest(), 5)], ids=["listed", "linked"])
@pytest.mark.parametrize(("count", "branches"), [(1, 1), (3, 3), (7, 100)])
def test_a_grown_forest_runs_and_has_the_size_that_was_asked_for(node, version, count, branches):
    case, _ = support.as_case(
        ml_model(node, TensorProto.FLOAT, TensorProto.FLOAT, [8, 7], version), {"x": support.noise(8, 7)}
    )
    name = case.nodes[0].name
    grown = trees.regrow(case, name, trees.measure(case, name)._replace(trees=count, branches=branches))
    assert trees.measure(grown, name)[1:3] == (count, branches)
    assert all(np.array_equal(slot.drawn(slot.recipe), slot.arrays) for slot in slots.slots(grown) if slot.recipe)
    session = onnxruntime.InferenceSession(grown.serialized, providers=["CPUExecutionProvider"])
    assert np.isfinite(session.run(None, grown.feeds[0])).all()
