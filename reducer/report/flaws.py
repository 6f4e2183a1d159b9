"""Word the flaws of a model that is itself at fault, and their repairs."""

from typing import NamedTuple

from ..repair.flaws import Flaw, Repair
from . import wording

NODES_NAMED = 3


class Texts(NamedTuple):
    """These are the words for one flaw. Each may name the fields of a repair, and `{nodes}`."""

    flaw: str  # a clause
    repair: str  # it ends the sentence "These nodes are ..."
    advice: str


TEXTS = {
    Flaw.FROZEN_SIZE: Texts(
        "{subject} is open, but the size {old} is frozen in {nodes}, and you feed {new}",
        "made to follow the size of their input",
        "In the model's code, take that size from the tensor and not from a Python number, and export again.",
    ),
    Flaw.STALE_SHAPES: Texts(
        "the shapes that it declares inside are stale{at}",
        "freed from stale declared shapes",
        "Delete graph.value_info after you change a model's inputs.",
    ),
    Flaw.STRAY_ATTRIBUTE: Texts(
        "no opset has the attribute '{subject}' of {nodes}",
        "freed from the attribute '{subject}'",
        "Check that '{subject}' is not a misspelling, and tell the authors of the tool that wrote it.",
    ),
    Flaw.LATER_ATTRIBUTE: Texts(
        "the attribute '{subject}' of {nodes} needs opset {new}, and the model has opset {old}",
        "given opset {new}, to which the other nodes are converted with the meaning that they have in opset {old}",
        "Export it with opset {new} or later.",
    ),
    Flaw.EARLIER_ATTRIBUTE: Texts(
        "in opset {old}, '{subject}' is an operand, and {nodes} has it as an attribute",
        "given '{subject}' as an operand",
        "Change an opset with onnx.version_converter, and not by its number alone.",
    ),
    Flaw.IR_VERSION: Texts(
        "it has IR version {old}, and the runtime reads up to {new}",
        "",
        "Save it with ir_version={new}, or upgrade the runtime.",
    ),
    Flaw.OPSET: Texts(
        "it has opset {old}, and the runtime reads up to {new}",
        "replaced by ONNX's definition, since opset {new} lacks their operator",
        "Export it with opset {new}, or upgrade the runtime.",
    ),
    Flaw.OPSET_NUMBER: Texts(
        "it states opset {old}, but it is written for opset {new} or later{at}",
        "read in opset {new}, like the whole model",
        "Change an opset with onnx.version_converter, and not by its number alone.",
    ),
    Flaw.NO_KERNEL: Texts(
        "the runtime has no {subject} for {old}{at}",
        "computed in {new}, between Casts",
        "Export {subject} in {new}.",
    ),
    Flaw.DANGLING_INPUT: Texts(
        "nothing computes the value '{subject}'{at}",
        "given their operands by nodes of the original",
        "Tell the converter's authors.",
    ),
}


def in_words(repair: Repair) -> Texts:
    nodes = wording.some([f"'{name}'" for name in repair.nodes], NODES_NAMED)
    fields = {**repair._asdict(), "nodes": nodes, "at": f", at {nodes}" if nodes else ""}
    return Texts(*(text.format(**fields) for text in TEXTS[repair.flaw]))
