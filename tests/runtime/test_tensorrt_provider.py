"""ONNX Runtime's TensorRT provider, on a stand-in that acts as its source says. TensorRT itself cannot run here."""

import ctypes.util
import re
import sys
from pathlib import Path

import onnxruntime
import pytest

import reducer
from corpus import network
from reducer.runtime import sides
from reducer.standalone import plugins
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
    found = plugins.installed_plugins.__wrapped__()
    assert (found["qnn"], found["nv_tensorrt_rtx"]) == ("onnxruntime_qnn", "onnxruntime_ep_nv_tensorrt_rtx")


@support.needs_openvino
def test_a_plugin_whose_package_and_provider_have_different_names(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime_qnn.py").write_text("from onnxruntime_ep_openvino import *")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    assert reducer.reduce(**support.hidden(blocks=2), target="qnn").exit_code == 1
