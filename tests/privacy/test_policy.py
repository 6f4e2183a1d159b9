"""What stays of the original's values, from both commands, and for which reason."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import reducer
from reducer.values import policy
from tests import support
from tests.support import assert_clean_repro, noise, numbers, parse, receipt, standin

CROP = "g (float[400,400] photo, int64[2] a, int64[2] b) => (float[?,?] y) { y = Slice (photo, a, b) }"


def anonymized(model, feed=None, **more):
    result = reducer.anonymize(**support.write(model, feed), out="public.onnx", **more)
    assert result.exit_code == 0, result.summary
    support.assert_no_value_of_the_original(result, "public")
    return result


@pytest.mark.parametrize(
    "number",
    [
        *(np.float32(x) for x in (-7, 0.125, 1e-5, -1e4, 0.044715, 1.41421, -np.inf, np.finfo(np.float32).min, 65504)),
        *(np.float16(1e-3), np.float16(0.044715), np.int64(4096), np.int64(-(2**63)), np.int64(10**12), np.uint8(255)),
    ],
)
def test_a_number_that_everybody_uses_is_public(number):
    assert policy.is_public(np.full(3, number))
    assert not policy.is_public(np.array([number, 3], number.dtype))


@pytest.mark.parametrize("number", [np.float32(0.437), np.float32(9), np.int64(10**12 + 1), np.int64(2**63 - 1000)])
def test_any_other_number_is_not(number):
    assert not policy.is_public(np.array(number))


class TestAnonymize:
    def test_short_lists_of_whole_numbers_are_replaced(self):
        secrets = {
            "vip": np.array([4915112345678, 14155552671]),
            "salt": np.array(2654435761987),
            "k": np.array([7, 3, 8, 5]),
        }
        text = "g (int64[1] n) => (bool[2] y, int64[4] z) { y = Equal (n, vip) s = Mul (n, salt) z = Mul (s, k) }"
        anonymized(parse(text, **secrets))
        assert not any(np.array_equal(ours, theirs) for ours in support.arrays("public") for theirs in secrets.values())
        assert numbers("public").isdisjoint([4915112345678, 14155552671, 2654435761987])

    def test_what_nothing_reads_is_dropped_but_an_input_stays(self):
        text = "g (float[6] x, float[6] idle) => (float[6] y) { dead = Mul (x, w) y = Tanh (x) }"
        anonymized(parse(text, w=noise(6), unused=np.array([90210, 10001])))
        shared = onnx.load("public.onnx").graph
        assert (len(shared.node), len(shared.initializer), len(shared.input)) == (1, 0, 2)

    def test_a_table_that_feeds_a_size_is_data(self):
        table = np.array([19, 11, 23, 13, 17, 29])
        text = "g (int64[1] row) => (float[?] y) { n = Gather (table, row) y = ConstantOfShape (n) }"
        result = anonymized(parse(text, table=table), {"row": np.array([1])})
        assert numbers("public").isdisjoint([19, 23, 17, 29]) and not receipt(result, "size")
        (changed,) = result.findings["work"]["changed_outputs"]
        assert (changed["name"], changed["shape_before"]) == ("y", [11])
        assert f"'y' is {changed['shape_after']}, not [11]" in result.summary

    def test_so_is_a_table_of_plain_numbers_in_a_function(self):
        text = """g (int64[1] row) => (float[?] y) { y = acme.Sized (table, row) }
        <domain: "acme", opset_import: ["" : 17]> Sized (t, r) => (z) { n = Gather (t, r) z = ConstantOfShape (n) }"""
        table = np.array([1, 2, 2, 1, 0, 2, 1, 1, 0, 2])
        anonymized(parse(text, domains={"acme": 1}, table=table), {"row": np.array([1])})
        assert not np.array_equal(support.arrays("public")[-1], table)

    def test_a_fed_shape_is_replaced_by_one_that_fits(self):
        model = parse("g (float[3700] x, int64[2] s) => (float[?,?] y) { y = Reshape (x, s) }")
        assert "is [3700, 1], not [37, 100]" in anonymized(model, {"x": noise(3700), "s": np.array([37, 100])}).summary

    def test_of_a_table_only_the_entry_that_gives_a_shape_stays(self):
        text = "g (float[77] x) => (float[?,?] y) { n = Gather (table, row) s = Concat <axis = 0> (n, rest) y = Reshape (x, s) }"
        result = anonymized(parse(text, table=np.array([90210, 11, 60614]), row=np.array([1]), rest=np.array([-1])))
        assert receipt(result, "size") == [["11"]]
        assert numbers("public").isdisjoint([90210, 60614])

    def test_fed_bounds_that_only_work_together_are_found(self):
        model = parse(
            "g (int64 a, int64 b) => (int64[?] y) { t = Add (a, one) y = Range (t, b, one) }", one=np.array(1)
        )
        result = anonymized(model, {"a": np.array(1734567890123), "b": np.array(1734567890929)})
        assert result.findings["work"]["changed_outputs"][0]["shape_after"] == [1]

    def test_fed_bounds_are_replaced(self):
        anonymized(parse(CROP), {"photo": noise(400, 400), "a": np.array([37, 59]), "b": np.array([293, 359])})
        assert numbers("public").isdisjoint([37, 59, 293, 359])

    @pytest.mark.parametrize(
        ("nodes", "weights", "stays"),
        [
            ("y, z = Split (x, s)", {"s": np.array([1000, 369])}, "369"),
            ("q = SplitToSequence (x, s) y = SequenceAt (q, i)", {"s": np.array(37), "i": np.array(0)}, "37"),
            ("y = If (go) <then_branch = a () => (float[?] p) { p = Tile (x, n) }, else_branch = b () => (float[?] q) { q = Neg (x) }>", {"go": np.array(False), "n": np.array([11])}, "11"),
            ("y = Loop (n, , x) <body = b (int64 i, bool c, float[?] v) => (bool d, float[?] w) { d = Identity (c) w = Neg (v) }>", {"n": np.array(13)}, "13"),
            ("y = acme.Repeat <times = [11]> (x)", {}, "11"),
        ],
        ids=["split", "sequence", "branch not taken", "trip count", "attribute of a call"],
    )  # fmt: skip
    def test_a_run_finds_the_sizes_wherever_they_are(self, nodes, weights, stays):
        function = """<domain: "acme", opset_import: ["" : 17]>
            Repeat <times> (a) => (b) { n = Constant <value_ints: ints = @times> () b = Tile (a, n) }"""
        model = parse(f"g (float[1369] x) => (float[] y) {{ {nodes} }} {function}", domains={"acme": 1}, **weights)
        result = anonymized(model)
        assert [stays in values for values in receipt(result, "size")] == [True]
        assert result.findings["work"]["changed_outputs"] == []

    @pytest.mark.parametrize(
        ("nodes", "learned", "plainest"),
        [
            ("r = Sqrt (w) i = Cast <to = 7> (r) s = Concat <axis = 0> (i, i) y = Reshape (x, s)", [1369], [1408]),
            ("y = Resize (x, , w)", [2.5002], [2.5]),
            ("c = Ceil (w) n = Cast <to = 7> (c) s = ReduceSum (n) y = Tile (x, s)", [2.7, 0.4, 4.1], [3, 3, 3]),
            ("on = Cast <to = 9> (w) y = Compress (x, on)", [0, 0.3] * 150, [0] * 150 + [1] * 150),
        ],
        ids=["root", "scale", "durations", "mask"],
    )  # fmt: skip
    def test_floats_that_steer_a_shape_become_the_plainest_that_give_it(self, nodes, learned, plainest):
        result = anonymized(parse(f"g (float[1369] x) => (float[] y) {{ {nodes} }}", w=np.float32(learned)))
        assert sorted(support.arrays("public")[-1]) == plainest
        assert result.findings["work"]["changed_outputs"] == [] and not receipt(result, "size")

    def test_a_text_pipeline_loses_its_vocabulary_and_keeps_its_shapes(self):
        text = """g (string[2] text) => (float[2,3] y) {
            low = StringNormalizer <case_change_action = "LOWER", locale = "C.UTF-8"> (text)
            words = com.microsoft.Tokenizer <mark = 0, mincharnum = 1, pad_value = "#", tokenexp = "[a-z_]+"> (low)
            y = TfIdfVectorizer <mode = "TF", min_gram_length = 1, max_gram_length = 1, max_skip_count = 0, ngram_counts = [0],
                ngram_indexes = [2, 0, 1], pool_strings = ["zebrafish", "overdue", "refund"]> (words)
        }"""
        feed = {"text": np.array(["Zebrafish contract overdue", "refund please"])}
        result = anonymized(parse(text, domains={"com.microsoft": 1}), feed)
        assert not any(
            support.holds_text(word, "public.onnx", "public.npz") for word in ("zebrafish", "contract", "[a-z_]")
        )
        assert ["C.UTF-8"] in receipt(result, "setting") and result.findings["work"]["changed_outputs"] == []

    def test_what_no_other_value_can_replace_is_real_and_is_named(self):
        text = "g (float[3] x) => (float[3] y) { d = Sub (key, lock) e = Abs (d) f = Neg (e) [vault] r = Sqrt (f) y = Add (x, r) }"
        model = parse(text, key=np.float32([0.437, 9.06, 3.71]), lock=np.float32([0.437, 9.06, 3.71]))
        refused = reducer.anonymize(**support.write(model), out="public.onnx")
        assert (refused.exit_code, support.files("*public*")) == (3, [])
        assert "'key' of the Sub node" in refused.summary and "NaN" in refused.summary
        allowed = reducer.anonymize("model.onnx", out="public.onnx", allow_real_values=True)
        assert "6 real values" in allowed.summary.splitlines()[0]
        assert receipt(allowed, "real") == [["0.437", "9.06", "3.71"]] * 2

    def test_a_tokenizer_that_needs_its_vocabulary_is_named(self):
        library = pytest.importorskip(
            "onnxruntime_extensions", reason="needs onnxruntime-extensions"
        ).get_library_path()
        model = parse(
            "g (string[1] text) => (float[?,8] y) { y = Gather (table, ids) }",
            domains={"ai.onnx.contrib": 1},
            table=noise(6, 8),
        )
        words = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nkestrelzumab"
        model.graph.node.insert(
            0,
            helper.make_node("BertTokenizer", ["text"], ["ids", "a", "b"], domain="ai.onnx.contrib", vocab_file=words),
        )
        given = support.write(model, {"text": np.array(["kestrelzumab"])})
        result = reducer.anonymize(**given, out="public.onnx", reference=f"cpu,ops={library}", allow_custom_ops=True)
        assert result.exit_code == 3 and "'vocab_file' of the BertTokenizer node" in result.summary


class TestReduce:
    def test_a_crop_box_and_the_sizes_that_it_held_up_go(self):
        feed = {"photo": noise(400, 400), "a": np.array([-293, -359]), "b": np.array([-137, -211])}
        assert_clean_repro(reducer.reduce(**support.write(parse(CROP), feed), target=standin(op="Slice")), ["Slice"])
        assert max(map(abs, numbers("repro"))) <= 4 and support.arrays()[0].size <= 16

    def test_pads_and_scales_that_the_failure_does_not_need_go(self):
        text = 'g (float[9,9] x) => (float[?,?] y) { p = Pad (x, pads) y = Resize <mode = "linear"> (p, , scales) }'
        model = parse(text, pads=np.array([13, 0, 37, 5]), scales=np.float32([1.75, 4 / 3]))
        target = standin(op="Resize", when="len(session.model.graph.node) > 1")
        assert_clean_repro(reducer.reduce(**support.write(model), target=target), ["Pad", "Resize"])
        assert numbers("repro") <= {0, 1, 2, 3, 4}

    def test_a_scale_that_the_failure_needs_becomes_the_plainest_that_gives_its_shape_or_is_real(self):
        given = support.write(
            parse("g (float[9,9] x) => (float[?,?] y) { y = Resize (x, , s) }", s=np.float32([1, 4 / 3]))
        )
        assert_clean_repro(
            reducer.reduce(**given, target=standin(op="Resize", when="1 < x[1][1] < 2 and x[0].shape[1] > 7")),
            ["Resize"],
        )
        assert support.arrays()[1].tolist() == [1, 1.25]
        refused = reducer.reduce(**given, target=standin(op="Resize", when="x[1][1] == np.float32(4 / 3)"))
        assert refused.exit_code == 3 and "1 of the values in 's' of the Resize node" in refused.summary

    @pytest.mark.parametrize("kind", ["int64", "double"])
    def test_two_large_fed_bounds_are_replaced_together(self, kind):
        model = parse(f"g ({kind} a, {kind} b) => ({kind}[?] y) {{ y = Range (a, b, one) }}", one=np.ones((), kind))
        feed = {"a": np.array(1734567890123, kind), "b": np.array(1734567990123, kind)}
        result = reducer.reduce(**support.write(model, feed), target=standin(op="Range"), time_limit=0)
        assert_clean_repro(result, ["Range"])
        assert numbers("repro") <= {0, 1, 2}

    def test_a_fed_record_of_plain_numbers_that_the_failure_needs_is_real(self):
        record = [2, 0, 1, 1, 2, 0]
        model = parse("g (float[2,2,2] x, int64[6] p) => (float[?,?,?] y) { y = Pad (x, p) }")
        given = support.write(model, {"x": noise(2, 2, 2), "p": np.array(record)})
        result = reducer.reduce(**given, target=standin(op="Pad", when=f"x[1].tolist() == {record}"))
        assert result.exit_code == 3 and "6 of the values in 'p'" in result.summary

    def test_the_lowest_float_stays_as_a_public_number(self):
        model = parse("g (float[4,6] x) => (float[4,6] y) { y = Max (x, k) }", k=np.finfo(np.float32).min)
        result = reducer.reduce(**support.write(model), target=standin(op="Max", when="x[1] < -3.4e38"))
        assert_clean_repro(result, ["Max"])
        assert float(np.finfo(np.float32).min) in numbers("repro")

    def test_small_whole_numbers_that_the_failure_needs_are_real(self):
        model = parse("g (int64[4] x) => (int64[4] y) { y = Mul (x, k) }", k=np.array([7, 3, 8, 5]))
        result = reducer.reduce(**support.write(model), target=standin(op="Mul", when="x[1].tolist() == [7, 3, 8, 5]"))
        assert result.exit_code == 3 and "of the values in 'k' of the Mul node" in result.summary

    def test_a_fed_bound_that_the_failure_needs_is_real_even_after_cuts_and_a_checkpoint(self):
        text = "g (float[400] x, int64[1] at) => (float[?] y) { end = Abs (at) y = Slice (x, zero, end) }"
        given = support.write(parse(text, zero=np.array([0])), {"x": noise(400), "at": np.array([-293])})
        target = standin(op="Slice", when="x[2] == 293")
        assert "1 of the values in 'end'" in reducer.reduce(**given, target=target).summary
        again = {"model": "private-repro.onnx", "inputs": "private-repro.npz", "target": target, "out": "next.onnx"}
        assert reducer.reduce(**again).exit_code == 3
        assert receipt(reducer.reduce(**again, allow_real_values=True), "real") == [["293"]]

    def test_a_stopped_search_still_replaces_bounds_and_drops_dead_weights(self):
        model = parse(CROP.replace("{", "{ dead = Neg (w)"), w=noise(5))
        feed = {"photo": noise(400, 400), "a": np.array([37, 59]), "b": np.array([293, 359])}
        result = reducer.reduce(**support.write(model, feed), target=standin(op="Slice"), time_limit=0)
        assert_clean_repro(result, ["Slice"])
        assert numbers("repro").isdisjoint([37, 59, 293, 359])


def test_the_terminal_shortens_the_receipt_and_names_the_file_that_has_all_of_it():
    parts = list(range(11, 71))
    outputs = ", ".join(f"y{n}" for n in parts)
    text = f"g (float[{sum(parts)}] x) => ({outputs.replace('y', 'float[?] y')}) {{ {outputs} = Split (x, lengths) }}"
    support.write(parse(text, lengths=np.array(parts)))
    done = support.cli("anonymize", "model.onnx", "--out", "public.onnx", "--json")
    assert max(map(len, done.stderr.splitlines())) < 400 and "private-public.html lists all of it" in done.stderr
    assert ", ".join(map(str, parts)) in Path("private-public.html").read_text()
    (item,) = (item for item in json.loads(done.stdout)["disclosure"]["receipt"] if item["reason"] == "size")
    assert item == {
        "where": "w0",
        "yours": "lengths",
        "what": "split",
        "reason": "size",
        "values": list(map(str, parts)),
    }


def test_the_receipt_has_the_number_of_runs_and_the_sizes_of_a_sequences_tensors():
    model = parse("g (float[37,53] x) => (seq(float[37,53]) y) { y = SequenceConstruct (x, x) }")
    result = reducer.anonymize(model, out="public.onnx", inputs=[{"x": noise(37, 53, seed=n)} for n in range(11)])
    items = [(item["where"], item["values"]) for item in result.findings["disclosure"]["receipt"]]
    assert ("y0", ["37", "53"]) in items and "11 runs" in result.findings["disclosure"]["sizes"]
