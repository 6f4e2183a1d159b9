import shlex
import sys
import threading
from pathlib import Path

import pytest

import reducer
from reducer.runtime.runner import Runner
from reducer.standalone.engines.command import split_as_windows
from tests import support
from tests.support import SOFTSIGN, assert_clean_repro, hidden, parse


def program(body):
    Path("check it.py").write_text(f"import sys, time\nmodel = open(sys.argv[1], 'rb').read()\n{body}")
    return f"{shlex.quote(sys.executable)} -S 'check it.py' {{model}} {{inputs}} ';' '$(touch shell)'"


def test_the_status_must_stay_the_same_one():
    part = parse("part (float[4,6] x) => (float[4,6] y) { a = Erf (x) y = Softsign (a) }")
    check = program("sys.exit(7 if b'Softsign' in model else 9 if b'Erf' in model else 0)")
    assert_clean_repro(reducer.reduce(**hidden(part), check=check), ["Softsign"])
    assert not Path("shell").exists()
    assert support.run_script("repro.py", "--check", program("sys.exit(9)")) == (0, "NOT REPRODUCED")
    assert support.run_script("repro.py", "--check", program("sys.exit(125)"))[0] == 2


def test_match_narrows_it_by_output():
    check = program(
        "print('boom' if b'Softsign' in model else 'other')\nsys.exit(b'Tanh' in model or b'Softsign' in model)"
    )
    assert_clean_repro(reducer.reduce(**hidden(SOFTSIGN), check=check, match="bo+m"), ["Softsign"])


def test_another_error_with_the_same_status_is_not_the_failure():
    """The program refuses every candidate that has lost the Tanh, as an engine may refuse what we have cut."""
    check = program(
        "if b'Softsign' in model and b'Tanh' not in model: sys.exit('error: the blob has no dimensions')\n"
        "if b'Softsign' in model: sys.exit('error: this layer is unknown')"
    )
    model = parse("g (float[4] x) => (float[4] y) { a = Sin (x) b = Tanh (a) c = Softsign (b) y = Cos (c) }")
    result = reducer.reduce(**support.write(model), check=check)
    assert support.operators() == ["Tanh", "Softsign"] and "this layer is unknown" in result.summary


def test_the_reference_is_never_asked_by_two_threads(monkeypatch):
    """Declaring a candidate's outputs needs the reference's worker, so that must not be running the candidate."""
    threads, run = set(), Runner.run

    def noting_the_thread(*given, **more):
        threads.add(threading.current_thread())
        return run(*given, **more)

    monkeypatch.setattr(Runner, "run", noting_the_thread)
    assert reducer.reduce(**hidden(SOFTSIGN), check=program("sys.exit(b'Softsign' in model)")).exit_code == 0
    assert threads == {threading.current_thread()}


def test_a_timeout_is_a_failure():
    check = program("time.sleep(600 * (b'Softsign' in model))")
    given = support.write(parse("g (float[1] x) => (float[1] y) { y = Softsign (x) }"))
    assert_clean_repro(reducer.reduce(**given, check=check, timeout=support.patience()), ["Softsign"])


def test_a_good_model_is_exit_1():
    assert reducer.reduce(**hidden(), check=program("pass")).exit_code == 1


@pytest.mark.parametrize(
    ("body", "cause"),
    [("sys.exit(1)", "even on a trivial model"), ("sys.exit(125)", "exits 125"), (None, "cannot start")],
)
def test_a_command_that_tells_nothing_is_refused(body, cause):
    with pytest.raises(reducer.UsageError, match=cause):
        reducer.reduce(**hidden(), check=program(body) if body else "nowhere {model}")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (r"C:\Users\O'Brien\run.exe {model}", [r"C:\Users\O'Brien\run.exe", "{model}"]),
        (
            r'"C:\Program Files\run.exe"  --in="a b" \\host\share',
            [r"C:\Program Files\run.exe", "--in=a b", r"\\host\share"],
        ),
        (r"""run 'check it.py' "say \"hi\"" "" """, ["run", "check it.py", 'say "hi"', ""]),
    ],
)
def test_a_windows_command_line(command, words):
    assert split_as_windows(command) == words


def test_a_windows_command_line_with_an_open_quote():
    with pytest.raises(ValueError, match="closing"):
        split_as_windows('run "a b')
