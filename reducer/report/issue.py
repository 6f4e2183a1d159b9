"""repro.md: a title, then the fields of ONNX Runtime's issue form."""

import math
import re

import onnx
from onnx import helper

from ..explain.findings import PublicSetup, Repro
from ..model import graph, tensors
from ..model.case import Case
from ..model.io.save import MARKER
from ..standalone.compare import show
from ..version import __version__
from . import wording

PROVIDER_LABELS = {
    "cpu": "Default CPU",
    "cuda": "CUDA",
    "tensorrt": "TensorRT",
    "webgpu": "WebGPU",
    "openvino": "OpenVINO",
}
ARCHITECTURES = {"x86_64": "X64", "amd64": "X64", "aarch64": "ARM64", "arm64": "ARM64"}
LIBRARIES = [
    ("CUDA", "cuda"),
    ("cuDNN", "cuDNN"),
    ("TensorRT", "TensorRT"),
    ("plugin", "plugin"),
    ("driver", "driver"),
    ("on", "gpu"),
]
PRINTED_VALUES = 64
PRINTED_CHARACTERS = 16_000  # an issue holds 65,536


def issue(repro: Repro) -> str:
    target, machine = repro.target, repro.machine
    libraries = [f"{label} {machine[key]}" for label, key in LIBRARIES if machine.get(key)]
    fields = {
        "Describe the issue": _description(repro),
        "To reproduce": _steps(repro),
        "Urgency": "_No response_",
        "Platform": {"Darwin": "Mac"}.get(machine["system"], machine["system"]),
        "OS Version": machine["os"],
        "ONNX Runtime Installation": "Released Package" if target else "_No response_",
        "ONNX Runtime Version or Commit ID": target.release if target else "_No response_",
        "ONNX Runtime API": "Python" if target else "_No response_",
        "Architecture": ARCHITECTURES.get(machine["cpu"].lower(), "Other / Unknown"),
        "Execution Provider": _provider(target) if target else "_No response_",
        "Execution Provider Library Version": ", ".join(libraries) or "_No response_",
    }
    warnings = [f"> **{line}**" for line in wording.warnings(repro.disclosure)]
    blocks = [
        f"<!-- {MARKER} -->",
        *warnings,
        f"# {title(repro)}",
        *(f"### {name}\n\n{text}" for name, text in fields.items()),
    ]
    return "\n\n".join(blocks) + "\n"


def title(repro: Repro) -> str:
    operators = wording.some([name.partition(" ")[0] for name in repro.disclosure.operators], 6)
    what = re.sub(r" \(off by .*", "", wording.failure(repro.failure))
    return f"[{_provider(repro.target)}] {operators}: {what}" if repro.target else f"{operators}: a program {what}"


def model_text(case: Case) -> str:
    """The model in ONNX's text syntax. Large weights are listed among the inputs, without their values."""
    model = graph.copy_of(case.model)
    model.ClearField("producer_name")
    large = [math.prod(tensor.dims) > PRINTED_VALUES for tensor in model.graph.initializer]
    for tensor in (tensor for tensor, is_large in zip(model.graph.initializer, large) if is_large):
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    graph.retain(model.graph.initializer, [not is_large for is_large in large])
    text = onnx.printer.to_text(model)
    return text if len(text) <= PRINTED_CHARACTERS else text[:PRINTED_CHARACTERS] + "\n..."


def results(repro: Repro) -> tuple[str, str]:
    """What the reference and the target give, where they differ."""
    name = repro.failure.output or repro.case.outputs[0]
    expected = "none: no reference ran this model" if repro.expected is None else f"{name}: {show(repro.expected)}"
    return expected, repro.failure.text if repro.actual is None else f"{name}: {show(repro.actual)}"


def _provider(setup: PublicSetup) -> str:
    return PROVIDER_LABELS.get(setup.side.provider, setup.side.provider)


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _side(setup: PublicSetup) -> str:
    withheld = f", and {wording.count(len(setup.needs), 'private setting')} that it needs" * bool(setup.needs)
    return f"`{setup.side}` (ONNX Runtime {setup.release}{withheld})"


def _description(repro: Repro) -> str:
    found, (expected, actual) = repro.explanation, results(repro)
    subject = _side(repro.target) if repro.target else "Our own program"
    compared = f" The reference is {_side(repro.reference)}." if repro.reference else ""
    lines = [f"- {line}" for line in wording.evidence(found)]
    if repro.providers:
        lines.append(f"- The nodes ran on: {', '.join(repro.providers)}.")
    if change := found.workaround:
        cure = {True: " That also cures the full model.", False: " The full model still fails.", None: ""}
        lines.append(f"- It passes with `{wording.workaround(change)}`.{cure[change.cures_model]}")
    lines += [f"- It passes {twin.change}." for twin in found.twins if twin.passes]
    if failing := [twin.change for twin in found.twins if not twin.passes]:
        lines.append(f"- It also fails {'; '.join(failing)}.")
    inputs = [f"{name}: {show(array)}" for feed in repro.case.feeds for name, array in feed.items()]
    return "\n\n".join(
        [
            f"{subject} {wording.failure(repro.failure)} on this model.{compared}",
            _fenced(model_text(repro.case)),
            *(["Inputs:", _fenced("\n".join(inputs[:8]))] if inputs else []),
            *("Reference:", _fenced(expected), "Target:", _fenced(actual[-4000:])),
            *(["\n".join(lines)] if lines else []),
        ]
    )


def _steps(repro: Repro) -> str:
    setups = [(role, setup) for role, setup in (("reference", repro.reference), ("target", repro.target)) if setup]
    command = "python repro.py" if repro.target else "python repro.py --check 'PROGRAM {model} {inputs}'"
    if repro.target and len({setup.release for _, setup in setups}) > 1:
        command += "".join(f" --{role}-python PYTHON_WITH_{setup.release}" for role, setup in setups)
    command += "".join(f" --{role}-set {need}" for role, setup in setups for need in setup.needs)
    sequence = f" It feeds one session {len(repro.case.feeds)} times." * (len(repro.case.feeds) > 1)
    blocks = [
        f"Unpack the attached `repro.zip` and run this; it needs only numpy and onnxruntime.{sequence}",
        _fenced(command),
        f"It ends with `REPRODUCED` or `NOT REPRODUCED`. ortreduce {__version__} cut the model from a larger one, "
        f"with neutral names and {'mostly ' * bool(repro.disclosure.real_values)}synthetic values.",
    ]
    if repro.target and repro.target.side.provider == "tensorrt":
        blocks += ["With TensorRT alone:", _fenced(_trtexec(repro.case, repro.target))]
    return "\n\n".join(blocks)


def _trtexec(case: Case, target: PublicSetup) -> str:
    feed = case.feeds[0]
    words = ["trtexec", "--onnx=repro.onnx", "--loadInputs=" + ",".join(f"{name}:{name}.bin" for name in feed)]
    declared = {value.name: tensors.declared_dims(value) or [] for value in case.model.graph.input}
    if open_inputs := [name for name in feed if not all(isinstance(dim, int) for dim in declared[name])]:
        words.append("--shapes=" + ",".join(f"{name}:{'x'.join(map(str, feed[name].shape))}" for name in open_inputs))
    words += [
        f"--{kind}"
        for kind in ("fp16", "bf16")
        if any(kind in key.lower() for key in target.side.half_precision_keys())
    ]
    unpack = "[a.tofile(n + '.bin') for n, a in numpy.load('repro.npz').items() if '/' not in n]"
    return f'python -c "import numpy; {unpack}"\n{" ".join(words)} --dumpOutput'
