"""Write the code and the commands that open a model on a side, in the engine's own interface.

A maintainer reads these lines in repro.md, and the user pastes them into a program, so they use nothing of ortreduce.
"""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from ..model import tensors
from ..model.case import Case
from ..standalone.engines.tensorrt_native import RTX_VARIABLE, config_arguments, named_shapes
from ..standalone.engines.web import SCRIPTS, session_options
from ..standalone.settings import LEVELS, installed_plugins, session_attributes
from . import profiles, providers
from .machine import Machine
from .providers import NATIVE_OPENVINO, NATIVE_TENSORRT, NO_TF32_ANYWHERE, ONNX_REFERENCE, TENSORRT, WEB_RUNTIME
from .releases import version_key
from .sides import Side

FIRST_TO_PRELOAD = (1, 21)  # the first release of ONNX Runtime that has preload_dlls()

UNPACK = "[a.tofile(n + '.bin') for n, a in numpy.load('repro.npz').items() if '/' not in n]"
WEB_MODULES = {"": "", "jsep": "/all", "native": "/webgpu"}  # the suffix of the npm module, for each value of build=
# Each flag of trtexec, with the matching option of the TensorRT provider and that of Polygraphy.
PRECISION_FLAGS = {f"--{kind}": (f"trt_{kind}_enable", kind) for kind in ("fp16", "bf16")}
NUMBER_FLAGS = {
    "--builderOptimizationLevel": ("trt_builder_optimization_level", "builder_optimization_level"),
    "--maxAuxStreams": ("trt_auxiliary_streams", "max_aux_streams"),
}
# Options that have a trtexec flag or do not change the built engine. With any other option, no command is written.
KNOWN_OPTION = re.compile(
    r"(trt_)?((fp|bf)16(_enable)?|builder_optimization_level|auxiliary_streams|sparsity_enable|max_workspace_size"
    r"|(profile_)?(min|opt|max)_shapes|dla_(enable|core)|detailed_build_log|timing_cache_enable|cuda_graph_enable)"
    r"|max_aux_streams|sparse_weights|strongly_typed|tf32|device_id|cuda\..*"
)
# These three are versions of TensorRT.
FIRST_WITH_LEVELS = (8, 6)
FIRST_STRONGLY_TYPED = (10,)
FIRST_ALWAYS_TYPED = (11,)
MOST_SIZES = 8  # an integer input with at most this many values may be a shape


class Opening(NamedTuple):
    """An Opening holds the lines of Python that open the variable `model` on a side, and the call that runs it."""

    imports: list[str]
    lines: list[str]
    call: str  # an expression for the outputs, with {} in the place of the feed; empty if the model is only built
    variables: Mapping[str, str] = {}  # environment variables to set before the imports


def opening(side: Side, release: str, case: Case, machine: Machine) -> Opening | None:
    """Return the Python that opens a model on the side, or None if a few lines cannot feed it as the side does."""
    if side.engine is providers.NATIVE_TENSORRT:
        return _tensorrt(side, case, is_rtx="TensorRT-RTX" in machine.libraries)
    if side.engine is providers.NATIVE_OPENVINO:
        found = _openvino(side)
    elif side.engine is providers.ONNX_REFERENCE:
        found = _evaluator()
    else:
        found = _onnx_runtime(side, release, case)
    return found._replace(call="") if found and side.build_only else found


def _onnx_runtime(side: Side, release: str, case: Case) -> Opening | None:
    if not side.facts.full_name:
        return None
    imports = ["import onnxruntime as ort"]
    if side.facts.on_nvidia and version_key(release) >= FIRST_TO_PRELOAD:
        imports.append("ort.preload_dlls()")
    if side.feeding.get("io") != "binding":
        return Opening(imports, _session(side, "model.SerializeToString()"), "session.run(None, {})")
    shapes = {tuple(array.shape for array in feed.values()) for feed in case.feeds}
    if side.threads > 1 or len(shapes) > 1 or case.state:  # one set of buffers would not do
        return None
    return Opening(imports, [*_session(side, "model.SerializeToString()"), *_binding(side, case)], "run({})")


def opening_a_file(side: Side, path: str) -> list[str]:
    """Return whole lines of Python that open a model on a side of ONNX Runtime, as `session`."""
    lines = ["import os"] if side.env else []
    for name, value in side.env.items():
        lines.append(f"os.environ[{name!r}] = {value!r}" if value else f"os.environ.pop({name!r}, None)")
    lines.append("import onnxruntime as ort" + (f"  # release {side.release}" if side.release else ""))
    if side.facts.on_nvidia:
        lines.append('if hasattr(ort, "preload_dlls"): ort.preload_dlls()')
    return [*lines, *_session(side, repr(path))]


def provider_list(side: Side) -> str:
    """Return the text of a session's argument `providers`, for a provider that is built into ONNX Runtime."""
    listed = [(one.facts.full_name, one.own_options) for one in (side, side.behind()) if one]
    chosen = [f'("{name}", {options!r})' if options else f'"{name}"' for name, options in listed]
    return f"[{', '.join(chosen)}]"


def _session(side: Side, model: str) -> list[str]:
    """Return the lines that create `session` in ONNX Runtime. `model` is an expression for its first argument."""
    lines = [
        "options = ort.SessionOptions()",
        f"options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_{LEVELS[side.opt]}",
        *(f"options.{name} = {value}" for name, value in session_attributes(side.feeding).items()),
        *(f"options.add_session_config_entry({key!r}, {value!r})" for key, value in side.config.items()),
        *(f"options.register_custom_ops_library({library!r})" for library in side.ops),
    ]
    arguments = [model, "options"]
    if package := installed_plugins().get(side.provider):
        lines += [
            f"import {package} as plugin",
            "ort.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())",
            "devices = [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()]",
            f"options.add_provider_for_devices(devices[:1], {dict(side.options)!r})",
        ]
    elif side.facts.full_name:
        arguments.append(provider_list(side))
    else:  # we know this provider only by the short name that the user has typed
        lines.append(
            f"names = [name for name in ort.get_available_providers() if name.lower().startswith({side.provider!r})]"
        )
        arguments.append(f"[(names[0], {dict(side.options)!r})]")
    if side.disable:
        arguments.append(f"disabled_optimizers={list(side.disable)!r}")
    if side.provider != providers.CPU:
        arguments.append("enable_fallback=False")
    return [*lines, f"session = ort.InferenceSession({', '.join(arguments)})"]


def _binding(side: Side, case: Case) -> list[str]:
    """Return the lines that define `run(feed)` with I/O binding.

    The buffers stay from run to run, as a CUDA graph needs them to.
    """
    device = f'"cuda", {side.option("device_id") or 0}' if side.facts.on_nvidia else '"cpu", 0'
    first = "feeds[0]" if len(case.feeds) > 1 else "feed"
    buffer = f"ort.OrtValue.ortvalue_from_numpy(array.copy(), {device})"
    return [
        "binding = session.io_binding()",
        f"buffers = {{name: {buffer} for name, array in {first}.items()}}",
        *(f'binding.bind_output("{name}", {device})' for name in case.outputs),
        "def run(feed):",
        "    for name, array in feed.items():",
        "        buffers[name].update_inplace(array)",
        "        binding.bind_ortvalue_input(name, buffers[name])",
        "    binding.synchronize_inputs()",
        "    session.run_with_iobinding(binding)",
        "    binding.synchronize_outputs()",
        "    return [array.copy() for array in binding.copy_outputs_to_cpu()]",
    ]


def _evaluator() -> Opening:
    lines = ["evaluator = onnx.reference.ReferenceEvaluator(model)"]
    return Opening(["import onnx.reference"], lines, "evaluator.run(None, {})")


def _openvino(side: Side) -> Opening | None:
    if side.threads > 1:  # each thread would need an inference request of its own
        return None
    properties = dict(side.options)
    device = properties.pop("device", "CPU").upper()
    lines = [
        "core = openvino.Core()",
        f'compiled = core.compile_model(core.read_model(model.SerializeToString()), "{device}", {properties!r})',
    ]
    return Opening(["import openvino"], lines, "compiled({}).to_tuple()")


def _tensorrt(side: Side, case: Case, is_rtx: bool) -> Opening:
    """Return the lines that build a TensorRT engine with Polygraphy. They never run it."""
    ranged = profiles.applied(side, profiles.Profile(), case)
    least, usual, most = (named_shapes(ranged.option(key)) for key in side.facts.profile_keys)
    settings = "".join(f"{key}={value}, " for key, value in sorted(config_arguments(dict(side.options)).items()))
    is_typed = is_rtx or side.is_on("strongly_typed")
    lines = [
        f"network = trt.network_from_onnx_bytes(model.SerializeToString(), strongly_typed={is_typed})",
        "profile = trt.Profile()",
        *(f'profile.add("{name}", {least[name]}, {usual[name]}, {most[name]})' for name in least),
        f"trt.engine_bytes_from_network(network, trt.CreateConfig({settings}profiles=[profile]))",
    ]
    return Opening(["from polygraphy.backend import trt"], lines, "", {RTX_VARIABLE: "1"} if is_rtx else {})


def native_command(side: Side, case: Case, machine: Machine) -> str | None:
    """Return the command that runs the repro with TensorRT's own tool, trtexec or tensorrt_rtx.

    Return None unless the command builds the same engine as the side does, on that machine's version.
    """
    is_rtx = "TensorRT-RTX" in machine.libraries
    version = FIRST_ALWAYS_TYPED if is_rtx else version_key(machine.libraries.get("TensorRT", ""))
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
    """Return the code that opens a model file on the side, or None for ONNX Runtime in Python."""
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


def bound_call(side: Side) -> str:
    """Return a function of a feed that runs what was last opened on this side, or "" if Python cannot run it."""
    if side.engine is NATIVE_OPENVINO:
        return "lambda feed, compiled=compiled: compiled(feed).to_tuple()"
    if side.engine is ONNX_REFERENCE:
        return "lambda feed, evaluator=evaluator: evaluator.run(None, feed)"
    return "lambda feed, session=session: session.run(None, feed)" if side.engine is providers.ONNX_RUNTIME else ""


def _shape_flags(side: Side, case: Case) -> list[str]:
    """Return trtexec's flags for the shape profile and for the shapes that are fed."""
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
    """Return trtexec's flags for the side's options, or None if an option has no flag in this version."""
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
