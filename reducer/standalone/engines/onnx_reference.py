"""Run a model with ONNX's own evaluator, which is written in Python and shares no kernel with any runtime."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from .session import Feed, Session, as_array

MISFIT = "the operands do not fit"


class OnnxReference(Session):
    def __init__(self, model: str | bytes, side: dict[str, Any], log_level: int = 3) -> None:
        import onnx
        from onnx.reference import ReferenceEvaluator

        loaded = onnx.load(model, "protobuf") if isinstance(model, str) else onnx.load_from_string(model)
        element_types = {value.name: value.type.tensor_type.elem_type for value in loaded.graph.input}
        self.types = {name: onnx.helper.tensor_dtype_to_np_dtype(kind) for name, kind in element_types.items()}
        self.evaluator = ReferenceEvaluator(loaded)

    @staticmethod
    def about() -> dict[str, Any]:
        import onnx.reference.ops  # now, while nobody waits, and not for the first model

        return {"version": onnx.__version__}

    def run(self, feed: Feed) -> list[np.ndarray]:
        typed = {name: array.astype(self.types[name]) for name, array in feed.items()}
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                results = self.evaluator.run(None, typed)
        except (ValueError, IndexError) as error:  # how numpy refuses shapes and indices
            raise ValueError(f"{MISFIT}: {error}") from None
        return [in_numpy_type(as_array(result)) for result in results]


def in_numpy_type(array: np.ndarray) -> np.ndarray:
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.int8 if "int" in array.dtype.name else np.float32)
