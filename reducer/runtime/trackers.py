"""Make the search link for each engine's issue tracker, and fill in the fields of its issue form."""

from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlencode

from .machine import Machine
from .providers import CPU, NATIVE_OPENVINO, NATIVE_TENSORRT, ONNX_RUNTIME, WEB_RUNTIME
from .sides import Side

ARCHITECTURES = {"x86_64": "X64", "amd64": "X64", "aarch64": "ARM64", "arm64": "ARM64"}
NO_ANSWER = "_No response_"
OPERATORS_SEARCHED = 3  # only a few, since an issue must hold every word to be found


class Answers(NamedTuple):
    """An Answers holds what we have to say in an issue form."""

    description: str
    steps: str
    target: Side | None  # None for the user's own command
    release: str
    machine: Machine
    is_quantized: bool | None = None  # only the form for performance asks


def search_link(side: Side, operators: Sequence[str]) -> str:
    """Return a link with which the user can search the engine's tracker for earlier reports."""
    words = ["is:issue", *operators[:OPERATORS_SEARCHED]]
    engine = side.engine
    if engine is ONNX_RUNTIME and side.provider != CPU:  # few reports about the CPU name it
        words.append(side.facts.label)
    if engine is WEB_RUNTIME:
        words.append("label:platform:web")
    return f"https://github.com/{engine.repository}/issues?{urlencode({'q': ' '.join(words)})}"


def pytorch_search_link(functions: Sequence[str]) -> str:
    """Return a link with which the user can search PyTorch's tracker for earlier reports about these functions."""
    query = " ".join(
        ["is:issue", 'label:"module: onnx"', *(name.strip("_") for name in functions[:OPERATORS_SEARCHED])]
    )
    return f"https://github.com/pytorch/pytorch/issues?{urlencode({'q': query})}"


def fields(answers: Answers) -> dict[str, str]:
    """Return the text of each field in the issue form of the target's engine, by the field's heading."""
    engine = answers.target.engine if answers.target else None
    if engine is NATIVE_TENSORRT:
        return _tensorrt(answers)
    if engine is WEB_RUNTIME:
        return _web(answers)
    return _openvino(answers) if engine is NATIVE_OPENVINO else _onnx_runtime(answers)


def _onnx_runtime(answers: Answers) -> dict[str, str]:
    target, machine = answers.target, answers.machine
    libraries = [f"{label} {version}" for label, version in machine.libraries.items()]
    on_model = {"Model File": "`repro.onnx` in the attached `repro.zip`"}
    on_model["Is this a quantized model?"] = "Yes" if answers.is_quantized else "No"
    return {
        "Describe the issue": answers.description,
        "To reproduce": answers.steps,
        "Urgency": NO_ANSWER,
        "Platform": "Mac" if machine.system == "Darwin" else machine.system,
        "OS Version": machine.os,
        "ONNX Runtime Installation": "Released Package" if target else NO_ANSWER,
        "ONNX Runtime Version or Commit ID": answers.release if target else NO_ANSWER,
        "ONNX Runtime API": "Python" if target else NO_ANSWER,
        "Architecture": ARCHITECTURES.get(machine.cpu.lower(), "Other / Unknown"),
        "Execution Provider": target.facts.label if target else NO_ANSWER,
        "Execution Provider Library Version": ", ".join(libraries) or NO_ANSWER,
        **({} if answers.is_quantized is None else on_model),
    }


def _web(answers: Answers) -> dict[str, str]:
    assert answers.target
    known, on_gpu = answers.machine.libraries, answers.target.option("backend") == "webgpu"
    adapter = f", with the adapter {known['adapter']}" if "adapter" in known else ""
    where = f"{known.get('browser')} on {answers.machine.os}{adapter}"
    return {
        "Describe the issue": f"{answers.description} It ran in {where}.",
        "To reproduce": answers.steps,
        "Urgency": NO_ANSWER,
        "ONNX Runtime Installation": "Released Package",
        "ONNX Runtime Version or Commit ID": answers.release,
        "Execution Provider": "'webgpu' (WebGPU)" if on_gpu else "'wasm'/'cpu' (WebAssembly CPU)",
    }


def _tensorrt(answers: Answers) -> dict[str, str]:
    known = answers.machine.libraries
    environment = {
        "TensorRT Version": known.get("TensorRT") or f"TensorRT-RTX {known.get('TensorRT-RTX')}",
        "NVIDIA GPU": known.get("GPU", "none"),
        "NVIDIA Driver Version": known.get("driver", "none"),
        "CUDA Version": known.get("CUDA", "not known"),
        "CUDNN Version": known.get("cuDNN", "not known"),
        "Operating System": f"{answers.machine.os}, {answers.machine.cpu}",
    }
    return {
        "Description": answers.description,
        "Environment": "\n\n".join(f"**{name}**: {value}" for name, value in environment.items()),
        "Relevant Files": "The attached `repro.zip` holds the model and its inputs.",
        "Steps To Reproduce": answers.steps,
    }


def _openvino(answers: Answers) -> dict[str, str]:
    assert answers.target
    return {
        "OpenVINO Version": answers.release,
        "Operating System": f"{answers.machine.os}, {answers.machine.cpu}",
        "Device used for inference": answers.target.option("device").upper() or "CPU",
        "Framework": "ONNX",
        "Model used": "`repro.onnx` in the attached `repro.zip`",
        "Issue description": answers.description,
        "Step by step reproduction": answers.steps,
    }
