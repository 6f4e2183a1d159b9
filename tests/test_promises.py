"""What a release has promised: its public names, and that its files still open."""

import inspect
import json
import re
import zipfile
from pathlib import Path

import pytest

import reducer
from corpus import bugs
from reducer import cli
from reducer.explain.first_release import History
from reducer.report import script
from reducer.result import Verdict
from tests import support

# The first release. Later ones may add to these, and never take from them.
SIGNATURES = {
    "reduce": "model out inputs shapes observed reference target check match atol rtol repeat timeout time_limit seed forbid allow_real_values allow_custom_ops",
    "anonymize": "model out inputs shapes reference target seed forbid allow_custom_ops",
    "capture": "folder max_runs",
    "Result": "exit_code verdict summary shareable private findings",
}
FLAGS = {
    "": "out inputs shape observed reference target check match atol rtol repeat timeout time-limit seed forbid allow-real-values allow-custom-ops json version",
    "anonymize": "out inputs shape reference target seed forbid allow-custom-ops json version",
    "bisect": "inputs reference target timeout json version",
}
VERDICTS = {
    0: "bug beyond_tolerance fails_on_both command_fails anonymized bisected",
    1: "agree tf32 fp16_rounding fp16_overflow flip amplified jitter stale_cache your_program",
    2: "bad_usage",
    3: "not_shareable",
    4: "internal_error",
    130: "interrupted",
}
COMMON_KEYS = "version exit_code verdict summary files"
JSON_KEYS = f"{COMMON_KEYS} explanation cure reference target failure nodes_before nodes_after nodes same_pattern workaround next_command twins third_opinion rate fails_on_cuda disclosure notes target_sessions"
INNER_KEYS = {
    "files": "shareable private",
    "failure": "kind mismatch stage run message share",
    "workaround": "change python cures_model",
    "disclosure": "operators attributes sizes constants statistics real_values custom_operators nodes",
}
BISECT_KEYS = "first_bad last_good latest latest_fails tried skipped"


def test_python_names_stay():
    assert {"Result", "UsageError", "__version__", "anonymize", "capture", "reduce"} <= set(reducer.__all__)
    assert all(hasattr(reducer, name) for name in reducer.__all__)
    for name, arguments in SIGNATURES.items():
        assert set(arguments.split()) <= inspect.signature(getattr(reducer, name)).parameters.keys()
    for name in ("capture", "Result"):  # these take their arguments by position too
        assert " ".join(inspect.signature(getattr(reducer, name)).parameters).startswith(SIGNATURES[name])


@pytest.mark.parametrize("command", FLAGS)
def test_flags_stay(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([*command.split(), "--help"])
    assert set(FLAGS[command].split()) <= set(re.findall(r"^  --([\w-]+)", capsys.readouterr().out, re.MULTILINE))


def test_verdicts_and_their_exit_codes_stay():
    released = {(key, code) for code, keys in VERDICTS.items() for key in keys.split()}
    assert released <= {(verdict.key, verdict.exit_code) for verdict in Verdict}


def test_json_keys_stay():
    given = support.real_bug()
    found = reducer.reduce(**given).as_json()
    assert set(JSON_KEYS.split()) <= found.keys() and {"change", "passes"} <= found["twins"][0].keys()
    for key, inner in INNER_KEYS.items():
        assert set(inner.split()) <= found[key].keys()
    anonymized = reducer.anonymize(**given, out="public.onnx").as_json()
    assert {*COMMON_KEYS.split(), "failure_survived", "disclosure"} <= anonymized.keys()
    assert {"format", "names"} <= json.loads(Path("private-public.json").read_text()).keys()
    assert set(BISECT_KEYS.split()) <= vars(History()).keys()


def test_a_repro_in_format_1_opens_and_is_known_as_ours():
    zipfile.ZipFile(Path(__file__).with_name("format1.zip")).extractall()
    assert script.read_settings(Path("repro.py"))["target"]["provider"] == "cpu"
    target = bugs.target_with_bug(bugs.load("transposed_times_vector"))
    result = reducer.reduce("repro.onnx", inputs="repro.npz", target=target, out="again.onnx")
    assert support.operators("again.onnx") == ["Transpose", "MatMul"]
    assert set(JSON_KEYS.split()) <= result.as_json().keys()
    assert reducer.reduce(**support.real_bug()).exit_code == 0  # it replaces them
