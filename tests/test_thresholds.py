"""A case just on each side of every number in `reducer/thresholds.py`.

The values are written out and never computed from those numbers, so that doubling or halving one fails a test.
"""

from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import pytest

import reducer
from reducer.cure.change import Change
from reducer.diagnose import bugs, investigate
from reducer.diagnose.weigh import weigh
from reducer.oracle.comparator import Comparator
from reducer.oracle.failure import Failure, Status, Trial
from reducer.oracle.figures import Figures, Labels, Pair, Spread, find_picks
from reducer.oracle.metric import Metric, Ruling
from reducer.oracle.outputs import Kind, Output, Reading
from reducer.oracle.recording import Recorder
from reducer.rounding import causes, number_types, step_functions
from reducer.rounding.causes import Cause
from reducer.rounding.subgraphs import SubgraphTest
from reducer.runtime.pool import Pool
from reducer.runtime.providers import BFLOAT16, FLOAT16, INT8
from reducer.runtime.runner import Outcome
from reducer.runtime.runners import runner_for
from reducer.runtime.sides import Side
from reducer.standalone.compare import Tolerance
from tests import support
from tests.rounding.test_causes import Off
from tests.support import noise, parse

PASSED = Trial(Status.PASSED)
FAILED = Trial(Status.FAILED, Failure("values"))
GRID = {"step": np.float32(0.01), "zero": np.int8(0)}
QUANTIZED = parse("g (float[200] x) => (int8[200] y) { s = Sin (x) y = QuantizeLinear (s, step, zero) }", **GRID)
DEQUANTIZED = parse(
    "g (float[200] x) => (float[200] y) { s = Sin (x) q = QuantizeLinear (s, step, zero) y = DequantizeLinear (q, step, zero) }",
    **GRID,
)


@pytest.fixture
def off_by(workers_in_this_process):
    """Gives a comparator and a case. The reference is the real CPU, and the target gives `error(output)`."""

    def off_by(error, model, x, tolerance=None, lowered=""):
        case, _ = support.as_case(model, {"x": x})
        target = Off(cpu, error)
        target.lowered = lowered
        normal = Tolerance(tolerance) if tolerance else number_types.tolerance_by_types(case, lowered)
        return Comparator(cpu, target, Recorder([cpu], Path(), 60), normal, 60, 1, step_functions.is_flip), case

    with Pool() as pool:
        cpu = runner_for(Side("cpu", "none"), "reference", pool)
        yield off_by


def doubling(kind="float"):
    return parse(f"g ({kind}[200] x) => ({kind}[200] y) {{ y = Add (x, x) }}")


def in_first_element(error):
    return lambda y: y * np.where(np.arange(y.size) == 0, 1 + error, 1)


def cause_of(rounding):
    return rounding and rounding.cause


# --- Tolerances


@pytest.mark.parametrize(
    ("kind", "gain", "exit_code"),
    [("float", 1.0009, 0), ("float", 1.0011, 1), ("float16", 1.009, 0), ("float16", 1.011, 1)],
)
def test_a_model_may_be_off_by_what_is_normal_for_its_type(kind, gain, exit_code):
    x = np.ones(200, np.float32 if kind == "float" else np.float16)
    result = reducer.compare(**support.write(doubling(kind), {"x": x}), target=support.standin("Add", gain=gain))
    assert result.exit_code == exit_code, result.summary


@pytest.mark.parametrize(
    ("lowered", "gain", "passes"),
    [(BFLOAT16, 1.045, True), (BFLOAT16, 1.055, False), (INT8, 1.09, True), (INT8, 1.11, False)],
)
def test_a_lowered_side_may_be_off_by_what_is_normal_for_its_type(off_by, lowered, gain, passes):
    comparator, case = off_by(lambda y: y * gain, doubling(), noise(200), lowered=lowered)
    assert comparator.trial(case).passed is passes


@pytest.mark.parametrize(
    ("code_type", "gain", "exit_code"),
    [(np.int8, 1.14, 0), (np.int8, 1.16, 1), (ml_dtypes.int4, 1.45, 0), (ml_dtypes.int4, 1.55, 1)],
)
def test_a_quantized_model_may_be_off_by_what_is_normal_for_its_bits(code_type, gain, exit_code):
    ports = "g (float[1,1,4,4] x) => (float[1,1,4,4] y)"
    onnx.save(parse(ports + "{ y = Mul (x, w) }", 21, 10, w=np.ones(4, np.float32)), "original.onnx")
    nodes = "{ w = DequantizeLinear (codes, step) y = Mul (x, w) }"
    converted = parse(ports + nodes, 21, 10, codes=np.ones(4, code_type), step=np.float32(gain))
    files = support.write(converted, {"x": noise(1, 1, 4, 4)})
    result = reducer.compare(**files, original="original.onnx", target="cpu")
    assert result.exit_code == exit_code, result.summary


@pytest.mark.parametrize(("error", "cause"), [(0.9e-5, None), (1.1e-5, Cause.HALF_PRECISION)])
def test_a_difference_within_the_rounding_of_float32_needs_no_cause(off_by, error, cause):
    model = parse("g (float16[200] x) => (float[200] y) { s = Sin (x) y = Cast <to = 1> (s) }")
    comparator, case = off_by(lambda y: y * (1 + error), model, np.ones(200, np.float16))
    assert cause_of(causes.name_small_difference(comparator, case, comparator.trial(case))) is cause


# --- Rounding or a bug?


@pytest.mark.parametrize(
    ("lowered", "error", "cause"),
    [
        ("", 3.5e-6, Cause.AMPLIFIED),
        ("", 7e-6, None),
        (FLOAT16, 0.007, Cause.AMPLIFIED),
        (FLOAT16, 0.014, None),
        (BFLOAT16, 0.056, Cause.AMPLIFIED),
        (BFLOAT16, 0.11, None),
        (INT8, 0.07, Cause.AMPLIFIED),
        (INT8, 0.14, None),
    ],
)
def test_an_error_is_rounding_up_to_five_times_the_noise_of_its_type(off_by, lowered, error, cause):
    """A lowered side rounds both the input and the sum. Noise is drawn, so the cases keep away from the threshold."""
    model = doubling("float16" if lowered == FLOAT16 else "float")
    x = np.ones(200, np.float16 if lowered == FLOAT16 else np.float32)
    comparator, case = off_by(in_first_element(error), model, x, tolerance=1e-7, lowered=lowered)
    assert cause_of(causes.find_in_nodes(comparator, case, comparator.trial(case))) is cause


@pytest.mark.parametrize(("error", "cause"), [(3.3e-5, Cause.AMPLIFIED), (4.1e-5, None)])
def test_a_sum_of_1600_terms_may_round_seven_times_as_far(off_by, error, cause):
    model = parse("g (float[200,1600] x) => (float[200] y) { y = ReduceMean <axes = [1], keepdims = 0> (x) }")
    comparator, case = off_by(in_first_element(error), model, np.ones((200, 1600), np.float32), tolerance=1e-7)
    assert cause_of(causes.find_in_nodes(comparator, case, comparator.trial(case))) is cause


@pytest.mark.parametrize(("between_runs", "cause"), [(1.1e-4, Cause.JITTER), (0.9e-4, None)])
def test_jitter_is_the_cause_if_it_is_a_quarter_of_the_difference(off_by, between_runs, cause):
    right = np.ones(200, np.float32)
    comparator, case = off_by(None, doubling(), right / 2)
    actual = Outcome([[right + 4e-4], [right + 4e-4 + between_runs]])
    trial = Trial(Status.PASSED, expected=Outcome([[right]]), actual=actual)
    assert cause_of(causes.name_small_difference(comparator, case, trial)) is cause


@pytest.mark.parametrize(("left", "searched"), [(0.9e-3, "as given"), (1.1e-3, "in float32")])
def test_the_search_moves_to_float32_if_an_eighth_of_the_error_is_left_there(monkeypatch, left, searched):
    in_float32 = SimpleNamespace(name="in float32", relative_error=left, trial=FAILED)
    whole = SimpleNamespace(
        name="as given", relative_error=8e-3, trial=FAILED, side=Side("cpu"), run_in_float32=lambda: in_float32
    )

    def naming_its_model(job, model, progress):
        return SimpleNamespace(find_cause_of_difference=lambda *_: model.name)

    monkeypatch.setattr(investigate, "_Investigation", naming_its_model)
    monkeypatch.setattr(investigate, "_restate_for_users_side", lambda found, whole: found)
    assert investigate._investigate_difference(None, whole, None) == searched


@pytest.mark.parametrize(("flipped", "passes"), [(19, True), (21, False)])
def test_rounding_may_flip_twenty_values_in_a_thousand(off_by, flipped, passes):
    model = parse("g (float[1000] x) => (float[1000] y) { s = Sin (x) y = Floor (s) }")
    comparator, case = off_by(lambda y: y + (np.arange(1000) < flipped), model, noise(1000))
    assert comparator.trial(case).passed is passes


@pytest.mark.parametrize(("gain", "cause"), [(1.14, Cause.FLIP), (1.16, None)])
def test_a_flipped_quantizer_explains_only_a_small_error(off_by, gain, cause):
    comparator, case = off_by(lambda y: y * gain, DEQUANTIZED, noise(200))
    found = causes.name_large_difference(comparator, case, comparator.trial(case), [], [case.nodes[1].name])
    assert cause_of(found) is cause


def has_suspects_across_quantizers(comparator, case):
    return bool(list(SubgraphTest(comparator, ())._across_quantizers(case, case.outputs)))


@pytest.mark.parametrize(("steps", "is_suspect"), [(2, False), (3, True)])
def test_whole_numbers_behind_quantizers_may_be_two_steps_off(off_by, steps, is_suspect):
    assert has_suspects_across_quantizers(*off_by(lambda y: y + steps, QUANTIZED, noise(200))) is is_suspect


@pytest.mark.parametrize(("gain", "is_suspect"), [(1.018, False), (1.022, True)])
def test_floats_behind_quantizers_may_be_two_percent_off(off_by, gain, is_suspect):
    assert has_suspects_across_quantizers(*off_by(lambda y: y * gain, DEQUANTIZED, noise(200))) is is_suspect


# --- Are failing nodes the user's bug?


@pytest.mark.parametrize(("error", "spoils"), [(0.9e-6, False), (1.1e-6, True)])
def test_a_bug_must_move_the_outputs_twice_as_far_as_rounding_in_its_place(off_by, error, spoils):
    """The control moves these outputs by 5e-7."""
    comparator, case = off_by(lambda y: y * (1 + error), doubling("double"), np.ones(200), tolerance=1e-7)
    whole = SimpleNamespace(case=case, comparator=comparator, trial=comparator.trial(case))
    assert weigh(whole, [0], comparator) == (pytest.approx(error), spoils)


@pytest.mark.parametrize(("left", "is_cured"), [(0.78e-2, True), (0.82e-2, False)])
def test_a_cure_that_leaves_nearly_all_of_the_error_has_shown_nothing(left, is_cured):
    comparator = SimpleNamespace(metric=Metric())
    before = SimpleNamespace(relative_error=1e-2, trial=FAILED, change=Change(), comparator=comparator)
    assert bugs._is_clearly_cured(before, SimpleNamespace(relative_error=left, trial=PASSED)) is is_cured


@pytest.mark.parametrize(("left_by_setting", "hides_another"), [(0.09, True), (0.11, False)])
def test_a_setting_hides_another_bug_if_it_halves_what_pinning_leaves(monkeypatch, left_by_setting, hides_another):
    setting, pinning = Change(added=(("opt", "none"),)), Change(pinned=("n0",))
    monkeypatch.setattr(bugs, "_pin_all_places", lambda whole, bug: pinning)
    whole = SimpleNamespace(trial=FAILED, run_with=lambda change: SimpleNamespace(relative_error=0.2, trial=FAILED))
    cure = bugs.Remedy(setting, SimpleNamespace(relative_error=left_by_setting))
    remedy = bugs._prefer_pinning_if_more_is_hidden(whole, SimpleNamespace(suspected=[]), cure)
    assert remedy.change is (pinning if hides_another else setting)


@pytest.mark.parametrize(("of_reference", "nearer"), [(0.044, "target"), (0.036, "")])
def test_the_original_sides_with_a_side_that_is_four_times_nearer(of_reference, nearer):
    experiment = SimpleNamespace(has_original=True, judge=lambda error: Trial(Status.FAILED, relative_error=error))
    trial = SimpleNamespace(outcomes={"reference": of_reference, "target": 0.01})
    assert bugs._side_nearer_to_original(SimpleNamespace(experiment=experiment, trial=trial, change=Change())) == nearer


@pytest.mark.parametrize(
    ("at_first", "now", "is_kept"),
    [(0.5, 0.021, True), (0.5, 0.019, False), (0.015, 0.011, True), (0.015, 0.009, False)],
)
def test_a_search_keeps_a_large_error_large(at_first, now, is_kept):
    earlier, later = (Failure("values", relative_error=error, gap=1) for error in (at_first, now))
    assert later.as_large_as(earlier) is is_kept


# --- Is a lossy conversion right?


OPEN = Ruling.MEASURES_DISAGREE


def ruling_on(kind=Kind.UNKNOWN, **figures):
    metric = Metric(is_lossy=True, outputs={"y": Output(kind)})
    return metric.on_output("y", Figures(counted=1, **figures), Tolerance(0.15))


def labels_with(agreeing, rows, centred_error=0.0, kl=0.0):
    true_labels = Counter({"one": rows // 2, "other": rows - rows // 2})
    return {Reading(1): Labels(rows, agreeing, kl * rows, 0, true_labels, Spread(centred_error**2, 1))}


def ruling_on_scores(agreeing=1000, rows=1000, centred_error=0.1, kl=0.0, is_beyond=False):
    return ruling_on(is_beyond=is_beyond, may_be_scores=True, by_reading=labels_with(agreeing, rows, centred_error, kl))


@pytest.mark.parametrize(
    ("agreeing", "of_labels", "of_scores"), [(981, Ruling.RIGHT, Ruling.RIGHT), (979, Ruling.WRONG, OPEN)]
)
def test_labels_hold_if_nearly_all_agree(agreeing, of_labels, of_scores):
    assert ruling_on(is_float=False, by_reading=labels_with(agreeing, 1000)) is of_labels
    assert ruling_on_scores(agreeing) is of_scores


@pytest.mark.parametrize(
    ("agreeing", "centred_error", "ruling"),
    [
        (860, 0.03, Ruling.RIGHT),
        (840, 0.03, OPEN),
        (950, 0.045, Ruling.RIGHT),
        (950, 0.055, OPEN),
        (0, 0.0045, Ruling.RIGHT),
        (0, 0.0055, OPEN),
    ],
)
def test_tied_labels_may_flip_if_the_scores_have_barely_moved(agreeing, centred_error, ruling):
    assert ruling_on_scores(agreeing, centred_error=centred_error) is ruling


@pytest.mark.parametrize(("centred_error", "ruling"), [(0.23, OPEN), (0.27, Ruling.WRONG)])
def test_scores_have_changed_beyond_a_centred_error_of_a_quarter(centred_error, ruling):
    assert ruling_on_scores(agreeing=900, centred_error=centred_error) is ruling
    assert ruling_on_scores(agreeing=4, rows=4, centred_error=centred_error, is_beyond=True) is ruling


@pytest.mark.parametrize(("kl", "ruling"), [(0.09, OPEN), (0.11, Ruling.WRONG)])
def test_scores_have_changed_beyond_a_divergence_of_a_tenth(kl, ruling):
    assert ruling_on_scores(agreeing=4, rows=4, kl=kl, is_beyond=True) is ruling


@pytest.mark.parametrize(("rows", "ruling"), [(32, OPEN), (31, Ruling.WRONG)])
def test_too_few_agreeing_labels_do_not_speak_for_changed_scores(rows, ruling):
    assert ruling_on_scores(agreeing=rows, rows=rows, kl=1, is_beyond=True) is ruling


@pytest.mark.parametrize(("cosine", "ruling"), [(0.991, OPEN), (0.989, Ruling.WRONG)])
def test_an_embedding_beyond_the_tolerance_may_be_right_if_it_keeps_its_direction(cosine, ruling):
    assert ruling_on(Kind.EMBEDDING, is_beyond=True, cosine=cosine) is ruling


@pytest.mark.parametrize(("largest", "ruling"), [(0.45, Ruling.RIGHT), (0.55, Ruling.WRONG)])
def test_a_state_is_wrong_by_itself_only_if_it_is_far_off(largest, ruling):
    assert ruling_on(Kind.STATE, is_beyond=True, largest=largest) is ruling


# --- The control of a metric


@pytest.mark.parametrize(("gain", "follows"), [(0.55, True), (0.45, False)])
def test_scores_follow_the_truth_if_they_keep_half_of_its_variation(gain, follows):
    truth = np.array([[9.0], [11.0]])
    assert Spread.of(truth, 3 + gain * truth).follows_truth is follows


# --- Has a decoder chosen another token at a near tie?


@pytest.mark.parametrize(
    ("largest", "tolerance", "lead", "is_clear"),
    [
        (10, 1e-3, 0.018, False),
        (10, 1e-3, 0.022, True),
        (10, 0.15, 0.18, False),
        (10, 0.15, 0.22, True),
        (100, 0.15, 0.23, False),
        (100, 0.15, 0.27, True),
    ],
)
def test_a_near_tie_is_within_the_tolerance_and_small(largest, tolerance, lead, is_clear):
    logits = np.array([[largest, largest - lead]])
    [pick] = find_picks(Pair(logits, logits[:, ::-1], np.ones((1, 2), bool)), Tolerance(tolerance))
    assert pick.is_clear is is_clear


# --- Is the model itself at fault?


@pytest.mark.parametrize(("gain", "verdict"), [(0.07, "model"), (0.14, "fails_on_both")])
def test_a_repaired_batch_must_give_each_row_nearly_what_it_gets_alone(gain, verdict):
    nodes = "r = Reshape (x, shape) sum = ReduceSum (r, first) others = Sub (sum, r) part = Mul (others, gain) y = Add (r, part)"
    model = parse(f"g (float[N,4] x) => (float[N,4] y) {{ {nodes} }}", shape=[1, 4], first=[0], gain=np.float32(gain))
    assert reducer.reduce(**support.write(model, {"x": np.ones((2, 4), np.float32)}), target="cpu").verdict == verdict
