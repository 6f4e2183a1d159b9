import os

import hypothesis
import pytest

from reducer.runtime.pool import Pool
from reducer.runtime.runners import runner_for
from reducer.runtime.sides import Side
from tests import in_process
from tests.support import ROOT

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])))


@pytest.fixture(autouse=True)
def workers_in_this_process(request, monkeypatch):
    if not request.node.get_closest_marker("processes"):
        in_process.install(monkeypatch)


@pytest.fixture
def cpu(workers_in_this_process):
    with Pool() as pool:
        yield runner_for(Side("cpu", "none"), "reference", pool)
