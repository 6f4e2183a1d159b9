import numpy as np
import psutil

from reducer.oracle.recording import Spill
from tests import support


@support.posix_only
def test_many_arrays_come_back_whole_from_few_files(tmp_path, monkeypatch):
    monkeypatch.setattr("reducer.oracle.recording.FILE_BYTES", 100_000)
    arrays = [support.noise(7, 31, seed=seed) for seed in range(500)] + [np.arange(50_000), np.array(["a", "bcd"])]
    spill, before = Spill(tmp_path), psutil.Process().num_fds()
    stored = [spill.store(array) for array in arrays]
    assert psutil.Process().num_fds() - before < 10
    assert all(map(np.array_equal, arrays, stored))
