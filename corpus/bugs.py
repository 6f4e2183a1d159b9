"""Read the corpus. Each .onnxtxt file is a model in ONNX's text syntax below a header of `# key: value` lines."""

import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx


@dataclass(frozen=True)
class Bug:
    name: str
    model: onnx.ModelProto
    reference: str
    target: str
    failure: str
    releases: str  # "FIRST to LAST", both known to have the bug
    repro: list[str]  # the operators of the smallest repro, in order
    values: int  # how many input and weight values that repro holds at most
    workaround: str

    @property
    def provider(self) -> str:
        return self.target.partition(",")[0]

    @property
    def last_release(self) -> str:
        return self.releases.split()[-1]


def load(name: str) -> Bug:
    text = (Path(__file__).parent / f"{name}.onnxtxt").read_text("utf-8")
    header = dict(re.findall(r"^# (\w+): (.*)$", text, re.MULTILINE))
    sides = (header[key] for key in ("reference", "target", "failure", "releases"))
    repro, values = header["repro"].split(", "), int(header["values"])
    return Bug(name, onnx.parser.parse_model(text), *sides, repro, values, header.get("workaround", ""))


def names() -> list[str]:
    return sorted(path.stem for path in Path(__file__).parent.glob("*.onnxtxt"))


# It uses none of the product's code, so that a broken product cannot pass for a fixed bug.
_PROBE = """
import os, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np, onnxruntime as ort
def run(level):
    options = ort.SessionOptions()
    options.graph_optimization_level = level
    return ort.InferenceSession(sys.argv[1], options, providers=["CPUExecutionProvider"]).run(None, feed)
feed = dict(np.load(sys.argv[2]))
plain = run(ort.GraphOptimizationLevel.ORT_DISABLE_ALL)
for a, b in zip(plain, run(ort.GraphOptimizationLevel.ORT_ENABLE_ALL)):
    np.testing.assert_allclose(a, b, atol=1e-2)
"""


@cache
def is_live(name: str) -> bool:
    """Whether the installed release has this bug in its CPU optimizer."""
    model, random = load(name).model, np.random.default_rng(0)
    shapes = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in model.graph.input}
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/model.onnx", f"{folder}/inputs.npz"]
        onnx.save(model, paths[0])
        np.savez(paths[1], **{key: random.normal(size=shape).astype(np.float32) for key, shape in shapes.items()})
        return subprocess.run([sys.executable, "-c", _PROBE, *paths], capture_output=True).returncode != 0


def target_with_bug(bug: Bug) -> str:
    """Once the installed release has the fix, the last one that had the bug takes its place."""
    fixed = bug.provider == "cpu" and "ort=" not in bug.target and not is_live(bug.name)
    return f"{bug.target},ort={bug.last_release}" if fixed else bug.target
