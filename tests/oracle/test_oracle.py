"""A trial passed, failed or is unknown."""

import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from reducer.cure import workarounds
from reducer.errors import OutOfTime
from reducer.oracle.recording import Recorder
from reducer.oracle.run import Oracle
from reducer.oracle.trial import Status
from reducer.rounding.judge import RoundingJudge
from reducer.runtime.outcome import Fault, Outcome
from reducer.runtime.sides import Side
from reducer.standalone.compare import Tolerance
from tests import support

RIGHT, WRONG = [np.ones(3)], [np.zeros(3)]
OUT_OF_MEMORY = Fault("error", "run", "CUDA failure 2: out of memory")


@dataclass
class Scripted:
    """A runner that gives these outcomes in turn."""

    outcomes: list
    side = Side("cpu")

    def on(self, side):
        return self

    def run(self, case, timeout):
        return self.outcomes.pop(0)


def oracle_with(*actual, expected=None, repeat=1):
    reference = Scripted([expected or Outcome([RIGHT, RIGHT])] * 2)
    return Oracle(reference, Scripted(list(actual)), Tolerance(1e-3), None, repeat=repeat)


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
    assert oracle_with(actual).observe(case).status is status


def test_the_reference_is_idle_again_when_the_time_is_up_on_the_target(case, monkeypatch):
    """Otherwise its next run would get the answer to this one."""
    monkeypatch.setattr("reducer.oracle.run.SMALL_NODES", 0)
    oracle, started, ended = oracle_with(), threading.Event(), threading.Event()

    def slow(case, timeout):
        started.set()
        time.sleep(0.2)
        ended.set()
        return Outcome([RIGHT])

    def late(case, timeout):
        started.wait()
        raise OutOfTime

    oracle.reference.run, oracle.target.run = slow, late
    with pytest.raises(OutOfTime):
        oracle.observe(case)
    assert ended.is_set()


def test_a_case_that_the_reference_refuses_is_unknown(case):
    assert oracle_with(expected=Outcome(fault=Fault("error", "load", "invalid"))).observe(case).status is Status.UNKNOWN


def test_one_unknown_session_among_passing_ones_is_no_pass(case):
    sessions = [Outcome([RIGHT, RIGHT]), Outcome([], OUT_OF_MEMORY), Outcome([RIGHT, RIGHT])]
    assert oracle_with(*sessions, repeat=3).observe(case).status is Status.UNKNOWN


def test_wrong_outputs_and_then_no_memory_are_no_cure(case):
    def cures(*actual):
        judge = RoundingJudge(oracle_with(*actual), Recorder([], Path(), None), lowered="")
        return workarounds.tried_on_model(workarounds.Workaround(), case, Outcome([RIGHT, RIGHT]), judge).cures_model

    assert cures(Outcome([WRONG, WRONG]), Outcome([], OUT_OF_MEMORY)) is False
    assert cures(Outcome([], OUT_OF_MEMORY)) is None
    assert cures(Outcome([RIGHT, RIGHT])) is True
