"""Lines of a summary that a user has to be able to act on."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import reducer
from reducer.errors import QUOTED_CHARACTERS, last_words
from reducer.explain.conversions import Conversion, Reason, Region, WrongModule
from reducer.report import conversion
from tests import support
from tests.support import noise, parse, standin

FURTHER_STEP = "OnnxModel(model).remove_cascaded_cast_nodes()"


@pytest.mark.parametrize(
    ("option", "nodes", "is_said"),
    [("node_block_list", ["a", "b"], True), ("node_block_list", ["a"], False), ("nodes_to_exclude", ["a", "b"], False)],
)
def test_a_conversions_block_list_of_several_nodes_comes_with_the_further_step(option, nodes, is_said):
    found = Conversion(None, None, "float16", [Region(nodes, nodes, 0.0)], option)
    assert (FURTHER_STEP in conversion.rows(found)[-1][1]) == is_said
    assert (FURTHER_STEP in "".join(conversion.section(found))) == is_said


def test_a_fixs_block_list_of_several_nodes_comes_with_the_further_step():
    model = parse("g (float16[4,6] x) => (float16[4,6] y) { [a] s = Softsign (x) [b] y = Softsign (s) }")
    given = support.write(model, {"x": noise(4, 6).astype(np.float16)})
    target = standin(when="any(one.dtype == np.float16 for one in x)") + ",opt=none"
    result = reducer.reduce(**given, target=target, fix="fixed.onnx")
    assert "node_block_list=['a', 'b']" in result.summary and FURTHER_STEP in result.summary
    assert FURTHER_STEP in Path("private-repro.html").read_text("utf-8")


def test_the_further_step_keeps_a_value_between_blocked_nodes_in_float32():
    tool = pytest.importorskip("onnxruntime.transformers.float16")
    scope = {"OnnxModel": pytest.importorskip("onnxruntime.transformers.onnx_model").OnnxModel}
    model = parse("g (float[2] x) => (float[2] y) { [a] s = Mul (x, x) [b] y = Sqrt (s) }")
    scope["model"] = model = tool.convert_float_to_float16(model, node_block_list=["a", "b"])

    def reads_the_product():
        nodes = {node.name: node for node in model.graph.node}
        makers = {node.output[0]: node for node in model.graph.node}
        maker = makers[nodes["b"].input[0]]
        is_widening = maker.op_type == "Cast" and maker.attribute[0].i == onnx.TensorProto.FLOAT
        return (makers[maker.input[0]] if is_widening else maker).name == "a"

    assert not reads_the_product()
    exec(FURTHER_STEP, scope)
    assert reads_the_product()


def lines_on(*reasons):
    modules = [WrongModule(f"m{at}", "Block", 0.5, ["node"], reason, []) for at, reason in enumerate(reasons)]
    return [text for _, text in conversion.rows(Conversion(None, None, "export", modules=modules)) if text]


def test_modules_with_one_reason_come_first_and_then_that_reason_for_all_of_them():
    training, size = Reason.TRAINING, Reason.SIZE
    lines = lines_on(Reason.UNKNOWN, training, size, training, size, size, Reason.RANDOM, Reason.UNKNOWN)
    starts = ["m1", "m3", "Both: Exported in training mode.", "m2", "m4", "m5", "All 3: The export froze a size"]
    starts += ["m6", "  Random numbers are drawn", "m0", "m7"]
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts


def test_a_quote_that_fits_is_whole():
    assert last_words("no\n  kernel ") == "no kernel"
    assert last_words("x" * QUOTED_CHARACTERS) == "x" * QUOTED_CHARACTERS


@pytest.mark.parametrize("last", ["x" * length for length in range(1, 8)])
def test_a_quote_is_cut_between_words(last):
    quote = last_words("kernel " * 100 + last)
    assert quote == "... " + "kernel " * ((QUOTED_CHARACTERS - len(last)) // len("kernel ")) + last


@pytest.mark.parametrize("end", ["", " failed"])
def test_a_very_long_word_keeps_its_end(end):
    message = "/layer" * 100 + "/MatMul" + end
    assert last_words(message) == "... " + message[-QUOTED_CHARACTERS:]
