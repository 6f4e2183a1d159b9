"""Run the commands of docs/recipes.md: on a stand-in side, and where they can, on a real GPU too."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import reducer
from corpus import bugs
from corpus.examples import EXAMPLES
from tests import support
from tests.support import assert_clean_repro, standin

HARDWARE = ["standin", pytest.param("gpu", marks=support.needs_gpu)]
RECIPES = dict(
    re.findall(r"^## (\d+)\..*\n\n```\n([^`]*)```", (support.ROOT / "docs/recipes.md").read_text("utf-8"), re.MULTILINE)
)


def recipe(number):
    """Makes its model, and returns the arguments of each of its commands."""
    (script, example), *commands = map(shlex.split, RECIPES[str(number)].splitlines())
    assert script == "scripts/example" and all(words[0] in ("ortreduce", "c++") for words in commands)
    EXAMPLES[example]()
    return [words[1:] for words in commands]


def run(words, *more):
    """A flag among `more` replaces the recipe's."""
    return json.loads(support.cli(*words, *more, "--json").stdout)


def on(hardware, **fault):
    return ["--target", standin(provider="cuda", **fault)] if hardware == "standin" else []


def test_every_recipe_has_a_test():
    assert set(RECIPES) == {name.split("_")[1] for name in globals() if re.match(r"test_\d", name)}


@pytest.mark.parametrize("hardware", HARDWARE)
def test_1_an_ocr_network_that_is_wrong_on_cuda(hardware):
    (words,) = recipe(1)
    found = run(words, *on(hardware, op="LSTM"))
    assert (found["exit_code"], support.operators()) == (0, ["LSTM"])
    assert found["target"].startswith("cuda")
    assert Path("repro.zip").stat().st_size < 20_000


def test_2_an_older_release_was_fine():
    reduce, bisect = recipe(2)
    assert run(reduce)["exit_code"] == 0
    found = run(bisect)
    assert found["exit_code"] == 0, found["summary"]
    assert (found["first_bad"], found["latest_fails"]) == (
        bugs.load("pad_folded_into_average").releases.split()[0],
        False,
    )
    assert found["tried"][found["last_good"]] is False


@pytest.mark.parametrize("hardware", HARDWARE)
def test_3_a_speech_encoder_with_a_raw_file_and_typed_integers(hardware):
    (words,) = recipe(3)
    found = run(words, *on(hardware, op="Resize"))
    assert (found["exit_code"], support.operators()) == (0, ["Resize"])


def test_4_a_healthy_model_on_tensorrt():
    (words,) = recipe(4)
    assert run(words, "--target", standin(provider="tensorrt"))["verdict"] == "agree"


class TestAForgottenEngineCache:
    @pytest.fixture(autouse=True)
    def cache(self, monkeypatch, tmp_path):
        (tmp_path / "engines").mkdir()
        monkeypatch.setenv("ORT_TENSORRT_ENGINE_CACHE_ENABLE", "1")
        monkeypatch.setenv("ORT_TENSORRT_CACHE_PATH", str(tmp_path / "engines"))
        return tmp_path / "engines"

    def test_serves_a_stale_engine(self):
        target = standin(provider="tensorrt")
        support.hidden(seed=1)
        program = "import onnxruntime as o; o.InferenceSession('model.onnx', providers=['TensorrtExecutionProvider'])"
        subprocess.run([support.interpreter_of(target), "-c", program], check=True)
        result = reducer.reduce(**support.hidden(seed=2), target=target)
        assert (result.exit_code, result.verdict) == (1, "stale_cache")
        assert "ORT_TENSORRT_ENGINE_CACHE_ENABLE" in result.summary

    def test_never_serves_a_candidate(self, cache):
        target = standin(provider="tensorrt", when="session.provider.startswith('Tensorrt')")
        result = reducer.reduce(**support.hidden(support.SOFTSIGN), target=target)
        assert_clean_repro(result, ["Softsign"])
        assert not list(cache.iterdir())
        assert "the failure stays without them" in result.summary
        issue = Path("repro.md").read_text()
        assert "CUDA does not show the failure" in issue
        assert "trtexec --onnx=repro.onnx --stronglyTyped --loadInputs=x0:x0.bin" in issue
        assert str(cache) not in issue


@support.needs_tensorrt_native
def test_5_a_model_that_tensorrt_does_not_build():
    (words,) = recipe(5)
    assert (run(words)["exit_code"], support.operators()) == (0, bugs.load("tensorrt_dilated_pooling").repro)


@support.posix_only
@pytest.mark.parametrize("hardware", HARDWARE)
def test_6_a_crash_at_a_large_size_from_their_own_program(hardware):
    (words,) = recipe(6)
    python = sys.executable
    if hardware == "standin":
        fault = {"effect": "error", "when": "x[0].size >= 2 * 65536", "message": "CUDNN_STATUS_NOT_SUPPORTED"}
        python = standin(op="BatchNormalization", **fault).partition("python=")[2]
    check = words[words.index("--check") + 1].replace("python", shlex.quote(python), 1)
    found = run(words, "--check", check)
    assert (found["exit_code"], support.operators()) == (0, ["BatchNormalization"]), found["summary"]
    assert support.arrays()[0].shape == (65536, 2)
    assert "run_model" not in Path("repro.md").read_text() + Path("repro.py").read_text()
    assert support.run_script("repro.py", "--check", check) == (1, "REPRODUCED")


def test_7_their_own_preprocessing():
    (words,) = recipe(7)
    found = run(words)
    assert (found["exit_code"], found["verdict"]) == (1, "your_program")
    assert found["input_change"] == ["scale"]


def test_observed_outputs_that_are_right():
    EXAMPLES["detector"]()
    np.save("scaled.npy", np.load("image.npy") / 255)
    result = reducer.reduce("detector.onnx", inputs="scaled.npy", observed="saved.npy", target="cpu")
    assert "match the reference and the target" in result.summary


def test_8_a_cache_that_only_their_program_can_produce():
    (words,) = recipe(8)
    assert support.cli(*(sys.executable if word == "python" else word for word in words)).returncode == 0
    printed = shlex.split(Path("private-capture/session0/command.txt").read_text())
    found = run(printed[1:], "--target", standin(op="Concat", when="x[0].size > 0", provider="cuda"))
    assert (found["exit_code"], found["failure"]["run"] > 0, support.operators()) == (0, True, ["Concat"])


def test_9_a_model_that_is_wrong_since_it_was_quantized():
    (words,) = recipe(9)
    found = run(words)
    assert (found["verdict"], found["conversion"]["option"]) == ("conversion", "nodes_to_exclude")
    assert found["fix"]["share"] < 0.15 < found["conversion"]["share"]


def test_10_a_gate_for_an_upgrade():
    (words,) = recipe(10)
    found = run(words)
    assert (found["exit_code"], len(found["samples"])) == (0, 3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_11_an_export_that_is_wrong():
    pytest.importorskip("torch")
    (words,) = recipe(11)
    found = run(words)
    assert (found["verdict"], found["conversion"]["modules"]) == ("conversion", ["2"])


@support.needs_browser
def test_12_a_model_that_is_wrong_in_the_browser():
    (words,) = recipe(12)
    found = run(words)
    assert (found["exit_code"], support.operators()) == (0, ["DequantizeLinear"]), found["summary"]
    with zipfile.ZipFile("repro.zip") as attachment:
        assert "repro.html" in attachment.namelist()
    assert Path("repro.md").read_text("utf-8").count("# [Web] DequantizeLinear") == 1


def test_13_a_program_on_the_c_api():
    compiling, words = recipe(13)
    home = os.environ.get("ONNXRUNTIME_C_API")
    if not (home and shutil.which("c++")):
        pytest.skip("needs a C++ compiler and ONNX Runtime's C library; .ci/run shows how to get that")
    places = [f"-I{home}/include/onnxruntime/core/session", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib"]
    subprocess.run(["c++", *places, *compiling], check=True)
    found = run(words)
    assert (found["exit_code"], support.operators()) == (0, ["Transpose", "MatMul"]), found["summary"]
    assert found["fix"]["right"]
    assert support.run_script("repro.py", "--check", words[words.index("--check") + 1]) == (1, "REPRODUCED")


def test_14_a_program_on_opencv():
    cv2 = pytest.importorskip("cv2")
    (words,) = recipe(14)
    check = words[words.index("--check") + 1].replace("python", shlex.quote(sys.executable), 1)
    found = run(words, "--check", check)
    if found["verdict"] == "agree" and not cv2.__version__.startswith("5.1."):
        pytest.skip("this release of OpenCV runs the model")
    assert (found["exit_code"], support.operators()) == (0, ["Resize"]), found["summary"]


def test_15_a_language_model_writes_another_text():
    compare, reduce = recipe(15)
    assert run(compare, "--target", "cpu")["generation"]["first_difference"] is None
    faulty = on("standin", op="Concat", when="x[0].size > 0", gain=-1.0)
    assert run(compare, *faulty)["generation"]["first_difference"] == 1
    assert (run(reduce, *faulty)["exit_code"], support.operators()) == (0, ["Concat"])
