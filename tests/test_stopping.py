"""However a run ends, no work, no worker and no secret is left behind."""

import contextlib
import os
import re
import shutil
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


def hanging_program():
    """A program that a shell starts, in another session and with no environment. It notes its id."""
    Path("app.py").write_text(
        "import os, sys, time\n"
        "if sys.argv[1:] and b'Softsign' not in open(sys.argv[1], 'rb').read(): sys.exit(125 * len(sys.argv[2:]))\n"
        "print(os.getpid(), file=open('hung', 'a'), flush=True)\n"
        "time.sleep(600)\n"
    )
    wrapper = "setsid --wait env -i" if shutil.which("setsid") else ""
    Path("start.sh").write_text(f'#!/bin/sh\n{wrapper} "{sys.executable}" app.py "$@"\nexit $?\n')
    Path("start.sh").chmod(0o755)
    return "./start.sh"


def hung_copies():
    """Return those that still run, once at least one has started."""
    wait_until(lambda: Path("hung").exists() and Path("hung").read_text())
    return [psutil.Process(pid) for pid in map(int, Path("hung").read_text().split()) if psutil.pid_exists(pid)]


@pytest.mark.parametrize("placeholders", ["{model}", "{model} {outputs}"])
def test_a_hung_program_ends_with_its_timeout(placeholders):
    given = support.write(SOFTSIGN)
    reducer.reduce(**given, check=f"{hanging_program()} {placeholders}", timeout=1, time_limit=0)
    assert gone(hung_copies())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize(
    "words", [["model.onnx", "--check", "./start.sh {model} {outputs}"], ["capture", "--", "./start.sh"]]
)
def test_the_users_program_does_not_outlive_a_command_that_is_ended(words, number):
    support.write(SOFTSIGN)
    hanging_program()
    with subprocess.Popen(support.command(*words), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        copies = hung_copies()
        process.send_signal(number)
    wait_until(lambda: gone(copies))
    assert copies


@support.needs_browser
def test_a_browser_leaves_no_process_no_profile_and_no_crash_dump(tmp_path, monkeypatch, start):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home"))
    support.write(SOFTSIGN)
    process, pages = start("--target", "web,ort=1.22.0"), []

    def has_page():
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(process.pid).children(recursive=True)
            pages[:] = [child for child in children if "--type=renderer" in " ".join(child.cmdline())]
        return pages

    wait_until(has_page)
    process.send_signal(signal.SIGSTOP)  # or it might end before the dump is seen
    time.sleep(2)  # a page that has only just started writes none
    browser = psutil.Process(process.pid).children(recursive=True)
    for page in has_page():
        page.send_signal(signal.SIGSEGV)
    wait_until(lambda: list(tmp_path.rglob("*.dmp")))
    process.send_signal(signal.SIGCONT)
    process.terminate()
    process.communicate()
    assert gone(browser) and not list(tmp_path.rglob("*.dmp")) and not list((tmp_path / "temp").iterdir())


def test_a_call_returns_in_a_child_that_was_forked_after_an_earlier_call():
    support.write(SOFTSIGN)
    Path("gate.py").write_text(
        "import multiprocessing, reducer\n"
        "def gate(): return reducer.compare('model.onnx', target='cpu').exit_code\n"
        "gate()\n"
        "with multiprocessing.get_context('fork').Pool(1) as pool: print(pool.apply_async(gate).get(120))\n"
    )
    assert support.run_script("gate.py") == (0, "0")


def test_a_time_limit_still_delivers_and_warns_of_a_large_repro():
    result = reducer.reduce(**hidden(SOFTSIGN), target=standin(effect="error", message="no kernel"), time_limit=0)
    assert result.exit_code == 0
    assert len(support.operators()) > 100
    assert "shows part of the original's architecture" in result.summary.splitlines()[2]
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
