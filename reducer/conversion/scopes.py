"""The calls of a PyTorch model's modules in one run, and which of them each node of its export came from."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onnx import NodeProto

from ..model.exporter_notes import dynamo_scopes

MOST_WRAPPERS = 3  # modules that the export had around the user's


@dataclass(frozen=True)
class Call:
    """Its tensors are positions in the list of all that were recorded, which is in the order of their making."""

    name: str  # qualified; empty for the model itself
    kind: str
    parent: int | None
    inputs: Sequence[int]
    outputs: Sequence[int]


class Calls:
    def __init__(self, told: Sequence[Mapping[str, Any]]) -> None:
        self.all = [Call(one["name"], one["class"], one["parent"], one["inputs"], one["outputs"]) for one in told]

    def around(self, call: int | None) -> Iterator[int]:
        """That call, and those that it lies in."""
        while call is not None:
            yield call
            call = self.all[call].parent

    @cached_property
    def tensors_within(self) -> list[set[int]]:
        """Of each call, all that it or a call in it has read or made."""
        found: list[set[int]] = [set() for _ in self.all]
        for index, call in enumerate(self.all):
            for outer in self.around(index):
                found[outer].update(call.inputs, call.outputs)
        return found

    @cached_property
    def by_module(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for index, call in enumerate(self.all):
            found[call.name].append(index)
        return found


@dataclass(frozen=True)
class Scope:
    modules: frozenset[str]  # those around the node that were called
    is_astray: bool  # it lies in one that was not called


def scopes_of(nodes: Sequence[NodeProto], calls: Calls) -> list[Scope]:
    """`nodes` are as the exporter wrote them."""
    if any(dynamo_scopes(node) is not None for node in nodes):
        paths = [[name.split(".") for name in dynamo_scopes(node) or () if name] for node in nodes]
        return _resolved(paths, lambda atoms: ".".join(atoms) if ".".join(atoms) in calls.by_module else None)
    known = {_traced_path(calls, index): call.name for index, call in enumerate(calls.all)}

    def module_at(segments: Sequence[str]) -> str | None:
        """A module that is called again gets a number."""
        return known.get(tuple(segments)) or known.get(tuple(re.sub(r"_\d+$", "", one) for one in segments))

    segments = [node.name.split("/")[1:-1] for node in nodes]
    return _resolved([[path[: end + 1] for end in range(len(path))] for path in segments], module_at)


def _resolved(paths: Sequence[Sequence[list[str]]], module_at: Callable[[Sequence[str]], str | None]) -> list[Scope]:
    """Each node has a path for each module around it. All begin with the wrappers' names, if there were any."""
    distinct = {tuple(path) for path in itertools.chain(*paths)}
    hits = Counter({skip: sum(bool(module_at(path[skip:])) for path in distinct) for skip in range(MOST_WRAPPERS + 1)})
    [(skip, _)] = hits.most_common(1)
    scopes = []
    for around in paths:
        modules = [module_at(path[skip:]) for path in around if path[skip:]]
        scopes.append(Scope(frozenset(["", *filter(None, modules)]), is_astray=bool(modules) and not modules[-1]))
    return scopes


def _traced_path(calls: Calls, call: int) -> tuple[str, ...]:
    """The tracing exporter calls blocks.0.mixer.0 "/blocks/blocks.0/mixer/mixer.0"."""
    names = [calls.all[index].name for index in calls.around(call)][::-1]
    return tuple(re.sub(r"^.*\.(?=[^.]*[^.\d])", "", name) for name in names if name)
