"""A --check program for those who use TensorRT without ONNX Runtime: trtexec against the CPU.

    ortreduce model.onnx --check "python check_with_tensorrt.py {model} {inputs} {raw} --fp16"

Arguments after the first three go to trtexec.
"""

import json
import subprocess
import sys
from pathlib import Path

GOOD, WRONG, CANNOT_TELL = 0, 1, 125


def check(model: str, inputs: str, raw: Path, more: list[str]) -> int:
    import numpy as np
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    expected = dict(zip((output.name for output in session.get_outputs()), session.run(None, dict(np.load(inputs)))))
    rows = [line.split("\t") for line in (raw / "inputs.txt").read_text("utf-8").splitlines()]
    open_shapes = {value.name for value in session.get_inputs() if not all(isinstance(d, int) for d in value.shape)}
    shapes = ",".join(f"'{name}':{shape}" for _, _, shape, name in rows if name in open_shapes)
    command = ["trtexec", f"--onnx={model}", "--exportOutput=outputs.json", *more]
    command += ["--loadInputs=" + ",".join(f"'{name}':{file}" for file, _, _, name in rows)]
    if shapes:
        command.append(f"--shapes={shapes}")
    subprocess.run(command, cwd=raw, check=True)
    for output in json.loads((raw / "outputs.json").read_bytes()):
        wanted = expected[output["name"]].ravel().astype(float)
        if not np.allclose(output["values"], wanted, rtol=0, atol=0.02 * np.abs(wanted).max(), equal_nan=True):
            return WRONG
    return GOOD


try:
    status = check(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4:])
except Exception as error:  # left alone, Python would exit 1, which here means "wrong"
    print(error)
    status = CANNOT_TELL
sys.exit(status)
