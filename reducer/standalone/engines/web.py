"""Run a model with onnxruntime-web in a real browser.

One page serves all sessions, since only its first session takes seconds.
"""

from __future__ import annotations

import functools
import importlib
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ..browser import Server, launch
from .session import CannotStart, CannotTell, Crashed, Feed, Session

SCRIPTS = {"": "ort.min.js", "jsep": "ort.all.min.js", "native": "ort.webgpu.min.js"}  # by build
TRIVIAL_MODEL = (  # y = Neg(x); a page loads and compiles the runtime with its first model
    "08073a340a0d0a017812017922034e65673a001201675a0f0a0178120a0a08080112040a020802620f0a0179120a0a080801"
    "12040a02080242040a00100d"
)
WEB_LEVELS = {"none": "disabled", "basic": "basic", "extended": "extended", "all": "all"}
NOT_FOR_THIS_PAGE = re.compile(
    r"Unexpected input data type|unsupported data type|Non-tensor value|exceeds the max buffer size"
    r"|larger than the maximum storage buffer binding size|Device .*is lost",
    re.IGNORECASE,
)


class Web(Session):
    def __init__(self, model: str | bytes, side: dict[str, Any], log_level: int = 3) -> None:
        self.page = page_for(side)
        self.page.server.held["model"] = Path(model) if isinstance(model, str) else model
        self.page.call("open_model", {**session_options(side), "logSeverityLevel": log_level})

    @staticmethod
    def about() -> dict[str, Any]:
        driver()
        return {"version": ""}  # the side names the package

    @staticmethod
    def start(side: dict[str, Any]) -> None:
        page = page_for(side)
        if not page.has_runtime:
            page.server.held["model"] = bytes.fromhex(TRIVIAL_MODEL)
            page.call("open_model", {"executionProviders": [page.backend]})
            page.has_runtime = True

    @staticmethod
    def libraries(side: dict[str, Any]) -> dict[str, str]:
        page = page_for(side)
        return {"browser": page.browser_name, "adapter": page.adapter["name"] if page.adapter else ""}

    @staticmethod
    def lacks(side: dict[str, Any]) -> list[str]:
        adapter = page_for(side).adapter
        return ["float16"] if adapter and not adapter["float16"] else []

    @staticmethod
    def logs_placement(side: dict[str, Any]) -> bool:
        return backend_of(side) == "webgpu"

    def run(self, feed: Feed) -> list[np.ndarray]:
        inputs, content = [], bytearray()
        for name, array in feed.items():
            texts = array.ravel().tolist() if array.dtype.kind == "U" else None
            start = len(content)
            content += b"" if texts is not None else array.tobytes()
            inputs.append({**for_page(array), "name": name, "start": start, "end": len(content), "texts": texts})
        self.page.server.held["inputs"] = bytes(content)
        described, results, start = self.page.call("run_model", inputs)["outputs"], [], 0
        posted = self.page.server.held.pop("outputs")
        assert isinstance(posted, bytes)
        for one in described:
            results.append(from_page(one, posted[start : start + one["size"]]))
            start += one["size"]
        return results


class Page:
    """It is opened anew after an error, which can leave every later session on it failing."""

    def __init__(self, browser: Any, package: Path, script: str, backend: str) -> None:
        self.browser, self.server, self.backend = browser, Server(), backend
        self.server.hold_release(package)
        self.server.held["page.js"] = Path(__file__).with_name("web_page.js")
        self.server.held["index.html"] = f'<script src="{script}"></script><script src="page.js"></script>'.encode()
        self.logged: list[str] = []
        self.tab: Any = None
        self.has_runtime = False
        self.adapter = self.call("adapter", None) if backend == "webgpu" else None
        if backend == "webgpu" and self.adapter is None:
            raise CannotStart("the browser has no WebGPU adapter", "update it, or use backend=wasm")
        is_edge = "Edg/" in browser.new_browser_cdp_session().send("Browser.getVersion")["product"]
        self.browser_name = f"{'Edge' if is_edge else 'Chromium'} {browser.version}"

    def call(self, function: str, argument: Any) -> Any:
        self.logged.clear()
        try:
            self.tab = self.tab or self.new_tab()
            result = self.tab.evaluate(f"argument => window.{function}(argument)", argument)
        except Exception:  # the page's own errors come back as results
            raise Crashed("the page has crashed") from None
        error_text = (result or {}).get("error", "")
        if error_text and (result["trapped"] or self.backend == "webgpu"):
            self.tab.close()
            self.tab, self.has_runtime = None, False
        for line in (error_text, *self.logged):  # beyond the adapter's limits, a kernel gives zeros and only logs that
            if NOT_FOR_THIS_PAGE.search(line):
                raise CannotTell(line)
        if "no available backend found" in error_text:
            raise CannotStart(error_text, "try another build= or release")
        if error_text:
            raise RuntimeError(error_text.replace(self.server.address, ""))
        return result

    def new_tab(self) -> Any:
        tab = self.browser.new_page()
        tab.on("console", self.log)
        tab.goto(self.server.address + "index.html", timeout=0)
        tab.evaluate("address => { ort.env.wasm.wasmPaths = address }", self.server.address)
        return tab

    def log(self, message: Any) -> None:
        self.logged.append(message.text)
        print(message.text, file=sys.stderr, flush=True)


@functools.lru_cache(None)
def driver() -> Any:
    return importlib.import_module("playwright.sync_api").sync_playwright().start()


@functools.lru_cache(None)
def browser_at(path: str) -> Any:
    return launch(driver(), path)


@functools.lru_cache(None)
def page_with(browser: str, package: str, build: str, backend: str) -> Page:
    script = Path(package, "dist", SCRIPTS[build])
    if build == "native" and not (script.exists() and b"asyncify" in script.read_bytes()):
        raise CannotStart("this release has no native WebGPU build", "use build=jsep, or a later release")
    return Page(browser_at(browser), Path(package), script.name, backend)


def page_for(side: dict[str, Any]) -> Page:
    options = side["options"]
    package = options.get("package", "node_modules/onnxruntime-web")
    return page_with(options.get("browser", ""), package, options.get("build", ""), backend_of(side))


def backend_of(side: dict[str, Any]) -> str:
    return side["options"].get("backend", "wasm")


def session_options(side: dict[str, Any]) -> dict[str, Any]:
    """As ort.InferenceSession.create takes them."""
    config = dict(side["config"])
    if side["disable"]:
        config["optimization.disable_specified_optimizers"] = ";".join(side["disable"])
    backend, layout = backend_of(side), side["options"].get("preferredLayout")
    provider = {"name": backend, "preferredLayout": layout} if layout else backend
    options = {"executionProviders": [provider], "graphOptimizationLevel": WEB_LEVELS[side["opt"]]}
    return {**options, "extra": config} if config else options


def for_page(array: np.ndarray) -> dict[str, Any]:
    return {"type": "string" if array.dtype.kind == "U" else array.dtype.name, "dims": list(array.shape)}


def from_page(described: dict[str, Any], content: bytes) -> np.ndarray:
    if described["type"] == "string":
        return np.array(described["texts"], str).reshape(described["dims"])
    if "int4" in described["type"]:
        raise CannotTell("an output has a type that numpy lacks")
    return np.frombuffer(content, described["type"]).reshape(described["dims"])
