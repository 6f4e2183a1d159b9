"""A fixed model is right beyond the user's samples, and there is one even where no single file can be right."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

import reducer
from corpus import bugs
from reducer.cure import parts, rewrites
from reducer.cure.change import Change
from reducer.diagnose import fix
from reducer.explain import locate
from reducer.explain.findings import Measured
from reducer.runtime import side_settings, sides
from tests import support
from tests.support import noise, parse, standin

OPENVINO = "openvino-native,INFERENCE_PRECISION_HINT=f32"


def run(path, **feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, feed)


def assert_same_model(source="model.onnx", **feed):
    for wanted, got in zip(run(source, **feed), run("fixed.onnx", **feed)):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("node", "other"),
    [
        ("Softplus (x)", np.full((2, 6), 200)),
        ("ReduceLogSumExp (x, one)", np.full((2, 6), -np.inf)),
        ("ReduceLogSumExp (x, one)", np.zeros((0, 6))),
    ],
)
def test_a_rewrite_holds_for_large_masked_and_empty_inputs(node, other):
    model = parse(f"g (float[N,6] x) => (float[N,?] y) {{ y = {node} }}", 18, one=[1])
    result = reducer.reduce(
        **support.write(model, {"x": noise(4, 6)}), target=standin(node.split()[0]), fix="fixed.onnx"
    )
    assert result.verdict == "bug"
    if result.findings["fix"] or "Softplus" in node:
        assert_same_model(x=other.astype(np.float32))


def test_a_fusion_is_kept_apart_in_a_way_that_takes_an_empty_tensor():
    nodes = "kept = Compress <axis = 1> (x, keep) t = Transpose (kept) y = MatMul (t, v)"
    model = parse(f"g (float[6,N] x, bool[N] keep) => (float[?] y) {{ {nodes} }}", 13, v=noise(6))
    given = support.write(model, {"x": noise(6, 5), "keep": np.ones(5, bool)})
    target = bugs.target_with_bug(bugs.load("transposed_times_vector"))
    assert reducer.reduce(**given, target=target, fix="fixed.onnx").findings["fix"]["right"]
    assert_same_model(x=noise(6, 5), keep=np.zeros(5, bool))


def test_a_rewrite_does_not_believe_the_sizes_that_a_model_declares_inside():
    nodes = 't = Tanh (x) y = Conv <auto_pad = "SAME_UPPER", strides = [2]> (t, w)'
    model = parse(f"g (float[1,1,N] x) => (float[1,1,?] y) <float[1,1,16] t> {{ {nodes} }}", w=noise(1, 1, 3))
    with pytest.raises(rewrites.CannotRewrite):
        rewrites.apply(model, {"y": "given their pads in numbers"})


def test_a_restored_region_is_right_for_other_inputs_too():
    ports, weights = "g (float[N,8] x, float[N,1] gain) => (float[N,8] y)", {"w": noise(8, 8)}
    onnx.save(parse(ports + "{ p = MatMul (x, w) q = Mul (p, gain) y = Sigmoid (q) }", **weights), "original.onnx")
    model = parse(ports + "{ a = Mul (x, gain) b = MatMul (a, w) y = Relu (b) }", **weights)
    given = support.write(model, {"x": noise(5, 8), "gain": np.ones((5, 1), np.float32)})
    fixed = reducer.reduce(**given, original="original.onnx", target="cpu", fix="fixed.onnx").findings["fix"]
    assert fixed["bytes_original"] == Path("original.onnx").stat().st_size and fixed["seconds_original"]
    assert_same_model("original.onnx", x=noise(3, 8), gain=noise(3, 1))


def test_an_overflow_is_cured_wherever_the_same_nodes_stand():
    norms = " ".join(f"s{n} = Mul ({n}, {n}) m{n} = ReduceMean (s{n}) r{n} = Sqrt (m{n})" for n in "ab")
    case, names = support.as_case(parse(f"g (float[4] a, float[4] b) => (float[1] ra, float[1] rb) {{ {norms} }}"), {})
    neutral = {name: key for key, name in names.originals.items()}
    widened = locate.with_same_patterns(case, [neutral["sa"], neutral["ma"]])
    assert sorted(map(names.restore, widened)) == ["ma", "mb", "sa", "sb"]


@support.needs_openvino_native
def test_a_resize_that_openvino_gets_wrong_is_right_at_every_size():
    node = 'y = Resize <axes = [2,3], keep_aspect_ratio_policy = "not_larger", mode = "linear"> (x, "", "", box)'
    model = parse(f"g (float[1,2,H,W] x) => (float[1,2,?,?] y) {{ {node} }}", 19, 9, box=[12, 12])
    result = reducer.reduce(**support.write(model, {"x": noise(1, 2, 16, 24)}), target=OPENVINO, fix="fixed.onnx")
    assert result.findings["fix"]["right"] and not result.findings["fix"]["parts"]
    tall = {"x": noise(1, 2, 31, 7)}
    assert reducer.compare("fixed.onnx", original="model.onnx", inputs=tall, target=OPENVINO).exit_code == 0


@support.needs_openvino_native
def test_a_node_that_no_file_can_cure_gets_a_part_of_its_own_and_the_printed_lines_run_them():
    nodes = "t = Tanh (x) d = Det (t) s = ReduceSum <keepdims = 0> (t) y = Add (d, s)"
    model = parse(f"g (float[N,N] x) => (float y, float[N,N] t) {{ {nodes} }}")
    result = reducer.reduce(**support.write(model, {"x": noise(5, 5)}), target=OPENVINO, fix="fixed.onnx")
    found = result.findings["fix"]
    assert [part["side"].split(",")[0] for part in found["parts"]] == ["openvino-native", "cpu", "openvino-native"]
    assert support.operators(found["parts"][1]["file"]) == ["Det"]
    assert {Path(part["file"]) for part in found["parts"]} <= set(result.private)
    # OpenVINO must stay out of this process. It leaves a freed signal stack behind, so a later Ctrl-C would crash it.
    np.save("x.npy", noise(7, 7))
    setup = ["import sys, numpy", "sys.modules['openvino.tools.ovc'] = None"]  # importing that would send telemetry
    use = "numpy.save('y.npy', run({'x': numpy.load('x.npy')})['y'])"
    subprocess.run([sys.executable, "-c", "\n".join([*setup, *found["python"], use])], check=True)
    assert np.load("y.npy") == pytest.approx(run("model.onnx", x=noise(7, 7))[0], rel=1e-4)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("a = Det (x) y = Neg (a)", [["Det"], ["Neg"]]),
        ("a = Det (x) n = Neg (x) b = Det (n) y = Add (a, b)", [["Neg"], ["Det", "Det"], ["Add"]]),
        ("k = Abs (w) m = Mul (x, k) a = Det (m) y = Mul (a, k)", [["Abs", "Mul"], ["Det"], ["Abs", "Mul"]]),
    ],
)
def test_the_parts_are_the_fewest(nodes, expected):
    case, _ = support.as_case(
        parse(f"g (float[2,2] x) => (float y) {{ {nodes} }}", w=np.float32(2)), {"x": noise(2, 2)}
    )
    failing = [index for index, node in enumerate(case.nodes) if node.op_type == "Det"]
    found = parts.split(case, failing, lambda _, names: {})  # all ranks can be inferred, so nothing has to run
    assert [[node.op_type for node in part.model.graph.node] for part in found] == expected


def test_where_only_some_causes_have_a_cure_the_file_holds_those_and_says_what_is_left():
    model = parse("g (float[4,6] x) => (float[4,6] y, float[4,6] z) { y = Softsign (x) [hard] z = Tanh (x) }", 18)
    result = reducer.reduce(
        **support.write(model, {"x": noise(4, 6)}), target=standin("Softsign Tanh"), fix="fixed.onnx"
    )
    assert (result.findings["fix"]["right"], result.findings["fix"]["uncured"]) == (False, ["hard"])
    assert "Softsign" not in support.operators("fixed.onnx") and "NOT yet right" in result.summary
    assert_same_model(x=noise(4, 6))


@pytest.mark.parametrize(
    ("seconds", "chosen"), [([0.011, 0.001], 0), ([0.030, 0.012, 0.001], 1), ([0.030, 0.028, 0.1], 0)]
)
def test_a_cure_that_is_clearly_slower_than_the_model_gives_way_to_a_faster_one(seconds, chosen):
    changes = [Change(opset=(number,)) for number in range(len(seconds))]

    def write(change, path, most_seconds):
        before, after = (Measured(0, time, 0) for time in (0.01, seconds[change.opset[0]]))
        return SimpleNamespace(change=change, before=before, after=after) if after.seconds <= most_seconds else None

    whole = SimpleNamespace(side=sides.parse("cpu"), comparator=SimpleNamespace(should_stop=lambda: False))
    assert fix._write_fastest(SimpleNamespace(write=write, whole=whole), changes, Path()).change == changes[chosen]


def test_sessions_without_the_engine_cache_still_find_the_calibration_table():
    side = sides.parse("trt,trt_int8_calibration_table_name=table,trt_engine_cache_path=engines")
    assert side_settings.for_any_model(side).options == {
        "trt_int8_calibration_table_name": str(Path("engines/table").absolute())
    }


@support.needs_openvino_native
def test_ties_that_openvino_orders_wrongly_at_open_sizes_are_not_called_rounding():
    nodes = "h = MatMul (x, w) s = Clip (h, low, high) v, i = TopK (s, k) y = Gather (table, i)"
    weights = {"w": 2 * noise(16, 40), "low": np.float32(0), "high": np.float32(6), "k": [3], "table": noise(40, 4)}
    model = parse(f"g (float[N,16] x) => (float[N,3,4] y) {{ {nodes} }}", **weights)
    result = reducer.reduce(**support.write(model, {"x": noise(20, 16)}), target=OPENVINO)
    assert result.verdict == "bug" and "TopK" in support.operators()


@support.needs_openvino_native
def test_a_rewrite_whose_positions_do_not_fit_16_bits_is_not_used():
    nodes = 'r = Resize <mode = "linear", antialias = 1> (x, "", "", sizes) y = Conv (r, w)'
    model = parse(
        f"g (float[1,2,H,W] x) => (float[1,2,?,?] y) {{ {nodes} }}", 18, sizes=[1, 2, 16, 16], w=noise(2, 2, 3, 3)
    )
    target = "openvino-native,INFERENCE_PRECISION_HINT=bf16"
    result = reducer.reduce(**support.write(model, {"x": noise(1, 2, 48, 64)}), target=target, fix="fixed.onnx")
    fix = result.findings["fix"]
    if fix and not fix["parts"]:  # a processor without bfloat16 computes in float32, where the rewrite holds
        large = {"x": noise(1, 2, 600, 700)}
        assert reducer.compare("fixed.onnx", original="model.onnx", inputs=large, target=fix["side"]).exit_code == 0
    assert result.verdict == "bug"
