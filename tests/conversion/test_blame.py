"""The regions that are blamed are the fewest without which the converted model is wrong."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from reducer.conversion import blame
from reducer.conversion.blame import Restorations, Samples
from reducer.model.case import Case
from reducer.standalone.compare import Tolerance
from tests.conversion.models import FEED, WEIGHTS, layers, of_original, paired, regions_of
from tests.support import parse


def chain(gains):
    """Ten regions, v1 to v10, that each multiply by 1.1, and also by their entry in `gains`."""
    nodes = " ".join(f"v{at} = Mul ({f'v{at - 1}' if at > 1 else 'x'}, g{at})" for at in range(1, 11))
    weights = {f"g{at}": np.float32(1.1 * gains.get(at, 1)) for at in range(1, 11)}
    return parse(f"g (float[16,32] x) => (float[16,32] v10) {{ {nodes} }}", **weights)


def restorations(on_cpu, regions):
    return Restorations(regions, Samples([FEED], on_cpu.reference.run(regions.pair.original, 60)), on_cpu)


@pytest.mark.parametrize("faulty", [[1], [10], [3, 8], [4, 5, 6]], ids=str)
def test_exactly_the_faulty_regions_are_blamed_even_if_they_are_ranked_last(on_cpu, faulty):
    regions = regions_of(on_cpu, chain({}), chain(dict.fromkeys(faulty, 1.02)))
    worst_last = blame.rank_by_local_error(regions)[::-1]
    chosen, in_8_bits = blame.find_fewest_regions(restorations(on_cpu, regions), worst_last, wants_8_bits=False)
    assert (set(chosen), in_8_bits) == (set(of_original(f"v{at}" for at in faulty)), [])


@pytest.mark.parametrize(("gain", "blamed"), [(1.0005, ["v3"]), (1.0008, ["v3", "v8"])])
def test_a_small_fault_is_blamed_only_if_it_leaves_the_model_no_margin(on_cpu, gain, blamed):
    regions = regions_of(on_cpu, chain({}), chain({3: 1.02, 8: gain}))
    trials, ranked = restorations(on_cpu, regions), blame.rank_by_local_error(regions)
    assert ranked[:2] == of_original(["v3", "v8"])
    assert trials.works(of_original(["v3"]))
    assert blame.find_fewest_regions(trials, ranked, wants_8_bits=False) == (of_original(blamed), [])


def test_nothing_is_blamed_if_no_ranked_region_helps(on_cpu):
    trials = restorations(on_cpu, regions_of(on_cpu, chain({}), chain({3: 1.02})))
    assert blame.find_fewest_regions(trials, of_original(["v1", "v2", "v4"]), wants_8_bits=False) == ([], [])


@pytest.mark.parametrize(("share", "in_8_bits"), [(0.1, ["w_original"]), (0.001, [])])
def test_a_weight_goes_into_8_bits_only_if_the_model_stays_right(on_cpu, share, in_8_bits):
    comparator = replace(on_cpu, tolerance=Tolerance(share))
    regions = regions_of(comparator, layers(), layers(w=WEIGHTS["w"] * 1.3))
    found = blame.find_fewest_regions(restorations(comparator, regions), of_original("abcy"), wants_8_bits=True)
    assert found == (["c_original"], in_8_bits)


def test_a_small_error_that_reaches_the_output_ranks_before_a_large_one_that_is_damped(on_cpu):
    def model(damped, direct):
        nodes = "a = Mul (x, damped) b = Mul (a, tiny) c = Mul (x, direct) d = Add (b, c)"
        rest = "e = Neg (d) f = Sin (e) h = Neg (f) i = Tanh (h) y = Neg (i)"
        weights = {"damped": np.float32(damped), "direct": np.float32(direct), "tiny": np.float32(1e-3)}
        return parse(f"g (float[16,32] x) => (float[16,32] y) {{ {nodes} {rest} }}", **weights)

    regions = regions_of(on_cpu, model(5, 2), model(5.5, 2.02))
    assert blame.rank_by_local_error(regions)[:2] == of_original("ac")
    assert blame.rank_by_effect(regions, regions.pair.original, on_cpu)[:2] == of_original("ca")


def test_the_region_that_keeps_a_model_from_loading_is_found_by_names(on_cpu):
    broken = layers(w=WEIGHTS["w"].astype(np.float16))
    pair = paired(on_cpu, layers(), broken)
    regions = blame.regions_by_name(pair, on_cpu.recorder)
    ranked = blame.rank_by_error_text(regions, on_cpu.reference.run(pair.converted, 60).fault.text)
    assert ranked == of_original("caby")
    trials = restorations(on_cpu, regions)
    assert trials.find_fewest(ranked, trials.runs) == ["c_original"]


@pytest.mark.parametrize(
    ("count", "worst", "state", "searched"),
    [
        (2, 0, {}, [0, 1]),
        (8, 0, {}, [0, 1, 2, 4, 5, 6]),
        (8, 3, {}, [0, 1, 3, 4, 5, 6]),
        (8, 0, {"x": "y"}, [0, 1, 2, 3, 4, 5, 6, 7]),
    ],
)
def test_a_quarter_of_the_samples_is_held_out_but_never_the_worst(count, worst, state, searched):
    assert blame.searched_samples(Case(layers(), (FEED,) * count, state=state), worst) == searched


@pytest.mark.parametrize("free_bytes", [1 << 40, 0], ids=["in files", "with a full disk"])
def test_a_trial_gives_the_results_of_the_model_that_is_written(on_cpu, monkeypatch, free_bytes):
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=free_bytes))
    regions = regions_of(on_cpu, layers(), layers(w=WEIGHTS["w"] * 1.3))
    chosen, weights = of_original("c"), of_original("w")
    tried = regions.restore_for_trial(chosen, weights, on_cpu.target.pool.folder)
    cases = tried, regions.restore(chosen, weights), regions.restore(chosen)
    (of_tried,), (written,), (in_float32,) = (on_cpu.target.run(case, 60).runs[0] for case in cases)
    np.testing.assert_allclose(of_tried, written, atol=1e-6)
    assert np.abs(of_tried - in_float32).max() > 1e-4
    assert ("Cast" not in [node.op_type for node in tried.nodes]) == bool(free_bytes)


def test_exact_regions_cost_the_ranking_no_run(on_cpu, monkeypatch):
    regions = regions_of(on_cpu, chain({}), chain({3: 1.02, 8: 1.1}))
    measured, measure = [], blame._measure_effects
    monkeypatch.setattr(blame, "_measure_effects", lambda *given: measured.extend(given[2]) or measure(*given))
    ranked = blame.rank_by_effect(regions, regions.pair.original, on_cpu.with_metric(feeds=[FEED]))
    assert measured == ranked[:2] == of_original(["v8", "v3"]) and len(ranked) == 10
