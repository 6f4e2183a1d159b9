import reducer
from reducer.oracle import recording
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
