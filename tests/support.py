"""Helpers for the tests."""

import importlib.util
import io
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from corpus import bugs, network
from reducer.model import graph, load
from reducer.runtime import machine

ROOT = Path(__file__).parent.parent
SHARED_FILES = ["repro.md", "repro.npz", "repro.onnx", "repro.py", "repro.zip"]

FIND_DEVICE = """
import importlib, sys, onnxruntime as ort
plugin = importlib.import_module(f"onnxruntime_ep_{sys.argv[1]}")
ort.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
sys.exit(plugin.get_ep_name() not in [device.ep_name for device in ort.get_ep_devices()])
"""


def has_a_device(plugin):
    quiet = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.call([sys.executable, "-c", FIND_DEVICE, plugin], env=quiet, **silent) == 0


needs_gpu = pytest.mark.skipif(not machine.nvidia_gpu(), reason="needs an NVIDIA GPU")
needs_openvino = pytest.mark.skipif(
    not has_a_device("openvino"), reason="needs the OpenVINO plugin and a device for it, which an AMD processor is not"
)
needs_webgpu = pytest.mark.skipif(
    not has_a_device("webgpu"),
    reason="needs the WebGPU plugin and an adapter; .ci/run shows how to get one in software",
)
needs_openvino_native = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs openvino")
needs_tensorrt_native = pytest.mark.skipif(
    not (importlib.util.find_spec("polygraphy") and any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx")))),
    reason="needs Polygraphy, and TensorRT or TensorRT-RTX",
)
needs_browser = pytest.mark.skipif(
    not (importlib.util.find_spec("playwright") and shutil.which("chromium") and shutil.which("npm")),
    reason="needs Playwright, Chromium and npm",
)
posix_only = pytest.mark.skipif(os.name == "nt", reason="uses POSIX signals or permissions")


def parse(text, opset=17, ir_version=8, domains=(), **weights):
    """A model from the text of its graph. Keyword arguments become its initializers."""
    imports = ", ".join(f'"{name}" : {version}' for name, version in {"": opset, **dict(domains)}.items())
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]>\n{text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    return model


def noise(*shape, seed=0):
    return np.random.default_rng([seed, 55_021]).standard_normal(shape).astype(np.float32)


SOFTSIGN = parse("part (float[4,6] x) => (float[4,6] y) { y = Softsign (x) }")


def write(model, feed=None):
    """Save them in the current folder. Returns the arguments that name the files."""
    onnx.save(model, "model.onnx")
    if feed is not None:
        np.savez("inputs.npz", **feed)
    return {"model": "model.onnx", "inputs": [] if feed is None else ["inputs.npz"]}


def hidden(*parts, **sizes):
    return write(*network.hide(parts, **sizes))


def real_bug(name="transposed_times_vector", **sizes):
    bug = bugs.load(name)
    return {**hidden(bug.model, **sizes), "target": bugs.target_with_bug(bug)}


def as_case(model, *feeds):
    """The case, and its names, as the product would load them."""
    onnx.save(model, "case.onnx")
    file = load.load(Path("case.onnx"))
    return file.case(list(feeds)), file.names


def standin(op="Softsign", effect="wrong", when="True", provider="cpu", message="", gain=None):
    """A side whose runtime has a planted fault; see standin.py."""
    folder = Path(tempfile.mkdtemp(prefix="standin-", dir=Path.cwd().parent))
    venv.create(folder, symlinks=os.name != "nt")
    site = Path(sysconfig.get_path("purelib", vars={"base": folder, "platbase": folder}))
    shutil.copy(Path(__file__).with_name("standin.py"), site)
    packages = [path for path in sys.path if Path(path, "numpy").is_dir() or Path(path, "onnxruntime").is_dir()]
    (site / "standin.pth").write_text("\n".join([*packages, "import standin"]))
    fault = {"op": op, "effect": effect, "when": when, "message": message, "gain": gain, "home": str(folder)}
    (folder / "fault.json").write_text(json.dumps(fault))
    return f"{provider},python={folder / ('Scripts/python.exe' if os.name == 'nt' else 'bin/python')}"


def interpreter_of(side):
    """The path that a stand-in's side names, or "" for a side without one."""
    return side.partition("python=")[2]


def builds_on(side):
    """The number of nodes in each engine that a stand-in has built."""
    return list(map(int, Path(interpreter_of(side)).parents[1].joinpath("builds").read_text().split()))


def patience():
    """A --timeout that only a hang reaches: many times what this machine now needs for a far larger job."""
    started = time.monotonic()
    subprocess.run([sys.executable, "-c", "import numpy"], check=True)
    return round(2 + 8 * (time.monotonic() - started))


def command(*words):
    return [sys.executable, "-m", "reducer", *map(str, words)]


def cli(*words, **settings):
    return subprocess.run(command(*words), capture_output=True, text=True, timeout=600, **settings)


def run_script(*words):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, timeout=600)
    return done.returncode, done.stdout.splitlines()[-1]


def issue_script():
    (script,) = re.findall(r"```python\n(.*?)```", Path("repro.md").read_text("utf-8"), re.DOTALL)
    assert len(script.splitlines()) <= 30
    return script


def pasted_script(side=""):
    """Run the issue's script in an empty folder, with the interpreter of a stand-in's side or else with ours."""
    python = interpreter_of(side) or sys.executable
    folder = tempfile.mkdtemp(dir="..")
    return subprocess.run([python, "-c", issue_script()], cwd=folder, capture_output=True, text=True, timeout=600)


def assert_script_tells_them_apart(broken_side):
    assert "AssertionError" in pasted_script(broken_side).stderr
    assert pasted_script().returncode == 0


def operators(path="repro.onnx"):
    return [node.op_type for node in graph.all_nodes(onnx.load(path)) if node.op_type != "Constant"]


def arrays(stem="repro"):
    """Every input and weight of a repro."""
    weights = [numpy_helper.to_array(tensor) for tensor in graph.stored_tensors(onnx.load(f"{stem}.onnx"))]
    with np.load(f"{stem}.npz") as inputs:
        return [*inputs.values(), *weights]


def files(pattern="*repro*"):
    return sorted(path.name for path in Path().glob(pattern))


def unpacked(name, content):
    """The file's bytes, and those of every member of every archive in it."""
    yield content
    if name.endswith((".zip", ".npz")):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for member in archive.namelist():
                yield from unpacked(member, archive.read(member))


def holds_text(text, *names):
    spellings = [text.encode(), text.encode("utf-32-le")]  # the second is numpy's
    contents = [content for name in names for content in unpacked(name, Path(name).read_bytes())]
    return any(spelling in content for spelling in spellings for content in contents)


def number_lists(model_path, inputs_path):
    """Every tensor, attribute and input that holds numbers."""
    model = onnx.load(model_path)
    found = [numpy_helper.to_array(tensor) for tensor in graph.stored_tensors(model)]
    attributes = [a for node in graph.all_nodes(model) for a in node.attribute if not a.ref_attr_name]
    attributes += [a for function in model.functions for a in function.attribute_proto]
    found += [np.array([*a.floats, *a.ints, a.f, a.i]) for a in attributes]
    if Path(inputs_path).exists():
        with np.load(inputs_path) as inputs:
            found += inputs.values()
    return [array.astype(float).ravel() for array in found if array.dtype.kind not in "OSUb"]


def numbers(stem):
    return set(np.concatenate([[], *number_lists(f"{stem}.onnx", f"{stem}.npz")]).tolist())


def receipt(result, reason):
    return [item["values"] for item in result.findings["disclosure"]["receipt"] if item["reason"] == reason]


def assert_no_value_of_the_original(result, stem):
    """Compare the files themselves. Only a number that the receipt explains, or a stray one in noise, may be in both."""
    explained = [text for why in ("public", "setting", "size", "chance") for v in receipt(result, why) for text in v]
    explained = np.array([0, *(float(text) for text in explained if re.fullmatch(r"-?(inf|[\d.]+(e.\d+)?)", text))])
    originals = number_lists("model.onnx", "inputs.npz")
    everything, from_small = (
        np.concatenate([[], *(a for a in originals if a.size <= most)]) for most in (np.inf, 4096)
    )
    for array in number_lists(f"{stem}.onnx", f"{stem}.npz"):
        values = np.unique(array)
        values = values[~np.isclose(values[:, None], explained, rtol=1e-3, atol=0).any(axis=1)]
        if array.size <= 64:
            assert not np.isin(values, from_small).any(), values
        with np.errstate(over="ignore"):
            fine = values[np.isfinite(values) & (values != values.astype(np.float16))]
        assert np.isin(fine, everything).sum() <= fine.size / 2, fine


def assert_clean_repro(result, expected_operators):
    assert result.exit_code == 0, result.summary
    assert operators() == expected_operators
    shared = ["repro.html"] * result.findings["target"].startswith("web,") + SHARED_FILES
    assert files("repro*") == shared
    onnx.checker.check_model("repro.onnx")
    assert not holds_text(network.SECRET, *shared)
    assert_no_value_of_the_original(result, "repro")


def installed_release():
    import onnxruntime

    return onnxruntime.__version__
