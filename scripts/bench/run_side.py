"""Run a model once in this process, with as few imports as can be.

run_side.py once MODEL INPUTS SIDE                      one half of the floor
run_side.py check MODEL VALUES REFERENCE TARGET KIND    Polygraphy's check: exit 1 while it still fails
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort


def run(model: str, inputs: str, side: str) -> list[np.ndarray]:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    if "opt=none" in side:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model, options, [f"{side.partition(',')[0].upper()}ExecutionProvider"])
    values = np.load(inputs)
    return session.run(None, {value.name: values[value.name] for value in session.get_inputs()})


def differs(wanted: np.ndarray, got: np.ndarray) -> bool:
    scale = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=0) if wanted.dtype.kind == "f" else 0
    return wanted.shape != got.shape or not np.allclose(wanted, got, rtol=0, atol=scale / 100, equal_nan=True)


def still_fails(model: str, values: str, reference: str, target: str, kind: str) -> bool:
    """Return whether the model still has a failure of this kind, "error" or "mismatch"."""
    results = []
    for side in (reference, target):
        try:
            results.append(run(model, values, side))
        except Exception:
            return side == target and kind == "error"
    return kind == "mismatch" and any(map(differs, *results))


if __name__ == "__main__":
    sys.exit(still_fails(*sys.argv[2:]) if sys.argv[1] == "check" else not run(*sys.argv[2:]))
