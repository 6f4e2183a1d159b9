"""How far a converted model may be from its original."""

import re
from dataclasses import replace

from onnx import TensorProto

from ..model import graph, tensors
from ..model.case import Case
from ..model.edit import retype
from ..oracle.run import Run
from ..rounding.number_types import has_half_types, normal_tolerance
from ..rounding.step_functions import FEW_ELEMENTS
from ..standalone.compare import Difference, Tolerance

QUANTIZED = re.compile(r"Quantiz|quantizeLinear|QLinear|Integer|^Q[A-Z]|NBits|Bnb4")
EIGHT_BIT_SHARE, FOUR_BIT_SHARE = 0.15, 0.5  # see docs/conversions.md


def is_quantized(case: Case) -> bool:
    return any(QUANTIZED.search(node.op_type) for node in graph.all_nodes(case.model))


def for_conversion(run: Run, converted: Case) -> Run:
    if run.user_set_limit:
        return run
    share = max(run.tolerance.share, normal_share(converted))
    is_coarse = is_quantized(converted) or has_half_types(converted)
    return replace(run, tolerance=Tolerance(share=share), excuses=_few_labels_differ if is_coarse else None)


def normal_share(case: Case) -> float:
    has_few_bits = any(node.op_type in ("MatMulNBits", "MatMulBnb4") for node in graph.all_nodes(case.model))
    if has_few_bits or retype.element_types(case) & {TensorProto.INT4, TensorProto.UINT4}:
        return FOUR_BIT_SHARE
    return EIGHT_BIT_SHARE if is_quantized(case) else normal_tolerance(case, "").share


def _few_labels_differ(case: Case, output: str, found: Difference) -> bool:
    """Whole numbers have no size of error. Where they are chosen by scores, coarser scores will change a few."""
    declared = case.model.graph.output[case.outputs.index(output)].type.tensor_type.elem_type
    return found.kind == "values" and not tensors.is_float(declared) and found.wrong.mean() <= FEW_ELEMENTS
