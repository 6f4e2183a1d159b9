"""Run a model with OpenVINO itself, without ONNX Runtime."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

import numpy as np

from .session import BuildError, Caller, CannotTell, Feed, Session

# As they travel, since numpy lacks them.
WIDER_TYPES = {"bf16": "f32", "f8e4m3": "f32", "f8e5m2": "f32", "i4": "i8", "u4": "i8"}


class OpenVino(Session):
    """The option `device` chooses the device, and any other is a property of the compiled model."""

    def __init__(self, model: str | bytes, side: dict[str, Any], log_level: int = 3) -> None:
        properties = dict(side["options"])
        device = properties.pop("device", "CPU").upper()
        if "cores" in side["feeding"]:
            properties["INFERENCE_NUM_THREADS"] = side["feeding"]["cores"]
        try:
            self.compiled = openvino_core().compile_model(
                with_numpy_edges(openvino_core().read_model(model)), device, properties
            )
        except RuntimeError as error:
            raise BuildError(str(error).strip()) from None

    @staticmethod
    def about() -> dict[str, Any]:
        precision = openvino_core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
        return {"version": import_openvino().__version__.partition("-")[0], "precision": {"CPU": precision}}

    def caller(self) -> Caller:
        request = self.compiled.create_infer_request()

        def run(feed: Feed) -> list[np.ndarray]:
            request.infer(self.by_position(feed), share_outputs=True)
            tensors = request.output_tensors
            return [
                np.array(one.str_data if one.element_type.get_type_name() == "string" else one.data) for one in tensors
            ]

        return run

    def by_position(self, feed: Feed) -> list[np.ndarray]:
        """An input that OpenVINO hands straight to an output has lost its name to that output."""
        names = [given.get_names() & feed.keys() for given in self.compiled.inputs]
        renamed = [name for name in feed if not any(name in known for known in names)]
        if len(renamed) != names.count(set()):
            raise CannotTell("it takes a weight for a constant, even if that is also an input; do not feed it")
        return [feed[known.pop() if known else renamed.pop(0)] for known in names]


def import_openvino() -> Any:
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # importing it would send telemetry
    return importlib.import_module("openvino")


@functools.lru_cache(None)
def openvino_core() -> Any:
    ov = import_openvino()
    ov.Tensor(ov.Type.f32, [1]).data.fill(0)  # threads that are all the first to read a tensor deadlock in its bindings
    return ov.Core()


def with_numpy_edges(model: Any) -> Any:
    ov = import_openvino()
    edges = importlib.import_module("openvino.preprocess").PrePostProcessor(model)
    for ports, edge in ((model.inputs, edges.input), (model.outputs, edges.output)):
        for index, port in enumerate(ports):
            if wider := WIDER_TYPES.get(port.get_element_type().get_type_name()):
                edge(index).tensor().set_element_type(getattr(ov.Type, wider))
    return edges.build()
