"""The recipes in docs/recipes.md. Each runs on a stand-in side, and where it can, on a real GPU too."""

import json
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import reducer
from corpus import bugs
from tests import support
from tests.support import assert_clean_repro, noise, parse, standin

HARDWARE = ["standin", pytest.param("gpu", marks=support.needs_gpu)]


def run(*words):
    done = support.cli(*words, "--json")
    return json.loads(done.stdout)


@pytest.mark.parametrize("hardware", HARDWARE)
def test_1_an_ocr_network_that_is_wrong_on_cuda(hardware):
    support.hidden(bugs.load("cuda_lstm_with_computed_bias").model, width=256)
    found = run("model.onnx", *(["--target", standin(op="LSTM", provider="cuda")] if hardware == "standin" else []))
    assert (found["exit_code"], support.operators()) == (0, ["LSTM"])
    assert found["target"].startswith("cuda")
    assert Path("repro.zip").stat().st_size < 20_000


def test_1_an_older_release_was_fine():
    bug = bugs.load("pad_folded_into_average")
    reducer.reduce(**support.hidden(bug.model), target=bug.target)
    found = run("bisect", "repro.onnx")
    assert found["exit_code"] == 0, found["summary"]
    assert (found["first_bad"], found["latest_fails"]) == (bug.releases.split()[0], False)
    assert found["tried"][found["last_good"]] is False


@pytest.mark.parametrize("hardware", HARDWARE)
def test_2_a_speech_encoder_with_a_raw_file_and_typed_integers(hardware):
    text = """g (float[1,T,80] speech, int64[1] length, int64 offset) => (float[?,?,?,?] y) {
        end = Unsqueeze (offset, zero) frames = Slice (speech, end, length, one) h = MatMul (frames, w) t = Tanh (h)
        grid = Reshape (t, shape) y = Resize <mode = "linear"> (grid, "", scales) }"""
    weights = {
        "zero": [0],
        "one": [1],
        "w": noise(80, 24) / 9,
        "shape": [1, -1, 8, 3],
        "scales": np.float32([1, 2, 2, 1]),
    }
    support.write(parse(text, **weights))
    noise(1, 515, 80).tofile("speech.bin")
    target = standin(op="Resize", provider="cuda") if hardware == "standin" else "cuda"
    found = run("model.onnx", "--inputs", "speech=speech.bin", "length=[515]", "offset=3", "--target", target)
    assert (found["exit_code"], support.operators()) == (0, ["Resize"])


class Test3AForgottenEngineCache:
    @pytest.fixture(autouse=True)
    def cache(self, monkeypatch, tmp_path):
        (tmp_path / "engines").mkdir()
        monkeypatch.setenv("ORT_TENSORRT_ENGINE_CACHE_ENABLE", "1")
        monkeypatch.setenv("ORT_TENSORRT_CACHE_PATH", str(tmp_path / "engines"))
        return tmp_path / "engines"

    def test_serves_a_stale_engine(self):
        target = standin(provider="tensorrt")
        assert reducer.reduce(**support.hidden(seed=1), target=target).verdict == "agree"
        result = reducer.reduce(**support.hidden(seed=2), target=target)
        assert (result.exit_code, result.verdict) == (1, "stale_cache")
        assert "ORT_TENSORRT_ENGINE_CACHE_ENABLE" in result.summary

    def test_never_serves_a_candidate(self, cache):
        target = standin(provider="tensorrt", when="session.provider.startswith('Tensorrt')")
        result = reducer.reduce(**support.hidden(support.SOFTSIGN), target=target)
        assert_clean_repro(result, ["Softsign"])
        assert len(list(cache.iterdir())) == 1
        assert "the failure stays without them" in result.summary
        issue = Path("repro.md").read_text()
        assert "CUDA does not show the failure" in issue
        assert "trtexec --onnx=repro.onnx --stronglyTyped --loadInputs=x0:x0.bin" in issue
        assert str(cache) not in issue


UNPOOLING = """g (float[1,2,H,W] image) => (float[?,?,?,?] y) {
    c = Conv <pads = [1,1,1,1]> (image, w) r = Relu (c) p, i = MaxPool <kernel_shape = [2,2], strides = [2,2]> (r)
    u = MaxUnpool <kernel_shape = [2,2], strides = [2,2]> (p, i) rows = Reshape (u, two) y0 = BatchNormalization (rows, a, a, a, a)
    y = Reshape (y0, four) }"""
# Like a C++ program, it reads the raw files, and aborts on an exception that it does not catch.
PROGRAM = """
import os, sys, numpy as np, onnxruntime as ort
model, raw, hardware = sys.argv[1:]
rows = [line.rstrip("\\n").split("\\t") for line in open(os.path.join(raw, "inputs.txt"))]
feed = {name: np.fromfile(os.path.join(raw, file), kind).reshape([int(n) for n in shape.split("x") if n]) for file, kind, shape, name in rows}
try:
    ort.InferenceSession(model, providers=["CUDAExecutionProvider" if hardware == "gpu" else "CPUExecutionProvider"]).run(None, feed)
    if hardware != "gpu" and b"BatchNormalization" in open(model, "rb").read() and max(a.size for a in feed.values()) >= 2 * 65536:
        raise RuntimeError("CUDNN_STATUS_NOT_SUPPORTED")
except Exception as error:
    print("zorblax_app:", error, flush=True)
    os.abort()
"""


@support.posix_only
@pytest.mark.parametrize("hardware", HARDWARE)
def test_4_a_crash_at_a_large_size_from_their_own_program(hardware):
    support.write(parse(UNPOOLING, w=noise(2, 2, 3, 3), two=[-1, 2], a=np.abs(noise(2)), four=[1, 1, -1, 2]))
    Path("zorblax_app.py").write_text(PROGRAM)
    check = f"{shlex.quote(sys.executable)} zorblax_app.py {{model}} {{raw}} {hardware}"
    found = run("model.onnx", "--shape", "image=1x2x512x256", "--check", check, "--match", "CUDNN_STATUS_NOT")
    assert (found["exit_code"], support.operators()) == (0, ["BatchNormalization"]), found["summary"]
    assert support.arrays()[0].shape == (65536, 2)
    assert "zorblax" not in Path("repro.md").read_text() + Path("repro.py").read_text()
    assert support.run_script("repro.py", "--check", check) == (1, "REPRODUCED")


def test_5_their_own_preprocessing():
    given = support.hidden()
    ((name, features),) = np.load("inputs.npz").items()
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    np.save("right.npy", session.run(None, {name: features})[0])
    np.save("scaled.npy", session.run(None, {name: features / 255})[0])
    sides = {"reference": standin(provider="cuda"), "target": standin(provider="tensorrt")}
    assert "match the reference and the target" in reducer.reduce(**given, **sides, observed="right.npy").summary
    result = reducer.reduce(**given, **sides, observed="scaled.npy")
    assert (result.exit_code, result.verdict) == (1, "your_program")


DECODER = """g (int64[1,T] ids, float16[1,P,32] past) => (float16[1,T,50] logits, float16[1,?,32] present) {
    e = Gather (table, ids) k = MatMul (e, wk) present = Concat <axis = 1> (past, k) t = Transpose <perm = [0,2,1]> (present)
    s = MatMul (e, t) p = Softmax (s) v = MatMul (p, present) logits = MatMul (v, out) }"""


def test_6_a_cache_that_only_their_program_can_produce():
    shapes = {"table": (50, 32), "wk": (32, 32), "out": (32, 50)}
    model = parse(DECODER, **{name: (noise(*shape) / 3).astype(np.float16) for name, shape in shapes.items()})
    onnx.save(model, "model.onnx", save_as_external_data=True, location="model.onnx.data")
    with reducer.capture() as commands:
        session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
        past = np.zeros((1, 0, 32), np.float16)
        for ids in ([3, 17, 5, 40], [9], [22]):
            _, past = session.run(None, {"ids": np.array([ids]), "past": past})
    assert Path("private-capture/session0/command.txt").read_text().strip() == commands[0]
    target = standin(op="Concat", when="x[0].size > 0", provider="cuda")
    found = run(*shlex.split(commands[0])[1:], "--target", target)
    assert (found["exit_code"], found["failure"]["run"], support.operators()) == (0, 1, ["Concat"])
