"""The lines that a report's script opens a model with. A repro needs only some of them, so here each is run."""

import subprocess
import sys

import onnx
import pytest

from reducer.model.case import Case
from reducer.runtime import api_lines, sides
from reducer.runtime.machine import Machine
from tests import support
from tests.support import needs_gpu, noise, parse

NEGATION = parse("g (float[N] x) => (float[N] y) { y = Neg (x) }")
WITH_RTX = Machine("Linux", "", "", {"TensorRT-RTX": "1"})


def opening(side, *feeds):
    return api_lines.opening(sides.parse(side), support.installed_release(), Case(NEGATION, feeds), WITH_RTX)


def printed_by(found, *last_lines):
    onnx.save(NEGATION, "model.onnx")
    lines = [
        "import os, sys, onnx, numpy as np",
        "sys.modules['openvino.tools.ovc'] = None",  # importing it would send telemetry
        f"os.environ.update({dict(found.variables)})",
        *found.imports,
        "model = onnx.load('model.onnx')",
        "feeds = [{'x': np.float32([1, 2])}, {'x': np.float32([3, 4])}]",
        *found.lines,
        *last_lines,
    ]
    done = subprocess.run([sys.executable, "-c", "\n".join(lines)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "side",
    [
        "cpu,io=binding",
        "onnx-reference",
        pytest.param("openvino-native", marks=support.needs_openvino_native),
        pytest.param("cuda,io=binding", marks=needs_gpu),
        pytest.param("cuda,io=binding,enable_cuda_graph=1", marks=needs_gpu),
    ],
)
def test_each_run_keeps_its_own_result(side):
    found = opening(side, {"x": noise(2)}, {"x": noise(2)})
    running = f"results = [{found.call.format('feed')} for feed in feeds]"
    assert "[[-1.0, -2.0], [-3.0, -4.0]]" in printed_by(found, running, "print([y.tolist() for (y,) in results])")


def test_one_set_of_buffers_is_not_offered_for_two_shapes():
    assert opening("cpu,io=binding", {"x": noise(2)}, {"x": noise(3)}) is None


@support.needs_tensorrt_native
def test_tensorrt_builds_for_the_shapes_that_are_fed():
    found = opening("tensorrt-native,build_only=1", {"x": noise(2)}, {"x": noise(5)})
    assert "[2] [5]" in printed_by(found, "print(list(profile['x'].min), list(profile['x'].max))")
