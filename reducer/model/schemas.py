"""What ONNX and ONNX Runtime say about an operator. All of it is public."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from onnx import NodeProto, defs

# Integer operands, by their names in the operators' schemas.
SIZE_OPERANDS = {
    *("shape", "sizes", "size", "output_shape", "image_shape", "block_shape", "split", "repeats", "pads", "depth"),
    *("starts", "ends", "steps", "K", "k", "M", "start", "limit", "delta", "total_sequence_length"),
    *("dft_length", "frame_step", "frame_length", "num_mel_bins", "max_output_boxes_per_class"),
}
AXIS_OPERANDS = {"axes", "axis", "position"}


@dataclass(frozen=True)
class Schema:
    inputs: Sequence[str]
    attributes: Mapping[str, str]  # name to description

    def operand(self, position: int) -> str:
        return self.inputs[min(position, len(self.inputs) - 1)] if self.inputs else ""


def operator_key(node: NodeProto) -> str:
    return f"{node.domain}:{node.op_type}"


@cache
def onnx_versions(domain: str, op_type: str) -> tuple[defs.OpSchema, ...]:
    """Every version of a standard operator, the newest first."""
    found = [defs.get_schema(op_type, domain)] if defs.has(op_type, domain) else []
    while found and defs.has(op_type, found[-1].since_version - 1, domain):
        found.append(defs.get_schema(op_type, found[-1].since_version - 1, domain))
    return tuple(found)


@cache
def onnx_schema(domain: str, op_type: str, opset: int) -> Schema | None:
    versions = onnx_versions(domain, op_type)
    if not versions:
        return None
    current = next((version for version in versions if version.since_version <= opset), versions[-1])
    attributes: dict[str, str] = {}
    for version in versions:
        for name, described in version.attributes.items():
            attributes[name] = f"{attributes.get(name, '')} {described.description}"
    return Schema([operand.name for operand in current.inputs], attributes)


def gives_size(op_type: str, operand: str) -> bool:
    """Return whether what this operand holds is a size, a bound, an axis or a scale."""
    if operand in ("K", "k"):  # an attention's keys go by the same name
        return op_type in ("TopK", "Trilu")
    is_named = operand in SIZE_OPERANDS or operand in AXIS_OPERANDS
    return is_named or op_type == "ConstantOfShape" or is_scale(op_type, operand)


def is_scale(op_type: str, operand: str) -> bool:
    """Return whether this operand gives a size even if it is a float."""
    scales = (("Resize", "scales"), ("Upsample", "scales"), ("OneHot", "depth"))
    return op_type == "Range" or (op_type, operand) in scales
