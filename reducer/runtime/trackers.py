"""The issue form of each engine's tracker. It puts our description and our steps among its own fields."""

from typing import NamedTuple

from .machine import Machine
from .providers import NATIVE_OPENVINO, NATIVE_TENSORRT
from .sides import Side

ARCHITECTURES = {"x86_64": "X64", "amd64": "X64", "aarch64": "ARM64", "arm64": "ARM64"}
NO_ANSWER = "_No response_"


class Answers(NamedTuple):
    description: str
    steps: str
    target: Side | None  # None for the user's own command
    release: str
    machine: Machine


def fields(answers: Answers) -> dict[str, str]:
    engine = answers.target.engine if answers.target else None
    if engine is NATIVE_TENSORRT:
        return _tensorrt(answers)
    return _openvino(answers) if engine is NATIVE_OPENVINO else _onnx_runtime(answers)


def _onnx_runtime(answers: Answers) -> dict[str, str]:
    target, machine = answers.target, answers.machine
    libraries = [f"{label} {version}" for label, version in machine.libraries.items()]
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
