"""Run each side in a process of its own, and compare."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from .archive import read_feeds
from .compare import Tolerance, alike, difference, show
from .engines.onnx_runtime import CannotStart, import_runtime, open_session, run_session
from .lifetime import die_with_parent


def run_side(side: dict[str, Any], sessions: int, folder: Path) -> None:
    """The child's part: leave the outputs, or the reason why there are none, in `folder`."""
    die_with_parent()
    try:
        print(f"{side['provider']},opt={side['opt']}: ONNX Runtime {import_runtime().__version__}", flush=True)
        feeds, outputs = read_feeds(Path(__file__).with_suffix(".npz")), []
        (folder / "started").touch()
        for _ in range(sessions):
            session = open_session(str(Path(__file__).with_suffix(".onnx")), side)
            outputs += [array for feed in feeds for array in run_session(session, feed)]
        np.savez(folder / "outputs.npz", *outputs)
    except Exception as error:
        if isinstance(error, CannotStart):
            (folder / "started").unlink()
        (folder / "error").write_text(str(error), "utf-8")


def start_side(role: str, settings: dict[str, Any], args: Any, folder: Path) -> subprocess.Popen[bytes]:
    side = settings[role]
    for pair in getattr(args, f"{role}_set"):
        key, _, value = pair.partition("=")
        group, _, name = key.partition(".")
        if key == "ops":
            side["ops"].append(value)
        elif group in ("env", "config"):
            side[group][name] = value
        else:
            side["options"][key] = value
    folder.mkdir()
    job = json.dumps([side, settings["sessions"] if role == "target" else 1, str(folder)])
    environment = {name: value for name, value in {**os.environ, **side["env"]}.items() if value}
    return subprocess.Popen([getattr(args, f"{role}_python"), __file__, "--child", job], env=environment)


def finish_side(child: subprocess.Popen[bytes], folder: Path, timeout: float | None) -> tuple[str, Any]:
    """("outputs", arrays), or what went wrong and a line about it."""
    while child.poll() is None and not (folder / "started").exists():
        time.sleep(0.01)
    try:
        status = child.wait(timeout)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()
        return "hang", f"no result after {timeout:g} s"
    if (folder / "outputs.npz").exists() and not status:
        with np.load(folder / "outputs.npz") as outputs:
            return "outputs", list(outputs.values())
    error = (folder / "error").read_text("utf-8") if (folder / "error").exists() else None
    kind = "cannot start" if not (folder / "started").exists() else "crash" if error is None else "error"
    return kind, error or f"exit status {status}"


def shows_failure(settings: dict[str, Any], expected: list[np.ndarray], kind: str, actual: Any) -> bool:
    if kind != "outputs":
        for array in expected:
            print("reference:", show(array))
        print(f"target: {kind}: {actual}")
        same = kind == settings["failure"] and (kind != "error" or alike(actual, settings["message"]))
        if not same:
            print("That is not the reported failure.")
        return same
    expected = expected * settings["sessions"]
    found = [difference(*pair, Tolerance(**settings["tolerance"])) for pair in zip(expected, actual)]
    for index in [index for index, one in enumerate(found) if one.kind][:3] or range(min(len(found), 3)):
        print(f"result {index}: largest difference {found[index].gap:.3g}")
        print("reference:", show(expected[index]))
        print("target:", show(actual[index]))
    if settings["failure"] != "mismatch":
        print("target: ran to its end")
    return settings["failure"] == "mismatch" and any(one.kind for one in found)


def compare_sides(settings: dict[str, Any], args: Any, folder: Path) -> int:
    roles = [role for role in ("reference", "target") if settings[role]]
    children = {role: start_side(role, settings, args, folder / role) for role in roles}
    kind = "outputs"
    expected: Any = []
    if "reference" in children:
        kind, expected = finish_side(children["reference"], folder / "reference", None)
    if kind != "outputs":
        children["target"].kill()
        children["target"].wait()
        raise CannotStart(f"the reference cannot run the model: {expected}")
    timeout = settings["timeout"] * settings["sessions"]
    kind, actual = finish_side(children["target"], folder / "target", timeout)
    if kind == "cannot start":
        raise CannotStart(f"the target cannot start: {actual}")
    reproduced = shows_failure(settings, expected, kind, actual)
    print("REPRODUCED" if reproduced else "NOT REPRODUCED")
    return int(reproduced)


def main(settings: dict[str, Any]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for role in ("reference", "target"):
        parser.add_argument(f"--{role}-python", default=sys.executable, help=f"the {role}'s interpreter")
        parser.add_argument(f"--{role}-set", action="append", default=[], metavar="KEY=VALUE", help="one more setting")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    parser.add_argument("--results", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        run_side(args.child[0], args.child[1], Path(args.child[2]))
        return 0
    try:
        Path(__file__).with_suffix(".onnx").stat()
        with tempfile.TemporaryDirectory() as folder:
            return compare_sides(settings, args, Path(args.results or folder))
    except Exception as error:  # status 1 must only ever mean that the failure was seen
        print(f"CANNOT TELL: {error}")
        return 2
