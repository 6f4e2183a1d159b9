from pathlib import Path

import pytest

from reducer.oracle.comparator import Comparator
from reducer.oracle.recording import Recorder
from reducer.runtime.pool import Pool
from reducer.runtime.runners import runner_for
from reducer.runtime.sides import Side
from reducer.standalone.compare import Tolerance


@pytest.fixture
def on_cpu(workers_in_this_process):
    """A comparator with the real CPU on both sides, and the tolerance of float32."""
    with Pool() as pool:
        cpu = runner_for(Side("cpu", "none"), "reference", pool)
        yield Comparator(cpu, cpu, Recorder([cpu], Path(), 60), Tolerance(1e-3), 60)
