"""What differs on Windows: processes, command lines, text encodings and open files.

They run everywhere. scripts/test-windows runs them with the Windows wheels, under Wine.
"""

import os
import sys
import time
from pathlib import Path

import pytest

import reducer
from reducer.standalone.processes import command_line
from tests import support
from tests.support import assert_clean_repro, parse

pytestmark = pytest.mark.processes

SMALL = "g (float[2] x) => (float[2] y) { e = Exp (x) y = Softsign (e) }"
READ_FROM_NULL = "import faulthandler; faulthandler._read_null()"
CRASH = "access violation" if os.name == "nt" else "signal 11"


def program(on_softsign, folder="."):
    """A --check command that does this if the model has a Softsign."""
    path = Path(folder, "check.py").resolve()
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        f"import subprocess, sys, time\nif b'Softsign' in open(sys.argv[1], 'rb').read():\n    {on_softsign}"
    )
    return command_line([sys.executable, "-S", str(path)]) + " {model}"


def test_the_demo():
    given = support.real_bug()
    done = support.cli("model.onnx", "--inputs", "inputs.npz", "--target", given["target"])
    assert (done.returncode, support.operators()) == (0, ["Transpose", "MatMul"]), done.stderr
    assert support.run_script("repro.py") == (1, "REPRODUCED")


def test_a_crash_in_the_runtime():
    result = reducer.reduce(**support.real_bug("cast_between_transpose_and_matmul"))
    assert_clean_repro(result, ["Transpose", "Cast", "MatMul"])
    assert ("access violation" if os.name == "nt" else "SIGSEGV") in result.findings["failure"]["message"]


def test_a_program_in_a_folder_with_an_apostrophe():
    check = program("sys.exit(3)", folder="O'Brien")
    assert_clean_repro(reducer.reduce(**support.write(parse(SMALL)), check=check), ["Softsign"])
    assert support.run_script("repro.py", "--check", check) == (1, "REPRODUCED")


def test_a_mistyped_program_is_bad_usage():
    support.write(parse(SMALL))
    done = support.cli("model.onnx", "--check", "nowhere.exe {model}")
    assert done.returncode == 2 and "cannot start 'nowhere.exe'" in done.stderr


def test_a_crash_in_a_program_is_named():
    result = reducer.reduce(**support.write(parse(SMALL)), check=program(READ_FROM_NULL))
    assert_clean_repro(result, ["Softsign"])
    assert CRASH in result.findings["failure"]["message"]


def test_match_reads_utf_16():
    check = program("sys.stdout.buffer.write('boom'.encode('utf-16')); sys.exit(1)")
    assert_clean_repro(reducer.reduce(**support.write(parse(SMALL)), check=check, match="bo+m"), ["Softsign"])


def test_a_timeout_ends_all_that_the_program_started():
    beat = Path("beat").resolve()
    Path("heart.py").write_text(
        f"import time\nfor _ in range(3000): open({str(beat)!r}, 'a').write('.'); time.sleep(0.02)"
    )
    check = program(f"subprocess.call([sys.executable, '-S', {str(Path('heart.py').resolve())!r}])")
    given = support.write(parse("g (float[1] x) => (float[1] y) { y = Softsign (x) }"))
    assert_clean_repro(reducer.reduce(**given, check=check, timeout=support.patience()), ["Softsign"])
    beats = beat.stat().st_size
    time.sleep(0.5)
    assert beat.stat().st_size == beats


@pytest.mark.parametrize("inline_bytes", [1 << 30, 1000], ids=["one file", "external data"])
def test_anonymize_and_replace_its_files(inline_bytes, monkeypatch):
    monkeypatch.setattr("reducer.model.save.MAX_INLINE_BYTES", inline_bytes)
    monkeypatch.setattr("reducer.mapping.SMALL_FILE_BYTES", 0)  # Windows moves no file that is still mapped
    given = support.hidden(width=64)
    for _ in range(2):
        result = reducer.anonymize(**given, out="public.onnx")
        assert result.exit_code == 0, result.summary
    assert support.files("*public*") == sorted(path.name for path in (*result.shareable, *result.private))
