"""Releases of ONNX Runtime that a side names with ort=."""

import pytest

import reducer
from tests.support import SOFTSIGN

WITH_TELEMETRY = "1.32.0"  # merely importing it writes a device's id into the user's cache folder


@pytest.mark.processes
def test_a_new_release_gets_its_bytecode_and_starts_no_telemetry(monkeypatch, tmp_path):
    cache = tmp_path / "cache"
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    monkeypatch.setenv("ORTREDUCE_CACHE", str(cache / "ours"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    assert reducer.compare(SOFTSIGN, target=f"cpu,ort={WITH_TELEMETRY}").exit_code == 0
    assert list((cache / "ours").rglob("onnxruntime/__pycache__/*.pyc"))
    assert not list(cache.rglob("deviceid"))
