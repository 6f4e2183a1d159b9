"""A run replaces only what a run of ours wrote and nobody has changed, only by a new result, and says so."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import reducer
from corpus import bugs
from reducer.folders import DRAFT_PREFIX, private_folder
from reducer.search.state import Search
from tests import support

NOTES = "An hour of my own notes.\n"


@pytest.fixture
def one_bug():
    return support.real_bug(blocks=2)


def two_bugs():
    parts = [bugs.load(name).model for name in ("transposed_times_vector", "rms_norm_without_keepdims")]
    return {**support.hidden(*parts, blocks=2), "target": "cpu,opt=all"}


def contents():
    return {name: Path(name).read_bytes() for name in support.files("*") if Path(name).is_file()}


def add_notes(name):
    Path(name).write_text(Path("repro.md").read_text() + NOTES)


def interrupted(given, **more):
    attempt = Search.attempt

    def interrupting(search, *candidate, **flags):
        patch.stop()
        signal.raise_signal(signal.SIGINT)
        return attempt(search, *candidate, **flags)

    patch = mock.patch.object(Search, "attempt", interrupting)
    patch.start()
    return reducer.reduce(**given, **more)


def test_a_rerun_replaces_the_earlier_files_and_says_so(one_bug):
    assert "earlier run" not in reducer.reduce(**one_bug, fix="fixed.onnx").summary
    summary = reducer.reduce(**one_bug, fix="fixed.onnx").summary
    assert "Replaced, from an earlier run: private-repro.html, repro.md," in summary
    assert "Replaced, from an earlier run: fixed.onnx" in summary
    assert support.files() == ["private-repro.html", *support.SHARED_FILES]


def test_copies_that_the_user_keeps_under_a_later_bugs_name_stay(one_bug):
    reducer.reduce(**one_bug)
    shutil.copy("repro.zip", "repro-2.zip")
    add_notes("repro-2.md")
    reducer.reduce(**one_bug)
    assert Path("repro-2.zip").exists() and Path("repro-2.md").read_text().endswith(NOTES)


def test_a_later_bugs_repro_goes_once_that_bug_is_gone_unless_it_was_edited():
    reducer.reduce(**two_bugs())
    assert "Removed, from an earlier run: repro-2.md" in reducer.reduce(**support.real_bug(blocks=2)).summary
    assert not support.files("repro-2.*")

    reducer.reduce(**two_bugs())
    add_notes("repro-2.md")
    assert Path("repro-3.zip") in reducer.reduce(**two_bugs()).shareable
    assert len(support.files("repro-2.*")) == 5 and Path("repro-2.md").read_text().endswith(NOTES)


@pytest.mark.parametrize("deleted", [[], ["private-repro.html"], ["private-repro.html", "repro.zip"]])
def test_an_edited_report_is_set_aside_even_if_its_record_is_gone(one_bug, deleted):
    reducer.reduce(**one_bug)
    add_notes("repro.md")
    for name in deleted:
        Path(name).unlink()
    assert "Your repro.md may hold changes, so it is now repro.kept.md" in reducer.reduce(**one_bug).summary
    assert Path("repro.kept.md").read_text().endswith(NOTES) and NOTES not in Path("repro.md").read_text()
    assert Path("repro.kept.py").exists() == ("repro.zip" in deleted)


def test_a_run_without_a_repro_leaves_the_earlier_result_and_says_that_it_is_old(one_bug):
    reducer.reduce(**one_bug, fix="fixed.onnx")
    earlier = contents()
    for rerun in (
        lambda: interrupted(
            {**one_bug, "target": support.standin(op="MatMul", effect="error")}, fix="fixed.onnx", forbid="MatMul"
        ),
        lambda: reducer.reduce(**{**one_bug, "target": "cpu,opt=none"}, fix="fixed.onnx"),
    ):
        result = rerun()
        assert not result.shareable and earlier.items() <= contents().items()
        assert "fixed.onnx is from an earlier run" in result.summary and "safe to post: repro.md," in result.summary
    assert "safe to post: repro.md," in reducer.reduce(**one_bug, forbid="MatMul").summary
    assert earlier.items() <= contents().items()
    reducer.reduce(**one_bug)
    assert support.files() == ["private-repro.html", *support.SHARED_FILES]


def test_a_stopped_run_with_a_repro_leaves_the_later_bugs_that_it_did_not_reach():
    reducer.reduce(**two_bugs())
    later = {name: Path(name).read_bytes() for name in support.files("repro-2.*")}
    result = interrupted({**support.hidden(support.SOFTSIGN, blocks=1), "target": support.standin(effect="error")})
    assert result.shareable and len(later) == 5 and later.items() <= contents().items()


def test_a_file_beside_the_fixed_model_that_it_does_not_use_is_not_ours(one_bug):
    reducer.reduce(**one_bug, fix="fixed.onnx")
    Path("fixed.onnx.data").write_text("mine")
    with pytest.raises(reducer.UsageError, match=r"fixed\.onnx\.data exists"):
        reducer.reduce(**one_bug, fix="fixed.onnx")


def test_the_next_run_clears_the_drafts_of_a_killed_one_but_not_of_one_that_is_running(one_bug):
    killed = (
        "import os, pathlib, reducer.folders as f\n"
        "with f.private_folder(pathlib.Path(), f.DRAFT_PREFIX) as draft:\n"
        "    (draft / 'fixed.onnx').write_text('private')\n"
        "    os._exit(9)"
    )
    subprocess.run([sys.executable, "-c", killed])
    assert support.files(f"{DRAFT_PREFIX}*/fixed.onnx")
    os.mkdir(f"{DRAFT_PREFIX}mine")
    with private_folder(Path(), DRAFT_PREFIX) as running:
        Path(running, "fixed.onnx").touch()
        reducer.reduce(**one_bug)
        assert set(support.files(f"{DRAFT_PREFIX}*")) == {running.name, f"{DRAFT_PREFIX}mine"}
