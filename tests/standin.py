"""The real ONNX Runtime with a fault planted in it, for failures that no release shows on a CPU.

An interpreter made by `support.standin` imports this as it starts, and `in_process.py` loads a copy for each worker.
The fault sits in every node of the named operators, and shows when a condition on that node's inputs holds. The providers
"cuda" and "tensorrt" run on the CPU here.
"""

import ctypes
import hashlib
import json
import os
import random
import signal
import sys
import time
import types
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime as ort

PLAN = {}
RealSession = ort.InferenceSession
sessions_made = 0
heap = []


def hang():
    time.sleep(600)


def die(number):
    os.kill(os.getpid(), number)


def scopes(scope):
    yield scope
    for node in scope.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from scopes(attribute.g)


def spoiling(right, wrong):
    make = onnx.helper.make_node
    if PLAN["gain"] is None:
        return [make("Add", [right, right], [wrong])]
    return [
        make("Constant", [], [f"{wrong}_gain"], value_float=PLAN["gain"]),
        make("Cast", [right], [f"{wrong}_wide"], to=onnx.TensorProto.FLOAT),
        make("Mul", [f"{wrong}_wide", f"{wrong}_gain"], [f"{wrong}_scaled"]),
        make("CastLike", [f"{wrong}_scaled", right], [wrong]),
    ]


def sabotaged(model):
    """Each faulty node's first result is multiplied by the gain, or without one, added to itself."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for scope in [inner for root in (model.graph, *model.functions) for inner in scopes(root)]:
        for index in reversed([i for i, node in enumerate(scope.node) if node.op_type in PLAN["op"].split()]):
            name = scope.node[index].output[0]
            scope.node[index].output[0] = f"{name}_right"
            for node in reversed(spoiling(f"{name}_right", name)):
                scope.node.insert(index + 1, node)
    return model


def without_second_quantizers(model):
    """As an optimizer that takes the second of two QuantizeLinear and DequantizeLinear pairs to be needless."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    makers = {name: node for node in model.graph.node for name in node.output}
    for last in model.graph.node:
        chain = [last]
        while len(chain) < 4 and chain[-1].input and chain[-1].input[0] in makers:
            chain.append(makers[chain[-1].input[0]])
        if [node.op_type for node in chain] == ["DequantizeLinear", "QuantizeLinear"] * 2:
            last.CopyFrom(onnx.helper.make_node("Identity", chain[1].input[:1], last.output, last.name))
    return model


def through_engine_cache(model, options):
    """As TensorRT's: keyed by names alone, and the variables count only while no option is given."""
    enabled = (
        options.get("trt_engine_cache_enable") == "True"
        if options
        else os.environ.get("ORT_TENSORRT_ENGINE_CACHE_ENABLE") == "1"
    )
    if not enabled:
        return model
    names = " ".join(value.name for value in [*model.graph.input, *model.graph.output])
    folder = options.get("trt_engine_cache_path") if options else os.environ["ORT_TENSORRT_CACHE_PATH"]
    engine = Path(folder, hashlib.sha256(names.encode()).hexdigest() + ".engine")
    if not engine.exists():
        onnx.save(model, engine)
    return onnx.load(engine)


def timing_file(options):
    return Path(options["trt_timing_cache_path"], "sm90.timing") if options.get("trt_timing_cache_enable") else None


def log(error):
    os.write(2, f"\x1b[1;31m[E:onnxruntime:Default, log] [2026-01-01 10:00:00   ERROR] {error}\x1b[m\n".encode())


def open_inputs(model):
    return {v.name for v in model.graph.input if not all(d.HasField("dim_value") for d in v.type.tensor_type.shape.dim)}


def read_profile(model, options):
    """Each input's largest shape. The provider refuses a profile that leaves out an input with open sizes."""
    text = (
        options.get("trt_profile_max_shapes", "") if options else os.environ.get("ORT_TENSORRT_PROFILE_MAX_SHAPES", "")
    )
    entries = [entry.rpartition(":") for entry in text.split(",") if entry]
    profile = {name: [int(size) for size in shape.split("x")] for name, _, shape in entries}
    assert not profile or profile.keys() == open_inputs(model), "no associated shape profiles provided"
    return profile


class Session:
    def __init__(self, source, settings=None, providers=(), **more):
        global sessions_made
        sessions_made += 1
        self.settings = settings
        self.provider, self.options = (providers[0], {}) if isinstance(providers[0], str) else providers[0]
        model = (
            onnx.load(source)
            if isinstance(source, str)
            else onnx.load_from_string(
                source,
            )
        )
        if isinstance(source, bytes) and any(tensor.external_data for tensor in model.graph.initializer):
            folder = settings.get_session_config_entry("session.model_external_initializers_file_folder_path")
            onnx.load_external_data_for_model(model, folder)
        self.listed, self.shapes, self.timing_file = providers, set(), timing_file(self.options)
        self.timings = self.timing_file.read_text() if self.timing_file and self.timing_file.exists() else ""
        if self.provider == "TensorrtExecutionProvider":
            model = through_engine_cache(model, self.options)
            self.profile = read_profile(model, self.options)

        def session(of):
            return RealSession(of.SerializeToString(), settings, providers=["CPUExecutionProvider"], **more)

        self.right, self.runs, self.first = session(model), 0, None
        self.scopes = [inner for root in (model.graph, *model.functions) for inner in scopes(root)]
        self.nodes = [node for scope in self.scopes for node in scope.node if node.op_type in PLAN["op"].split()]
        self.model = model
        self.wrong = session(sabotaged(model)) if self.nodes and PLAN["effect"] == "wrong" else None
        if PLAN["effect"] == "deletes a quantizer":
            self.wrong = session(without_second_quantizers(model))
        spied = onnx.ModelProto.FromString(model.SerializeToString())
        operands = [list(filter(None, node.input)) for node in model.graph.node if node.op_type in PLAN["op"].split()]
        del spied.graph.output[:]
        for position, name in enumerate(operands[0] if operands else []):
            spied.graph.node.append(onnx.helper.make_node("Identity", [name], [f"spy{position}"]))
            spied.graph.output.add(name=f"spy{position}")
        self.spy = session(spied) if operands and "x" in compile(PLAN["when"], "", "eval").co_names else None
        if self.provider == "TensorrtExecutionProvider" and (self.profile or not open_inputs(model)):
            self.build(" for fused node: TensorrtExecutionProvider_TRTKernel_graph_1_0")

    def build(self, where):
        """As the provider does: with the session if it knows the shapes, and else in the first run."""
        with (Path(PLAN["home"]) / "builds").open("a") as builds:
            print(len(self.model.graph.node), file=builds)
        if self.timing_file:
            self.timing_file.write_text(f"{self.timings} and more")
        until = time.monotonic() + 3
        while self.nodes and PLAN["effect"] == "slow build" and time.monotonic() < until:
            eval(PLAN["when"], {"time": time})
        if self.nodes and PLAN["effect"] == "no engine" and eval(PLAN["when"], {"session": self}):
            if any(node.op_type == "Hardmax" for node in self.model.graph.node):  # it was left to CUDA
                log("IPluginRegistry::getCreator: Error Code 4: API Usage Error (Cannot find plugin)")
                log("ModelImporter.cpp:948: While parsing node number 0 [Hardmax]")
            fused = "...".join(node.name for node in self.model.graph.node[:: max(len(self.model.graph.node) - 1, 1)])
            cause = PLAN["message"].format(layer=f"{{ForeignNode[(Unnamed Layer* 3) [Shuffle] + {fused}]}}")
            log(cause)
            raise RuntimeError(f"TensorRT EP failed to create engine from network{where}")

    def __getattr__(self, name):
        if name == "get_provider_graph_assignment_info" and self.provider != "CPUExecutionProvider":
            raise AttributeError(name)
        return getattr(self.right, name)

    def is_on_cpu(self, node):
        try:
            placed = self.settings.get_session_config_entry("session.name_based_layer_assignment")
        except RuntimeError:
            return False
        return any(pattern in node.name for pattern in placed.removeprefix("cpu(").removesuffix(")").split(","))

    def get_providers(self):
        return [self.provider]

    def run_with_ort_values(self, names, feed):
        return (self.wrong or self.right).run_with_ort_values(names, feed)

    def run_with_iobinding(self, binding):
        """The effect "accumulates" adds to what a reused output buffer holds, as a kernel that forgets to clear it."""
        before = [value.numpy().copy() for value in binding.get_outputs() if value.has_value()]
        self.right.run_with_iobinding(binding)
        if self.nodes and PLAN["effect"] == "accumulates":
            for value, old in zip(binding.get_outputs(), before):
                value.update_inplace(value.numpy() + old)

    def through_shared_scratch(self, names, feed):
        self.scratch = feed
        time.sleep(0.0005)
        return self.right.run(names, self.scratch)

    def run(self, names, feed):
        self.runs += 1
        shapes = tuple(array.shape for array in feed.values())
        is_tensorrt = self.provider == "TensorrtExecutionProvider"
        if is_tensorrt and open_inputs(self.model) and not self.profile and shapes not in self.shapes:
            self.build(".")
            self.shapes.add(shapes)
        if PLAN["effect"] in ("no engine", "slow build"):
            return self.right.run(names, feed)
        if self.nodes and PLAN["effect"] == "race":
            return self.through_shared_scratch(names, feed)
        results = self.right.run(names, feed)
        self.first = self.first or results
        in_main = any(node.op_type in PLAN["op"].split() for node in self.model.graph.node)
        facts = {
            "np": np,
            "random": random,
            "os": os,
            "session": self,
            "in_main": in_main,
            "sessions_made": sessions_made,
        }
        with np.errstate(all="ignore"):
            if not self.nodes or not eval(PLAN["when"], {**facts, "x": self.spy and self.spy.run(None, feed)}):
                return results
        effect = PLAN["effect"]
        if effect == "accumulates":
            return results
        if effect == "hang":
            hang()
        if effect in ("crash", "killed"):
            die(signal.SIGSEGV if effect == "crash" else signal.SIGKILL)
        if effect == "error":
            raise RuntimeError(PLAN["message"].format(node=self.nodes[0].name, value=self.nodes[0].input[0]))
        if effect == "uninitialized":
            heap.append(results[0])
            return [np.resize(heap[0] if len(heap) > 1 else np.float32(0), results[0].shape)]
        if effect == "jitter":
            return [result * np.float32(1 + random.uniform(1e-5, 5e-5) * (-1) ** self.runs) for result in results]
        return self.first if effect == "stale" else self.wrong.run(names, feed)


available, real_library = ort.get_available_providers(), ctypes.CDLL
tensorrt = types.SimpleNamespace(getInferLibVersion=lambda: 101_403)
PATCHES = [
    (
        ort,
        "get_available_providers",
        lambda: sorted({*available, "CUDAExecutionProvider", "TensorrtExecutionProvider"}),
    ),
    (ort, "preload_dlls", lambda: None),
    (ort, "InferenceSession", Session),
    (ctypes, "CDLL", lambda name, **more: tensorrt if "nvinfer" in str(name) else real_library(name, **more)),
]
if __name__ == "standin":
    PLAN.update(json.loads(Path(sys.prefix, "fault.json").read_text()))
    for module, name, replacement in PATCHES:
        setattr(module, name, replacement)
