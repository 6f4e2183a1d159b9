"""The repro for PyTorch's tracker, and a model that we export ourselves."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import reducer
from reducer.privacy.audit import literals
from tests import support
from tests.export.models import Does, X, export, faults, network, nn, reduce, torch
from tests.support import noise

F = nn.functional


def body():
    return Path("repro.py").read_text().partition("def forward")[2].partition("torch.manual_seed")[0]


@pytest.mark.parametrize(
    ("step", "line"),
    [
        (lambda x: F.softplus(x.sin() * 1.37, threshold=0.4173).cos(), "softplus(x0, threshold=0.5)"),
        (lambda x: (x.exp().roll(19, 3) + 0.31).log(), "x0.roll(shifts="),
        (lambda x: (x - 0.77) // 0.3, "x0 // 0.5"),
    ],
)
def test_the_repro_holds_only_the_function_with_plain_arguments(step, line):
    export(module := network(Does(step)))
    found, result = faults(module)
    assert found == {"1.inner": "operator"} and result.exit_code == 0
    assert line in body() and len(body().strip().splitlines()) == 3
    assert [path.name for path in result.shareable] == ["repro.md", "repro.py"]
    assert "### 🐛 Describe the bug" in Path("repro.md").read_text("utf-8")
    assert result.findings["disclosure"]["real_values"] == 0


def test_each_function_that_is_wrong_gets_its_own_repro():
    export(module := network(nn.Softplus(threshold=0.5), nn.AvgPool2d(3, 1, 1, divisor_override=2)))
    found, result = faults(module)
    assert found == {"1.inner": "operator", "2.inner": "operator"}
    assert {path.name for path in result.shareable} == {"repro.md", "repro.py", "repro-2.md", "repro-2.py"}


def test_steps_that_fail_only_together_stay_together():
    def step(x):
        y = x.sin().clone()
        y.data.mul_(2)
        return y.cos()

    export(module := network(Does(step)))
    assert faults(module)[1].exit_code == 0 and ".data" in body() and "mul_" in body()


def test_a_number_that_the_failure_needs_is_shared_only_if_allowed(monkeypatch):
    monkeypatch.setattr("reducer.export.narrow.PLAIN_FLOATS", (100.0,))  # with this threshold the export is right
    export(module := network(nn.Softplus(threshold=0.4173)))
    result = reduce(module)
    assert (result.exit_code, result.shareable) == (1, ()) and "needs your own threshold=0.4173" in result.summary
    result = reduce(module, allow_real_values=True)
    assert "0.4173" in body() and "1 real value" in Path("repro.md").read_text("utf-8")


def test_a_forbidden_word_keeps_the_repro_back():
    export(module := network(nn.Softplus(threshold=0.5)))
    result = reduce(module, forbid=["SOFTPLUS"])
    assert not result.shareable and "forbidden word" in result.summary


def test_the_audit_finds_a_literal_that_the_receipt_lacks():
    assert not list(literals.find("f(x0, 0.5, 'mean')", ["0.5", "mean"]))
    assert len(list(literals.find("f(x0, 0.4173, 'osprey')", ["0.5", "mean"]))) == 2


def twin(name, seed, number, count):
    """A model that differs from its twin in every name, weight, input and constant, and in a size made from data."""
    torch.manual_seed(seed)

    def forward(self, x):
        kept = x.flatten()[x.flatten().argsort() < count].reshape(1, 1, -1)
        return F.softplus(getattr(self, name)(kept).abs() * number + 1, number * 3, number).sum() + x

    core = type(name.title(), (nn.Module,), {"forward": forward})()
    setattr(core, name, nn.Conv1d(1, 1, 1))
    module = nn.Sequential().eval()
    module.add_module(f"{name}_core", core)
    return module, torch.randn(4, 8) * number


def test_twins_give_the_same_files():
    shared = []
    for name, *numbers in (("osprey", 1, 0.4173, 13), ("kestrel", 2, 0.6629, 21)):
        module, x = twin(name, *numbers)
        export(module, (x,), input_names=[f"{name}_signal"])
        result = reduce(module, x.numpy(), out=f"{name}.onnx")
        assert result.exit_code == 0, result.summary
        shared.append([path.read_bytes() for path in result.shareable])
    assert shared[0] == shared[1]


class TestOwnExport:
    def test_the_innermost_module_that_raises(self):
        module = network(nn.Sequential(nn.Sigmoid(), Does(lambda x: (x + 0.3177).cummax(2).values.sin())))
        result = reducer.reduce(module, inputs=X.numpy(), exporter="trace", target="cpu")
        assert (result.exit_code, result.findings["conversion"]["modules"]) == (0, ["1.inner.1"])
        assert "x0.cummax(" in body() and "3177" not in Path("repro.md").read_text("utf-8")

    def test_a_branch_on_data_is_called_a_known_limit(self):
        module = nn.Sequential(nn.Tanh(), Does(lambda x: x.sin() if x.sum() > 0 else x.cos()))
        result = reducer.reduce(module, inputs=X.numpy(), target="cpu")
        assert result.findings["conversion"]["modules"] == ["1"] and "needs no report" in result.summary

    def test_an_error_that_needs_the_users_code_has_no_repro(self):
        def step(x):
            if torch.jit.is_tracing():
                raise RuntimeError("not while tracing")
            return x + 1

        result = reducer.reduce(network(Does(step)), inputs=X.numpy(), exporter="trace", target="cpu")
        assert (result.exit_code, result.verdict, result.findings["conversion"]["modules"]) == (
            1,
            "conversion",
            ["1.inner"],
        )
        assert "not while tracing" in result.summary

    def test_an_export_that_is_right_is_written_with_the_open_sizes_asked_for(self):
        result = reducer.reduce(
            network(), shapes="x=?x4x6x6", exporter="trace", opset=14, target="cpu", fix="fixed.onnx"
        )
        assert result.verdict == "agree" and "opset_version=14" in result.summary
        assert reducer.compare("fixed.onnx", original=network(), inputs=noise(5, 4, 6, 6), target="cpu").exit_code == 0

    def test_a_value_that_our_own_export_has_frozen_is_found_on_other_values(self):
        module = network(Does(lambda x: x * torch.from_numpy((x.detach().numpy() > 0.4).astype(np.float32))))
        result = reducer.reduce(module, inputs=X.numpy(), exporter="trace", target="cpu")
        assert result.findings["conversion"]["modules"] == ["1.inner"] and "wrong on other values" in result.summary

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({}, "needs an example"),
            ({"inputs": X.numpy(), "exporter": "jit"}, "dynamo or trace"),
            ({"original": "a.onnx"}, "leave out --original"),
        ],
    )
    def test_bad_usage(self, options, message):
        with pytest.raises(reducer.UsageError, match=message):
            reducer.reduce(network(), target="cpu", **options)

    @pytest.mark.processes
    def test_what_the_exporter_prints_stays_out_and_the_script_runs_alone(self):
        source = "import torch\nclass Osprey(torch.nn.Module):\n    def forward(self, x):\n        return x.lgamma()\ndef build():\n    return torch.nn.Sequential(Osprey())\n"
        Path("kestrel.py").write_text(source)
        np.savez("inputs.npz", signal=noise(3, 5))
        done = support.cli(
            "kestrel.py:build", "--inputs", "inputs.npz", "--exporter", "trace", "--target", "cpu", "--json"
        )
        assert (
            json.loads(done.stdout)["conversion"]["modules"] == ["0"]
            and str(Path.cwd()) not in done.stdout + done.stderr
        )
        assert not any(support.holds_text(word, "repro.py", "repro.md") for word in ("sprey", "kestrel", sys.prefix))
        buffered = {**os.environ, "PYTHONUNBUFFERED": ""}
        ran = subprocess.run([sys.executable, "repro.py"], capture_output=True, text=True, env=buffered)
        assert ran.stdout.splitlines()[-1] == "REPRODUCED"
