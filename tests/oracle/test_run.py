"""A trial passed, failed or is unknown."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from reducer.errors import OutOfTime
from reducer.oracle.comparator import Comparator
from reducer.oracle.failure import Status
from reducer.oracle.recording import Recorder
from reducer.runtime.runner import Fault, Outcome
from reducer.runtime.sides import Side
from reducer.standalone.compare import Tolerance
from tests import support

RIGHT, WRONG = [np.ones(3)], [np.zeros(3)]
OUT_OF_MEMORY = Fault("error", "run", "CUDA failure 2: out of memory")


@dataclass
class Scripted:
    """A runner that gives these outcomes in turn."""

    outcomes: list
    role: str
    pool = SimpleNamespace(beside=ThreadPoolExecutor(1))
    side, profile, fresh_process, cost = Side("cpu"), None, False, 0

    def on(self, side):
        return self

    def run(self, case, timeout):
        return self.outcomes.pop(0)


def run_with(*actual, expected=None, repeat=1):
    reference, target = Scripted([expected or Outcome([RIGHT, RIGHT])], "reference"), Scripted(list(actual), "target")
    return Comparator(reference, target, Recorder([], Path(), None), Tolerance(1e-3), None, repeat=repeat)


@pytest.fixture
def case():
    return support.as_case(support.SOFTSIGN, {"x": support.noise(4, 6)})[0]


@pytest.mark.parametrize(
    ("actual", "status"),
    [
        (Outcome([RIGHT, RIGHT]), Status.PASSED),
        (Outcome([RIGHT, WRONG]), Status.FAILED),
        (Outcome([RIGHT], Fault("crash", "run", "SIGSEGV")), Status.FAILED),
        (Outcome([RIGHT], OUT_OF_MEMORY), Status.UNKNOWN),
        (Outcome([WRONG], OUT_OF_MEMORY), Status.FAILED),
    ],
)
def test_status(case, actual, status):
    assert run_with(actual).trial(case).status is status


def test_the_reference_is_idle_again_when_the_time_is_up_on_the_target(case, monkeypatch):
    """Otherwise its next run would get the answer to this one."""
    monkeypatch.setattr("reducer.oracle.comparator.SMALL_NODES", 0)
    run, started, ended = run_with(), threading.Event(), threading.Event()

    def slow(case, timeout):
        started.set()
        time.sleep(0.2)
        ended.set()
        return Outcome([RIGHT])

    def late(case, timeout):
        started.wait()
        raise OutOfTime

    run.reference.run, run.target.run = slow, late
    with pytest.raises(OutOfTime):
        run.trial(case)
    assert ended.is_set()


def test_a_case_that_the_reference_refuses_is_unknown(case):
    assert run_with(expected=Outcome(fault=Fault("error", "load", "invalid"))).trial(case).status is Status.UNKNOWN


def test_one_unknown_session_among_passing_ones_is_no_pass(case):
    sessions = [Outcome([RIGHT, RIGHT]), Outcome([], OUT_OF_MEMORY), Outcome([RIGHT, RIGHT])]
    assert run_with(*sessions, repeat=3).trial(case).status is Status.UNKNOWN


def test_only_a_run_that_passed_is_a_cure(case):
    assert not run_with(Outcome([], OUT_OF_MEMORY)).passes(case)
    assert run_with(Outcome([RIGHT, RIGHT])).passes(case)


def test_a_case_is_not_run_twice_and_what_is_known_costs_no_budget(case):
    run = run_with(Outcome([RIGHT, RIGHT]))
    assert not run.within(0).passes(case)
    assert run.passes(case) and run.within(0).passes(case) and run.trial(replace(case)).passed
