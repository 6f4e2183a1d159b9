import pytest

import reducer
from corpus import bugs
from reducer.oracle import recording
from reducer.runtime.runners import WorkerRunner
from tests import support


def test_values_beyond_the_memory_budget_go_to_disk(monkeypatch):
    stored, store = [], recording.Recorder._store
    monkeypatch.setattr(recording, "MEMORY_BYTES", 1 << 20)
    monkeypatch.setattr(
        recording.Recorder, "_store", lambda self, array: stored.append(store(self, array)) or stored[-1]
    )
    given = {**support.real_bug(), "inputs": {"acme_nightjar_features": support.noise(4096, 32)}}
    support.assert_clean_repro(reducer.reduce(**given), ["Transpose", "MatMul"])
    on_disk = [array for array in stored if not array.flags.writeable]
    assert on_disk
    assert sum(array.nbytes for array in stored) - sum(array.nbytes for array in on_disk) < 2 << 20


def test_a_healthy_loop_is_tried_alone_once_for_each_setting_and_judged_by_its_recording(monkeypatch):
    body = "b (int64 i, bool c, float[4,6] v) => (bool d, float[4,6] w) { d = Identity (c) w = Cos (v) }"
    loop = support.parse(
        f"part (float[4,6] x) => (float[4,6] y) {{ y = Loop (n, go, x) <body = {body}> }}", n=3, go=True
    )
    other_bug = bugs.load("transposed_times_vector")
    if not bugs.is_live(other_bug.name):
        pytest.skip("the installed release has fixed the second bug")
    alone, run = [], WorkerRunner._run

    def noting(runner, case, *more):
        alone.extend([runner.role] * ([node.op_type for node in case.nodes] == ["Loop"]))
        return run(runner, case, *more)

    monkeypatch.setattr(WorkerRunner, "_run", noting)
    monkeypatch.setattr("reducer.oracle.comparator.REMEMBERED_OUTCOMES", 1)
    result = reducer.reduce(**support.hidden(loop, support.SOFTSIGN, other_bug.model), target=support.standin())
    assert len(result.findings["causes"]) == 2
    assert alone == ["reference", "target", "target"]  # the second round has the setting that cures the first bug
