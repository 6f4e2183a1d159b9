"""ONNX Runtime's TensorRT provider, on a stand-in that acts as its source says. TensorRT itself cannot run here."""

import ctypes.util
import re
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest

import reducer
from corpus import network
from reducer.diagnose import notes
from reducer.runtime import profiles, releases, side_settings, sides
from reducer.runtime.pool import Pool
from reducer.runtime.runner import Outcome
from reducer.runtime.runners import runner_for
from reducer.standalone import settings
from tests import support
from tests.support import SOFTSIGN, assert_clean_repro, standin

NO_KERNEL = "IBuilder::buildSerializedNetwork: Error Code 10: Internal Error (Could not find any implementation for node {layer}.)"
CAPI = Path(onnxruntime.__file__).parent / "capi"
needs_the_provider = pytest.mark.skipif(
    sys.platform != "linux" or not list(CAPI.glob("*providers_tensorrt*")) or bool(ctypes.util.find_library("nvinfer")),
    reason="needs the TensorRT provider on Linux, without TensorRT's libraries",
)


def profile(key="trt_profile_{}_shapes", rows=(1, 3, 77)):
    ends = ("min", "opt", "max") if key.islower() else ("MIN", "OPT", "MAX")
    return ",".join(f"{key.format(end)}={network.SECRET}_features:{n}x32" for end, n in zip(ends, rows))


def failing_build(message=NO_KERNEL, **more):
    return standin(effect="no engine", provider="tensorrt", message=message, **more)


@pytest.mark.parametrize("shapes", ["", profile(), profile("env.ORT_TENSORRT_PROFILE_{}_SHAPES")])
def test_a_failed_build_is_reduced_by_its_logged_cause(shapes):
    result = reducer.reduce(**support.hidden(SOFTSIGN, blocks=4), target=f"{failing_build()},{shapes}")
    assert_clean_repro(result, ["Softsign"])
    issue = Path("repro.md").read_text()
    assert "Could not find any implementation" in issue and "TensorRT 10.14.3" in issue and "77x" not in issue
    assert result.findings["failure"]["stage"] == "build"


def test_a_wide_profile_is_published_only_if_the_failure_needs_it():
    target = failing_build(op="Tanh", when="any(shape[0] > 64 for shape in session.profile.values())")
    result = reducer.reduce(**support.hidden(blocks=4), target=f"{target},{profile()}")
    assert_clean_repro(result, ["Tanh"])
    assert re.search(r"--minShapes=x0:1x\d+ --optShapes=x0:3x\d+ --maxShapes=x0:77x", Path("repro.md").read_text())


def test_a_build_without_memory_is_no_bug():
    target = failing_build(
        "[globWriter.cpp::makeResizableGpuMemory::433] Error Code 2: OutOfMemory (no further information)"
    )
    with pytest.raises(reducer.UsageError, match="ran out of memory"):
        reducer.reduce(**support.hidden(SOFTSIGN, blocks=2), target=target)


def test_a_healthy_model_is_fed_nothing_outside_its_profile_and_bad_profiles_are_named():
    given, target = support.hidden(blocks=2), standin(provider="tensorrt")
    assert reducer.reduce(**given, target=f"{target},{profile(rows=(3, 3, 3))}").verdict == "agree"
    for shapes, complaint in (
        (profile(rows=(4, 4, 8)), "fed as 3x32, outside its profile of 4x32 to 8x32"),
        (profile().replace("_features", "_f"), "which the model lacks"),
        (profile().rpartition(",")[0], "must all be given"),
        (profile().replace("x32", "*32"), "cannot read"),
    ):
        with pytest.raises(reducer.UsageError, match=complaint):
            reducer.reduce(**given, target=f"{target},{shapes}")


def test_a_reference_loses_the_engine_cache_too(monkeypatch, tmp_path):
    (tmp_path / "engines").mkdir()
    monkeypatch.setenv("ORT_TENSORRT_ENGINE_CACHE_ENABLE", "1")
    monkeypatch.setenv("ORT_TENSORRT_CACHE_PATH", str(tmp_path / "engines"))
    reference = standin(provider="tensorrt", when="False")
    result = reducer.reduce(**support.hidden(SOFTSIGN, blocks=3), reference=reference, target=standin())
    assert_clean_repro(result, ["Softsign"])
    assert not list((tmp_path / "engines").iterdir())


def test_advice_keeps_the_users_variables_on(monkeypatch):
    monkeypatch.setenv("ORT_TENSORRT_FP16_ENABLE", "1")
    when = "'Tensorrt' in session.provider and not session.options and os.environ.get('ORT_TENSORRT_BUILDER_OPTIMIZATION_LEVEL') != '0'"
    result = reducer.reduce(**support.hidden(SOFTSIGN, blocks=3), target=standin(provider="tensorrt", when=when))
    assert result.findings["workaround"]["change"] == "env.ORT_TENSORRT_BUILDER_OPTIMIZATION_LEVEL=0"


ON_TENSORRT = "session.provider.startswith('Tensorrt')"


def whole_builds(target):
    nodes = len(onnx.load("model.onnx").graph.node)
    return sum(size >= 0.9 * nodes for size in support.builds_on(target))


def test_a_healthy_model_is_built_twice():
    target = standin(op="Tanh", provider="tensorrt", gain=1.0005)
    assert reducer.reduce(**support.hidden(blocks=8), target=f"{target},trt_fp16_enable=1").exit_code == 1
    assert whole_builds(target) == 2


def test_a_bug_and_its_fix_take_four_builds_and_the_user_is_told_how_long(monkeypatch, capsys):
    monkeypatch.setattr("reducer.diagnose.whole_model.SLOW_SECONDS", 0)
    defined = support.parse("part (float[4,6] x) => (float[4,6] y) { y = Softsign (x) }", opset=18)
    target = standin(provider="tensorrt", when=ON_TENSORRT)
    assert reducer.reduce(**support.hidden(defined, blocks=12), target=target, fix="fixed.onnx").findings["fix"]
    assert whole_builds(target) <= 4
    assert re.search(r"the first build took \d+ s\. One bug takes about 3 more", capsys.readouterr().err)


def test_each_shape_beyond_the_earlier_ones_counts_as_a_build():
    model = support.parse("g (float[N] x) => (float[N] y) { y = Neg (x) }")
    case, _ = support.as_case(model, *({"x": support.noise(size)} for size in (4, 8, 6, 2, 8)))
    assert [profiles.builds_for(sides.parse(name), case) for name in ("trt", "tensorrt-native", "cuda")] == [3, 1, 0]


@pytest.mark.processes
def test_builds_start_from_the_users_timings_and_leave_them_alone(tmp_path):
    timings = tmp_path / "sm90.timing"
    timings.write_text("a quick kernel")
    target = standin(provider="tensorrt", when="'quick' in session.timings")
    settings = f"trt_timing_cache_enable=1,trt_engine_cache_enable=1,trt_engine_cache_path={tmp_path}"
    before = sorted(tmp_path.iterdir())
    result = reducer.reduce(**support.hidden(SOFTSIGN, blocks=3), target=f"{target},{settings}")
    assert_clean_repro(result, ["Softsign"])
    assert (timings.read_text(), sorted(tmp_path.iterdir())) == ("a quick kernel", before)
    issue = Path("repro.md").read_text()
    assert "--target-set KEY=VALUE" in issue and "trtexec" not in issue and str(tmp_path) not in issue


@pytest.mark.processes
@pytest.mark.parametrize(
    ("work", "timeout", "is_hang"), [("sum(range(999))", None, False), ("time.sleep(9)", None, True), ("0", 1, True)]
)
def test_a_build_is_waited_for_while_it_computes(work, timeout, is_hang, monkeypatch):
    monkeypatch.setattr("reducer.runtime.process.IDLE_SECONDS", 1)
    side = sides.parse(standin(effect="slow build", provider="tensorrt", when=work))
    case, _ = support.as_case(SOFTSIGN, {"x": support.noise(4, 6)})
    with Pool(has_timeout=timeout is not None) as pool:
        fault = runner_for(side, "target", pool).run(case, 1).fault
    assert (fault is not None and fault.kind == "hang") == is_hang


def test_the_partitioners_errors_are_no_part_of_a_failed_build():
    part = support.parse("part (float[4,6] x) => (float[4,6] y) { h = Hardmax (x) y = Softsign (h) }")
    assert_clean_repro(reducer.reduce(**support.hidden(part, blocks=2), target=failing_build()), ["Softsign"])
    assert "plugin" not in Path("repro.md").read_text()


def test_a_fix_under_the_fp16_flag_is_a_mixed_model_without_it():
    in_half = "session.options.get('trt_fp16_enable') == 'True' or x[0].dtype == np.float16"
    target = f"{standin(provider='tensorrt', when=in_half)},trt_fp16_enable=1"
    fix = reducer.reduce(**support.hidden(SOFTSIGN, blocks=3), target=target, fix="fixed.onnx").findings["fix"]
    assert "trt_fp16_enable=False" in fix["side"] and len(fix["nodes"]) == 1
    fixed = onnx.shape_inference.infer_shapes(onnx.load("fixed.onnx"), check_type=True, strict_mode=True)
    types = {value.name: value.type.tensor_type.elem_type for value in fixed.graph.value_info}
    computed = {node.op_type: types.get(node.output[0]) for node in fixed.graph.node}
    assert (computed["Tanh"], computed["Softsign"]) == (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT)


def test_an_option_for_cuda_behind_it():
    target = standin(provider="tensorrt", when="session.listed[-1][1].get('prefer_nhwc') == '1'")
    result = reducer.reduce(**support.hidden(SOFTSIGN, blocks=2), target=f"{target},cuda.prefer_nhwc=1")
    assert result.findings["workaround"]["change"] == "leaving out cuda.prefer_nhwc"


@pytest.mark.parametrize(
    ("counts", "said"),
    [
        ({"tensorrt": 1, "cuda": 24}, "1 of 25 nodes ran on TensorRT, and 24 on CUDA."),
        ({"tensorrt": 3}, "All nodes ran on TensorRT."),
        ({}, "This release does not tell which nodes TensorRT has taken."),
    ],
)
def test_the_summary_says_where_the_nodes_ran(counts, said):
    placement = [("n", provider) for provider, count in counts.items() for _ in range(count)]
    assert notes.on_placement(sides.parse("trt"), Outcome(placement=placement, node_counts=counts)) == [said]


@pytest.mark.parametrize(
    ("side", "kind"),
    [
        ("openvino", ""),
        ("openvino,device_type=AUTO:NPU,CPU", "float16"),
        ("openvino,device_type=GPU.1,precision=ACCURACY", ""),
        ("openvino,device_type=GPU_FP32", ""),
        ("qnn,enable_htp_fp16_precision=0", "float16"),
        ("qnn,backend_path=C:/sdk/QnnCpu.dll", ""),
        ("qnn,htp_bf16_enable=1", "bfloat16"),
    ],
)
def test_the_type_that_a_device_computes_in(side, kind):
    assert side_settings.lowered_type(sides.parse(side), dict) == kind


def test_an_old_gpu_release_says_which_libraries_it_lacks():
    lacking = [releases.libraries_lacking(sides.parse(f"cuda,ort={one}")) for one in ("1.18.1", "1.20.2", "1.21.0")]
    assert "CUDA 11.8" in lacking[0] and "CUDA 12" in lacking[1] and not lacking[2]


@needs_the_provider
def test_every_boolean_that_the_runtime_names_is_respelled():
    binary = next(CAPI.glob("onnxruntime_pybind11_state*")).read_bytes()
    keys = {key.decode() for key in re.findall(rb"'(trt_\w+)' should be 'True' or 'False'", binary)}
    assert len(keys) > 10
    assert {sides.parse(f"trt,{key}=1").options[key] for key in keys} == {"True"}


@needs_the_provider
@pytest.mark.processes
def test_missing_libraries_are_named_with_their_version():
    with pytest.raises(reducer.UsageError, match=r'needs TensorRT (\d+), .* pip install "tensorrt-cu\d+==\1\.\*"'):
        reducer.reduce(SOFTSIGN, target="tensorrt")


def test_plugins_are_found_under_both_kinds_of_name(tmp_path, monkeypatch):
    for package in ("onnxruntime_qnn", "onnxruntime_ep_nv_tensorrt_rtx"):
        (tmp_path / f"{package}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    found = settings.installed_plugins.__wrapped__()
    assert (found["qnn"], found["nv_tensorrt_rtx"]) == ("onnxruntime_qnn", "onnxruntime_ep_nv_tensorrt_rtx")


@support.needs_openvino
@pytest.mark.processes
def test_a_plugin_whose_package_and_provider_have_different_names(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime_qnn.py").write_text("from onnxruntime_ep_openvino import *")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    assert reducer.reduce(**support.hidden(blocks=2), target="qnn").exit_code == 1
