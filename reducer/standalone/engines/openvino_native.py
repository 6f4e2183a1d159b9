"""OpenVINO without ONNX Runtime."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

import numpy as np

from .session import BuildError, Caller, Feed, Session

# As they travel, since numpy lacks them.
WIDER_TYPES = {"bf16": "f32", "f8e4m3": "f32", "f8e5m2": "f32", "i4": "i8", "u4": "i8"}


class OpenVino(Session):
    """The option `device` chooses the device, and any other is a property of the compiled model."""

    def __init__(self, model: str | bytes, side: dict[str, Any], log_level: int = 3) -> None:
        properties = dict(side["options"])
        device = properties.pop("device", "CPU").upper()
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
        known = {name for given in self.compiled.inputs for name in given.get_names()}

        def run(feed: Feed) -> list[np.ndarray]:
            request.infer({name: array for name, array in feed.items() if name in known}, share_outputs=True)
            tensors = request.output_tensors
            return [
                np.array(one.str_data if one.element_type.get_type_name() == "string" else one.data) for one in tensors
            ]

        return run


def import_openvino() -> Any:
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # importing it would send telemetry
    return importlib.import_module("openvino")


@functools.lru_cache(None)
def openvino_core() -> Any:
    return import_openvino().Core()


def with_numpy_edges(model: Any) -> Any:
    ov = import_openvino()
    edges = importlib.import_module("openvino.preprocess").PrePostProcessor(model)
    for ports, edge in ((model.inputs, edges.input), (model.outputs, edges.output)):
        for index, port in enumerate(ports):
            if wider := WIDER_TYPES.get(port.get_element_type().get_type_name()):
                edge(index).tensor().set_element_type(getattr(ov.Type, wider))
    return edges.build()
