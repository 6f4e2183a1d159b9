"""Write the repro for PyTorch's tracker: a short script, and repro.md in the form of PyTorch's bug report."""

import platform
import textwrap

from ..explain.findings import TorchRepro
from ..model.save import MARKER
from ..thresholds import FLOAT32_TOLERANCE
from ..version import __version__
from . import wording
from .issue import fenced

RESULT, VERSIONS = "Result:", "Versions:"  # each begins a line of the script's output
SCRIPT = '''# {marker}
"""{title}"""

import os
import sys
import tempfile
{more_imports}
import torch


{source}
print("{versions}", "python", sys.version.split()[0], {packages})
with tempfile.TemporaryDirectory() as folder:
    path = f"{{folder}}/model.onnx"
{steps}
{ending}
print("REPRODUCED" if is_reproduced else "NOT REPRODUCED", flush=True)
os._exit(is_reproduced)  # a normal exit would go on to print what the exporter's C++ code has logged
'''
RUN = """options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
given = dict(zip(names, inputs))
actual = session.run(None, {one.name: given[one.name.split(".")[0]].numpy() for one in session.get_inputs()})
del session"""
IN_PYTORCH = """expected = model(*[x.clone() for x in inputs])
expected = [y.detach().numpy() for y in (expected if isinstance(expected, tuple) else [expected])]"""
COMPARE = """print("{result}")
is_reproduced = False
for want, got in zip(expected, actual):
    if want.shape != got.shape or not np.allclose(got, want, rtol={limit}, atol={limit}, equal_nan=True):
        is_reproduced = True
        print(f"PyTorch, shape {{want.shape}}:", want.ravel()[:16].astype(float).round(4).tolist())
        print(f"ONNX,    shape {{got.shape}}:", got.ravel()[:16].astype(float).round(4).tolist())"""
CATCH = """is_reproduced = False
try:
{steps}
except Exception as error:
    while error.__cause__:
        error = error.__cause__
    print("{result}")
    traceback.print_exception(type(error), error, error.__traceback__, file=sys.stdout, chain=False)
    is_reproduced = {condition}"""


def title(repro: TorchRepro) -> str:
    what = {"wrong": "gives wrong results", "refused": "gives a model that does not run", "raises": "raises"}
    names = wording.list_settings(wording.name_functions(repro.functions))
    settings = ", ".join([*repro.exporter.arguments, *["with dynamic shapes"] * repro.exporter.is_open])
    return f"[ONNX] Export of {names} {what[repro.symptom]} {repro.error_kind}".strip() + f" ({settings})"


def script(repro: TorchRepro) -> str:
    """Return the text of repro.py. It needs no other file."""
    export, packages = repro.exporter.code(), ["torch", *["onnxscript"] * repro.exporter.is_dynamo]
    imports, ending = ["import traceback", ""], ""
    if repro.symptom == "raises":
        steps = "model(*[x.clone() for x in inputs])  # PyTorch itself runs it\n" + _catching(
            export, f'type(error).__name__ == "{repro.error_kind}"'
        )
    elif repro.symptom == "refused":
        packages.append("onnxruntime")
        steps = "\n".join([IN_PYTORCH, export, _catching(RUN, '"ONNXRuntimeError" in str(error)')])
    else:
        packages.append("onnxruntime")
        imports, steps = ["", "import numpy as np"], "\n".join([IN_PYTORCH, export, RUN])
        ending = COMPARE.format(result=RESULT, limit=FLOAT32_TOLERANCE)
    kernels = (
        f"\n\nIn PyTorch it runs {', '.join(f'aten::{name}' for name in repro.kernels)}.\n" if repro.kernels else ""
    )
    return SCRIPT.format(
        marker=MARKER,
        title=title(repro) + kernels,
        more_imports="\n".join([*imports, *(f"import {name}" for name in packages[1:])]),
        source=repro.source,
        versions=VERSIONS,
        packages=", ".join(f'"{name}", {name}.__version__' for name in packages),
        steps=textwrap.indent(steps, "    "),
        ending=ending,
    )


def _catching(steps: str, condition: str) -> str:
    return CATCH.format(steps=textwrap.indent(steps, "    "), result=RESULT, condition=condition)


def issue(repro: TorchRepro) -> str:
    """Return the text of repro.md."""
    versions = {**repro.versions, "OS": f"{platform.system()}, {platform.machine()}"}
    values = "mostly synthetic values" if repro.disclosure.real_values else "synthetic values"
    blocks = [
        f"<!-- {MARKER} -->",
        *(f"> **{line}**" for line in wording.warnings(repro.disclosure)),
        f"# {title(repro)}",
        "### 🐛 Describe the bug",
        _description(repro),
        fenced(script(repro).rstrip(), "python"),
        "It prints:",
        fenced(repro.result),
        f"ortreduce {__version__} cut this script from a larger model, and gave it neutral names and {values}.",
        "### Versions",
        fenced("\n".join(f"{name}: {version}" for name, version in versions.items())),
    ]
    return "\n\n".join(blocks) + "\n"


def _description(repro: TorchRepro) -> str:
    subject = f"a model that only calls {wording.list_settings(f'`{name}`' for name in repro.functions)}"
    if repro.symptom == "raises":
        return f"PyTorch runs {subject}, but `torch.onnx.export` raises `{repro.error_kind}` on it."
    if repro.symptom == "refused":
        second = f"`{repro.second_engine}` finds that export wrong too."
        return f"PyTorch runs {subject}, but ONNX Runtime does not run its export. {second}"
    return (
        f"The export of {subject} gives other results than PyTorch, on the very inputs that it was exported with. "
        f"ONNX Runtime without optimizations and `{repro.second_engine}` agree with each other, so the fault is in the "
        "exported graph. The difference is far beyond what rounding explains."
    )
