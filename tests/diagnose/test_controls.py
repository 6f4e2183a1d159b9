"""What keeps a reduction on the user's own failure, and within bounds once it has been stopped."""

import numpy as np
import onnx

import reducer
from reducer.oracle.failure import Failure, Status, Trial
from reducer.repro import simplify
from reducer.repro.simplify import HASTY_SESSIONS
from reducer.search.state import Oracle
from tests import support
from tests.support import noise, parse, standin


def test_a_repro_that_passes_with_the_users_axis_is_another_bug():
    """One fault needs the user's axis and three rows. The other is in the default axis, at any size."""
    model = parse("g (float[4,6] x) => (float[4,6] y) { y = Softmax <axis = 0> (x) }")
    target = standin(op="Softmax", when="len(x[0]) >= 3 or not session.nodes[0].attribute")
    result = reducer.reduce(**support.write(model, {"x": noise(4, 6)}), target=target)
    assert result.exit_code == 0, result.summary
    (fed,) = support.arrays()
    assert len(fed) >= 3, "with fewer rows, it shows only the fault in the default axis"


def test_after_a_stop_replacing_values_takes_a_bounded_number_of_sessions():
    """The fault needs every weight as it is, so each of the many candidates costs a session and is refused."""
    weights, x = {f"w{at}": noise(6, seed=at + 1) for at in range(60)}, noise(6)
    model = parse(f"g (float[6] x) => (float[6] y) {{ s = Sum (x, {', '.join(weights)}) y = Softsign (s) }}", **weights)
    when = f"np.allclose(x[0], {sum(weights.values(), x).tolist()}, atol=1e-4)"
    target = standin(effect="error", message="no kernel", when=when)
    result = reducer.reduce(**support.write(model, {"x": x}), target=target, time_limit=0)
    assert "stopped before all values were replaced" in result.summary
    assert HASTY_SESSIONS < result.findings["target_sessions"] < HASTY_SESSIONS + 30


def test_rounding_on_our_variation_of_the_inputs_is_no_answer_about_the_users():
    """The values lie on Floor's steps only once they have moved by one place, so only then does a tiny error flip them."""
    text = "g (float[8] x) => (float[8] y) { m = Mul (x, k) s = Sub (m, c) y = Floor (s) }"
    x = np.arange(1, 9, dtype=np.float32) + np.float32([0, 0.5] * 4)
    given = support.write(parse(text, k=np.full(8, 1, np.float32), c=np.float32([0.5, 0] * 4)), {"x": x})
    result = reducer.reduce(**given, target=standin(op="Mul", gain=1 - 2e-7))
    assert (result.exit_code, result.verdict) == (1, "agree"), result.summary
    assert "Your inputs pass. On a variation of them" in result.summary


def test_a_quantizer_that_the_target_has_deleted_is_a_bug_and_no_flipped_tie():
    """The fault needs both pairs of nodes, so it is gone from any stretch that is cut at a quantizer."""
    text = """g (float[4,6] x) => (float[4,6] y) { s = Sin (x)
        a = QuantizeLinear (s, fine, zero) b = DequantizeLinear (a, fine, zero)
        [coarse] c = QuantizeLinear (b, coarse, zero) y = DequantizeLinear (c, coarse, zero) }"""
    model = parse(text, fine=np.float32(0.01), coarse=np.float32(0.2), zero=np.int8(0))
    target = standin(op="QuantizeLinear", effect="deletes a quantizer")
    result = reducer.reduce(**support.write(model, {"x": noise(4, 6)}), target=f"{target},opt=none")
    assert result.exit_code == 0 and "coarse" in result.findings["nodes"], result.summary


def test_the_evaluator_does_not_turn_the_blame_where_it_shares_the_targets_bug():
    """Release 1.20.1 and ONNX's evaluator both count what ceil_mode adds. PyTorch and later releases do not."""
    pool = "AveragePool <kernel_shape = [3,3], strides = [2,2], ceil_mode = 1, count_include_pad = 1>"
    model = parse(f"g (float[1,2,6,6] x) => (float[1,2,3,3] y) {{ y = {pool} (x) }}")
    result = reducer.reduce(**support.write(model, {"x": noise(1, 2, 6, 6)}), target="cpu,ort=1.20.1", fix="fixed.onnx")
    assert result.summary.startswith("A bug: the target"), result.summary
    assert result.findings["third_opinion"] != "target" and result.findings["fix"]["right"]


def test_a_cure_that_barely_takes_rounding_across_the_limit_shows_no_bug():
    """Each Abs is just within the limit, and two in a row are not. Those two add a sixth of the error."""
    text = """g (float[8] x, float[8] z) => (float[8] y) { a = Abs (x) b = Abs (a) small = Mul (b, k)
        c = Abs (z) y = Add (c, small) }"""
    given = support.write(parse(text, k=np.float32(0.1)), {"x": np.ones(8, np.float32), "z": np.ones(8, np.float32)})
    result = reducer.reduce(**given, target=standin(op="Abs", gain=1.00097))
    assert (result.exit_code, result.findings["passes"]) == (1, False), result.summary
    assert "agrees" not in result.findings["answer"], result.summary


def test_a_search_does_not_slip_from_a_bug_to_a_tie_of_a_quantizer():
    model = parse("g (float[1] x) => (int8[1] y) { y = QuantizeLinear (x, s, z) }", s=np.float32(1), z=np.int8(0))
    bug, tie = (support.as_case(model, {"x": np.float32([x])})[0] for x in (99, 0.5))

    def fails_on_large_values_and_on_ties(case):
        steps = next(iter(case.feeds[0].values())) / onnx.numpy_helper.to_array(case.model.graph.initializer[0])
        return Trial(Status.FAILED, Failure("values")) if steps > 50 or steps % 1 == 0.5 else Trial(Status.PASSED)

    oracle = Oracle(fails_on_large_values_and_on_ties, None, None, None)
    assert [simplify.ignore_ties(oracle, bug).test(case).passed for case in (bug, tie)] == [False, True]
    assert not simplify.ignore_ties(oracle, tie).test(tie).passed
