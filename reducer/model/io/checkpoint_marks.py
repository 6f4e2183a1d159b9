"""Carry through a private checkpoint what follows from the user's inputs, so that a resumed run hides it too.

The marks are the doc strings of the checkpoint's inputs and constants.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from onnx import ModelProto, TensorProto, ValueInfoProto

from .. import graph
from ..case import Case

FED = "ortreduce: computed from an input"
COUNTED = "ortreduce: computed from a fed size"
FED_AXIS = "ortreduce: fed axis "


def write(model: ModelProto, case: Case) -> None:
    """Put the case's marks on a copy of its model."""
    for value in _operands(model):
        marks = [mark for mark, names in ((FED, case.fed), (COUNTED, case.counted)) if value.name in names]
        marks += sorted({f"{FED_AXIS}{axis}" for name, _, axis in case.fed_sizes if name == value.name})
        if marks:
            value.doc_string = "\n".join(marks)


def read(case: Case) -> Case:
    """Return the case with the marks that its model holds."""
    marks = {value.name: value.doc_string for value in _operands(case.model) if value.doc_string}
    axes = [(name, int(axis)) for name in marks for axis in re.findall(rf"{FED_AXIS}(\d\d?)", marks[name])]
    return replace(
        case,
        fed=case.fed | {name for name in marks if FED in marks[name]},
        counted=frozenset(name for name in marks if COUNTED in marks[name]),
        fed_sizes=frozenset((name, run, axis) for name, axis in axes for run in range(len(case.feeds))),
    )


def _operands(model: ModelProto) -> Iterator[ValueInfoProto | TensorProto]:
    yield from model.graph.input
    yield from graph.initializers(model)
