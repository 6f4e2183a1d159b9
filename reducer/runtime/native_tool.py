"""How an engine's own tool runs a repro, and how a program opens a model on that engine."""

import json
import re

from ..model import tensors
from ..model.case import Case
from ..standalone.engines.web import SCRIPTS, session_options
from . import profiles
from .machine import Machine
from .providers import NATIVE_OPENVINO, NATIVE_TENSORRT, NO_TF32_ANYWHERE, ONNX_REFERENCE, TENSORRT, WEB_RUNTIME
from .releases import version_key
from .sides import Side

UNPACK = "[a.tofile(n + '.bin') for n, a in numpy.load('repro.npz').items() if '/' not in n]"
WEB_MODULES = {"": "", "jsep": "/all", "native": "/webgpu"}  # by build
# trtexec's flags, each with the provider's option and Polygraphy's.
PRECISION_FLAGS = {f"--{kind}": (f"trt_{kind}_enable", kind) for kind in ("fp16", "bf16")}
NUMBER_FLAGS = {
    "--builderOptimizationLevel": ("trt_builder_optimization_level", "builder_optimization_level"),
    "--maxAuxStreams": ("trt_auxiliary_streams", "max_aux_streams"),
}
# The options that the line has a flag for, or that leave the engine as it is. With any other there is no line.
KNOWN_OPTION = re.compile(
    r"(trt_)?((fp|bf)16(_enable)?|builder_optimization_level|auxiliary_streams|sparsity_enable|max_workspace_size"
    r"|(profile_)?(min|opt|max)_shapes|dla_(enable|core)|detailed_build_log|timing_cache_enable|cuda_graph_enable)"
    r"|max_aux_streams|sparse_weights|strongly_typed|tf32|device_id|cuda\..*"
)
FIRST_WITH_LEVELS, FIRST_STRONGLY_TYPED, FIRST_ALWAYS_TYPED = (8, 6), (10,), (11,)
MOST_SIZES = 8  # in an input whose values may be a shape


def native_command(side: Side, case: Case, machine: Machine) -> str | None:
    """None unless it builds the same engine on that machine's version."""
    is_rtx, named = "TensorRT-RTX" in machine.libraries, machine.libraries.get("TensorRT", "")
    version = FIRST_ALWAYS_TYPED if is_rtx else version_key(named)
    if (side.provider != TENSORRT and side.engine is not NATIVE_TENSORRT) or version < FIRST_WITH_LEVELS:
        return None
    flags = _builder_flags(side, version)
    # For an input that is a shape, --shapes takes its values, and only TensorRT knows which inputs are.
    may_be_shape = any(a.dtype.kind == "i" and a.ndim < 2 and a.size <= MOST_SIZES for a in case.feeds[0].values())
    if flags is None or may_be_shape:
        return None
    words = ["tensorrt_rtx" if is_rtx else "trtexec", "--onnx=repro.onnx", *_shape_flags(side, case), *flags]
    if side.build_only:
        return " ".join([*words, "--skipInference"])
    if case.feeds[0]:
        words.append("--loadInputs=" + ",".join(f"{name}:{name}.bin" for name in case.feeds[0]))
    return f'python -c "import numpy; {UNPACK}"\n{" ".join(words)} --dumpOutput'


def opening_lines(side: Side, path: str) -> list[str] | None:
    """Code that opens the model; None for ONNX Runtime in Python."""
    options = {key: value for key, value in side.options.items() if key != "device"}
    if side.engine is NATIVE_OPENVINO:
        device = side.option("device").upper() or "CPU"
        return ["import openvino", f"compiled = openvino.Core().compile_model({path!r}, {device!r}, {options!r})"]
    if side.engine is ONNX_REFERENCE:
        return ["import onnx.reference", f"evaluator = onnx.reference.ReferenceEvaluator({path!r})"]
    if side.engine is WEB_RUNTIME:
        given = json.dumps(session_options(side.for_session()))
        build = side.option("build")
        loading = f'import * as ort from "onnxruntime-web{WEB_MODULES[build]}";  // as a script, it is {SCRIPTS[build]}'
        return [loading, f"const session = await ort.InferenceSession.create({json.dumps(path)}, {given});"]
    if side.engine is NATIVE_TENSORRT:
        settings = "".join(f", with {key}={value}" for key, value in options.items())
        return [f"# build {path!r} as you built your model{settings}"]
    return None


def _shape_flags(side: Side, case: Case) -> list[str]:
    declared = {value.name: tensors.declared_dims(value) or [] for value in case.model.graph.input}
    is_open = any(not isinstance(dim, int) for name in case.feeds[0] for dim in declared[name])
    with_ranges = profiles.applied(side, profiles.Profile(), case) if is_open else side
    texts = [with_ranges.option(key) for key in side.facts.profile_keys]
    flags = [f"--{end}Shapes={text}" for end, text in zip(("min", "opt", "max"), texts) if text]
    if is_open and not side.build_only:
        fed = {name: array.shape for name, array in case.feeds[0].items() if array.ndim}
        flags.append("--shapes=" + ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in fed.items()))
    return flags


def _builder_flags(side: Side, version: tuple[int, ...]) -> list[str] | None:
    variables = [name.removeprefix(side.facts.variable_prefix).lower() for name in side.provider_variables()]
    options = variables if side.reads_variables else [key for key, value in side.options.items() if value != "False"]
    flags = [flag for flag, keys in PRECISION_FLAGS.items() if any(map(side.is_on, keys))]
    lacks_flag = (flags and version >= FIRST_ALWAYS_TYPED) or ("--bf16" in flags and version < FIRST_STRONGLY_TYPED)
    if lacks_flag or not all(map(KNOWN_OPTION.fullmatch, options)):
        return None
    is_typed = side.is_on("strongly_typed") or (side.provider == TENSORRT and not flags)  # as the provider builds
    if is_typed and FIRST_STRONGLY_TYPED <= version < FIRST_ALWAYS_TYPED:
        flags.append("--stronglyTyped")
    if workspace := int(side.option("trt_max_workspace_size") or 0):
        flags.append(f"--memPoolSize=workspace:{workspace / 2**20:.20g}")
    if side.is_on("trt_dla_enable"):
        flags += [f"--useDLACore={side.option('trt_dla_core') or 0}", "--allowGPUFallback"]
    if NO_TF32_ANYWHERE in side.settings() or side.option("tf32").lower() in ("0", "false"):
        flags.append("--noTF32")
    if side.is_on("trt_sparsity_enable") or side.is_on("sparse_weights"):
        flags.append("--sparsity=enable")
    for flag, keys in NUMBER_FLAGS.items():
        flags += [f"{flag}={side.option(key)}" for key in keys if side.option(key).isdigit()]
    return flags
