"""Real accelerators. Each test skips, with the reason, where its provider is missing."""

import ctypes.util
import importlib.util
import io
import os
import warnings
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto

import reducer
from corpus import bugs, network
from reducer.model import edits, save
from tests import support
from tests.support import assert_clean_repro, needs_gpu, needs_openvino, noise, parse

pytestmark = pytest.mark.processes

needs_tensorrt = pytest.mark.skipif(
    not ctypes.util.find_library("nvinfer_10" if os.name == "nt" else "nvinfer"), reason="needs TensorRT's libraries"
)
needs_torch = pytest.mark.skipif(
    not importlib.util.find_spec("timm"), reason="needs PyTorch and timm to build the networks"
)
COMPILING = [
    pytest.param("openvino", marks=needs_openvino),
    pytest.param("tensorrt", marks=[needs_gpu, needs_tensorrt]),
]


def in_float16(model, feed):
    case, _ = support.as_case(model, feed)
    save.write_model(case.model, case.folder, Path("case.onnx"))
    whole = onnx.load("case.onnx")
    half = edits.retype(case.edited(whole), [TensorProto.FLOAT], TensorProto.FLOAT16)
    return half.model, half.feeds[0]


def assert_fixed(name):
    bug = bugs.load(name)
    given = support.hidden(bug.model, blocks=3)
    result = reducer.reduce(**given, target=bug.target, fix="fixed.onnx")
    if result.exit_code == 1:
        pytest.skip(f"the installed provider is without this bug of {bug.last_release}")
    fix = result.findings["fix"]
    assert fix["right"] and len(fix["nodes"]) <= 2
    assert (
        reducer.compare("fixed.onnx", inputs=given["inputs"], original="model.onnx", target=fix["side"]).exit_code == 0
    )


@support.needs_webgpu
class TestWebGpu:
    def test_a_healthy_model(self):
        result = reducer.reduce(**support.hidden(blocks=3), target="webgpu")
        assert result.verdict == "agree" and "ran on WebGPU" in result.summary

    def test_a_branch_that_reads_stale_memory_gets_a_repro_that_fails_in_a_new_process(self):
        """The If asks whether anything was found, so its condition follows from a shape that no engine can fold."""
        chain = " ".join(f"a{step + 1} = Sin (a{step})" for step in range(12))
        text = f"""g (float[8] a0) => (int64[2,N] y) {{ {chain} hits = NonZero (a12) count = Size (hits)
            none = Equal (count, zero)
            y = If (none) <then_branch = empty () => (int64[2,N] e) {{ e = Concat <axis = 0> (hits, hits) }},
                else_branch = found () => (int64[2,N] r) {{ d = Add (a12, a12) u = Unsqueeze (d, axes) r = NonZero (u) }}> }}"""
        model = support.parse(text, zero=np.int64(0), axes=np.int64([0]))
        result = reducer.reduce(**support.write(model, {"a0": support.noise(8)}), target="webgpu")
        assert result.exit_code == 0 and "If" in support.operators(), result.summary

    def test_the_fixed_model_is_right(self):
        assert_fixed("webgpu_padded_pointwise_conv")
        assert f"onnxruntime-ep-webgpu {metadata.version('onnxruntime-ep-webgpu')}" in Path("repro.md").read_text()


@pytest.mark.parametrize("provider", COMPILING)
class TestProvidersThatCompilePartitions:
    def test_a_healthy_model_with_external_weights(self, provider):
        given = support.hidden(width=64)
        onnx.save(onnx.load("model.onnx"), "model.onnx", save_as_external_data=True, location="weights.bin")
        assert reducer.reduce(**given, target=provider).exit_code == 1

    def test_a_difference_is_reduced_on_the_provider_itself(self, provider):
        result = reducer.reduce(**support.hidden(width=64, blocks=8), target=provider, atol=1e-7)
        assert result.exit_code == 0, result.summary
        assert len(support.operators()) <= 2
        assert f"the nodes ran on {provider}executionprovider" in Path("repro.md").read_text().lower()
        assert result.findings["target_sessions"] <= 50

    def test_a_model_of_which_it_takes_nothing_proves_nothing(self, provider):
        model = parse("g (float[2,3] x) => (float[2,3] y) { y = ai.onnx.ml.Binarizer (x) }", domains={"ai.onnx.ml": 3})
        with pytest.raises(reducer.UsageError, match="took none of the model's nodes"):
            reducer.reduce(**support.write(model), target=provider)


@needs_gpu
@needs_tensorrt
class TestTensorRT:
    def test_a_stale_engine(self, tmp_path):
        target = f"tensorrt,trt_engine_cache_enable=1,trt_engine_cache_path={tmp_path}"
        support.hidden(seed=1)
        options = {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(tmp_path)}
        session = onnxruntime.InferenceSession("model.onnx", providers=[("TensorrtExecutionProvider", options)])
        session.run(None, dict(np.load("inputs.npz")))
        assert reducer.reduce(**support.hidden(seed=2), target=target).verdict == "stale_cache"

    def test_fp16_with_a_shape_profile(self):
        shapes = {"min": 1, "opt": 3, "max": 8}
        profile = ",".join(f"trt_profile_{key}_shapes={network.SECRET}_features:{n}x32" for key, n in shapes.items())
        assert reducer.reduce(**support.hidden(), target=f"tensorrt,trt_fp16_enable=1,{profile}").exit_code == 1


def exported(name, half):
    import timm
    import torch
    from torch import nn

    class UNet(nn.Module):
        def __init__(self, widths=(3, 16, 32, 64, 128)):
            super().__init__()
            pairs = list(zip(widths, widths[1:]))  # noqa: RUF007
            self.down = nn.ModuleList(nn.Conv2d(a, b, 3, padding=1) for a, b in pairs)
            self.up = nn.ModuleList(nn.Conv2d(2 * b, a, 3, padding=1) for a, b in reversed(pairs))

        def forward(self, x):
            skips = []
            for layer in self.down:
                skips.append(layer(x).relu())
                x = nn.functional.max_pool2d(skips[-1], 2)
            for layer in self.up:
                x = layer(torch.cat([nn.functional.interpolate(x, scale_factor=2.0, mode="bilinear"), skips.pop()], 1))
            return x

    torch.manual_seed(0)
    module, image = UNet() if name == "unet" else timm.create_model(name), torch.randn(1, 3, 224, 224)
    module, image, buffer = *((part.cuda().half() if half else part) for part in (module.eval(), image)), io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, (image,), buffer, input_names=["image"], opset_version=17, dynamo=False)
    return onnx.load_from_string(buffer.getvalue()), {"image": image.cpu().numpy()}


@needs_gpu
class TestCuda:
    @needs_torch
    @pytest.mark.parametrize(("half", "verdict"), [(False, "tf32"), (True, "fp16_rounding")])
    @pytest.mark.parametrize("name", ["resnet50", "vit_small_patch16_224", "unet"])
    def test_healthy_networks(self, name, half, verdict):
        result = reducer.reduce(**support.write(*exported(name, half)), target="cuda")
        print(result.summary)
        assert (result.exit_code, result.verdict) == (1, verdict)

    def test_without_tf32_the_sides_agree(self):
        assert reducer.reduce(**support.hidden(width=256), target="cuda,use_tf32=0").verdict == "agree"

    def test_tf32_that_an_argmax_amplifies(self):
        model = parse(
            "g (float[8192,256] x) => (int64[8192,1] y) { m = MatMul (x, w) y = ArgMax <axis = 1> (m) }",
            w=noise(256, 512),
        )
        result = reducer.reduce(**support.write(model), target="cuda")
        assert (result.exit_code, result.verdict) in ((1, "tf32"), (1, "flip"))

    def test_fp16_overflow(self):
        text = "g (float16[4,6] x) => (float16[4,6] y) { a = Abs (x) [square] s = Mul (a, a) r = Sqrt (s) y = Neg (r) }"
        result = reducer.reduce(
            **support.write(parse(text), {"x": (noise(4, 6) * 50 + 400).astype(np.float16)}), target="cuda"
        )
        assert (result.verdict, result.findings["nodes"]) == ("fp16_overflow", ["square"])

    def test_jitter_from_atomic_sums(self):
        text = 'g (float[8] x, int64[400000] i, float[400000] u) => (float[8] y) { y = ScatterElements <reduction = "add"> (x, i, u) }'
        feed = {"x": noise(8), "i": np.arange(400_000) % 8, "u": noise(400_000)}
        assert reducer.reduce(**support.write(parse(text), feed), target="cuda").verdict == "jitter"

    @pytest.mark.parametrize("name", ["cuda_lstm_with_computed_bias", "cuda_max_pool_ties"])
    def test_a_bug_in_a_float16_network(self, name):
        bug = bugs.load(name)
        model, feed = in_float16(*network.hide([bug.model], width=128))
        assert_clean_repro(reducer.reduce(**support.write(model, feed), target="cuda"), bug.repro)
        assert support.arrays()[0].dtype == np.float16

    @pytest.mark.parametrize("name", ["cuda_lstm_with_computed_bias", "cuda_resize_channels_last"])
    def test_the_fixed_model_is_right(self, name):
        assert_fixed(name)

    def test_a_mistyped_option_is_named(self):
        with pytest.raises(reducer.UsageError, match="use_tf23"):
            reducer.reduce(**support.hidden(), target="cuda,use_tf23=0")
