"""--check with {outputs}: the user's program only runs the model."""

import shlex
import sys
from pathlib import Path

import pytest

import reducer
from tests import support
from tests.support import SOFTSIGN, assert_clean_repro, hidden

PROGRAM = """
import sys, numpy as np, onnxruntime
model, inputs, folder = sys.argv[1:]
session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
for position, y in enumerate(session.run(None, dict(np.load(inputs)))):
    path = f"{folder}/{position}"
    """


def program(writing, python=sys.executable):
    Path("program.py").write_text(PROGRAM + writing)
    return f"{shlex.quote(python)} program.py {{model}} {{inputs}} {{outputs}}"


def test_a_bug_is_reduced_and_the_command_stays_private():
    check = program("y.tofile(path + '.bin')", support.interpreter_of(support.standin()))
    assert_clean_repro(reducer.reduce(**hidden(SOFTSIGN, blocks=2), check=check), ["Softsign"])
    assert not support.holds_text("program.py", *support.SHARED_FILES)
    assert support.run_script("repro.py", "--check", check) == (1, "REPRODUCED")
    assert support.run_script("repro.py", "--check", program("y.tofile(path + '.bin')")) == (0, "NOT REPRODUCED")


def test_a_right_program_passes_compare():
    assert reducer.compare(**hidden(blocks=2), check=program("np.save(path, y)")).exit_code == 0


@pytest.mark.parametrize(
    ("writing", "cause"),
    [
        ("pass", "neither 0.bin nor 0.npy"),
        ("y.ravel()[1:].tofile(path + '.bin')", "bytes to 0.bin"),
        ("open(path + '.npy', 'w').close()", "cannot be read"),
    ],
)
def test_a_missing_or_short_file_is_no_failure(writing, cause):
    with pytest.raises(reducer.UsageError, match=cause):
        reducer.reduce(**hidden(blocks=2), check=program(writing))
    assert not support.files("repro*")
