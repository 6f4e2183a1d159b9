"""Python that opens a `model` on a side, in the engine's own interface, for a script that a maintainer reads."""

from collections.abc import Mapping
from typing import NamedTuple

from ..model.case import Case
from ..standalone.engines.tensorrt_native import RTX_VARIABLE, config_arguments, named_shapes
from ..standalone.plugins import installed_plugins
from ..standalone.settings import LEVELS
from . import profiles, providers
from .machine import Machine
from .releases import version_key
from .sides import Side

FIRST_TO_PRELOAD = (1, 21)


class Opening(NamedTuple):
    imports: list[str]
    lines: list[str]
    call: str  # an expression for the outputs, with {} in the place of the feed; empty if the model is only built
    variables: Mapping[str, str] = {}  # to set before the imports


def opening(side: Side, release: str, case: Case, machine: Machine) -> Opening | None:
    """None where a few lines cannot feed the model as the side does."""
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
    """The argument `providers` of a session, for a provider that is built into ONNX Runtime."""
    listed = [(one.facts.full_name, one.own_options) for one in (side, side.behind()) if one]
    chosen = [f'("{name}", {options!r})' if options else f'"{name}"' for name, options in listed]
    return f"[{', '.join(chosen)}]"


def _session(side: Side, model: str) -> list[str]:
    lines = [
        "options = ort.SessionOptions()",
        f"options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_{LEVELS[side.opt]}",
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
    """The buffers stay from run to run, as a CUDA graph needs them to."""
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
    if side.threads > 1:  # each would need a request of its own
        return None
    properties = dict(side.options)
    device = properties.pop("device", "CPU").upper()
    lines = [
        "core = openvino.Core()",
        f'compiled = core.compile_model(core.read_model(model.SerializeToString()), "{device}", {properties!r})',
    ]
    return Opening(["import openvino"], lines, "compiled({}).to_tuple()")


def _tensorrt(side: Side, case: Case, is_rtx: bool) -> Opening:
    """The engine is built, and never run."""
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
