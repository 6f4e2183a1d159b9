"""Run each side in a process of its own, and compare. Every line of this file is one that a maintainer has to read."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .archive import read_feeds
from .engines.session import CannotTell
from .settings import apply_setting


class Ending(NamedTuple):
    kind: str  # "outputs", "error", "crash", "hang" or "cannot tell"
    text: str
    outputs: list[np.ndarray]  # of all runs, one after the other


def run_side(run_session: Any, side: dict[str, Any], sessions: int, folder: str) -> None:
    """The child's part: leave the outputs, or the reason why there are none, in the folder."""
    started, script = Path(folder, "started"), Path(__file__)
    try:
        given = side, str(script.with_suffix(".onnx")), read_feeds(script.with_suffix(".npz")), started.touch
        np.savez(Path(folder, "outputs.npz"), *(array for _ in range(sessions) for array in run_session(*given)))
    except Exception as error:
        Path(folder, "error").write_text(str(error), "utf-8")
        if isinstance(error, CannotTell) and started.exists():
            started.unlink()


def child_for(role: str, settings: dict[str, Any], pairs: list[str], folder: str) -> tuple[list[str], dict[str, str]]:
    """The arguments and the environment with which this script runs one side."""
    side = json.loads(json.dumps({"state": settings["state"], **settings[role]}))
    for key, _, value in (pair.partition("=") for pair in pairs):
        apply_setting(side, key, value)
    job = [role, side, settings["sessions"] if role == "target" else 1, folder]
    return ["--child", json.dumps(job)], {name: value for name, value in {**os.environ, **side["env"]}.items() if value}


def ending_of(child: subprocess.Popen[bytes], folder: str, timeout: float | None) -> Ending:
    started, outputs, error = (Path(folder, name) for name in ("started", "outputs.npz", "error"))
    while child.poll() is None and not started.exists():
        time.sleep(0.01)
    try:
        status = child.wait(timeout)
    except subprocess.TimeoutExpired:
        child.kill()
        return Ending("hang", f"no result after {timeout:g} s", [])
    if outputs.exists() and not status:
        with np.load(outputs) as arrays:
            return Ending("outputs", "", list(arrays.values()))
    kind, text = ("error", error.read_text("utf-8")) if error.exists() else ("crash", f"exit status {status}")
    return Ending(kind if started.exists() else "cannot tell", text, [])


def ending_on(role: str, settings: dict[str, Any], args: Any) -> Ending:
    with tempfile.TemporaryDirectory() as folder:
        words, environment = child_for(role, settings, getattr(args, f"{role}_set"), folder)
        with subprocess.Popen([getattr(args, f"{role}_python"), __file__, *words], env=environment) as child:
            ending = ending_of(child, folder, settings["timeout"] * settings["sessions"] if role == "target" else None)
    if ending.kind == "cannot tell" or (role == "reference" and ending.kind != "outputs"):
        raise CannotTell(f"the {role} cannot run the model: {ending.text}")
    shown = (np.array2string(array, threshold=48) for array in ending.outputs[:3])
    print(f"{role}: {ending.kind} {ending.text}", *shown, sep="\n", flush=True)
    return ending


def replay(settings: dict[str, Any], runners: dict[str, Any], is_reported_failure: Any) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for role in ("reference", "target"):
        parser.add_argument(f"--{role}-python", default=sys.executable, help=f"the {role}'s interpreter")
        parser.add_argument(f"--{role}-set", action="append", default=[], metavar="KEY=VALUE", help="one more setting")
    parser.add_argument("--check", action="append", dest="target_set", type="check={}".format, help=argparse.SUPPRESS)
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    if args.child:
        run_side(runners[args.child[0]], *args.child[1:])
        return 0
    try:
        Path(__file__).with_suffix(".onnx").stat()
        once = ending_on("reference", settings, args).outputs if "reference" in runners else []
        endings = (ending_on("target", settings, args) for _ in range(settings["processes"]))
        reproduced = any(is_reported_failure(settings, once * settings["sessions"], ending) for ending in endings)
    except Exception as error:  # status 1 must only ever mean that the failure was seen
        print(f"CANNOT TELL: {error}")
        return 2
    print("REPRODUCED" if reproduced else "NOT REPRODUCED")
    return int(reproduced)
