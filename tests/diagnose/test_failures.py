"""Each kind of failure reduces, and the repro shows the user's failure and no other."""

import getpass
import socket
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import reducer
from corpus import bugs
from reducer.runtime.runner import Fault
from reducer.runtime.runners import WorkerRunner
from tests import support
from tests.support import SOFTSIGN, assert_clean_repro, hidden, noise, parse, run_script, standin


@pytest.mark.processes
def test_a_hang():
    given = support.write(parse("g (float[2] x) => (float[2] y) { e = Exp (x) y = Softsign (e) }"))
    result = reducer.reduce(**given, target=standin(effect="hang"), timeout=support.patience())
    assert_clean_repro(result, ["Softsign"])
    assert result.findings["failure"]["kind"] == "hang"
    assert "faulthandler.dump_traceback_later" in support.issue_script()
    assert support.pasted_script().returncode == 0


def test_an_error_is_not_traded_for_a_mismatch_on_the_way():
    error, mismatch = bugs.load("reciprocal_times_identity"), bugs.load("transposed_times_vector")
    both_live = bugs.is_live(error.name) and bugs.is_live(mismatch.name)
    target = "cpu" if both_live else f"cpu,ort={error.last_release}"
    result = reducer.reduce(**hidden(mismatch.model, error.model), target=target)
    assert (support.operators("repro.onnx"), support.operators("repro-2.onnx")) == (error.repro, mismatch.repro)
    assert result.findings["failure"]["kind"] == "error" and result.findings["workaround"]["cures_model"]
    assert "2. 100% of the remaining error. A bug: the target gives wrong values" in result.summary


def test_error_texts_are_cleaned():
    message = f"kernel failed at {{node}} on {{value}} in {Path.cwd()}/x.bin; hostname={socket.gethostname()} user {getpass.getuser()} zorblax"
    result = reducer.reduce(**hidden(SOFTSIGN), target=standin(effect="error", message=message), forbid=["Zorblax"])
    assert_clean_repro(result, ["Softsign"])
    assert "acme_nightjar" in result.findings["failure"]["message"]
    assert "kernel failed at n0 on x0 in <private>\n" in Path("repro.md").read_text()
    assert "zorblax" not in Path("repro.md").read_text() + Path("repro.py").read_text()


@pytest.mark.processes
def test_stale_memory_in_a_workers_results_is_not_published():
    """The faulty kernel returns whatever its process computed first, which in a worker is private."""
    given = support.write(SOFTSIGN, {"x": noise(4, 6)})
    assert_clean_repro(reducer.reduce(**given, target=standin(effect="uninitialized")), ["Softsign"])
    private = noise(4, 6) / (1 + np.abs(noise(4, 6)))
    assert not any(f"{value:.5g}" in Path("repro.md").read_text() for value in private.flat)


@pytest.mark.processes
def test_private_settings_stay_out_and_the_script_takes_them_as_arguments():
    target = standin(when="os.environ.get('ACME_KEY') == 'hunter-two'")
    result = reducer.reduce(**hidden(SOFTSIGN), target=f"{target},env.ACME_KEY=hunter-two,env.OMP_NUM_THREADS=1")
    assert_clean_repro(result, ["Softsign"])
    shared = Path("repro.md").read_text() + Path("repro.py").read_text()
    assert "ACME" not in shared and "hunter" not in shared and "standin" not in shared
    assert "OMP_NUM_THREADS" not in shared and "--target-set KEY=VALUE" in shared
    script = ["repro.py", "--target-python", support.interpreter_of(target)]
    assert run_script(*script) == (0, "NOT REPRODUCED")
    assert run_script(*script, "--target-set", "env.ACME_KEY=hunter-two") == (1, "REPRODUCED")


def test_a_forbidden_word_stops_all_publishing():
    result = reducer.reduce(**support.real_bug(), forbid=["transpose"])
    assert result.exit_code == 3
    assert "the forbidden word 'transpose' in repro.onnx" in result.summary
    assert support.files("repro*") == []


def test_plain_names_raise_no_false_alarm():
    text = "Conv (float[2,3] input, float[2,3] name) => (float[2,3] output) <float one = {1}> { [Node] graph = Identity (input) [Div] initializer = Div (one, name) [previous] output = Mul (graph, initializer) }"
    target = bugs.target_with_bug(bugs.load("reciprocal_times_identity"))
    assert_clean_repro(reducer.reduce(**support.write(parse(text)), target=target), ["Identity", "Div", "Mul"])


class TestComingAndGoing:
    @pytest.mark.parametrize(
        ("effect", "when", "feeds"),
        [
            ("wrong", "session.runs == 1", 1),
            ("wrong", "session.runs == 2", 2),
            ("stale", "True", 2),
            ("crash", "x[0].shape != session.__dict__.setdefault('shape', x[0].shape)", 2),
        ],
        ids=["first run", "second run", "new values", "new shape"],
    )
    def test_in_one_session(self, effect, when, feeds):
        result = reducer.reduce(**hidden(blocks=3), target=standin(op="Tanh", effect=effect, when=when))
        assert_clean_repro(result, ["Tanh"])
        assert len(np.load("repro.npz").files) == feeds
        assert ("passes on a session's second run" in Path("repro.md").read_text()) == (feeds == 1)

    def test_only_in_a_new_process(self):
        given = support.write(parse("g (float[2] x) => (float[2] y) { e = Exp (x) y = Softsign (e) }"))
        assert_clean_repro(reducer.reduce(**given, target=standin(when="sessions_made == 1")), ["Softsign"])

    @pytest.mark.processes
    def test_flaky_with_its_rate(self):
        target = standin(when="sessions_made % 4 == 0")
        result = reducer.reduce(**hidden(SOFTSIGN), target=target, repeat=6)
        assert_clean_repro(result, ["Softsign"])
        assert result.findings["rate"] == {"failed": 5, "sessions": 20}
        assert "5 of 20 sessions" in Path("repro.md").read_text()
        support.assert_script_tells_them_apart(target)

    def test_flaky_and_absent_from_a_whole_process(self):
        """A race can stay away for as long as other work takes the processors."""
        spare_next, rule = Path("spare_next").resolve(), Path("rule.py").resolve()
        lines = [
            "import os",
            f"if os.path.exists({str(spare_next)!r}):",
            f"    os.remove({str(spare_next)!r})",
            "    os.environ['SPARED'] = '1'",
            "fails = 'SPARED' not in os.environ",
        ]
        rule.write_text("\n".join(lines))
        target = standin(when=f"__import__('runpy').run_path({str(rule)!r})['fails']")
        assert_clean_repro(reducer.reduce(**support.write(SOFTSIGN), target=target, repeat=2), ["Softsign"])
        spare_next.touch()
        assert run_script("repro.py", "--target-python", support.interpreter_of(target)) == (1, "REPRODUCED")
        assert not spare_next.exists()
        assert run_script("repro.py") == (0, "NOT REPRODUCED")

    def test_the_failing_one_of_several_samples(self):
        support.write(SOFTSIGN)
        samples = [{"x": noise(4, 6)}, {"x": noise(4, 6) + 100}, {"x": noise(4, 6, seed=2)}]
        assert_clean_repro(
            reducer.reduce("model.onnx", inputs=samples, target=standin(when="x[0].min() > 50")), ["Softsign"]
        )
        assert np.load("repro.npz").files == ["x0"]


@pytest.mark.parametrize(
    ("when", "said"),
    [
        ("session.nodes[0].input[0] == 'x'", "not on the same graph under neutral names"),
        ("session.nodes[0].input[0] != 'x0'", "not once it is built anew"),
        ("'--child' not in os.sys.argv", "not when repro.py runs it"),
    ],
)
@pytest.mark.processes
def test_a_failure_that_is_lost_says_where(when, said):
    result = reducer.reduce(**support.write(SOFTSIGN), target=standin(when=when))
    assert result.exit_code == 3 and said in result.summary


class TestNoReference:
    def test_where_both_sides_fail(self):
        model = parse("g (float[N,6] x) => (float[?,?] y) { e = Exp (x) a = Abs (e) y = Reshape (a, to) }", to=[5, 5])
        result = reducer.reduce(**support.write(model, {"x": noise(4, 6)}), target="cpu")
        assert_clean_repro(result, ["Reshape"])
        assert "reference cannot run the model either" in result.summary
        assert run_script("repro.py") == (1, "REPRODUCED")

    @pytest.mark.processes
    def test_a_crash_with_none_asked_for(self):
        result = reducer.reduce(**support.real_bug("cast_between_transpose_and_matmul"), reference="none")
        assert_clean_repro(result, ["Transpose", "Cast", "MatMul"])

    def test_where_the_cpu_has_no_kernel(self):
        model = parse("g (bfloat16[4,6] x) => (bfloat16[4,6] y) { a = Identity (x) b = Add (a, a) y = Neg (b) }")
        result = reducer.reduce(**support.write(model), target="cpu")
        assert (result.exit_code, result.verdict) == (1, "model") and "has no Add for bfloat16" in result.summary


class TestShortages:
    @support.posix_only
    def test_a_killed_worker_is_no_crash(self):
        with pytest.raises(reducer.UsageError, match="out of memory"):
            reducer.reduce(**hidden(SOFTSIGN), target=standin(effect="killed"))

    def test_a_full_gpu_is_no_error(self):
        with pytest.raises(reducer.UsageError, match="out of memory"):
            reducer.reduce(**hidden(SOFTSIGN), target=standin(effect="error", message="CUDA failure 2: out of memory"))
        assert support.files() == []


def test_a_browser_that_dies_once_during_our_further_feeds_is_no_failure(monkeypatch):
    resume, crash = WorkerRunner.resume, Fault("crash", "run", "the page has crashed")

    def dying_when_resumed(runner, before, feeds, timeout):
        is_going_on = runner.role == "target" and before.runs
        return replace(before, fault=crash) if is_going_on else resume(runner, before, feeds, timeout)

    monkeypatch.setattr(WorkerRunner, "resume", dying_when_resumed)
    monkeypatch.setattr(WorkerRunner, "is_in_doubt", lambda _, outcome: outcome.fault is crash)
    result = reducer.reduce(**support.write(support.SOFTSIGN, {"x": support.noise(4, 6)}), target="cpu")
    assert result.verdict == "agree", result.summary
