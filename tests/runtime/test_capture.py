import dataclasses
import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import InferenceSession

import reducer
from reducer.options import Options
from reducer.oracle import prepare
from reducer.runtime import defaults, sides
from reducer.runtime.pool import Pool
from reducer.runtime.runners import runner_for
from tests import support
from tests.support import SOFTSIGN, noise


def test_saves_a_model_from_memory_its_settings_and_its_first_feeds(capsys):
    options, real_run = onnxruntime.SessionOptions(), InferenceSession.run
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.disable_prepacking", "1")
    with reducer.capture(max_runs=2) as commands:
        session = InferenceSession(
            SOFTSIGN.SerializeToString(), options, ["CPUExecutionProvider"], disabled_optimizers=["A"]
        )
        for seed in range(3):
            session.run(None, {"x": noise(4, 6, seed=seed)})
    assert InferenceSession.run is real_run
    assert "ran 3 times. The first 2 were kept and 1 dropped; max_runs=3 keeps" in capsys.readouterr().err
    _, model, _, side, _, *feeds = shlex.split(commands[0])
    assert onnx.load(model) == SOFTSIGN
    assert side.startswith("cpu,opt=basic,") and side.endswith("config.session.disable_prepacking=1,disable=A")
    np.testing.assert_array_equal([np.load(feed)["x"] for feed in feeds], [noise(4, 6), noise(4, 6, seed=1)])
    with pytest.raises(reducer.UsageError, match="not empty"), reducer.capture():
        pass


BOUND = """
import os, sys, numpy as np
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime as ort
device = sys.argv[1]
options = ort.SessionOptions()
options.add_session_config_entry("session.intra_op.allow_spinning", "0")
session = ort.InferenceSession("model.onnx", options, [device.upper() + "ExecutionProvider"])
value = ort.OrtValue.ortvalue_from_numpy(np.zeros((4, 6), np.float32), device, 0)
binding = session.io_binding()
binding.bind_output("y")
binding.bind_ortvalue_input("x", value)
for step in range(4):
    if step == 2:
        binding.bind_input("x", device, 0, np.float32, [4, 6], value.data_ptr())
    value.update_inplace(np.full((4, 6), step, np.float32))
    session.run_with_iobinding(binding)
print("the program's own output", sys.argv[2], getattr(sys, "customized", False), flush=True)
os._exit(7)
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=support.needs_gpu)])
def test_an_unchanged_program_that_refills_bound_buffers_and_dies(device, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    support.write(SOFTSIGN)
    Path("app.py").write_text(BOUND)
    done = support.cli("capture", "--max-runs", 3, "--", sys.executable, "app.py", device, "--json")
    assert done.returncode == 0, done.stderr
    for words in ("own output --json True", "exit status 7", "1 dropped; --max-runs 4"):
        assert words in done.stdout
    _, *words = shlex.split(Path("private-capture/session0/command.txt").read_text())
    assert words[2].startswith(device) and words[2].endswith("config.session.intra_op.allow_spinning=0,io=binding")
    assert [np.load(feed)["x"].mean() for feed in words[4:]] == [0, 1, 2]
    assert support.cli(*words).returncode == 1


def test_custom_operators_and_threads_reach_the_command():
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    support.write(support.parse("g (float[N,N] x) => (float[N,N] y) { y = MatMul (x, x) }"))
    Path("app.py").write_text(f"""
import threading, numpy as np, onnxruntime as ort
from pathlib import Path
options = ort.SessionOptions()
options.register_custom_ops_library({library!r})
session = ort.InferenceSession("model.onnx", options, ["CPUExecutionProvider"])
def work():
    while "threads=2" not in Path("private-capture/session0/command.txt").read_text():
        session.run(None, {{"x": np.ones((300, 300), np.float32)}})
threading.Thread(target=work).start()
work()
""")
    found = json.loads(support.cli("capture", "--json", "--max-runs", 1, "--", sys.executable, "app.py").stdout)
    assert f"ops={Path(library).resolve()},threads=2" in found["sessions"][0]["command"]


@pytest.mark.parametrize(
    ("program", "status", "words"),
    [([], 2, "name the program"), (["nowhere"], 2, "cannot start"), ([sys.executable, "-c", "1"], 1, "no session")],
)
def test_nothing_to_capture(program, status, words):
    done = support.cli("capture", "--", *program)
    assert done.returncode == status and words in done.stdout + done.stderr
    assert "Traceback" not in done.stderr and "sitecustomize" not in done.stderr


@support.posix_only
def test_a_folder_that_was_there_becomes_private():
    Path("seen").mkdir(0o755)
    with reducer.capture("seen"):
        pass
    assert Path("seen").stat().st_mode & 0o77 == 0


SCALED = support.parse(
    "g (float[2] x, float[2] gain) => (float[2] y) { y = Mul (x, gain) }", gain=np.ones(2, np.float32)
)
X, CPU = {"x": np.float32([1, 2])}, ["CPUExecutionProvider"]


def replayed(command):
    """What the command's model gives for each of its samples."""
    _, model, _, _, _, *feeds = shlex.split(command)
    with Pool() as pool:
        options = Options(Path(model), Path(), inputs=feeds, target="cpu")
        loaded = prepare.load_user_model(options, defaults.plan(options), pool)
        return [run[0].tolist() for run in runner_for(sides.parse("cpu"), "target", pool).run(loaded.case, None).runs]


def test_a_default_that_one_run_overrides_and_a_feed_that_is_refused(capsys):
    @dataclasses.dataclass
    class WithoutHash(InferenceSession):
        def __post_init__(self):
            super().__init__(SCALED.SerializeToString(), providers=CPU)

    with reducer.capture() as commands:
        session = WithoutHash()
        session.run(None, X)
        session.run(None, {**X, "gain": np.float32([3, 3])})
        with pytest.raises(Exception, match="invalid dimensions"):
            session.run(None, {"x": np.float32([1, 2, 3])})
        session.run(None, X)
    assert replayed(commands[0]) == [[1, 2], [3, 6], [1, 2]]
    assert "refused" in capsys.readouterr().err


@pytest.mark.parametrize("given_as", ["path", "bytes", pytest.param("link", marks=support.posix_only)])
def test_a_model_whose_files_are_gone_afterwards(given_as, tmp_path):
    model = support.parse("g (float[2] x) => (float[2] y) { y = Add (x, bias) }", bias=np.float32([5, 5]))
    home, options = tmp_path / "unpacked", onnxruntime.SessionOptions()
    home.mkdir()
    onnx.save(model, source := home / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    if given_as == "link":
        source.rename(home / "blob")
        source.symlink_to("blob")
    with reducer.capture() as commands:
        if given_as == "bytes":
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(home))
        InferenceSession(source.read_bytes() if given_as == "bytes" else source, options, CPU).run(None, X)
        shutil.rmtree(home)
    assert replayed(commands[0]) == [[6, 7]]


def test_weights_that_are_added_in_memory():
    model = support.parse("g (float[2] x) => (float[2] y) { y = Add (x, bias) }", bias=np.zeros(2, np.float32))
    with reducer.capture() as commands:
        options, bias = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([7, 7]))
        options.add_initializer("bias", bias)
        InferenceSession(model.SerializeToString(), options, CPU).run(None, X)
    assert replayed(commands[0]) == [[8, 9]]


def test_the_program_goes_on_where_recording_fails(monkeypatch, capsys):
    def fill_disk(*given):
        raise OSError("No space left on device")

    joining = support.parse("g (seq(float[N]) parts) => (float[M] y) { y = ConcatFromSequence <axis = 0> (parts) }")
    with reducer.capture():
        (joined,) = InferenceSession(joining.SerializeToString(), providers=CPU).run(
            None, {"parts": [X["x"], noise(3)]}
        )
        monkeypatch.setattr("reducer.standalone.capture.record.save", fill_disk)
        (result,) = InferenceSession(SCALED.SerializeToString(), providers=CPU).run(None, X)
    said = capsys.readouterr().err
    assert (joined.size, result.tolist()) == (5, [1, 2])
    assert "'parts' is no plain tensor" in said and "not recorded: No space left" in said


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_the_command_names_the_provider_that_ran(capsys):
    with reducer.capture() as commands:
        InferenceSession(SCALED.SerializeToString(), providers=[("QNNExecutionProvider", {}), *CPU]).run(None, X)
    assert shlex.split(commands[0])[3].startswith("cpu,") and "asked for QNN" in capsys.readouterr().err
