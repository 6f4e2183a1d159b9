"""The ports of a converted model are linked with those of its original."""

import numpy as np
import pytest

from reducer.conversion.pair import distance
from reducer.errors import UsageError
from tests.conversion.models import layers, linked, paired
from tests.support import noise, parse

ORIGINAL = parse("g (float[8] a, float[8] b) => (float[8] sum, float[8] gap) { sum = Add (a, b) gap = Sub (a, b) }")
FIRST, SECOND = noise(8), noise(8, seed=1)


def link_to(on_cpu, text, feed, original=ORIGINAL, **weights):
    return linked(on_cpu, original, parse(text, **weights), feed)[2]


def names(ports):
    return {name: port.name for name, port in ports.items()}


def test_ports_are_linked_by_name_in_any_order(on_cpu):
    text = "g (float[8] b, float[8] a) => (float[8] gap, float[8] sum) { sum = Add (a, b) gap = Sub (a, b) }"
    link = link_to(on_cpu, text, {"b": SECOND, "a": FIRST})
    assert (names(link.inputs), names(link.outputs)) == ({"a": "a", "b": "b"}, {"gap": "gap", "sum": "sum"})
    assert link.in_converted_order(["sum", "gap"]) == ["gap", "sum"]
    assert not link.notes


def test_renamed_ports_are_linked_by_order(on_cpu):
    text = "g (float[8] q, float[8] p) => (float[8] s, float[8] r) { s = Add (q, p) r = Sub (q, p) }"
    link = link_to(on_cpu, text, {"q": FIRST, "p": SECOND})
    assert (names(link.inputs), names(link.outputs)) == ({"q": "a", "p": "b"}, {"s": "sum", "r": "gap"})
    assert not link.notes


@pytest.mark.parametrize("operator", ["Add", "Mul"], ids=["both are right", "one is wrong"])
def test_renamed_outputs_in_another_order_are_linked_by_value(on_cpu, operator):
    text = f"g (float[8] a, float[8] b) => (float[8] r, float[8] s) {{ r = Sub (a, b) s = {operator} (a, b) }}"
    link = link_to(on_cpu, text, {"a": FIRST, "b": SECOND})
    assert (names(link.outputs), link.positions) == ({"r": "gap", "s": "sum"}, [1, 0])
    assert "r with gap, s with sum" in link.notes[0]


def test_outputs_that_keep_their_names_are_not_swapped_by_value(on_cpu):
    text = "g (float[8] a, float[8] b) => (float[8] sum, float[8] gap) { sum = Sub (a, b) gap = Add (a, b) }"
    assert names(link_to(on_cpu, text, {"a": FIRST, "b": SECOND}).outputs) == {"sum": "sum", "gap": "gap"}


@pytest.mark.parametrize(
    ("wide", "narrow", "given", "wanted"),
    [("float", "float16", np.float16([0.1, 7]), np.float32), ("int64", "int32", np.int32([-3, 7]), np.int64)],
)
def test_the_original_gets_the_same_values_in_its_own_width(on_cpu, wide, narrow, given, wanted):
    text = "g ({0}[2] x) => ({0}[2] y) {{ y = Neg (x) }}".format
    fed = link_to(on_cpu, text(narrow), {"x": given}, parse(text(wide))).feed({"x": given})["x"]
    assert (fed.dtype, fed.tolist()) == (wanted, given.tolist())


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("(float[8] a) => (float[8] sum, float[8] gap) { sum = Neg (a) gap = Abs (a) }", "inputs"),
        ("(float[8] a, float[1] b) => (float[8] sum, float[8] gap) { sum = Add (a, b) gap = Abs (a) }", "inputs"),
        (
            "(float[8] a, int32[8] b) => (float[8] sum, float[8] gap) { sum = Cast <to = 1> (b) gap = Abs (a) }",
            "inputs",
        ),
        ("(float[8] a, float[8] b) => (float[8] sum) { sum = Add (a, b) }", "outputs"),
        ("(float[8] a, float[8] b) => (float[8] sum, bool[8] gap) { sum = Add (a, b) gap = Less (a, b) }", "outputs"),
    ],
    ids=["an input less", "another shape", "whole numbers for floats", "an output less", "booleans for floats"],
)
def test_models_that_do_not_correspond_are_refused(on_cpu, text, kind):
    with pytest.raises(UsageError, match=f"the {kind} of the two models do not correspond"):
        link_to(on_cpu, f"g {text}", {"a": FIRST, "b": SECOND})


def test_feeding_an_input_that_the_original_lacks_is_refused(on_cpu):
    text = (
        "g (float[8] a, float[8] b, float[8] c) => (float[8] sum, float[8] gap) { sum = Add (a, b) gap = Sub (a, c) }"
    )
    with pytest.raises(UsageError, match="'c' is fed, but the original has no such input"):
        link_to(on_cpu, text, {"a": FIRST, "b": SECOND, "c": SECOND}, c=SECOND)


def test_a_pair_keeps_the_names_of_its_models_apart(on_cpu):
    pair = paired(on_cpu, layers(), layers(["a_original", "b", "c"]))
    assert list(pair.original.producers) == ["a_original_", "b_original_", "c_original_", "y_original_"]
    assert (pair.inputs, pair.users_name("a_original_")) == ({"x_original_": "x"}, "a")


def test_for_matching_both_models_get_the_same_values_in_place_of_zeros(on_cpu):
    pair = paired(on_cpu, ORIGINAL, ORIGINAL, {"a": FIRST, "b": np.zeros(8, np.float32)}).for_matching(0)
    ours, theirs = pair.converted.feeds[0], pair.original.feeds[0]
    assert ours["b"].all() and ours["b"].tolist() == theirs["b_original"].tolist()
    assert ours["a"].tolist() == theirs["a_original"].tolist() == FIRST.tolist()


@pytest.mark.parametrize(("got", "expected"), [([3, 4], 0), ([3, 5], 0.2), ([-3, -4], 2), ([3, 4, 0], np.inf)])
def test_a_distance_is_relative_to_the_wanted_tensor(got, expected):
    assert distance(np.float32([3, 4]), np.float32(got)) == pytest.approx(expected)
