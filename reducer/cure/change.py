"""A cure: other settings, and edits to some nodes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto

from ..model import graph
from . import edits
from .workarounds import Workaround


class Cured(NamedTuple):
    model: ModelProto
    change: Workaround  # to the target's settings


@dataclass(frozen=True)
class Cure:
    """Its nodes go by the neutral names of their first outputs."""

    change: Workaround = field(default_factory=Workaround)
    in_float32: tuple[str, ...] = ()
    on_cpu: tuple[str, ...] = ()
    expanded: tuple[str, ...] = ()  # operators

    def applied_to(
        self, model: ModelProto, folder: Path, half_types: Mapping[str, int], rename: Callable[[str], str] = str
    ) -> Cured:
        """`rename` gives the model's own name for a neutral one."""
        model, change = graph.copy_of(model), self.change
        if self.on_cpu:
            change = change.then(Workaround([edits.move_to_cpu(model, set(map(rename, self.on_cpu)))]))
        if self.in_float32:
            renamed_types = {rename(name): element_type for name, element_type in half_types.items()}
            edits.widen(model, set(map(rename, self.in_float32)), renamed_types, folder)
        if self.expanded:
            edits.expand(model, self.expanded)
        return Cured(model, change)
