"""TensorRT and OpenVINO without ONNX Runtime, against the real packages. `corpus/` has their bugs."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import reducer
from corpus import bugs, network
from reducer.runtime import api_lines, machine, sides
from reducer.runtime.machine import Machine
from reducer.standalone.engines.ort_tensorrt import logged_cause
from tests import support
from tests.support import SOFTSIGN, assert_clean_repro, noise, parse

pytestmark = pytest.mark.processes

BUILD = "tensorrt-native,build_only=1"
WITH_DET = """g (float[N,3,3] x) => (float[N] y) <int32[1] axis = {1}> {
    axes = Cast <to = 7> (axis) sums = ReduceSum (x, axes) shifted = Add (x, sums) d = Det (shifted) y = Neg (d) }"""


@support.needs_tensorrt_native
class TestTensorRtBuilds:
    def test_a_healthy_model_builds_and_is_not_run(self):
        result = reducer.reduce(**support.hidden(blocks=3), target=BUILD)
        assert (result.exit_code, result.findings["explanation"]) == (1, "TensorRT builds the model. It was not run.")

    def test_the_report_has_tensorrts_words_form_and_tool(self):
        result = reducer.reduce(**support.write(parse(WITH_DET)), target=BUILD)
        assert_clean_repro(result, ["Det"])
        issue = Path("repro.md").read_text()
        for words in ("operator: Det", "### Steps To Reproduce", "**TensorRT Version**", "repro.onnx --skipInference"):
            assert words in issue
        assert "driver version is insufficient" not in issue
        assert "trt.engine_bytes_from_network(" in support.issue_script()
        assert support.run_script("repro.py") == (1, "REPRODUCED")

    def test_an_operand_that_is_no_constant_stays_the_failure(self):
        model = parse("g (float[2,3] x, int64[1] a) => (float[?,?] y) { e = Exp (x) s = ReduceSum (e, a) y = Neg (s) }")
        result = reducer.reduce(**support.write(model, {"x": noise(2, 3), "a": np.array([1])}), target=BUILD)
        assert_clean_repro(result, ["ReduceSum"])
        assert "Axis input must" in result.findings["failure"]["message"]

    def test_a_profile_follows_the_cuts(self):
        part = bugs.load("tensorrt_dilated_pooling").model
        shapes = [f"{end}_shapes={network.SECRET}_features:{n}x32" for end, n in (("min", 1), ("opt", 3), ("max", 77))]
        result = reducer.reduce(**support.hidden(part, blocks=3), target=",".join([BUILD, *shapes]))
        assert_clean_repro(result, ["MaxPool"])
        assert "77x" not in Path("repro.md").read_text()
        assert "trt.CreateConfig(" in support.issue_script()

    def test_a_fixed_model_is_only_said_to_build(self):
        model = bugs.load("tensorrt_attention_without_kernel").model
        result = reducer.reduce(**support.write(model), target=BUILD, fix="fixed.onnx")
        if result.exit_code == 1:
            pytest.skip("this TensorRT has a kernel for it")
        assert "builds on tensorrt-native" in result.summary and result.findings["fix"]["share"] < 1e-5
        assert "Attention" not in support.operators("fixed.onnx")

    @pytest.mark.parametrize("name", ["state", "tiles[0]", "*"])
    def test_an_input_that_is_an_output_too_or_looks_like_a_wildcard(self, name):
        model = parse("g (float[N,4] x, float[N,4] h) => (float[N,4] y, float[N,4] h) { y = Add (x, h) }")
        model.graph.input[1].name = model.graph.output[1].name = model.graph.node[0].input[1] = name
        assert reducer.reduce(model, inputs={"x": noise(3, 4), name: noise(3, 4)}, target=BUILD).verdict == "agree"

    @pytest.mark.skipif(bool(importlib.util.find_spec("tensorrt")), reason="needs TensorRT-RTX alone")
    def test_without_precision_flags_it_says_where_types_come_from(self):
        with pytest.raises(reducer.UsageError, match="takes its types from the model"):
            reducer.reduce(SOFTSIGN, target=f"{BUILD},fp16=1")

    def test_a_mistyped_option_is_no_failure(self):
        with pytest.raises(reducer.UsageError, match="fp61"):
            reducer.reduce(SOFTSIGN, target=f"{BUILD},fp61=1")

    @pytest.mark.skipif(bool(machine.nvidia_gpu()), reason="needs a machine without a GPU")
    def test_without_a_gpu_it_says_what_can_be_done(self):
        with pytest.raises(reducer.UsageError, match="add build_only=1"):
            reducer.reduce(SOFTSIGN, target="tensorrt-native")


RUNNING = [
    pytest.param("openvino-native", marks=support.needs_openvino_native),
    pytest.param("tensorrt-native", marks=[support.needs_tensorrt_native, support.needs_gpu]),
]


@pytest.mark.parametrize("engine", RUNNING)
class TestEnginesThatRun:
    @pytest.mark.parametrize("keys", ["", ",threads=3"])
    def test_a_healthy_model_with_external_weights(self, engine, keys):
        given = support.hidden(width=64, blocks=8)
        onnx.save(onnx.load("model.onnx"), "model.onnx", save_as_external_data=True)
        assert reducer.reduce(**given, target=engine + keys).exit_code == 1

    def test_a_difference_is_reduced_and_replayed(self, engine):
        result = reducer.reduce(**support.hidden(width=64, blocks=4), target=engine, atol=1e-8)
        assert result.exit_code == 0 and len(support.operators()) == 1, result.summary
        assert support.run_script("repro.py") == (1, "REPRODUCED")


@support.needs_openvino_native
class TestOpenVino:
    LOW = "openvino-native,INFERENCE_PRECISION_HINT=bf16"

    def test_its_lower_precision_is_proved_by_a_run_in_float32(self):
        given = support.hidden(width=64, blocks=8)
        result = reducer.reduce(**given, target=self.LOW)
        if result.verdict == "agree":
            pytest.skip("this processor has no bfloat16")
        assert result.verdict == "fp16_rounding" and "Rounding to bfloat16" in result.summary
        fixed = reducer.reduce(**given, target=self.LOW, rtol=1e-4, atol=1e-4, fix="fixed.onnx").findings["fix"]
        # Where bfloat16 is only emulated, float32 is the default, and dropping the hint is cure enough.
        cures = ["{'INFERENCE_PRECISION_HINT': 'f32'}", "{}"]
        calls = [f"openvino.Core().compile_model('fixed.onnx', 'CPU', {cure})" for cure in cures]
        assert any(call in fixed["python"][-1] for call in calls)

    def test_its_cache_is_left_as_it_was(self, tmp_path):
        target = f"openvino-native,CACHE_DIR={tmp_path / 'cache'}"
        assert reducer.reduce(**support.hidden(blocks=3), target=target, atol=1e-8).exit_code == 0
        assert not (tmp_path / "cache").exists()
        assert not support.holds_text(str(tmp_path), *support.SHARED_FILES)

    def test_an_operator_that_it_lacks_goes_to_its_own_tracker(self):
        assert_clean_repro(reducer.reduce(**support.write(parse(WITH_DET)), target="openvino-native"), ["Det"])
        assert "### OpenVINO Version" in Path("repro.md").read_text()
        assert "core.compile_model(" in support.issue_script()

    def test_types_that_numpy_lacks(self):
        model = parse(
            "g (bfloat16[3] x) => (bfloat16[3] y) { f = Cast <to = 1> (x) n = Neg (f) y = Cast <to = 16> (n) }"
        )
        assert reducer.reduce(model, target="openvino-native").verdict == "agree"

    def test_an_input_that_goes_straight_to_an_output(self):
        model = parse("g (float[3] x, float[3] z) => (float[3] y, float[3] n) { y = Dropout (x) n = Neg (z) }")
        assert reducer.reduce(model, target="openvino-native").exit_code == 1

    def test_a_quantized_product_that_is_one_step_off_is_rounding(self):
        text = "g (uint8[16,16] a, uint8[16,16] b) => (uint8[16,16] y) { y = QLinearMatMul (a, s, z, b, s, z, t, z) }"
        model = parse(text, s=np.float32(0.0066), t=np.float32(0.0107), z=np.uint8(113))
        assert reducer.reduce(model, target="openvino-native").exit_code == 1

    def test_a_mistyped_property_is_no_failure(self):
        with pytest.raises(reducer.UsageError, match=r"NUM_STRAEMS.*check its options"):
            reducer.reduce(SOFTSIGN, target="openvino-native,NUM_STRAEMS=1")

    def test_importing_it_loads_no_telemetry(self):
        code = "import sys; from reducer.standalone.engines import openvino_native as o; o.import_openvino(); print([m for m in sys.modules if 'telemetry' in m])"
        assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("side", "library", "flags"),
    [
        ("trt", {"TensorRT": "10.3.0"}, "--stronglyTyped"),
        ("trt", {"TensorRT": "8.6.1"}, ""),
        (
            "trt,trt_fp16_enable=1,trt_builder_optimization_level=5",
            {"TensorRT": "10.3.0"},
            "--fp16 --builderOptimizationLevel=5",
        ),
        ("trt,env.NVIDIA_TF32_OVERRIDE=0,env.ORT_TENSORRT_BF16_ENABLE=1", {"TensorRT": "10.3.0"}, "--bf16 --noTF32"),
        ("tensorrt-native,fp16=1,tf32=0", {"TensorRT": "10.3.0"}, "--fp16 --noTF32"),
        ("trt", {"TensorRT": "11.1.0"}, ""),
        ("trt,trt_max_workspace_size=67108864", {"TensorRT": "8.6.1"}, "--memPoolSize=workspace:64"),
        ("trt,trt_fp16_enable=1,trt_dla_enable=1", {"TensorRT": "8.6.1"}, "--fp16 --useDLACore=0 --allowGPUFallback"),
        ("trt,trt_fp16_enable=1", {"TensorRT": "11.1.0"}, None),
        ("trt,trt_bf16_enable=1", {"TensorRT": "8.6.1"}, None),
        ("trt,trt_layer_norm_fp32_fallback=1", {"TensorRT": "10.3.0"}, None),
        ("trt,env.ORT_TENSORRT_INT8_ENABLE=1", {"TensorRT": "10.3.0"}, None),
        ("trt", {}, None),
    ],
)
def test_the_trtexec_line_builds_the_same_engine(side, library, flags):
    case, _ = support.as_case(SOFTSIGN, {"x": noise(4, 6)})
    line = api_lines.native_command(sides.parse(side), case, Machine("", "", "", library))
    assert (line and line.partition("--onnx=repro.onnx")[2].partition("--loadInputs")[0].strip()) == flags


def test_a_cause_is_told_once():
    messages = ["Error Code 4: n1 has no type", "Error Code 4: n22 has no type", "a remark", "Error Code 10: no kernel"]
    assert logged_cause(messages) == "Error Code 4: n22 has no type\nError Code 10: no kernel"
