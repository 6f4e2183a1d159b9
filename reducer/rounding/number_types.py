"""How large a difference is normal, and the same case in float32."""

from onnx import TensorProto

from ..model import tensors
from ..model.case import Case
from ..model.edit import retype
from ..runtime.outcome import Runs
from ..runtime.providers import BFLOAT16, FLOAT16, INT8
from ..standalone.compare import Tolerance, difference
from . import step_functions

# As a share of an output's largest value. Healthy networks stay well below these; see docs/verdicts.md.
NORMAL_SHARE: dict[int, float] = {TensorProto.FLOAT: 1e-3, TensorProto.FLOAT16: 1e-2, TensorProto.BFLOAT16: 5e-2}
SHARE_IF_LOWERED = {"": 0, FLOAT16: 1e-2, BFLOAT16: 5e-2, INT8: 1e-1}


def normal_tolerance(case: Case, lowered: str) -> Tolerance:
    quantizes = any(step_functions.may_quantize_operand(case, node) for node in case.nodes)
    types = retype.element_types(case) | {TensorProto.FLOAT16 if quantizes else TensorProto.FLOAT}
    return Tolerance(share=max(SHARE_IF_LOWERED[lowered], *(NORMAL_SHARE.get(found, 0) for found in types)))


def largest_share(expected: Runs, actual: Runs) -> float:
    shares = [0.0]
    for expected_run, actual_run in zip(expected, actual):
        for wanted, got in zip(expected_run, actual_run):
            shares.append(difference(wanted, got.astype(wanted.dtype), Tolerance()).share)
    return max(shares)


def has_half_types(case: Case) -> bool:
    return not retype.element_types(case).isdisjoint(tensors.HALF_TYPES)


def widened(case: Case) -> Case:
    return retype.retype(case, tensors.HALF_TYPES, TensorProto.FLOAT) if has_half_types(case) else case
