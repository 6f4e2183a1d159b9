"""However a run ends, no work, no worker and no secret is left behind."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import reducer
from tests import support
from tests.support import SOFTSIGN, hidden, standin

pytestmark = [support.posix_only, pytest.mark.processes]
SLOW = "not __import__('time').sleep({})"


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(alive, processes))


@pytest.fixture
def start(tmp_path):
    (tmp_path / "temp").mkdir()
    started = []

    def start(*words):
        environment = {**os.environ, "TMPDIR": str(tmp_path / "temp")}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(
            subprocess.Popen(support.command("model.onnx", *words), env=environment, start_new_session=True, **streams)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()


def slow_search(start):
    """A search that has begun, and whose next steps take long enough to be interrupted."""
    hidden(SOFTSIGN)
    process = start("--inputs", "inputs.npz", "--target", standin(when=SLOW.format(0.8)))
    wait_until(Path("private-repro.onnx").exists)
    return process, psutil.Process(process.pid).children(recursive=True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_still_delivers(start, tmp_path, number):
    process, workers = slow_search(start)
    (work,) = (tmp_path / "temp").glob("ortreduce-*")
    assert work.stat().st_mode & 0o077 == Path("private-repro.onnx").stat().st_mode & 0o077 == 0
    os.killpg(process.pid, number) if number == signal.SIGINT else process.send_signal(number)
    out, _ = process.communicate()
    assert process.returncode == 130
    assert "stopped early" in out
    assert support.files() == ["private-repro.html", *support.SHARED_FILES]
    assert gone(workers) and not work.exists()


def test_a_second_interrupt_stops_at_once_and_keeps_the_checkpoint(start, tmp_path):
    process, workers = slow_search(start)
    process.send_signal(signal.SIGINT)
    wait_until(lambda: "Wrapping up" in process.stderr.readline())
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.returncode == 130
    assert support.files("*") == ["inputs.npz", "model.onnx", "private-repro.npz", "private-repro.onnx"]
    assert gone(workers) and not list((tmp_path / "temp").glob("ortreduce-*"))


def test_after_a_kill_no_worker_is_left_and_the_user_goes_on(start):
    process, workers = slow_search(start)
    process.kill()
    wait_until(lambda: gone(workers))
    result = reducer.reduce("private-repro.onnx", inputs="private-repro.npz", target=standin(), out="next.onnx")
    assert support.operators("next.onnx") == ["Softsign"]
    assert "acme_nightjar" in result.findings["nodes"][0]


def test_a_hanging_worker_or_command_dies_with_us(start):
    support.write(SOFTSIGN)
    program = f"{sys.executable} -c \"open('hanging', 'w'); import time; time.sleep(600)\" {{model}}"
    for words in (["--target", standin(effect="hang", when="open('hanging', 'w')")], ["--check", program]):
        process = start(*words)
        wait_until(Path("hanging").exists)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        wait_until(lambda children=children: gone(children))
        Path("hanging").unlink()


def test_a_time_limit_still_delivers_and_warns_of_a_large_repro():
    result = reducer.reduce(**hidden(SOFTSIGN), target=standin(effect="error", message="no kernel"), time_limit=0)
    assert result.exit_code == 0
    assert len(support.operators()) > 100
    assert "shows part of the original's architecture" in result.summary.splitlines()[0]
    support.assert_no_value_of_the_original(result, "repro")


def test_a_full_disk_is_reported_as_that(monkeypatch):
    import resource

    # Under the limit, Python would leave cut-off .pyc files, which break every later import of them.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    support.write(SOFTSIGN)
    done = support.cli(
        "model.onnx", "--target", standin(), preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
    )
    assert done.returncode == 2
    assert "the disk is full" in done.stderr
    checkpoint = {"private-repro.onnx", "private-repro.npz"}  # it fits, and a slow run gets to write one
    assert set(support.files("*")) - checkpoint == {"model.onnx"}


def test_a_terminal_gets_a_bar():
    import pty

    hidden(SOFTSIGN, blocks=1)
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "cols", "100", "rows", "30"], stdin=theirs, check=True)
    process = subprocess.Popen(
        support.command("model.onnx", "--target", standin(when=SLOW.format(0.3))),
        stdout=subprocess.DEVNULL,
        stderr=theirs,
    )
    shown = b""
    while not re.search(rb"\d+ nodes left, \d+ sessions, the last of", shown):
        shown += os.read(ours, 4096)
    process.terminate()
    process.wait()


@support.posix_only
def test_no_process_of_a_run_may_write_a_core_file():
    import resource

    before = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (before[1], before[1]))
    try:
        when = "__import__('resource').getrlimit(__import__('resource').RLIMIT_CORE)[0] > 1"
        result = reducer.compare(
            **support.write(support.SOFTSIGN, {"x": support.noise(4, 6)}), target=standin(when=when)
        )
        assert result.exit_code == 0 and resource.getrlimit(resource.RLIMIT_CORE) == (before[1], before[1])
    finally:
        resource.setrlimit(resource.RLIMIT_CORE, before)
