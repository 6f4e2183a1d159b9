"""Replay a repro about time or memory: measure the sides in turns, each in processes of its own.

As with `replay.py`, a maintainer has to read every line that a repro.py takes from here.
"""

from __future__ import annotations

import functools
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from .archive import read_feeds
from .draws import draw_input
from .engines.session import CannotTell, outline
from .gauges import MemoryGauge, best_seconds, calls_of, processor_name
from .replay import child_for, open_plainly, parse_arguments

SECONDS_A_TURN = 0.15  # the first runs are the warm-up, since only the fastest run counts


def plain_calls(side: dict[str, Any], model: str, feeds: list[Any], place: Any) -> list[Any]:
    session = open_plainly(side, model, lambda: None, place)
    return [functools.partial(session.run, None, feed) for feed in feeds]


def engine_calls(side: dict[str, Any], model: str, feeds: list[Any], engine: Any, is_resident: bool) -> list[Any]:
    return calls_of(engine(model, {**side, "fed": outline(feeds)}), feeds, is_resident)


def measure_time(open_calls: Any, side: dict[str, Any], settings: dict[str, Any]) -> float:
    """In milliseconds."""
    calls = open_calls()
    best_seconds(calls, 0)
    return 1000 * best_seconds(calls, SECONDS_A_TURN)


def measure_memory(open_calls: Any, side: dict[str, Any], settings: dict[str, Any]) -> float:
    """In megabytes: the peak that the session adds, or what its later runs keep adding."""
    if side["device"] is not None:
        open_calls()[0]()  # the GPU's libraries take their own memory at their first use
    gauge = MemoryGauge(side["device"])
    *_, peak, growth, _ = gauge.over_runs(open_calls(), settings["seconds_for_growth"])
    return max((growth if settings["seconds_for_growth"] else peak) / 1e6, 1)


def measure_in_child(role: str, settings: dict[str, Any], args: Any) -> tuple[str, float]:
    """The engine's version, and the side's figure."""
    with tempfile.TemporaryDirectory() as folder:
        words, environment = child_for(role, settings, getattr(args, f"{role}_set"), folder)
        command = [getattr(args, f"{role}_python"), os.path.abspath(__file__), *words]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise CannotTell(f"the {role} cannot run the model: {done.stderr[-400:]}")
    version, figure = done.stdout.split()[-2:]
    return version, float(figure)


def recorded_reference(settings: dict[str, Any]) -> float:
    """The reference is another release. Its recorded figure may stand in for it only on the same kind of machine."""
    needed = f"release {settings['reference']['seen_with']}; name its interpreter with --reference-python"
    if settings["failure"] == "slow" and settings["machine"] != [processor_name(), os.cpu_count()]:
        raise CannotTell(f"the reference is {needed}")
    print(f"The reference's figure is the recorded one. To measure it, install {needed}.")
    return settings["recorded"]


def replay_cost(settings: dict[str, Any], openers: dict[str, Any], measure: Any) -> int:
    args, script = parse_arguments(), Path(__file__)
    if args.child:
        role, side = args.child[:2]
        feeds = read_feeds(script.with_suffix(".npz"))
        feeds[0].update({name: draw_input(how) for name, how in settings["drawn"].items()})
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # importing it would send telemetry
        version = importlib.import_module(side["package"]).__version__
        open_calls = functools.partial(openers[role], side, str(script.with_suffix(".onnx")), feeds)
        print(version.partition("-")[0], measure(open_calls, side, settings))
        return 0
    try:
        turns = [[measure_in_child(role, settings, args) for role in openers] for _ in range(settings["turns"])]
        (used, reference), (version, target) = (min(side) for side in zip(*turns))
        if used == version and settings["reference"]["seen_with"] not in (used, settings["target"]["seen_with"]):
            used, reference = settings["reference"]["seen_with"], recorded_reference(settings)
    except Exception as error:  # status 1 must only ever mean that the failure was seen
        print(f"CANNOT TELL: {error}")
        return 2
    unit = "ms" if settings["failure"] == "slow" else "MB"
    print(f"reference: {reference:.4g} {unit} with release {used}\ntarget: {target:.4g} {unit} with release {version}")
    reproduced = target >= settings["ratio"] * reference
    print("REPRODUCED" if reproduced else "NOT REPRODUCED")
    return int(reproduced)
