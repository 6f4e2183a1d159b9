"""Replay a repro: run each side in a process of its own, and compare the results.

Every line of this file is one that a maintainer has to read. Besides `replay`, a repro.py holds a way to run each side
and a way to judge, and it gets only those that it needs. A way to run takes the side, the model's path, the feeds, and
a function to call once its engine is imported.

For a repro in the browser, `replay_page` opens the page beside the script in a new browser, and prints what it shows.
"""

from __future__ import annotations

import argparse
import importlib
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
from .browser import Server, launch
from .compare import Tolerance, alike, difference
from .engines.session import CannotTell, Session, outline
from .settings import LEVELS, apply_setting
from .worker import Feeder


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
        if key in ("python", "ort"):
            raise CannotTell(f"give another release as --{role}-python PATH, and not as {key}=")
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


def parse_arguments() -> Any:
    parser = argparse.ArgumentParser(description=__doc__)
    for role in ("reference", "target"):
        parser.add_argument(f"--{role}-python", default=sys.executable, help=f"the {role}'s interpreter")
        parser.add_argument(f"--{role}-set", action="append", default=[], metavar="KEY=VALUE", help="one more setting")
    parser.add_argument("--check", action="append", dest="target_set", type="check={}".format, help=argparse.SUPPRESS)
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    return parser.parse_args()


def replay(settings: dict[str, Any], runners: dict[str, Any], is_reported_failure: Any) -> int:
    args = parse_arguments()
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


def open_plainly(side: dict[str, Any], model: str, on_start: Any, place: Any) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    print(f"{side['provider']},opt={side['opt']}: ONNX Runtime {ort.__version__}", flush=True)
    if side["feeding"].keys() - {"cores"}:
        raise CannotTell(f"this script only calls run(), so it takes no {side['feeding']}")
    options = ort.SessionOptions()
    options.intra_op_num_threads = int(side["feeding"].get("cores", 0))
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, "ORT_" + LEVELS[side["opt"]])
    for key, value in side["config"].items():
        options.add_session_config_entry(key, value)
    for library in side["ops"]:
        options.register_custom_ops_library(library)
    name, providers = place(ort, options, side)
    on_start()
    disabled = set(side["disable"])
    session = ort.InferenceSession(model, options, providers, disabled_optimizers=disabled, enable_fallback=0)
    session.disable_fallback()
    if name not in session.get_providers():
        raise CannotTell(f"{name} did not load")
    return session


def run_plainly(side: dict[str, Any], model: str, feeds: list[Any], on_start: Any, place: Any = None) -> list[Any]:
    session = open_plainly(side, model, on_start, place)
    return [output for feed in feeds for output in session.run(None, feed)]


def on_built_in(ort: Any, options: Any, side: dict[str, Any]) -> tuple[str, Any]:
    name = f"{side['provider'].upper()}ExecutionProvider"
    if side["provider"] == "cuda" and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    return name, [(name, side["options"])]


def on_plugin(ort: Any, options: Any, side: dict[str, Any]) -> tuple[str, Any]:
    plugin = importlib.import_module(f"onnxruntime_ep_{side['provider']}")
    name = plugin.get_ep_name()
    if all(device.ep_name != name for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(name, plugin.get_library_path())
    options.add_provider_for_devices([one for one in ort.get_ep_devices() if one.ep_name == name][:1], side["options"])
    return name, None


def run_on(
    side: dict[str, Any], model: str, feeds: list[Any], on_start: Any, engine: type[Session] = Session
) -> list[Any]:
    print(f"{side['provider']},opt={side['opt']}: {engine.__name__} {engine.about()['version']}", flush=True)
    on_start()
    runs = Feeder(engine(model, {**side, "fed": outline(feeds)}), side).run(feeds, side["state"])
    return [output.view(output.dtype.str) for outputs in runs for output in outputs]  # a map's keys cannot be saved


def is_plainly_wrong(settings: dict[str, Any], expected: list[np.ndarray], target: Ending) -> bool:
    def differs(wanted: np.ndarray, got: np.ndarray, share: float, atol: float, rtol: float) -> bool:
        largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0)) if wanted.dtype.kind == "f" else 0
        return wanted.shape != got.shape or not np.allclose(got, wanted, rtol, atol + share * largest, equal_nan=True)

    return any(differs(wanted, got, **settings["tolerance"]) for wanted, got in zip(expected, target.outputs))


def is_wrong(settings: dict[str, Any], expected: list[np.ndarray], target: Ending) -> bool:
    tolerance = Tolerance(**settings["tolerance"])
    return any(difference(wanted, got, tolerance).kind for wanted, got in zip(expected, target.outputs))


def is_same_error(settings: dict[str, Any], expected: list[np.ndarray], target: Ending) -> bool:
    return target.kind == "error" and alike(target.text, settings["message"])


def is_same_ending(settings: dict[str, Any], expected: list[np.ndarray], target: Ending) -> bool:
    return target.kind == settings["failure"]


def serve_instead(page: Any, package: Path) -> None:
    """Answer the page's requests for onnxruntime-web from this folder."""
    server, allowed = Server(), {"Access-Control-Allow-Origin": "*"}
    server.hold_release(package)

    def answer(route: Any) -> None:
        name = route.request.url.rpartition("/")[2]
        if name.endswith(".wasm"):  # too large for the driver's pipe
            route.fulfill(status=307, headers={"Location": server.address + name, **allowed})
        else:
            route.fulfill(path=package / "dist" / name, content_type="text/javascript", headers=allowed)

    page.route(lambda address: address.startswith("https:"), answer)


def shown_by_page(settings: dict[str, Any], args: Any) -> tuple[str, dict[str, Any]]:
    """Its text, and its results."""
    with importlib.import_module("playwright.sync_api").sync_playwright() as playwright:
        page = launch(playwright, args.browser, is_offline=bool(args.package)).new_page()
        if args.package:
            serve_instead(page, Path(args.package))
        page.goto(Path(__file__).resolve().with_suffix(".html").as_uri(), wait_until="commit")
        try:
            page.wait_for_function(
                "window.results", timeout=1000 * settings["timeout"] * settings["sessions"], polling=50
            )
        except Exception as error:
            is_reported = settings["failure"] == "hang" if "Timeout" in str(error) else "crashed" in settings["message"]
            return f"{error}\n{'REPRODUCED' if is_reported else 'CANNOT TELL'}", {"error": str(error).splitlines()[0]}
        return f"{page.inner_text('#details')}\n{page.inner_text('#verdict')}", page.evaluate("window.results")


def replay_page(settings: dict[str, Any]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--package", help="a folder such as node_modules/onnxruntime-web, to try that release")
    parser.add_argument("--browser", default="", help="the path of Chrome, Edge or Chromium")
    parser.add_argument("--save", help="write the page's results to this file, as JSON")
    args = parser.parse_args()
    try:
        text, results = shown_by_page(settings, args)
    except Exception as error:  # status 1 must only ever mean that the failure was seen
        text, results = f"CANNOT TELL: {error}", {}
    if args.save:
        Path(args.save).write_text(json.dumps(results), "utf-8")
    print(text.encode("ascii", "backslashreplace").decode())
    return {"REPRODUCED": 1, "NOT REPRODUCED": 0}.get(text.splitlines()[-1], 2)
