"""Workers that are forked from a template, and candidates that run side by side."""

import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

import reducer
from corpus import bugs, network
from reducer.model.case import Case
from reducer.runtime import forking, lanes, room, sides
from reducer.runtime.pool import Pool
from reducer.runtime.runner import trivial_case
from reducer.runtime.runners import runner_for
from tests import support

CPU = sides.parse("cpu")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")


def parent_of(pool, role="target", side=CPU):
    return psutil.Process(pool.process(role, side)._child.pid).ppid()


@on_linux
@pytest.mark.processes
class TestForking:
    def test_both_sides_come_from_one_template_and_a_fresh_process_does_not(self):
        with Pool() as pool:
            assert parent_of(pool) == parent_of(pool, "reference") != os.getpid()
            assert not replace(runner_for(CPU, "target", pool), fresh_process=True).run(trivial_case(), 30).fault
            assert parent_of(pool) == os.getpid()

    def test_a_crash_keeps_its_signal_and_nothing_is_left(self):
        with Pool() as pool:
            runner, template = runner_for(CPU, "target", pool), parent_of(pool)
            assert not runner.run(trivial_case(), 30).fault
            os.kill(pool.process("target", CPU)._child.pid, signal.SIGSEGV)
            assert runner.run(trivial_case(), 30).fault.text == "SIGSEGV"
            assert not runner.run(trivial_case(), 30).fault
            family = [psutil.Process(template), *psutil.Process(template).children()]
        assert not any(member.is_running() for member in family)

    def test_workers_are_started_anew_once_the_template_is_gone(self):
        with Pool() as pool:
            runner, template = runner_for(CPU, "target", pool), psutil.Process(parent_of(pool))
            assert not runner.run(trivial_case(), 30).fault
            template.kill()
            while template.status() != psutil.STATUS_ZOMBIE:
                pass
            assert runner.run(trivial_case(), 30).fault.tells_nothing
            assert not runner.run(trivial_case(), 30).fault

    def test_each_worker_draws_its_own_random_numbers(self):
        case = Case(support.parse("g () => (float[8] y) { y = RandomUniform <shape = [8]> () }"), ({},))
        with Pool() as pool:
            first, second = (runner_for(CPU, role, pool).run(case, 30).runs[0][0] for role in ("reference", "target"))
        assert not np.array_equal(first, second)

    def test_a_script_in_the_place_of_python_is_no_template(self):
        Path("python").write_text("#!/bin/sh\n")
        assert forking.can_fork(sys.executable) and not forking.can_fork("python")


@pytest.fixture
def taken(monkeypatch):
    """This lists the outcomes that have come from lanes."""
    found, really = [], lanes.Lanes.take

    def take(self, key):
        outcome = really(self, key)
        found.extend([outcome] if outcome else [])
        return outcome

    monkeypatch.setattr(lanes.Lanes, "take", take)
    return found


@pytest.mark.processes
def test_any_number_of_jobs_gives_the_same_files_and_sessions(taken):
    bug = bugs.load("cast_between_transpose_and_matmul")
    given, seen = support.write(*network.hide([bug.model])), []
    for jobs in (1, 4):
        result = reducer.reduce(**given, target=bugs.target_with_bug(bug), jobs=jobs)
        seen.append(([path.read_bytes() for path in result.shareable], result.findings["target_sessions"]))
        assert result.exit_code == 0 and bool(taken) == (jobs > 1)
    assert seen[0] == seen[1]


@pytest.mark.parametrize(
    ("side", "jobs", "seconds", "free"),
    [
        (CPU, None, 1, 3),
        (CPU, None, 0.01, 0),
        (CPU, 1, 1, 0),
        (sides.parse("cpu,threads=2"), 4, 1, 0),
        (replace(CPU, check=sides.Check("true", None)), None, 1, 0),
        (replace(CPU, check=sides.Check("true", None)), 3, 1, 2),
    ],
)
def test_lanes_are_for_slow_sessions_and_for_a_program_only_on_request(monkeypatch, side, jobs, seconds, free):
    monkeypatch.setattr(room, "by_cores", lambda _: 4)
    with Pool() as pool:
        pool.meter.target_seconds.extend([seconds] * 3)
        assert lanes.Lanes(pool, jobs).free_for(runner_for(side, "target", pool)) == free


@pytest.mark.parametrize("fitting", [0, 1])
def test_no_lane_starts_without_the_memory_for_it(monkeypatch, fitting):
    monkeypatch.setattr(room, "by_memory", lambda *_: fitting)
    with Pool() as pool:
        held = lanes.Lanes(pool, 2)
        held.start("key", runner_for(CPU, "target", pool), trivial_case(), 30)
        assert bool(held.take("key")) == bool(fitting)


def test_cases_that_run_side_by_side_give_their_outcomes_in_order(taken):
    cases = [replace(trivial_case(), feeds=({"x0": np.full(2, number, np.float32)},)) for number in range(5)]
    with Pool() as pool:
        held, runner = lanes.Lanes(pool, 3), runner_for(CPU, "reference", pool)
        outcomes = list(held.run_all(runner, cases, 30))
        assert [outcome.runs[0][0][0] for outcome in outcomes] == [0, 2, 4, 6, 8]
        assert taken and runner.sessions == 5 and not held.are_in_use


def test_the_lanes_end_once_no_further_outcome_is_asked_for():
    with Pool() as pool:
        held, runner = lanes.Lanes(pool, 3), runner_for(CPU, "reference", pool)
        outcomes = held.run_all(runner, [trivial_case()] * 3, 30)
        assert next(outcomes).runs and held.are_in_use
        del outcomes
        assert runner.sessions == 1 and not held.are_in_use


def test_nothing_is_guessed_while_the_reference_is_slow():
    with Pool() as pool:
        held, target = lanes.Lanes(pool, 3), runner_for(CPU, "target", pool)
        assert held.free_for(target) == 2
        pool.meter.reference_seconds = 5
        assert held.free_for(target) == 0
