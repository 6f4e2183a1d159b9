"""A node that is slow is run as seldom as possible, with the same findings. Here every run counts as slow."""

import numpy as np
import pytest

import reducer
from reducer.runtime.runners import WorkerRunner
from tests import support
from tests.support import noise, parse, standin


@pytest.fixture
def sessions_with_if(monkeypatch):
    """The role and the number of nodes of each session that holds an If."""
    found, run = [], WorkerRunner._run

    def noting(runner, case, *more):
        if case.feeds and any(node.op_type == "If" for node in case.nodes):
            found.append((runner.role, len(case.nodes)))
        return run(runner, case, *more)

    monkeypatch.setattr(WorkerRunner, "_run", noting)
    monkeypatch.setattr("reducer.runtime.runner.SLOW_RUN_SECONDS", 0)
    return found


def around_an_if(before="Sin", inside="Sin", after="Sin", condition="c"):
    chain = " ".join(f"a{at + 1} = Sin (a{at})" for at in range(60))
    text = f"""g (float[4,6] a0, bool c) => (float[4,6] y) {{ {chain} s = {before} (a60)
        [branch] t = If ({condition}) <then_branch = p () => (float[4,6] u) {{ u = {inside} (s) }},
            else_branch = q () => (float[4,6] v) {{ v = Neg (s) }}>
        y = {after} (t) }}"""
    return support.write(parse(text, always=np.array(True)), {"a0": noise(4, 6), "c": np.array(True)})


@pytest.mark.parametrize("place", ["before", "after"])
def test_a_slow_body_that_is_right_alone_stays_out_of_the_subgraphs_and_hides_no_bug(sessions_with_if, place):
    result = reducer.reduce(**around_an_if(**{place: "Softsign"}), target=standin())
    support.assert_clean_repro(result, ["Softsign"])
    # These are the user's model, the body alone, and the model with the bug pinned.
    assert [nodes for role, nodes in sessions_with_if if role == "target"] == [63, 1, 62]


def test_a_body_that_an_engine_may_merge_with_its_neighbours_stays_in_the_subgraphs(sessions_with_if):
    result = reducer.reduce(**around_an_if(after="Softsign", condition="always"), target=standin())
    support.assert_clean_repro(result, ["Softsign"])
    assert [nodes for role, nodes in sessions_with_if if role == "target"][:3] == [63, 1, 63]


def test_the_reference_computes_a_slow_body_that_is_wrong_only_to_record_it(sessions_with_if):
    result = reducer.reduce(**around_an_if(inside="Softsign"), target=standin())
    support.assert_clean_repro(result, ["Softsign"])
    assert sessions_with_if.count(("reference", 1)) == 1


@pytest.mark.parametrize(("provider", "whole_runs"), [("cuda", [63]), ("cpu", [63, 62])])
def test_with_a_bug_pinned_the_reference_skips_a_slow_body_unless_the_target_is_the_cpu(
    sessions_with_if, provider, whole_runs
):
    result = reducer.reduce(**around_an_if(before="Softsign"), target=standin(provider=provider))
    support.assert_clean_repro(result, ["Softsign"])
    assert [nodes for role, nodes in sessions_with_if if role == "reference" and nodes > 1] == whole_runs


def test_a_second_bug_behind_a_slow_body_is_found(sessions_with_if):
    given = around_an_if(before="Softsign", after="Softplus")
    result = reducer.reduce(**given, target=standin("Softsign Softplus", provider="cuda"))
    assert [cause["verdict"] for cause in result.findings["causes"]] == ["bug", "bug"]
