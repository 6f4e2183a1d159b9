"""Two models that differ in everything private give the same shared files, byte for byte."""

from pathlib import Path

import pytest

import reducer
from tests import support
from tests.privacy.twin_models import BLOCKS, Twin


def assert_twins_share_the_same(block, command):
    originals, shared = [], []
    for owner in ("first", "second"):
        given = support.write(*Twin(f"{command.__name__}/{block}", owner).build(block))
        result = command(given)
        assert result.exit_code == 0, result.summary
        originals.append(support.number_lists("model.onnx", "inputs.npz"))
        shared.append({path.name: Path(path).read_bytes() for path in result.shareable})
    assert any(first.tolist() != second.tolist() for first, second in zip(*originals))
    assert shared[0].keys() == shared[1].keys()
    assert [name for name in shared[0] if shared[0][name] != shared[1][name]] == []


@pytest.mark.parametrize("block", BLOCKS)
def test_from_anonymize(block):
    def anonymize(given):
        return reducer.anonymize(**given, out="public.onnx")

    assert_twins_share_the_same(block, anonymize)


@pytest.mark.parametrize("block", BLOCKS)
def test_from_reduce(block):
    """A fault in a body or a function needs it there, so that the repro has one."""
    when = "not in_main" if block in ("function", "branches", "loop") else "True"
    target = support.standin(op=BLOCKS[block], effect="error", when=when, message="planted fault")

    def reduce(given):
        return reducer.reduce(**given, target=target)

    assert_twins_share_the_same(block, reduce)
