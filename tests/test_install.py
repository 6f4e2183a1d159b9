"""Each platform is asked for one build of ONNX Runtime that exists there, with the extra for CUDA or without."""

from importlib import metadata

import pytest
from packaging.requirements import Requirement


@pytest.mark.parametrize("extra", ["", "cuda"])
@pytest.mark.parametrize(
    ("system", "machine", "kernel", "python", "wanted"),
    [
        ("linux", "x86_64", "6.8.0-generic", "3.10", {"onnxruntime-gpu"}),
        ("win32", "AMD64", "11", "3.12", {"onnxruntime-gpu"}),
        ("win32", "ARM64", "11", "3.12", {"onnxruntime"}),
        ("darwin", "arm64", "24.1.0", "3.12", {"onnxruntime"}),
        ("linux", "aarch64", "5.4.0-aws", "3.12", {"onnxruntime"}),
        ("linux", "aarch64", "6.8.0-1013-nvidia-64k", "3.12", {"onnxruntime-gpu"}),
        ("linux", "aarch64", "6.8.0-1013-nvidia-64k", "3.10", {"onnxruntime"}),
        ("linux", "aarch64", "5.15.148-tegra", "3.10", set()),
    ],
)
def test_one_runtime(system, machine, kernel, python, wanted, extra):
    platform = {
        "sys_platform": system,
        "platform_machine": machine,
        "platform_release": kernel,
        "python_version": python,
        "extra": extra,
    }
    listed = [Requirement(line) for line in metadata.requires("ortreduce") if line.startswith("onnxruntime")]
    assert {one.name for one in listed if one.marker.evaluate(platform)} == wanted
