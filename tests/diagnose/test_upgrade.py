"""compare, --state, folders of samples, and a reference that is the wrong side."""

import json
import shlex
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

import reducer
from corpus import bugs
from reducer.report import snippet
from tests import support
from tests.support import SOFTSIGN, assert_clean_repro, noise, parse, standin

DRIFT = "g (float[8] x, float[8] h) => (float[8] h_out) { s = Softsign (x) d = Mul (s, rate) h_out = Add (h, d) }"


def folder_of(samples, name="samples"):
    Path(name).mkdir()
    for number, sample in enumerate(samples):
        np.savez(f"{name}/step{number}.npz", **sample)
    return name


def steps(count=40):
    return [{"x": 1 + np.abs(noise(8, seed=step)), "h": np.ones(8, np.float32)} for step in range(count)]


def test_compare_names_the_one_bad_sample_and_its_command_reduces_it():
    support.write(SOFTSIGN)
    folder = folder_of({"x": noise(4, 6) * (number == 10)} for number in range(12))
    Path(folder, "._step3.npz").write_bytes(b"left by a file manager")
    done = support.cli("compare", "model.onnx", "--inputs", folder, "--target", standin(), "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["verdict"], support.files()) == (1, "beyond_bar", [])
    assert [Path(sample["name"]).stem for sample in found["samples"]] == [f"step{n}" for n in range(12)]
    assert [sample["outputs"] for sample in found["samples"] if not sample["ok"]] == [{"y": pytest.approx(1)}]
    assert found["next_command"].endswith("step10.npz") and "the relative error is 100%" in found["summary"]
    assert support.cli(*shlex.split(found["next_command"])[1:]).returncode == 0


def test_compare_goes_on_after_a_crash():
    target = standin(effect="crash", when="x[0].sum() == 0")
    result = reducer.compare(SOFTSIGN, inputs=[noise(4, 6), np.zeros((4, 6)), noise(4, 6)], target=target)
    assert [sample["ok"] for sample in result.findings["samples"]] == [True, False, True]
    assert result.findings["samples"][1]["error"]


def test_compare_holds_one_sample_at_a_time():
    support.write(parse("g (float[N] x) => (float[N] y) { y = Neg (x) }"))
    folder = folder_of({"x": np.full(1 << 18, number, np.float32)} for number in range(40))
    reducer.compare("model.onnx", target="cpu")  # the imports
    tracemalloc.start()
    result = reducer.compare("model.onnx", inputs=folder, target="cpu")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (result.exit_code, len(result.findings["samples"])) == (0, 40)
    assert peak < 16 << 20


@pytest.mark.parametrize("empty", [[], "nothing", "none.json"])
def test_no_samples_is_an_error(empty):
    Path("nothing").mkdir()
    Path("none.json").write_text("[]")
    with pytest.raises(reducer.UsageError, match=r"empty|no samples"):
        reducer.compare(SOFTSIGN, inputs=empty, target="cpu")


def test_a_drift_shows_only_with_the_state():
    given = {
        **support.write(parse(DRIFT, rate=np.float32(0.01))),
        "inputs": folder_of(steps()),
        "target": standin(gain=1.02),
    }
    alone = reducer.compare(**given)
    assert alone.exit_code == 0 and "--state h_out=h" in alone.summary
    assert "--state h_out=h" in reducer.reduce(**{**given, "target": standin(gain=1.0005)}).summary
    assert reducer.compare(**given, state="h_out=h").exit_code == 1
    assert_clean_repro(reducer.reduce(**given, state="h_out=h"), ["Softsign"])


ACCUMULATOR = parse(
    "g (float[8] x, float[8] h) => (float[8] h_out) { t = Tanh (x) d = Mul (t, rate) h_out = Add (h, d) }",
    rate=np.float32(0.01),
)


@pytest.mark.processes
def test_a_repro_keeps_the_state_that_it_needs():
    target = standin(op="Add", gain=1.0006)
    result = reducer.reduce(**{**support.write(ACCUMULATOR), "inputs": steps()}, target=target, state=["h_out=h"])
    assert_clean_repro(result, ["Add"])
    assert "is that session's own last `y0`" in Path("repro.md").read_text()
    assert support.run_script("repro.py", "--target-python", support.interpreter_of(target)) == (1, "REPRODUCED")
    support.assert_script_tells_them_apart(target)


def test_a_report_without_a_script_lists_only_the_inputs_that_are_fed(monkeypatch):
    monkeypatch.setattr(snippet, "MOST_VALUES", 0)
    target = standin(op="Add", gain=1.0002)
    reducer.reduce(**{**support.write(ACCUMULATOR), "inputs": steps()}, target=target, state=["h_out=h"])
    issue = Path("repro.md").read_text()
    assert "The first 8 of its inputs" in issue
    assert "x0 in run 1:" in issue and "x1 in run 2:" in issue and "x0 in run 2:" not in issue


def test_a_cache_that_grows_is_no_failure():
    model = parse("g (float[1,4] x, float[P,4] past) => (float[?,4] present) { present = Concat <axis = 0> (past, x) }")
    samples = [{"x": noise(1, 4), "past": np.zeros((0, 4))}, {"x": noise(1, 4, seed=1)}, {"x": noise(1, 4, seed=2)}]
    assert reducer.reduce(model, inputs=samples, target="cpu", state="present=past").verdict == "agree"
    assert reducer.compare(model, inputs=samples, target="cpu", state="present=past").exit_code == 0


@pytest.mark.parametrize(
    ("state", "complaint"),
    [
        ("h=h_out", "wrong way round"),
        ("h_out", "OUTPUT=INPUT"),
        ("hout=h", "did you mean 'h_out'"),
        ("h_out=h", "at least two"),
    ],
)
def test_a_bad_state(state, complaint):
    with pytest.raises(reducer.UsageError, match=complaint):
        reducer.reduce(parse(DRIFT, rate=np.float32(0.01)), target="cpu", state=state)


def test_the_upgrade_is_the_fix(monkeypatch):
    given = support.write(bugs.load("pad_folded_into_average").model)
    try:
        result = reducer.reduce(**given, reference="cpu,ort=1.20.1", target="cpu", fix="fixed.onnx")
    except reducer.UsageError as error:
        if "has no wheels" not in str(error):
            raise
        pytest.skip("1.20.1 was not built for this Python")
    assert "It is the reference that is wrong" in result.summary and "into an issue" not in result.summary
    assert "ONNX Runtime 1.20.1 gives wrong values" in Path("repro.md").read_text()
    assert not Path("fixed.onnx").exists()
    known = ["1.20.1", support.installed_release()]
    monkeypatch.setattr("reducer.runtime.releases.available", lambda distribution: known)
    history = reducer.bisect("repro.onnx").findings
    assert (history["first_bad"], history["first_fixed"], history["latest_fails"]) == (*known, False)


@pytest.mark.parametrize("classes", ["classlabels_int64s = {}", "classlabels_strings = {}"])
def test_compare_reads_the_keys_of_a_map(classes):
    key = "int64" if "int64" in classes else "string"
    for path, labels in (("full.onnx", [0, 1, 2]), ("model.onnx", [1, 2, 3])):
        listed = classes.format(json.dumps(labels if key == "int64" else list(map(str, labels))))
        text = f"g (float[2,3] x) => (seq(map({key}, float)) y) {{ y = ai.onnx.ml.ZipMap <{listed}> (x) }}"
        onnx.save(parse(text, domains={"ai.onnx.ml": 1}), path)
    codes = [
        reducer.compare(path, original="full.onnx", target="cpu").exit_code for path in ("model.onnx", "full.onnx")
    ]
    assert codes == [1, 0]


def test_compare_passes_only_what_it_has_compared():
    model = parse("g (float[3] x) => (float[3] y, float[3] z) { y = Log (x) z = Neg (x) }")
    assert reducer.compare(model, inputs=np.array([-1, 2, 3]), target="cpu").exit_code == 0
    with pytest.raises(reducer.UsageError, match="'y' is all NaN"):
        reducer.compare(model, inputs=-np.ones(3), target="cpu")
    with pytest.raises(reducer.UsageError, match="never ran"):
        reducer.compare(model, target="cpu,build_only=1")
    assert "all NaN" in reducer.reduce(model, inputs=-np.ones(3), target="cpu").summary


class TestFoldersOfSingleArrays:
    MODEL = parse("g (float[1] gain, float[1] x) => (float[1] y) { s = Softsign (x) y = Mul (s, gain) }")

    def wrong_samples(self, **files):
        for name, value in files.items():
            path = Path("samples", *name.split("_"))
            path.parent.mkdir(parents=True, exist_ok=True)
            if value is None:
                path.write_text("no sample")
            elif value:
                onnx.save_tensor(onnx.numpy_helper.from_array(np.ones(1, np.float32)), path.with_suffix(".pb"))
            else:
                np.save(path, np.zeros(1))
        self.result = reducer.compare(self.MODEL, inputs="samples", target=standin())
        return [not sample["ok"] for sample in self.result.findings["samples"]]

    def test_each_folder_is_a_sample_and_other_files_are_named(self):
        assert self.wrong_samples(a_gain=0, a_x=1, b_gain=1, b_x=1, b_photo=None) == [False, True]
        assert "photo" in self.result.findings["notes"][0]

    def test_a_file_beside_the_folders_is_for_all(self):
        assert self.wrong_samples(gain=1, a_x=0, b_x=1) == [False, True]

    @pytest.mark.parametrize("missing", [["b_gain"], ["b_x"], ["c_gain"], ["a_gain", "b_x"]])
    def test_no_file_moves_to_another_sample(self, missing):
        files = {f"{folder}_{name}": 0 for folder in "abc" for name in ("gain", "x")}
        with pytest.raises(reducer.UsageError, match="lack"):
            self.wrong_samples(**{name: value for name, value in files.items() if name not in missing})
