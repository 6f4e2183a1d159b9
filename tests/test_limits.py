"""Faults of the environment and of input, and bounds on what a run may cost."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import reducer
from reducer import control
from reducer.errors import OutOfTime
from reducer.folders import claimed
from reducer.oracle.recording import Recorder
from reducer.oracle.validity import Growth
from reducer.runtime import pool
from reducer.runtime.pool import Pool
from reducer.runtime.runners import runner_for
from reducer.runtime.sides import Side
from tests import support
from tests.support import SOFTSIGN, noise, parse, posix_only, standin

pytestmark = pytest.mark.processes


@posix_only
def test_closed_streams_change_neither_the_status_nor_the_json():
    support.write(SOFTSIGN)
    line = " ".join(support.command("model.onnx", "--target", "cpu", "--json"))
    assert subprocess.run(f"{line} >&- <&-", shell=True, capture_output=True).returncode == 1
    assert json.loads(subprocess.run(f"{line} 2>&-", shell=True, capture_output=True).stdout)["verdict"] == "agree"


@posix_only
def test_a_disk_that_is_full_from_the_start():
    import resource

    support.write(SOFTSIGN)
    done = support.cli("model.onnx", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)))
    assert done.returncode == 2 and "disk is full" in done.stderr and len(done.stderr.splitlines()) == 1


def test_memory_that_runs_out_is_not_blamed_on_the_generated_inputs():
    reference = standin(effect="error", message="bad_alloc")
    with pytest.raises(reducer.UsageError, match="ran out of memory"):
        reducer.reduce(SOFTSIGN, reference=reference, target="cpu")


def test_a_model_that_no_side_loads():
    model = parse("g (float[3] x) => (float[3] y) { [same] a = Neg (x) [same] y = Exp (a) }")
    with pytest.raises(reducer.UsageError, match=r"no side loads .*same"):
        reducer.reduce(model, target="cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file name that is no text")
def test_a_path_that_the_runtime_cannot_open():
    path = Path(os.fsdecode(b"caf\xe9.onnx"))
    path.write_bytes(SOFTSIGN.SerializeToString())
    with pytest.raises(reducer.UsageError, match="cannot open the path"):
        reducer.reduce(path, target="cpu")


@pytest.mark.parametrize("name", ["model.onnxtxt", "model.txtpb", "model.json"])
def test_a_model_as_text_is_named(name):
    onnx.save(SOFTSIGN, name)
    with pytest.raises(reducer.UsageError, match="is a model as text"):
        reducer.reduce(name)


def test_a_pointer_in_place_of_external_data():
    onnx.save(onnx.load(support.hidden(blocks=1)["model"]), "model.onnx", save_as_external_data=True, location="w.bin")
    Path("w.bin").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(reducer.UsageError, match=r"'w\.bin' is a Git LFS pointer"):
        reducer.reduce("model.onnx")


@pytest.mark.parametrize("spec", ["k=v=~/x.npy", "k=v=x.npz", "k=v=both.npz", "k=v=x.json"])
def test_ways_to_name_an_input(spec, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(Path.cwd()))
    model = onnx.ModelProto.FromString(SOFTSIGN.SerializeToString())
    model.graph.input[0].name = model.graph.node[0].input[0] = "k=v"
    x = noise(4, 6)
    np.save("x.npy", x), np.savez("x.npz", x), np.savez("both.npz", other=x[0], **{"k=v": x})
    Path("x.json").write_text(json.dumps(x.tolist()))
    assert reducer.compare(model, inputs=spec, target="cpu").exit_code == 0


def test_no_hint_that_would_be_refused():
    model = parse("g (int64[3] ids, int64[3] mask) => (int64[3] y) { y = Mul (ids, mask) }")
    with pytest.raises(reducer.UsageError, match="give each of ids, mask as NAME=FILE") as refusal:
        reducer.reduce(model, inputs="The cat sat")
    assert "=The cat" not in str(refusal.value)


def test_a_second_run_with_the_same_out_is_refused():
    with claimed(Path("repro.onnx")), pytest.raises(reducer.UsageError, match="still writing"):
        reducer.reduce(SOFTSIGN, target="cpu")
    assert reducer.reduce(SOFTSIGN, target="cpu").exit_code == 1
    assert not support.files("*lock")


@pytest.mark.parametrize("first", ["since", "moved"])
def test_a_huge_range_is_refused_before_it_is_computed(first):
    text = f"g (int64 since, int64 until) => (int64[?] y) {{ moved = Abs (since) y = Range ({first}, until, one) }}"
    case, _ = support.as_case(parse(text, one=np.array(1)), {"since": np.array(10**12), "until": np.array(10**12 + 6)})
    since, _ = case.feeds[0]
    with Pool() as pool:
        growth = Growth(case, Recorder([runner_for(Side("cpu"), "reference", pool)], pool.folder, 60).fetch)
        candidates = [case.edited(case.model, [{**case.feeds[0], since: np.array(n)}]) for n in (10**12 - 9, 1)]
        assert list(map(growth.is_affordable, candidates)) == [True, False]


def test_after_the_stop_at_most_two_long_sessions_end(monkeypatch):
    now, clock = [0.0], pool.Meter()
    monkeypatch.setattr(pool.time, "monotonic", lambda: now[0])
    clock.enforce(lambda: max(now[0] - 45, 0))
    with pytest.raises(OutOfTime):
        while True:
            with clock.session(is_target=True, builds=0):
                now[0] += 8
    assert 45 < now[0] <= 45 + 2 * 8


def test_a_mismatch_that_was_not_judged_in_time_blames_no_node():
    slow = standin(when="__import__('time').sleep(0.6) is None")
    result = reducer.reduce(**support.hidden(SOFTSIGN), target=slow, time_limit=0)
    assert (result.exit_code, result.findings["nodes"]) == (3, []), result.summary
    assert "random" not in result.summary


def test_a_random_model_that_was_not_judged_in_time_is_called_random():
    model = parse("g (float[99] x) => (float[99] y) { r = RandomNormalLike (x) a = Add (x, r) y = Softsign (a) }")
    slow = standin(when="__import__('time').sleep(0.6) is None")
    result = reducer.reduce(**support.hidden(model), target=slow, time_limit=0)
    assert result.verdict == "unexplained" and "draws random numbers" in " ".join(result.summary.split())


def test_off_a_terminal_a_long_run_prints_lines(monkeypatch, capsys):
    monkeypatch.setattr(control, "LINE_SECONDS", 0.01)
    watcher, clock, printed = control.Control(None), pool.Meter(), ""
    with clock.session(is_target=True, builds=0):
        watcher.show("cut", 1200)
    with watcher.watching(clock):
        while not printed.endswith("\n"):
            time.sleep(0.01)
            printed += capsys.readouterr().err
    assert "cut, 1,200 nodes left, 1 sessions, the last of 0.00 s" in printed
