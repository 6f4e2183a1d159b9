from pathlib import Path

import pytest

from reducer.oracle.comparator import Comparator
from reducer.oracle.recording import Recorder
from reducer.standalone.compare import Tolerance


@pytest.fixture
def on_cpu(cpu):
    """A comparator with the real CPU on both sides, and the tolerance of float32."""
    return Comparator(cpu, cpu, Recorder([cpu], Path(), 60), Tolerance(1e-3), 60)
