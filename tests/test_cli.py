"""The command as a user meets it: exit codes, messages, JSON, and what it does to their files."""

import json
import os
import pickle
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import reducer
from corpus import network
from reducer import cli
from reducer.runtime import machine
from tests import support
from tests.support import SOFTSIGN, noise, parse


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refusal(capsys, *words):
    before = snapshot()
    status = cli.main([str(word) for word in words])
    out, err = capsys.readouterr()
    assert (status, out, err.count("\n")) == (2, "", 1), err
    assert snapshot() == before
    return err


def with_external(location, size=96):
    model = parse("g (float[4,6] x) => (float[4,6] y) { y = Add (x, w) }", w=noise(4, 6))
    model.graph.initializer[0].ClearField("raw_data")
    model.graph.initializer[0].data_location = TensorProto.EXTERNAL
    model.graph.initializer[0].external_data.add(key="location", value=location)
    Path("short.bin").write_bytes(bytes(size))
    return model.SerializeToString()


def with_huge_tensor():
    model = parse("g (float[4,6] x) => (float[4,6] y) { y = Add (x, w) }")
    model.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=[1 << 19, 1 << 19])
    return model.SerializeToString()


def nested(levels):
    model = parse("g (bool x) => (bool y) { y = Not (x) }")
    node = model.graph.node[0]
    for _ in range(levels):
        node = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g.node.add()
    return model.SerializeToString()


RECURSIVE = (
    'g (float[2] x) => (float[2] y) { y = d.F (x) } <domain: "d", opset_import: ["d" : 1]> F (a) => (b) { b = d.F (a) }'
)
BAD_MODELS = {
    "is empty": lambda: b"",
    "cut off": lambda: network.hide()[0].SerializeToString()[:50_000],
    "git lfs pull": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "torch.onnx.export": lambda: pickle.dumps({"weights": [1]}),
    "zip archive": lambda: b"PK\x03\x04" + bytes(40),
    ".ort format": lambda: b"\x14\0\0\0ORTM" + bytes(40),
    "no ONNX model": lambda: b"<html>404</html>",
    "is missing": lambda: with_external("gone.bin"),
    "outside its folder": lambda: with_external("../short.bin"),
    "lacks data": lambda: with_external("short.bin", 40),
    "ops=LIBRARY": lambda: parse(
        "g (float[2] x) => (float[2] y) { y = acme.Magic (x) }", domains={"acme": 1}
    ).SerializeToString(),
    "older opset": lambda: parse("g (float[2] x) => (float[2] y) { y = Relu (x) }", opset=999).SerializeToString(),
    "nothing in it defines": lambda: parse("g (float[2] x) => (float[2] y) { y = Relu (z) }").SerializeToString(),
    "has a cycle": lambda: parse("g (float[2] x) => (float[2] y) { y = Add (x, z) z = Relu (y) }").SerializeToString(),
    "past the limit of 64 GiB": with_huge_tensor,
    "nested past the limit": lambda: nested(28),
    "nested more than": lambda: nested(300),
    "without end": lambda: parse(RECURSIVE, domains={"d": 1}).SerializeToString(),
}


@pytest.mark.parametrize("cause", BAD_MODELS)
def test_a_bad_model_gets_one_line(cause, capsys):
    Path("model.onnx").write_bytes(BAD_MODELS[cause]())
    assert cause in refusal(capsys, "model.onnx", "--target", "cpu")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--target cdua", "did you mean 'cuda'?"),
        ("--target cpu,opt=nnoe", "did you mean 'none'?"),
        ("--target cpu,pyton=x", "did you mean 'python'?"),
        ("--target cpu,python=nowhere", "cannot start nowhere"),
        ("--target cpu,ops=nowhere.so", "nowhere.so"),
        ("--inputs xx=[1]", "did you mean 'x'?"),
        ("--inputs x=[1,2]", "but the array given has shape [2]"),
        ("--inputs pickled.npz", "pickled"),
        ("--inputs gone.npz", "cannot read gone.npz"),
        ("--shape x=2x2", "cannot have shape"),
        ("--out model.onnx", "which this run reads"),
        ("--out given.onnx --inputs given.npz", "which this run reads"),
        ("--out notes.onnx", "notes.md exists"),
        ("--out missing/repro.onnx", "cannot write"),
        ("--out repro", "must end in .onnx"),
        ("--repeat 0", "more than zero"),
        ("--match x", "--check"),
        ("--check true", "{model}"),
        ("--frobnicate", "unrecognized"),
    ],
)
def test_bad_usage_gets_one_line(words, cause, capsys):
    support.write(SOFTSIGN)
    np.savez("pickled.npz", x=np.array([{}], object))
    np.savez("given.npz", x=noise(4, 6))
    Path("notes.md").write_text("mine")
    assert cause in refusal(capsys, "model.onnx", *words.split())


@pytest.mark.skipif(bool(machine.nvidia_gpu()), reason="needs a machine without an NVIDIA GPU")
@pytest.mark.processes  # in this process, the runtime would print what it cannot load
def test_a_gpu_whose_provider_does_not_load_is_never_a_quiet_cpu_run(capsys, monkeypatch):
    support.write(SOFTSIGN)
    assert "No NVIDIA GPU was found" in reducer.reduce("model.onnx").summary
    monkeypatch.setattr(machine, "nvidia_gpu", lambda: machine.Gpu("NVIDIA H100", "580"))
    assert "the target 'cuda" in refusal(capsys, "model.onnx")


def test_json_is_alone_on_standard_output_and_no_bar_shows_off_a_terminal():
    given = support.real_bug()
    done = support.cli("model.onnx", "--inputs", "inputs.npz", "--target", given["target"], "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["version"], found["verdict"], found["nodes_after"]) == (0, 1, "bug", 2)
    assert all("acme_nightjar" in name for name in found["nodes"])
    assert done.stderr == found["summary"] + "\n"


def test_an_uncaught_exception_is_exit_4(monkeypatch, capsys):
    monkeypatch.setattr("reducer.model.load.load", lambda path: 1 / 0)
    support.write(SOFTSIGN)
    assert cli.main(["model.onnx", "--target", "cpu"]) == 4
    assert "a bug in ortreduce" in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    code = "import sys, reducer.cli as c\ntry: c.main(['--help'])\nfinally: print({'numpy', 'onnx', 'tqdm'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.endswith("set()\n")


def test_the_zip_stands_alone_under_fixed_names_and_the_script_tells_a_fix():
    given = support.real_bug()
    reducer.reduce(**given, out="zorblax.onnx")
    with zipfile.ZipFile("zorblax.zip") as archive:
        assert sorted(archive.namelist()) == ["repro.md", "repro.npz", "repro.onnx", "repro.py"]
        assert all(
            archive.read(name) == Path(name.replace("repro", "zorblax")).read_bytes() for name in archive.namelist()
        )
        archive.extractall("elsewhere")
    assert b"zorblax" not in b"".join(path.read_bytes() for path in Path("elsewhere").iterdir())
    fix = ["--target-set", "config.optimization.disable_specified_optimizers=MatmulTransposeFusion"]
    assert support.run_script("elsewhere/repro.py", *fix) == (0, "NOT REPRODUCED")
    assert support.run_script("zorblax.py", "--target-python", "nowhere")[0] == 2
    assert support.run_script("zorblax.py", "--target-set", "python=elsewhere")[0] == 2
    Path("elsewhere/repro.onnx").write_bytes(b"no model")
    assert support.run_script("elsewhere/repro.py")[0] == 2


@pytest.mark.processes
def test_the_same_seed_gives_the_same_bytes_and_a_repro_cannot_be_reduced_further():
    given = support.real_bug("rms_norm_without_keepdims")
    reducer.reduce(**given)
    first = {name: Path(name).read_bytes() for name in support.SHARED_FILES}
    support.cli("model.onnx", "--inputs", "inputs.npz", "--target", given["target"])
    assert first == {name: Path(name).read_bytes() for name in support.SHARED_FILES}

    assert reducer.reduce("repro.onnx", inputs="repro.npz", target=given["target"], out="again.onnx").exit_code == 0
    assert support.operators("again.onnx") == support.operators()
    assert [array.shape for array in support.arrays("again")] == [array.shape for array in support.arrays()]
    reducer.reduce(**given, seed=1)
    assert Path("repro.npz").read_bytes() != first["repro.npz"]


def test_python_takes_a_model_and_arrays_in_a_script_without_a_main_guard():
    target = support.real_bug()["target"]
    Path("script.py").write_text(
        "import numpy, onnx, reducer\n"
        f"result = reducer.reduce(onnx.load('model.onnx'), inputs=dict(numpy.load('inputs.npz')), target={target!r})\n"
        "print(result.exit_code, len(result.shareable))\n"
    )
    assert support.run_script("script.py") == (0, "0 5")


def test_odd_paths_and_names():
    folder = Path("dossier d'été 50%")
    folder.mkdir()
    model = parse("g (float[4,6] x) => (float[4,6] y) { y = Softsign (x) }")
    model.graph.node[0].name = "couche\x1b[2J\n層"
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("entrée:0", TensorProto.FLOAT, [4, 6]))
    model.graph.node[0].input[0] = "entrée:0"
    onnx.save(model, folder / "Modèle.ONNX", "protobuf")
    np.save(folder / "a b.npy", noise(4, 6))
    words = [folder / "Modèle.ONNX", "--inputs", f"entrée:0={folder / 'a b.npy'}", "--out", folder / "r.onnx"]
    done = support.cli(*words, "--target", support.standin(), env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0, done.stderr
    assert "\x1b" not in done.stdout


def test_a_file_is_shareable_because_it_is_listed_and_not_by_its_name():
    result = reducer.reduce(**support.real_bug(), out="private-private-.onnx")
    assert (result.exit_code, len(result.shareable)) == (0, 5)
    assert [path.name for path in result.private] == ["private-private-private-.html"]


def test_verbose_accounts_for_every_session():
    given = support.real_bug()
    done = support.cli("model.onnx", "--inputs", "inputs.npz", "--target", given["target"], "--verbose", "--json")
    stages = re.findall(r"^(\w+), at [\d.]+ s$", done.stderr, re.MULTILINE)
    assert stages == [
        "load",
        "compare",
        "cut",
        "synthesize",
        "shrink",
        "rebuild",
        "explain",
        "verify",
        "audit",
        "publish",
    ]
    assert re.search(r"^  shrink +nodes 2, values \d+ +fails, kept +[\d.]+ s$", done.stderr, re.MULTILINE)
    counts = re.findall(r"^  (\w+) +(\d+) +(\d+) +(\d+) +[\d.]+$", done.stderr, re.MULTILINE)
    for name, candidates, _, _ in counts:
        assert len(re.findall(rf"^  {name} +nodes", done.stderr, re.MULTILINE)) == int(candidates)
    outside = 4  # the user's file, its stretches in two ways of cutting, and the one of them that is wrong
    assert sum(int(sessions) for *_, sessions in counts) + outside == json.loads(done.stdout)["target_sessions"]


def test_each_flag_is_in_one_group_of_the_help():
    from reducer import cli

    assert sorted(flag for flags in cli.GROUPS.values() for flag in flags) == sorted([*cli.FLAGS, "--out", "--json"])
