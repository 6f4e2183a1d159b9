"""Run a model once in this process, with as few imports as can be.

run_side.py once MODEL INPUTS SIDE                      one half of the floor
run_side.py decode MODEL INPUTS SIDE TOKENS             one half of the floor of --generate
run_side.py check MODEL VALUES REFERENCE TARGET KIND    Polygraphy's check: exit 1 while it still fails
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort


def open_session(model: str, side: str) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    if "opt=none" in side:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model, options, [f"{side.partition(',')[0].upper()}ExecutionProvider"])


def run(model: str, inputs: str, side: str) -> list[np.ndarray]:
    session, values = open_session(model, side), np.load(inputs)
    return session.run(None, {value.name: values[value.name] for value in session.get_inputs()})


def decode(model: str, inputs: str, side: str, count: str) -> None:
    """Write this many tokens greedily, with the decoder of `smollm.py`."""
    session, tokens, length = open_session(model, side), np.load(inputs)["input_ids"], 0
    ports = session.get_inputs()
    cache = [np.zeros((port.shape[0], 0, port.shape[2]), np.float32) for port in ports[2:]]
    for _ in range(int(count)):
        positions = length + np.arange(tokens.size)[None]
        logits, *cache = session.run(None, {port.name: one for port, one in zip(ports, [tokens, positions, *cache])})
        tokens, length = logits[:, -1:].argmax(axis=-1), length + tokens.size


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
    sys.exit(
        {"once": lambda *words: not run(*words), "decode": decode, "check": still_fails}[sys.argv[1]](*sys.argv[2:])
    )
