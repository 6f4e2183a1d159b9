"""Words and codes that belong to an operator, and not to the model that uses it."""

import re

from onnx import TensorProto, defs

from .uses import ML_DOMAIN, Use

COMMON_TERMS = {"notset", "same_upper", "same_lower", "valid", "affine", "scaledtanh", "", " ", ","}
EQUATION = re.compile(r"[A-Za-z,.\s>-]*")
LOCALE = re.compile(r"(C|POSIX|[a-z]{2}[_-][A-Z]{2})(\.(UTF-8|utf8))?")
TYPE_ATTRIBUTE = re.compile(r"to|\w*type|\w*precision")


def is_term(use: Use, value: object) -> bool:
    """Whether the attribute's value is an element type, or a word that its operator's documentation lists."""
    node, name = use.node, use.operand
    if use.schema is None or not use.is_attribute:
        return False
    if not isinstance(value, str):
        return (
            bool(TYPE_ATTRIBUTE.fullmatch(name)) and isinstance(value, int) and value in TensorProto.DataType.values()
        )
    if node.op_type == "Einsum":  # the rebuild respells it
        return bool(EQUATION.fullmatch(value))
    if name == "locale":
        return bool(LOCALE.fullmatch(value))
    if value.lower() in COMMON_TERMS:
        return True
    if name.startswith("activation") and (defs.has(value) or defs.has(value.title().replace("relu", "Relu"))):
        return True
    if name.endswith("s"):  # a list holds data, and any word of it may occur in the prose by chance
        return False
    described = use.schema.attributes.get(name, "")
    if node.domain != ML_DOMAIN and defs.has(node.op_type):
        described += defs.get_schema(node.op_type).doc or ""
    return value.lower() in re.findall(r"\w+", described.lower())
