"""The side `web`, in a real browser. The corpus and the recipes have a bug of WebGPU's."""

import os
import shutil
import signal
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import reducer
from corpus import bugs
from reducer.runtime import releases, sides
from reducer.runtime.runners import WorkerRunner
from reducer.standalone.browser import Server, launch
from tests import support
from tests.support import SOFTSIGN, needs_browser

pytestmark = pytest.mark.processes
WASM = "web,ort=1.30.0"


@needs_browser
def test_an_optimizers_bug_is_reduced_shown_and_fixed():
    bug = bugs.load("transposed_times_vector")
    result = reducer.reduce(**support.hidden(bug.model, blocks=4), target=WASM, fix="fixed.onnx")
    support.assert_clean_repro(result, bug.repro)
    assert result.findings["fix"]["right"] and "ort.InferenceSession.create" in result.summary
    assert "Chromium" in Path("repro.md").read_text("utf-8")

    page, package = Path("repro.html"), releases.web_package(sides.parse(WASM))
    text = page.read_text("utf-8")
    assert "onnxruntime-web@1.30.0" in text and len(text.splitlines()) < 130
    page.write_text(text.replace('"graphOptimizationLevel": "all"', '"graphOptimizationLevel": "disabled"'), "utf-8")
    assert support.run_script("repro.py", "--package", package) == (0, "NOT REPRODUCED")


@needs_browser
def test_every_kind_of_tensor_comes_back_as_it_went():
    model = support.parse(
        """g (float[2] a, int64[2] b, bool[2] c, string[2] d, float[0,2] e)
        => (float[2] v, int64[2] w, bool[2] x, string[2] y, float[0,2] z) {
        v = Neg (a) w = Neg (b) x = Not (c) y = Identity (d) z = Abs (e) }"""
    )
    feed = {"a": support.noise(2), "b": np.array([2**60, -3]), "c": np.array([True, False])}
    feed |= {"d": np.array(["naïve", "</script>"]), "e": support.noise(0, 2)}
    assert reducer.compare(**support.write(model, feed), target=WASM).exit_code == 0


@needs_browser
def test_what_the_adapter_lacks_is_no_repro():
    model = support.parse("g (float16[4,6] x) => (float16[4,6] y) { y = Sigmoid (x) }")
    try:
        result = reducer.reduce(**support.write(model), target=f"{WASM},backend=webgpu")
    except reducer.UsageError as error:
        assert "float16" in str(error)
    else:
        assert result.exit_code == 1, "an adapter with float16 gets this right"
    assert not support.files("repro*")


def own_browser(seconds_to_start=0):
    """Return a side whose browser adds its process id to the file `browsers` each time that it starts."""
    script = Path("browser.sh").absolute()
    lines = [f'echo $$ >> "{script.with_name("browsers")}"', f"sleep {seconds_to_start}"]
    script.write_text("\n".join(["#!/bin/sh", *lines, f'exec "{shutil.which("chromium")}" "$@"\n']))
    script.chmod(0o755)
    return f"{WASM},browser={script}"


@needs_browser
@support.posix_only
def test_a_browser_that_dies_in_a_run_is_started_again_and_is_no_failure(monkeypatch):
    feed, killed = WorkerRunner._feed, []

    def feed_a_dead_browser_once(runner, *given):
        if runner.role == "target" and not killed:
            killed.append(int(Path("browsers").read_text()))
            os.kill(killed[0], signal.SIGKILL)
        return feed(runner, *given)

    monkeypatch.setattr(WorkerRunner, "_feed", feed_a_dead_browser_once)
    result = reducer.reduce(**support.write(SOFTSIGN), target=own_browser())
    assert result.verdict == "agree", result.summary
    assert killed and len(Path("browsers").read_text().split()) == 2


@needs_browser
@support.posix_only
def test_a_browser_that_takes_longer_to_start_than_the_timeout_is_no_hang():
    given = support.write(SOFTSIGN, {"x": support.noise(4, 6)})
    result = reducer.compare(**given, target=own_browser(seconds_to_start=2), timeout=2)
    assert result.exit_code == 0, result.summary


@needs_browser
@pytest.mark.parametrize(("lost_requests", "has_adapter"), [(1, True), (100, False)])
def test_a_request_that_the_starting_browser_loses_is_no_missing_adapter(lost_requests, has_adapter):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        tab = launch(playwright, "").new_page()
        tab.evaluate(
            "lost => { navigator.gpu = { requestAdapter: async () => lost-- > 0 ? null : { features: new Set() } } }",
            lost_requests,
        )
        tab.add_script_tag(path=support.ROOT / "reducer/standalone/engines/web_page.js")
        assert (tab.evaluate("adapter()") is not None) == has_adapter


@needs_browser
@pytest.mark.parametrize(
    ("target", "advice"), [(f"{WASM},browser=nowhere", "install Chrome"), ("web", "npm install onnxruntime-web")]
)
def test_what_is_missing_is_one_line(target, advice):
    support.write(SOFTSIGN)
    done = support.cli("model.onnx", "--target", target)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1) and advice in done.stderr


@pytest.mark.parametrize("target", ["web,backend=webgl", "web,build=new", "web,io=binding", "web,use_tf32=0"])
def test_an_option_that_the_browser_lacks_is_refused(target):
    with pytest.raises(reducer.UsageError):
        sides.parse(target)


def test_the_server_gives_nothing_without_the_token():
    server = Server()
    server.held["model"] = b"secret"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert server.address.startswith("http://127.0.0.1:")
    assert opener.open(server.address + "model").read() == b"secret"
    home, token, _ = server.address.rsplit("/", 2)
    for path in ("/model", "/", f"/{token[:-1]}/model", f"/{token}/"):
        with pytest.raises(urllib.error.HTTPError, match="404"):
            opener.open(home + path)
