"""Recognize the nodes that make two healthy sides differ by a lot: step functions, and random operators."""

import math
import re

import numpy as np
from onnx import NodeProto, TensorProto, helper

from .. import thresholds
from ..model import cut, graph, tensors
from ..model.case import Case
from ..model.cut import PINNED, Edge, Fetch, Style
from ..oracle.recording import Recorder
from ..standalone.compare import Difference

ORDERING = {"ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "Hardmax", "Unique"}
COMPARING = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "NonZero", "Sign", "Binarizer"}
ROUNDING = {"Floor", "Ceil", "Round"}
QUANTIZING = re.compile(r"(Dynamic)?QuantizeLinear|QLinear\w+|QGemm")
# These quantize their input and go on from there, so their step lies inside.
HIDDEN_STEPS = {"DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "TreeEnsembleRegressor", "TreeEnsembleClassifier"}
RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli"}


def orders(node: NodeProto) -> bool:
    """Return whether the node's result depends on the order of its operand's values, as with ArgMax."""
    return node.op_type in ORDERING or (node.op_type == "MaxPool" and len(node.output) > 1)


def quantizes(node: NodeProto) -> bool:
    return QUANTIZING.fullmatch(node.op_type) is not None


def may_quantize_operand(case: Case, node: NodeProto) -> bool:
    """Return whether the node multiplies by quantized weights.

    ONNX Runtime may then round the other operand to 8 bits without being asked to.
    """
    if node.op_type not in ("MatMul", "Gemm") or len(node.input) < 2 or node.input[1] not in case.producers:
        return node.op_type == "MatMulNBits"
    return case.nodes[case.producers[node.input[1]]].op_type == "DequantizeLinear"


def multiplies(node: NodeProto) -> bool:
    """Whether a GPU may use its tensor cores, and so TF32, on this node."""
    return re.search(r"MatMul|Gemm|Conv|Einsum|Attention|LSTM|GRU|RNN", node.op_type) is not None


def is_step(node: NodeProto) -> bool:
    if node.op_type == "Cast":
        to = graph.attribute(node, "to")
        return bool(to and to.i) and not tensors.is_float(to.i) and to.i != TensorProto.STRING
    return orders(node) or quantizes(node) or node.op_type in COMPARING | ROUNDING | HIDDEN_STEPS


def holds_step(node: NodeProto) -> bool:
    """Return whether the node is a step function or has one in a body, as a detector's If has NonMaxSuppression."""
    return is_step(node) or any(holds_step(inner) for body in graph.bodies(node) for inner in body.node)


def is_random(node: NodeProto) -> bool:
    trains = node.op_type == "Dropout" and any(node.input[2:])
    return trains or node.op_type in RANDOM or any(is_random(n) for body in graph.bodies(node) for n in body.node)


def random_nodes(case: Case, recorder: Recorder) -> list[str]:
    """Return the names of the nodes that draw random numbers on these feeds. A branch not taken draws none."""
    found = []
    for index, node in enumerate(case.nodes):
        if not is_random(node):
            continue
        if graph.has_bodies(node):
            alone = cut.keep(case, [index], recorder.fetch, Style())
            first, second = (recorder.run(_with_seed(alone, seed)).runs for seed in (1, 2))
            if first and all(np.array_equal(*pair) for runs in zip(first, second) for pair in zip(*runs)):
                continue
        found.append(node.name)
    return found


def _with_seed(case: Case, seed: int) -> Case:
    model = graph.copy_of(case.model)
    for node in graph.all_nodes(model):
        if is_random(node) and not graph.has_bodies(node):
            graph.retain(node.attribute, [given.name != "seed" for given in node.attribute])
            node.attribute.append(helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed)))
    return case.edited(model)


def step_edges(case: Case, fetch: Fetch) -> list[Edge]:
    """Return the edges on which a step function reads a computed value, unless that value is exact on any side."""
    inexact = case.varying - case.from_shapes
    edges = [
        Edge(index, name)
        for index, node in enumerate(case.nodes)
        if holds_step(node)
        for name in case.reads[index]
        if name in case.producers and name in inexact
    ]
    values = fetch(case, [name for _, name in edges])
    return [
        Edge(index, name)
        for index, name in edges
        if name in values and (tensors.is_float(values[name].element_type) or quantizes(case.nodes[index]))
    ]


def that_may_flip(case: Case, output: str, fetch: Fetch) -> list[NodeProto]:
    """Return the nodes behind this output that hold a step which rounding may flip, in the order of the graph.

    A step cannot flip on whole numbers, on sizes, or on a pinned value, unless it rounds by itself.
    """
    steps = [index for index in sorted(case.ancestors([output])) if holds_step(case.nodes[index])]
    after_rounding = {index for index, _ in step_edges(case, fetch)} if steps else set()
    fed = {name for name, array in case.feeds[0].items() if array.dtype.kind not in "iub" and not name.endswith(PINNED)}

    def may_flip(index: int) -> bool:
        node = case.nodes[index]
        rounds_by_itself = graph.has_bodies(node) or quantizes(node) or node.op_type in HIDDEN_STEPS
        return rounds_by_itself or index in after_rounding or not fed.isdisjoint(node.input)

    # A label may flip inside a classifier, which is no known step. The Cast that hands it on then stands for it.
    found = list(filter(may_flip, steps)) or [index for index in steps if output in case.nodes[index].output]
    return [case.nodes[index] for index in found]


def steadied(case: Case, fetch: Fetch, symbolic: bool = False) -> Case:
    """Return the case in which each step function gets the same recorded values on both sides."""
    edges = step_edges(case, fetch)
    return cut.pin(case, edges, fetch(case, [name for _, name in edges]), symbolic) if edges else case


def is_flip(case: Case, output: str, found: Difference) -> bool:
    """Whether a step function's result is off in the way that rounding before or inside it would cause."""
    if output not in case.producers or found.kind != "values":
        return False
    node = case.nodes[case.producers[output]]
    computed = any(name in case.producers for name in node.input)
    if quantizes(node):
        if math.isfinite(found.share):  # a float, such as the scale that the quantizer has found
            return False
        # What other quantized nodes have made lies on a grid, so most of its values can sit on a tie at once.
        may_sit_on_ties = computed or node.op_type.startswith("QLinear")
        return found.gap <= 1 and (may_sit_on_ties or found.wrong.mean() <= thresholds.MOST_FLIPPED_FRACTION)
    one_step = found.gap <= 1 or orders(node) or node.op_type in COMPARING
    visible = is_step(node) and node.op_type not in HIDDEN_STEPS
    return visible and computed and one_step and found.wrong.mean() <= thresholds.MOST_FLIPPED_FRACTION


def selects(node: NodeProto) -> bool:
    """Return whether the node picks some of its operand's elements, or holds a step that may."""
    return holds_step(node) and (orders(node) or node.op_type == "NonZero" or graph.has_bodies(node))
