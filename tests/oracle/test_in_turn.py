"""A model that is judged sample by sample gets the verdict of a whole trial, in fewer runs."""

from pathlib import Path

import numpy as np
import pytest

from reducer.model.case import Case
from reducer.oracle.comparator import Comparator
from reducer.oracle.in_turn import InTurn
from reducer.oracle.metric import Limit, Metric
from reducer.oracle.recording import Recorder
from reducer.runtime.runners import WorkerRunner
from reducer.standalone.compare import Tolerance
from tests.support import noise, parse

FEEDS = tuple({"x": noise(8, 16, seed=seed)} for seed in range(10))


def classifier(error=0.0, seed=0, feeds=FEEDS):
    weight = noise(16, 5, seed=99) + np.float32(error) * noise(16, 5, seed=100 + seed)
    return Case(parse("g (float[8,16] x) => (float[8,5] logits) { logits = MatMul (x, w) }", w=weight), feeds)


def judges(cpu, limits, feeds=FEEDS):
    metric = Metric(limits, is_lossy=True, feeds=feeds)
    comparator = Comparator(cpu, cpu, Recorder([cpu], Path(), 60), Tolerance(0.15), 60, metric=metric)
    truth = cpu.run(classifier(feeds=feeds), 60)
    return comparator, truth, InTurn(comparator, ["logits"], truth.runs)


@pytest.mark.parametrize("limit", [("top1", 0.9), ("kl", 0.05), ("cosine", 0.97), ("max", 0.1), ("rank", 0.95), None])
def test_the_verdict_is_that_of_all_figures_on_all_samples(cpu, limit):
    comparator, truth, in_turn = judges(cpu, [Limit(None, *limit)] if limit else [])
    verdicts = set()
    for seed, error in enumerate(np.geomspace(0.005, 1, 16)):
        case, margin = classifier(error, seed), (1, 1.6)[seed % 2]
        with_margin = comparator.with_metric(margin=margin)
        measures = with_margin.measure(case, with_margin.run_against(case, truth))
        assert in_turn.accepts(case, margin) == (measures.ruling.name == "RIGHT"), error
        verdicts.add(measures.ruling.name == "RIGHT")
    assert verdicts == {True, False}


def test_a_failure_ends_the_trial_and_its_sample_runs_first_next_time(cpu, monkeypatch):
    feeds = tuple({"x": feed["x"] * (np.arange(16) > 0 if at != 6 else 1)} for at, feed in enumerate(FEEDS))
    feeds = tuple({"x": feed["x"].astype(np.float32)} for feed in feeds)
    *_, in_turn = judges(cpu, [Limit(None, "max", 0.01)], feeds)
    broken = classifier(feeds=feeds)
    weight = broken.model.graph.initializer[0]
    weight.raw_data = np.full(5, 9, np.float32).tobytes() + weight.raw_data[20:]  # only sample 6 reads this row
    runs, resume = [], WorkerRunner.resume
    monkeypatch.setattr(WorkerRunner, "resume", lambda *given: runs.append(given) or resume(*given))
    for count in (7, 8):
        assert in_turn.accepts(broken, 1) is False and len(runs) == count


@pytest.mark.parametrize(("large_from", "releases"), [(-1, 1), (1 << 30, 0)])
def test_the_session_of_a_large_model_is_released_after_its_trial(cpu, monkeypatch, large_from, releases):
    *_, in_turn = judges(cpu, [Limit(None, "max", 0.01)])
    released = []
    monkeypatch.setattr("reducer.oracle.in_turn.LARGE_MODEL_BYTES", large_from)
    monkeypatch.setattr(WorkerRunner, "release", lambda runner: released.append(runner))
    assert in_turn.accepts(classifier(error=1), 1) is False and len(released) == releases
