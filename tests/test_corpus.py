"""Each real bug, hidden in a network, reduces to exactly its recorded minimum."""

from importlib import metadata
from pathlib import Path

import pytest

import reducer
from corpus import bugs
from reducer.report.snippet import MOST_VALUES
from tests import support

pytestmark = pytest.mark.processes

NEEDS = {
    "cuda": [support.needs_gpu],
    "webgpu": [support.needs_webgpu],
    "web": [support.needs_browser],
    "tensorrt-native": [support.needs_tensorrt_native],
    "openvino-native": [support.needs_openvino_native],
}
PACKAGES = {"tensorrt-native": "tensorrt-rtx-cu13", "openvino-native": "openvino", "webgpu": "onnxruntime-ep-webgpu"}


def on_its_hardware(name):
    return pytest.param(name, marks=NEEDS.get(bugs.load(name).provider, []))


@pytest.mark.parametrize("name", [on_its_hardware(name) for name in bugs.names()])
def test_reduces_to_its_minimum(name):
    bug = bugs.load(name)
    given, target = support.hidden(bug.model), bugs.target_with_bug(bug)
    if target != bug.target:
        assert reducer.reduce(**given, reference=bug.reference, target=bug.target).exit_code == 1
    try:
        result = reducer.reduce(**given, reference=bug.reference, target=target)
    except reducer.UsageError as error:
        if "has no wheels" not in str(error):
            raise
        pytest.skip(f"{bug.last_release} was not built for this Python")
    if bug.provider == "cuda" and result.exit_code == 1 and support.installed_release() != bug.last_release:
        result = reducer.reduce(**given, reference=bug.reference, target=f"{target},ort={bug.last_release}")
    if bug.provider in PACKAGES and result.exit_code == 1:
        installed = [found.version for found in metadata.distributions(name=PACKAGES[bug.provider])]
        if installed != [bug.last_release]:
            pytest.skip(f"the installed engine is without this bug of {bug.last_release}")

    support.assert_clean_repro(result, bug.repro)
    assert result.findings["failure"]["kind"] == bug.failure
    assert sum(array.size for array in support.arrays()) <= bug.values
    assert len(Path("repro.py").read_text("utf-8").splitlines()) < 210 or bug.provider.endswith("-native")
    assert all("/part_" in node for node in result.findings["nodes"])
    assert result.findings["target_sessions"] <= 50
    assert bug.provider == "web" or bug.values > MOST_VALUES or "parse_model" in support.issue_script()
    if bug.workaround:
        assert result.findings["workaround"]["change"] == bug.workaround
        assert result.findings["workaround"]["cures_model"]
