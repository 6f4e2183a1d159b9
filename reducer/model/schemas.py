"""What ONNX and ONNX Runtime say about an operator. All of it is public."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from onnx import NodeProto, defs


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
