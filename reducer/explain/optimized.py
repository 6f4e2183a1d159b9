"""The graph that ONNX Runtime's optimizers make of the repro."""

import tempfile
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import AttributeProto, NodeProto, helper

from ..model.case import Case
from ..runtime.runner import Runner

SHOWN_TYPES = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.STRING)


def optimized_graph(case: Case, runner: Runner, timeout: float | None) -> list[str]:
    """A line for each node. Empty if the runtime does not get as far as saving it."""
    path = Path(tempfile.mkdtemp(dir=runner.pool.folder), "optimized.onnx")
    if replace(runner, optimized_path=path).open(case, timeout, None).fault or not path.exists():
        return []
    nodes = onnx.load(path, load_external_data=False).graph.node
    known = {"", *case.producers, *(name for names in case.reads for name in names)}
    # The names that optimizers make up would be the user's too, if they had saved an optimized model.
    made_up = dict.fromkeys(name for node in nodes for name in (*node.input, *node.output) if name not in known)
    renamed = {name: f"a{number}" for number, name in enumerate(made_up)}
    return [_line(node, renamed) for node in nodes]


def _line(node: NodeProto, renamed: dict[str, str]) -> str:
    inputs, outputs = (", ".join(renamed.get(name, name) for name in names) for names in (node.input, node.output))
    operator = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    shown = sorted((one for one in node.attribute if one.type in SHOWN_TYPES), key=lambda one: one.name)
    attributes = f" <{', '.join(f'{one.name} = {_value(one)}' for one in shown)}>" if shown else ""
    return f"{outputs} = {operator}{attributes} ({inputs})"


def _value(attribute: AttributeProto) -> str:
    if attribute.type == AttributeProto.STRING:
        return f'"{attribute.s.decode(errors="replace")}"'
    return (
        f"{attribute.f:.5g}" if attribute.type == AttributeProto.FLOAT else str(helper.get_attribute_value(attribute))
    )
