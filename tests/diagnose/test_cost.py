"""--slower and --memory. Most tests replace the clock by a table, so that they do not depend on the machine."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import reducer
from corpus import bugs
from reducer.model.case import Case, Recipe
from reducer.oracle import cost, node_times
from reducer.oracle.node_times import Kernel
from reducer.standalone import draws, gauges
from reducer.standalone.worker import Worker
from reducer.values import recipes
from tests import support
from tests.support import noise, parse

SLOW = {"reference": "cpu,opt=none", "target": "cpu,opt=basic"}  # the table makes the second side the costly one
FIXED_SECONDS, FIXED_BYTES = 1e-5, 8e6


@pytest.fixture
def table(monkeypatch):
    """Each node costs as much as its first operand is large. On the target, some operators cost this many times more."""
    factors = {}

    def node_costs(model, feed, is_target):
        for value in model.graph.input:
            if value.name in feed:
                value.CopyFrom(
                    onnx.helper.make_tensor_value_info(
                        value.name, value.type.tensor_type.elem_type, feed[value.name].shape
                    )
                )
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        sizes = {
            one.name: np.prod([dim.dim_value or 1 for dim in one.type.tensor_type.shape.dim])
            for one in (*graph.input, *graph.value_info)
        }
        return {
            node.name: (
                node.op_type,
                float(sizes.get(node.input[0], 1)) * (factors.get(node.op_type, 1) if is_target else 1),
            )
            for node in graph.node
            if node.input
        }

    def is_costly(side):
        return side["opt"] == "basic" and side["feeding"].get("arena") != "0"

    def measure(worker, request, arrays, really=Worker._measure):
        if request["step"] == "hold":
            return really(worker, request, arrays)
        engine = worker.feeder.session
        session = engine.session
        model = (
            onnx.load(session._model_path, load_external_data=False)
            if session._model_path
            else onnx.load_from_string(session._model_bytes)
        )
        costs = node_costs(model, worker.feeds[0], is_costly(engine.side))
        if request["step"] == "memory":
            peak = FIXED_BYTES + 400 * max(size for _, size in costs.values())
            leaks = request["seconds"] and any(factors.get(f"{operator} leaks") for operator, _ in costs.values())
            return {"bytes": [FIXED_BYTES, peak, peak, peak, 50e6 if leaks else 0, 100]}
        events = [
            {
                "cat": "Node",
                "name": f"{name}_kernel_time",
                "dur": size / 100,
                "args": {"op_name": operator, "provider": "CPUExecutionProvider"},
            }
            for name, (operator, size) in costs.items()
        ]
        Path("profile.json").write_text(json.dumps(events))
        return {"seconds": FIXED_SECONDS + 1e-8 * sum(size for _, size in costs.values()), "profile": "profile.json"}

    def run_script(path, settings, *_):
        feed, figures = dict(np.load(path.with_suffix(".npz"))), []
        for role in ("reference", "target"):
            costs = node_costs(onnx.load(path.with_suffix(".onnx")), feed, is_costly(settings[role]))
            figures.append(
                sum(size for _, size in costs.values())
                * (1 + 99 * (role == "target" and bool(settings["seconds_for_growth"])))
            )
        return f"reference: {figures[0]}\ntarget: {figures[1]}\n{'REPRODUCED' if figures[1] >= settings['ratio'] * figures[0] else 'NOT'}"

    monkeypatch.setattr(Worker, "_measure", measure)
    monkeypatch.setattr("reducer.runtime.witness.run_whole_script", run_script)
    return factors


def chain(*operators, rows=512):
    """Nodes one after the other, each named after its operator and its place, between some cheap ones."""
    lines, last = [], "x"
    for place, operator in enumerate(["Abs", "Neg", "Sin", *operators, "Cos", "Tanh"]):
        lines.append(f"[{operator}_{place}] secret_{place} = {operator} ({last}{', slope' * (operator == 'PRelu')})")
        last = f"secret_{place}"
    model = parse(f"g (float[{rows},256] x) => (float[{rows},256] {last}) {{ {' '.join(lines)} }}", slope=noise(256))
    return support.write(model, {"x": noise(rows, 256)})


def test_the_slow_node_is_named_reduced_and_cured(table):
    table["PRelu"] = 30
    result = reducer.reduce(**chain("PRelu"), **SLOW, slower=2, fix="fixed.onnx")
    found = result.findings
    assert (result.exit_code, result.verdict, found["nodes"]) == (0, "slow", ["PRelu_3"]), result.summary
    assert found["failure"]["kind"] == "slow" and found["failure"]["ratio"] == pytest.approx(35 / 6, rel=0.01)
    assert (
        found["causes"][0]["share"] == pytest.approx(1)
        and found["fix"]["right"]
        and found["cost"]["ratio_after_fix"] < 2
    )
    values = np.load("repro.npz")["x0"].size
    assert 1000 < values < 512 * 256 / 8  # it has shrunk, and still holds a gap of 0.4 ms
    text = Path("repro.md").read_text()
    assert (
        "# [Performance] PRelu" in text and "### Is this a quantized model?" in text and gauges.processor_name() in text
    )
    assert (
        not support.holds_text("secret", *support.SHARED_FILES)
        and "Time along your model" in Path("private-repro.html").read_text()
    )


def test_each_cause_and_each_place_gets_its_share(table):
    table.update(Softsign=21, Erf=11, Exp=1.2)
    found = reducer.reduce(**chain("Softsign", "Exp", "Erf", "Softsign"), **SLOW, slower=2).findings
    assert [cause["nodes"] for cause in found["causes"]] == [["Softsign_3", "Softsign_6"], ["Erf_5"]]
    assert [cause["share"] for cause in found["causes"]] == pytest.approx([0.8, 0.2], abs=0.01)
    assert Path("repro-2.zip").exists() and list(found["causes"][0]["shares"].values()) == pytest.approx(
        [0.4, 0.4], abs=0.01
    )


def test_without_a_profile_the_model_is_halved(table, monkeypatch):
    monkeypatch.setattr(node_times, "profile", lambda *_: None)
    table["Erf"] = 90
    assert reducer.reduce(**chain(*["Sin"] * 9, "Erf", *["Cos"] * 14), **SLOW, slower=2).findings["nodes"] == ["Erf_12"]


@pytest.mark.parametrize(("factor", "verdict", "gate"), [(6.5, "agree", 0), (7.5, "slow", 1)])
def test_the_ratio_is_the_whole_models(table, factor, verdict, gate):
    table["Erf"] = factor
    assert reducer.reduce(**chain("Erf"), **SLOW, slower=2).verdict == verdict
    compared = reducer.compare(**chain("Erf"), **SLOW, slower=2)
    assert compared.exit_code == gate and ("--slower 2" in compared.summary) == bool(gate)


OTHER_OPERATORS = (
    "Erf Softsign Sigmoid Atan Sinh Asinh Exp Relu Elu Selu Celu Softplus HardSigmoid LeakyRelu Cosh HardSwish Softmax "
    "Sqrt Tan Reciprocal Log Floor Ceil Round Sign LogSoftmax Hardmax ThresholdedRelu Shrink"
)


@pytest.mark.parametrize(("count", "has_cause"), [(3, True), (29, False)])
def test_a_gap_that_is_spread_names_no_nodes(table, count, has_cause):
    others = OTHER_OPERATORS.split()[:count]
    table.update(dict.fromkeys(["Abs", "Neg", "Sin", "Cos", "Tanh", *others], 3))
    result = reducer.reduce(**chain(*others), **SLOW, slower=2)
    assert (result.verdict, result.exit_code, bool(result.findings["nodes"])) == ("slow", 1 - has_cause, has_cause)


def test_a_peak_is_reduced_and_a_setting_of_the_arena_cures_it(table, monkeypatch):
    monkeypatch.setattr("reducer.cure.workarounds.find", lambda *_: None)
    table["Erf"] = 6
    result = reducer.reduce(**chain("Erf"), **SLOW, memory=2, fix="fixed.onnx")
    assert (result.exit_code, result.verdict, result.findings["nodes"]) == (0, "memory", ["Erf_3"])
    assert (
        result.findings["fix"]["side"].endswith("arena=0") and "options.enable_cpu_mem_arena = False" in result.summary
    )


@pytest.mark.parametrize(("rows", "verdict"), [(15, "agree"), (19, "memory")])
def test_a_few_megabytes_are_no_failure(table, rows, verdict):
    table["Erf"] = 10  # the gaps are 13.8 MB and 17.5 MB
    assert reducer.reduce(**chain("Erf", rows=rows), **SLOW, memory=2).verdict == verdict


def test_memory_that_keeps_growing_fails_on_both_sides_too(table):
    table["Erf leaks"] = True
    result = reducer.reduce(**chain("Erf"), **SLOW, memory=2)
    assert (result.verdict, result.findings["nodes"], result.findings["cost"]["grows"]) == ("memory", ["Erf_3"], True)


@pytest.mark.parametrize(("held", "growth"), [(lambda run: 1000 * run, 1000), (lambda run: 9000 * (run > 700), 0)])
def test_a_step_is_no_growth(held, growth):
    gauge, runs = gauges.MemoryGauge(None), []
    gauge.read = lambda: (held(len(runs)),) * 2
    *_, grown, count = gauge.over_runs([lambda: runs.append(1)], 60)
    assert grown / count == pytest.approx(growth, rel=0.01)


def test_a_slow_conversion_gets_only_its_slow_region_restored(table):
    from onnxruntime.quantization import quantize_dynamic

    table["ConvInteger"] = 80
    nodes = "[conv] c = Conv (x, kernel) [relu] r = Relu (c) [product] y = MatMul (r, weights)"
    given = support.write(
        parse(
            f"g (float[1,2,64,64] x) => (float[1,2,64,4] y) {{ {nodes} }}",
            kernel=noise(2, 2, 1, 1),
            weights=noise(64, 4),
        ),
        {"x": noise(1, 2, 64, 64)},
    )
    quantize_dynamic(given["model"], "int8.onnx", weight_type=onnx.TensorProto.UINT8)
    result = reducer.reduce(
        "int8.onnx", original=given["model"], inputs=given["inputs"], target=SLOW["target"], slower=4, fix="fixed.onnx"
    )
    assert (result.exit_code, result.verdict, result.findings["conversion"]["original_nodes"]) == (
        1,
        "conversion",
        ["conv"],
    ), result.summary
    assert result.findings["fix"]["right"] and "MatMulInteger" in {
        node.op_type for node in onnx.load("fixed.onnx").graph.node
    }


@pytest.mark.parametrize(
    ("control", "target", "is_settled"),
    [
        ([1.0, 1.1, 1.0], [2.1, 2.2, 2.1], True),
        ([1.0, 1.9, 1.9], [2.1, 2.2, 2.1], False),  # the reference itself is often nearly as slow
        ([1.0, 1.9, 1.9], [9.0, 9.5, 9.0], True),
        ([1.1, 1.2, 1.1], [1.7, 1.8, 1.7], True),
        ([1.3, 1.4, 1.3], [1.7, 1.8, 1.7], False),  # the reference may be faster than its best so far
    ],
)
def test_noise_leaves_a_near_thing_open(control, target, is_settled):
    assert cost.settles([1.0, 1.0, 1.1], control, target, 2) is is_settled


@pytest.mark.parametrize(("spread", "verdict", "gate"), [(1.1, "agree", 0), (1.2, "undecided", 2)])
def test_a_noisy_machine_decides_nothing(monkeypatch, spread, verdict, gate):
    seconds = {"reference": 1.0, "control": spread, "target": 1.9}
    monkeypatch.setattr(cost.Gauge, "_time", lambda _, role, *more: seconds[role])
    assert reducer.reduce(**chain(rows=2), **SLOW, slower=2).verdict == verdict
    assert reducer.compare(**chain(rows=2), **SLOW, slower=2).exit_code == gate


def test_a_kernel_is_traced_to_its_node_through_a_fusion():
    nodes = "[n1] v1 = Conv (x, w) [n2] v2 = MatMul (v1, w) [n3] v3 = Add (v2, x) [n4] v4 = LayerNormalization (v3, w)"
    case = Case(parse(f"g (float[1] x, float[1] w) => (float[1] v4) {{ {nodes} }}"), ({},))
    kernels = [
        ("v1_nchwc", "Conv"),
        ("ReorderOutput", "ReorderOutput"),
        ("fused n2/MatMulAddFusion", "Gemm"),
        ("SkipLayerNormalization", "SkipLayerNormalization"),
    ]
    found = node_times.assign([Kernel(*one, "cpu", 2**at) for at, one in enumerate(kernels)], case)
    assert dict(found.seconds) == {0: 3, 1: 4, 3: 8}


@pytest.mark.parametrize(
    "recipe",
    [Recipe("whole", -4, 4, repeats=False), Recipe("noise", 0, offset=2, spread=4), Recipe("fine", repeats=False)],
)
def test_the_script_draws_the_very_inputs_that_were_measured(recipe):
    array = recipes.draw(recipe, onnx.TensorProto.FLOAT, (40, 90), "salt")
    how = recipes.for_a_script(Recipe(**{**vars(recipe), "salts": ("salt",)}), array)
    assert np.array_equal(draws.draw_input(json.loads(json.dumps(how))), array)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slower": 0.5}, "ratio above 1"),
        ({"slower": 2, "memory": 2}, "one at a time"),
        ({"slower": 2, "target": "cpu,threads=4"}, "cores=N"),
        ({"memory": 2, "target": "onnx-reference"}, "cannot be measured"),
        ({"slower": 2, "reference": "none"}, "has to be one"),
    ],
)
def test_what_cannot_be_measured_is_refused(options, message):
    with pytest.raises(reducer.UsageError, match=message):
        reducer.reduce(support.SOFTSIGN, **{"target": "cpu", **options})


@pytest.mark.processes
def test_a_real_slowdown_and_its_script_from_the_archive():
    bug = bugs.load("slow/average_pool_with_ceil_mode")
    release = "" if support.installed_release() == bug.last_release else f",ort={bug.last_release}"
    given = support.write(bug.model, {"map": noise(1, 32, 96, 96)})
    result = reducer.reduce(
        **given, reference=f"{bug.reference},cores=1", target=f"{bug.target},cores=1{release}", slower=2
    )
    assert result.verdict == bug.failure and [node.op_type for node in onnx.load("repro.onnx").graph.node] == bug.repro
    assert Path("repro.zip").stat().st_size < 30_000
    zipfile.ZipFile("repro.zip").extractall("unpacked")
    printed = subprocess.run([sys.executable, "unpacked/repro.py"], capture_output=True, text=True).stdout
    assert release or printed.splitlines()[-1] == "REPRODUCED", printed


def test_a_setting_that_both_sides_have_is_not_removed_as_a_cure(table, monkeypatch):
    table["Erf"] = 20
    really = Worker._measure

    def quick_with_all_cores(worker, request, arrays):
        found = really(worker, request, arrays)
        has_all = request["step"] == "time" and "cores" not in worker.feeder.session.side["feeding"]
        return {**found, "seconds": found["seconds"] / 100} if has_all else found

    monkeypatch.setattr(Worker, "_measure", quick_with_all_cores)
    monkeypatch.setattr("reducer.cure.workarounds.LEVELS", {"basic": ""})
    sides = {role: f"{side},cores=1" for role, side in SLOW.items()}
    result = reducer.reduce(**chain("Erf"), **sides, slower=2, fix="fixed.onnx")
    assert result.verdict == "slow" and "cores=1" in (result.findings["fix"] or {"side": "cores=1"})["side"]


def test_a_lucky_turn_does_not_clear_a_slow_target():
    assert not cost.settles([1.0] * 5, [1.0] * 5, [0.95, 1.3, 1.3, 1.3, 1.3], 1.15)
    assert cost.settles([1.0] * 5, [1.0] * 5, [0.95, 1.3, 1.0, 1.0, 1.0], 1.15)
