"""Measure real bugs of onnxruntime-web in a network of some 600 nodes."""

import dataclasses
import json
import sys
from pathlib import Path

from corpus import bugs, network
from reducer.runtime import releases, sides

from . import measure
from .measure import PLANTED, row, save

ON_WASM = dataclasses.replace(PLANTED, target="web,backend=wasm,ort=1.30.0")
RUN_ONCE = """
import json, sys, numpy
from reducer.standalone.engines.web import Web
Web("model.onnx", json.loads(sys.argv[1])).run(dict(numpy.load("inputs.npz")))
"""


def measure_all(folder: Path) -> None:
    for bug in (ON_WASM, bugs.load("web_dequantize_in_blocks")):
        save(folder, *network.hide([bug.model], blocks=120, width=384, rows=64))
        side = sides.parse(bug.target)
        given = side.with_settings([("package", str(releases.web_package(side)))]).for_session()
        on_cpu = [*measure.RUN_SIDE, "once", "model.onnx", "inputs.npz", bug.reference]
        floor = measure.seconds_of(on_cpu, [sys.executable, "-c", RUN_ONCE, json.dumps(given)], folder=folder)
        seconds = measure.ortreduce(folder, bug).seconds
        name = f"the browser, {side.option('backend')}: times the floor"
        row(name, f"{seconds / floor:.1f} ({seconds:.0f} s against {floor:.1f} s)", "at most 5")
