"""A metric knows what each output holds, and every pass has its control."""

import numpy as np
import onnx
import pytest

import reducer
from tests.support import noise, parse

LAYERS = {
    "scores": ("[N,6]", "[N,5]", "s = MatMul (x, w) y = Add (s, b)", (6, 5)),
    "one score": ("[N,6]", "[N,1]", "s = MatMul (x, w) y = Add (s, b)", (6, 1)),
    "probabilities": ("[N,6]", "[N,5]", "s = MatMul (x, w) t = Add (s, b) y = Softmax (t)", (6, 5)),
    "independent": ("[N,6]", "[N,5]", "s = MatMul (x, w) t = Add (s, b) y = Sigmoid (t)", (6, 5)),
    "embedding": ("[N,6]", "[N,5]", "s = MatMul (x, w) t = Add (s, b) y = LpNormalization (t)", (6, 5)),
    "map": ("[1,6,8,8]", "[1,5,8,8]", "y = Conv (x, w, b)", (5, 6, 1, 1)),
    "unknown map": ("[1,6,8,8]", "[1,5,8,8]", "s = Conv (x, w, b) y = Max (s, s)", (5, 6, 1, 1)),
}


def gate(kind, bias=0.0, gain=1.0, offset=0.0, command=reducer.compare, **flags):
    """Compare a model with its twin, whose weights are `gain` times as large and whose scores get `bias` too."""
    given, result, nodes, shape = LAYERS[kind]
    classes = np.zeros(shape[0] if "map" in kind else shape[1], np.float32) + np.float32(offset)
    for path, w, b in (("original.onnx", 1, 0), ("model.onnx", gain, bias)):
        text = f"g (float{given} x) => (float{result} y) {{ {nodes} }}"
        onnx.save(parse(text, w=noise(*shape) * np.float32(w), b=classes + np.float32(b)), path)
    inputs = [{"x": noise(*((1, 6, 8, 8) if "map" in kind else (20, 6)), seed=seed)} for seed in (1, 2, 3)]
    return command("model.onnx", original="original.onnx", inputs=inputs, target="cpu", **flags)


@pytest.mark.parametrize("kind", sorted(LAYERS.keys() - {"embedding"}))
@pytest.mark.parametrize("metric", ["top1:0.99", "kl:0.01", "rank:0.99"])
def test_each_kind_of_scores_passes_when_it_is_right_and_fails_when_it_is_constant(kind, metric):
    assert gate(kind, gain=1.0001, metric=metric).exit_code == 0
    assert gate(kind, gain=0, bias=-1, metric=metric).exit_code == 1


def test_the_classes_of_a_map_are_found_behind_the_batch_or_else_asked_for():
    flags = {"bias": [3, -3, 0, 2, -2], "metric": "top1:0.99"}
    assert gate("map", **flags).exit_code == 1
    asked = gate("unknown map", **flags)
    assert asked.exit_code == 2 and "--class-axis y=1" in asked.summary
    assert [gate("unknown map", **flags, class_axis=axis).exit_code for axis in (1, "y=-1")] == [1, 0]
    with pytest.raises(reducer.UsageError, match="--class-axis y=1"):
        gate("unknown map", **flags, command=reducer.reduce)


def test_a_shift_that_loses_every_rare_label_does_not_pass():
    flags = {"offset": -2, "metric": "top1:0.8", "threshold": 0}
    assert [gate("one score", bias=bias, **flags).exit_code for bias in (1e-4, -10)] == [0, 2]


def test_probabilities_get_no_second_softmax():
    of_scores, of_probabilities = (gate(kind, gain=0.5, metric="kl:1") for kind in ("scores", "probabilities"))
    assert of_probabilities.findings["measures"]["y"]["kl"] == pytest.approx(
        of_scores.findings["measures"]["y"]["kl"], 1e-4
    )


def test_independent_labels_are_judged_at_their_threshold():
    assert gate("independent", bias=1, metric="top1:0.9").exit_code == 1
    assert [gate("scores", bias=1, metric="top1:0.9", **flags).exit_code for flags in ({}, {"threshold": 0})] == [0, 1]


def test_one_score_that_is_shifted_keeps_its_ranking_but_not_its_labels():
    assert gate("one score", bias=2, metric="rank:1").exit_code == 0
    assert gate("one score", bias=2, metric="top1:0.99", threshold=0).exit_code == 1
    assert "--threshold y=0" in gate("one score", bias=2, metric="top1:0.99").summary


def test_samples_of_one_score_each_are_ranked_against_each_other():
    gate("one score", gain=-1)
    given = {"original": "original.onnx", "inputs": [{"x": row[None]} for row in noise(5, 6)], "metric": "rank:0.5"}
    assert reducer.compare("model.onnx", **given, target="cpu").findings["measures"]["y"]["rank"] == 0


def test_an_embedding_has_no_labels():
    result = gate("embedding", metric="top1:0.99")
    assert result.exit_code == 2 and "y=cosine:0.99" in result.summary
    assert "labels" not in gate("embedding", metric="cosine:0.99").summary


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("one score", {"offset": -30, "metric": "top1:0.99", "threshold": 0}),
        ("one score", {"offset": -30, "metric": "kl:0.01", "threshold": 0}),
        ("scores", {"offset": [30, 0, 0, 0, 0], "metric": "top1:0.99"}),
        ("scores", {"offset": -100, "metric": "cosine:0.99"}),
        ("scores", {"metric": "top1:0"}),
    ],
)
def test_a_limit_that_a_constant_meets_passes_only_scores_that_follow_the_truth(kind, flags):
    assert gate(kind, gain=1.01, **flags).exit_code == 0
    result = gate(kind, gain=0, **flags)
    assert result.exit_code == 2 and "a constant answer would pass too" in result.summary


def test_a_function_that_cannot_fail_is_no_pass():
    assert gate("scores", metric=lambda expected, actual, _: np.allclose(expected["y"], actual["y"])).exit_code == 0
    mistaken = {"metric": lambda expected, actual, _: np.allclose(expected["y"], expected["y"])}
    assert gate("scores", **mistaken).exit_code == 2
    with pytest.raises(reducer.UsageError, match="also accepts noise"):
        gate("scores", **mistaken, command=reducer.reduce)
    assert "never reads the outputs" in gate("scores", metric=lambda *_: True).summary


def twins(ports, original, converted, **weights):
    for path, nodes in (("original.onnx", original), ("model.onnx", converted)):
        onnx.save(parse(f"g {ports} {{ {nodes} }}", **weights), path)
    return {"model": "model.onnx", "original": "original.onnx", "target": "cpu"}


def test_a_mask_may_mark_the_padding_and_must_leave_something():
    nodes = "f = Cast <to = 1> (pad) y = Add (x, f)"
    given = twins("(float[4] x, bool[4] pad) => (float[4] y)", "y = Identity (x)", nodes)
    sample = {"x": noise(4), "pad": [False, False, True, True]}
    assert [reducer.compare(**given, inputs=sample, **{flag: "y=pad"}).exit_code for flag in ("padding", "mask")] == [
        0,
        1,
    ]
    nothing = {"inputs": sample | {"pad": [True] * 4}, "padding": "y=pad"}
    assert reducer.compare(**given, **nothing).exit_code == 2
    with pytest.raises(reducer.UsageError, match="leaves nothing"):
        reducer.reduce(**given, **nothing)


def test_a_sequence_that_is_cut_differently_fails():
    nodes = [f"y = SplitToSequence (x, {lengths})" for lengths in "ab"]
    given = twins("(float[6,2] x) => (seq(float[?,2]) y)", *nodes, a=np.array([2, 4]), b=np.array([3, 3]))
    assert reducer.compare(**given).exit_code == 1
    assert reducer.compare(**given | {"model": "original.onnx"}).exit_code == 0


@pytest.mark.parametrize(("error", "exit_code"), [(0.1, 0), (9, 1)])
def test_a_cache_has_no_labels_and_fails_only_if_it_is_far_off(error, exit_code):
    ports = "(float[9,4] x, float[9,4] past) => (float[9,4] logits, float[9,4] present)"
    nodes = [f"logits = Neg (x) present = Add (past, {added})" for added in ("none", "error")]
    given = twins(ports, *nodes, none=np.float32(0), error=np.float32([0, 0, 0, error]))
    result = reducer.compare(**given, inputs={"x": noise(9, 4), "past": np.ones((9, 4))}, metric="top1:1")
    assert result.exit_code == exit_code


def test_a_sequence_of_maps_has_one_row_of_probabilities_for_each_item():
    nodes = ["p = Softmax (x) y = ai.onnx.ml.ZipMap <classlabels_int64s = [0,1,2]> (p)", "n = Neg (x) p = Softmax (n)"]
    for path, text in (("original.onnx", nodes[0]), ("model.onnx", nodes[0].replace("p = Softmax (x)", nodes[1]))):
        onnx.save(
            parse(f"g (float[40,3] x) => (seq(map(int64, float)) y) {{ {text} }}", domains={"ai.onnx.ml": 1}), path
        )
    result = reducer.compare("model.onnx", original="original.onnx", target="cpu", metric="kl:0.05")
    assert result.exit_code == 1 and "0 of 40 labels" in result.summary
