"""Decide how far a converted model may be from its original. That depends on what the conversion has added."""

import math
import re
from dataclasses import replace
from typing import Literal

from onnx import ModelProto, TensorProto

from .. import thresholds
from ..model import edits, graph
from ..model.case import Case
from ..oracle.comparator import Comparator
from ..rounding.number_types import TOLERANCE_BY_TYPE, has_half_types, tolerance_by_types
from ..standalone.compare import Tolerance

QUANTIZED = re.compile(r"Quantiz|quantizeLinear|QLinear|Integer|^Q[A-Z]|NBits|Bnb4")
QUANTIZES_A_VALUE = re.compile(r"^(Dynamic)?Quantize")
PLAIN = Case(ModelProto(), ())  # stands for an original in float32 that is no ONNX model


def for_conversion(comparator: Comparator, original: Case, converted: Case) -> Comparator:
    """Return the comparator that judges a converted model against its original."""
    if comparator.has_users_tolerance:
        return comparator
    added = added_tolerance(original, converted)
    comparator = comparator.with_metric(is_lossy=bool(added))
    return replace(comparator, tolerance=Tolerance(share=max(comparator.tolerance.share, added)), excuses=None)


def kind_of(original: Case, converted: Case) -> Literal["quantization", "float16", "other"]:
    """Return which coarser type the conversion has brought."""
    if adds_quantization(original, converted):
        return "quantization"
    return "float16" if added_tolerance(original, converted) else "other"


def default_tolerance(original: Case, converted: Case) -> float:
    return max(added_tolerance(original, converted), tolerance_by_types(converted, "").share)


def added_tolerance(original: Case, converted: Case) -> float:
    """Return the relative error that the conversion's coarser types may cause, or zero if it has brought none."""
    if adds_quantization(original, converted):
        if _four_bit_weights(converted) > _four_bit_weights(original):
            return thresholds.FOUR_BIT_CONVERSION_TOLERANCE
        return thresholds.EIGHT_BIT_CONVERSION_TOLERANCE
    is_narrower = has_half_types(converted) and not has_half_types(original)
    if is_narrower or (has_half_types(converted) and _wide_weights(converted) < 0.9 * _wide_weights(original)):
        return max(TOLERANCE_BY_TYPE.get(found, 0) for found in edits.element_types(converted))
    return 0.0


def adds_quantization(original: Case, converted: Case) -> bool:
    if not _count(converted, QUANTIZED):
        return False
    has_more_steps = _count(converted, QUANTIZES_A_VALUE) > _count(original, QUANTIZES_A_VALUE)
    has_fewer_bits = _four_bit_weights(converted) > _four_bit_weights(original) and not _four_bit_weights(original)
    codes_before = _count_elements(original, TensorProto.INT8, TensorProto.UINT8, TensorProto.INT4, TensorProto.UINT4)
    has_more_codes = _count_elements(converted, TensorProto.INT8, TensorProto.UINT8) > 1.1 * codes_before
    return not _count(original, QUANTIZED) or has_more_steps or has_fewer_bits or has_more_codes


def is_dynamic(case: Case) -> bool:
    return any(node.op_type == "DynamicQuantizeLinear" for node in graph.all_nodes(case.model))


def is_calibrated(case: Case) -> bool:
    return any(node.op_type == "QuantizeLinear" for node in graph.all_nodes(case.model))


def _count(case: Case, operators: re.Pattern[str]) -> int:
    return sum(bool(operators.search(node.op_type)) for node in graph.all_nodes(case.model))


def _four_bit_weights(case: Case) -> int:
    """Count the weight tensors that have 4 bits or fewer."""
    packed = [node for node in graph.all_nodes(case.model) if node.op_type in ("MatMulNBits", "MatMulBnb4")]
    bits = [graph.attribute(node, "bits") for node in packed]
    stored = [one for one in graph.stored_tensors(case.model) if one.data_type in (TensorProto.INT4, TensorProto.UINT4)]
    return sum(not given or given.i <= 4 for given in bits) + len(stored)


def _wide_weights(case: Case) -> int:
    return _count_elements(case, TensorProto.FLOAT, TensorProto.DOUBLE)


def _count_elements(case: Case, *types: int) -> int:
    """Count the elements of all weights of these types."""
    return sum(math.prod(tensor.dims) for tensor in graph.stored_tensors(case.model) if tensor.data_type in types)
