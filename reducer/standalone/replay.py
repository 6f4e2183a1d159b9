"""Run each side in a process of its own, and compare."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .archive import read_feeds
from .compare import Tolerance, alike, difference, show
from .endings import crash_name, print_any_character
from .engines.session import CannotStart, CannotTell, Session, outline
from .feeding import Feeder
from .lifetime import die_with_parent
from .settings import apply_setting

RESULTS_SHOWN = 3
RETRIES_IF_FLAKY = 3  # in new processes, since a race can stay away from all sessions of one


class Ending(NamedTuple):
    kind: str  # "outputs", "error", "crash", "hang" or "cannot start"
    text: str
    outputs: list[np.ndarray]


def run_side(engine: type[Session], side: dict[str, Any], sessions: int, state: dict[str, int], folder: Path) -> None:
    """The child's part: leave the outputs, or the reason why there are none, in `folder`."""
    die_with_parent()
    try:
        print(f"{side['provider']},opt={side['opt']}: {engine.__name__} {engine.about()['version']}", flush=True)
        feeds = read_feeds(Path(__file__).with_suffix(".npz"))
        (folder / "started").touch()
        outputs = []
        for _ in range(sessions):
            session = engine(str(Path(__file__).with_suffix(".onnx")), {**side, "fed": outline(feeds)})
            for run in Feeder(session, side).run(feeds, state):
                outputs += run
        np.savez(folder / "outputs.npz", *(array.view(array.dtype.str) for array in outputs))  # without metadata
    except Exception as error:
        if isinstance(error, (CannotStart, CannotTell)):
            (folder / "started").unlink()
        (folder / "error").write_text(str(error), "utf-8")


def child_for(role: str, settings: dict[str, Any], pairs: list[str], folder: Path) -> tuple[list[str], dict[str, str]]:
    """The arguments and the environment with which this script runs one side."""
    side = settings[role]
    for pair in pairs:
        key, _, value = pair.partition("=")
        apply_setting(side, key, value)
    folder.mkdir()
    sessions = settings["sessions"] if role == "target" else 1
    job = json.dumps({"role": role, "side": side, "sessions": sessions, "folder": str(folder)})
    return ["--child", job], {name: value for name, value in {**os.environ, **side["env"]}.items() if value}


def start_side(role: str, settings: dict[str, Any], args: Any, folder: Path) -> subprocess.Popen[bytes]:
    words, environment = child_for(role, settings, getattr(args, f"{role}_set"), folder)
    return subprocess.Popen([getattr(args, f"{role}_python"), __file__, *words], env=environment)


def finish_side(child: subprocess.Popen[bytes], folder: Path, timeout: float | None) -> Ending:
    while child.poll() is None and not (folder / "started").exists():
        time.sleep(0.01)
    try:
        status = child.wait(timeout)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()
        return Ending("hang", f"no result after {timeout:g} s", [])
    if (folder / "outputs.npz").exists() and not status:
        with np.load(folder / "outputs.npz") as outputs:
            return Ending("outputs", "", list(outputs.values()))
    raised = (folder / "error").exists()
    text = (folder / "error").read_text("utf-8") if raised else crash_name(status)
    if not (folder / "started").exists():
        return Ending("cannot start", text, [])
    return Ending("error" if raised else "crash", text, [])


def is_reported_failure(settings: dict[str, Any], expected: list[np.ndarray], target: Ending) -> bool:
    if settings["failure"] != "mismatch":
        return target.kind == settings["failure"] and (
            target.kind != "error" or alike(target.text, settings["message"])
        )
    tolerance, pairs = Tolerance(**settings["tolerance"]), zip(expected * settings["sessions"], target.outputs)
    return any(difference(wanted, got, tolerance).kind for wanted, got in pairs)


def print_results(settings: dict[str, Any], expected: list[np.ndarray], target: Ending) -> None:
    if target.kind != "outputs":
        for array in expected:
            print("reference:", show(array))
        print(f"target: {target.kind}: {target.text}")
        return
    pairs = list(zip(expected * settings["sessions"], target.outputs))
    found = [difference(wanted, got, Tolerance(**settings["tolerance"])) for wanted, got in pairs]
    shown = [index for index, one in enumerate(found) if one.kind] or range(len(found))
    for index in shown[:RESULTS_SHOWN]:
        print(f"result {index}: largest difference {found[index].gap:.3g}")
        print("reference:", show(pairs[index][0]))
        print("target:", show(pairs[index][1]))
    if settings["failure"] != "mismatch":
        print("target: ran to its end")


def shows_failure(
    settings: dict[str, Any], expected: list[np.ndarray], child: subprocess.Popen[bytes], folder: Path
) -> bool:
    target = finish_side(child, folder, settings["timeout"] * settings["sessions"])
    if target.kind == "cannot start":
        raise CannotStart(f"the target cannot start: {target.text}")
    print_results(settings, expected, target)
    is_reported = is_reported_failure(settings, expected, target)
    if target.kind != "outputs" and not is_reported:
        print("That is not the reported failure.")
    return is_reported


def compare_sides(settings: dict[str, Any], args: Any, folder: Path) -> int:
    roles = [role for role in ("reference", "target") if settings[role]]
    children = {role: start_side(role, settings, args, folder / role) for role in roles}
    expected = []
    if "reference" in children:
        reference = finish_side(children["reference"], folder / "reference", None)
        if reference.kind != "outputs":
            children["target"].kill()
            children["target"].wait()
            raise CannotStart(f"the reference cannot run the model: {reference.text}")
        expected = reference.outputs
    results = folder / "target"
    reproduced = shows_failure(settings, expected, children["target"], results)
    retries = RETRIES_IF_FLAKY if settings["sessions"] > 1 else 0
    while retries and not reproduced:
        print("The failure comes and goes, so the target runs again.", flush=True)
        shutil.rmtree(results)
        reproduced = shows_failure(settings, expected, start_side("target", settings, args, results), results)
        retries -= 1
    print("REPRODUCED" if reproduced else "NOT REPRODUCED")
    return 1 if reproduced else 0


def replay(settings: dict[str, Any], engines: dict[str, type[Session]]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for role in ("reference", "target"):
        parser.add_argument(f"--{role}-python", default=sys.executable, help=f"the {role}'s interpreter")
        parser.add_argument(f"--{role}-set", action="append", default=[], metavar="KEY=VALUE", help="one more setting")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    print_any_character()
    if args.child:
        job = args.child
        run_side(engines[job["role"]], job["side"], job["sessions"], settings["state"], Path(job["folder"]))
        return 0
    try:
        Path(__file__).with_suffix(".onnx").stat()
        with tempfile.TemporaryDirectory() as folder:
            return compare_sides(settings, args, Path(folder))
    except Exception as error:  # status 1 must only ever mean that the failure was seen
        print(f"CANNOT TELL: {error}")
        return 2
