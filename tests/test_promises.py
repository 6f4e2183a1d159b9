"""What a release has promised: its public names, and that its files still open."""

import inspect
import zipfile
from pathlib import Path

import reducer
from corpus import bugs
from reducer import cli
from reducer.report import script
from tests import support

ARGUMENTS = {
    "reduce": "model out inputs shapes observed reference target check match atol rtol repeat timeout time_limit seed forbid allow_real_values allow_custom_ops",
    "anonymize": "model out inputs shapes reference target seed forbid allow_real_values allow_custom_ops",
    "capture": "folder max_runs",
    "Result": "exit_code verdict summary shareable private findings",
}
FLAGS = "inputs shape observed reference target check match atol rtol repeat timeout time-limit seed forbid allow-real-values allow-custom-ops"
JSON_KEYS = "version exit_code verdict summary files explanation cure reference target failure nodes_before nodes_after nodes same_pattern workaround next_command twins third_opinion rate fails_on_cuda disclosure notes target_sessions"


def test_public_names_stay():
    for name, arguments in ARGUMENTS.items():
        assert set(arguments.split()) <= inspect.signature(getattr(reducer, name)).parameters.keys()
    assert {f"--{flag}" for flag in FLAGS.split()} <= cli.FLAGS.keys()


def test_a_repro_in_format_1_opens_and_is_known_as_ours():
    zipfile.ZipFile(Path(__file__).with_name("format1.zip")).extractall()
    assert script.read_settings(Path("repro.py"))["target"]["provider"] == "cpu"
    target = bugs.target_with_bug(bugs.load("transposed_times_vector"))
    result = reducer.reduce("repro.onnx", inputs="repro.npz", target=target, out="again.onnx")
    assert support.operators("again.onnx") == ["Transpose", "MatMul"]
    assert set(JSON_KEYS.split()) <= result.as_json().keys()
    assert reducer.reduce(**support.real_bug()).exit_code == 0  # it replaces them
