import shlex

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import InferenceSession

import reducer
from tests.support import SOFTSIGN, noise


def test_saves_a_model_from_memory_its_settings_and_its_first_feeds():
    options, real_run = onnxruntime.SessionOptions(), InferenceSession.run
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.disable_prepacking", "1")
    with reducer.capture(max_runs=2) as commands:
        session = InferenceSession(
            SOFTSIGN.SerializeToString(), options, ["CPUExecutionProvider"], disabled_optimizers=["A"]
        )
        for seed in range(3):
            session.run(None, {"x": noise(4, 6, seed=seed)})
    assert InferenceSession.run is real_run
    _, model, _, side, _, *feeds = shlex.split(commands[0])
    assert onnx.load(model) == SOFTSIGN
    assert side.startswith("cpu,opt=basic,") and side.endswith("config.session.disable_prepacking=1,disable=A")
    np.testing.assert_array_equal([np.load(feed)["x"] for feed in feeds], [noise(4, 6), noise(4, 6, seed=1)])
    with pytest.raises(reducer.UsageError, match="not empty"), reducer.capture():
        pass
