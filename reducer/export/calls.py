"""Hold the calls of a PyTorch model's modules, and tell which modules each exported node came from."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onnx import NodeProto

from ..model.names import dynamo_scopes

MOST_WRAPPERS = 3  # modules that the export had around the user's


@dataclass(frozen=True)
class Call:
    """A call is one call of a PyTorch module.

    Its tensors are positions in the list of all recorded tensors, which is in the order in which they were made.
    """

    name: str  # qualified; empty for the model itself
    kind: str
    parent: int | None
    inputs: Sequence[int]
    outputs: Sequence[int]


class Calls:
    """Calls are all the calls of a PyTorch model's modules in one run."""

    def __init__(self, answer: Sequence[Mapping[str, Any]]) -> None:
        self.all = [Call(one["name"], one["class"], one["parent"], one["inputs"], one["outputs"]) for one in answer]

    def around(self, call: int | None) -> Iterator[int]:
        """Yield this call, and then the calls that it lies in."""
        while call is not None:
            yield call
            call = self.all[call].parent

    @cached_property
    def tensors_within(self) -> list[set[int]]:
        """For each call, all the tensors that it or a call inside it has read or made."""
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
    """A scope says which modules an exported node came from."""

    modules: frozenset[str]  # the modules around the node that were called
    is_astray: bool  # the node lies in a module that was not called


def scopes_of(nodes: Sequence[NodeProto], calls: Calls) -> list[Scope]:
    """Return the scope of each node. The `nodes` must be as the exporter wrote them."""
    if any(dynamo_scopes(node) is not None for node in nodes):
        paths = [[name.split(".") for name in dynamo_scopes(node) or () if name] for node in nodes]
        return _resolve_scopes(paths, lambda atoms: ".".join(atoms) if ".".join(atoms) in calls.by_module else None)
    known = {_traced_path(calls, index): call.name for index, call in enumerate(calls.all)}

    def module_at(segments: Sequence[str]) -> str | None:
        """Return the module with this path. The exporter adds a number to a module that is called again."""
        return known.get(tuple(segments)) or known.get(tuple(re.sub(r"_\d+$", "", one) for one in segments))

    segments = [node.name.split("/")[1:-1] for node in nodes]
    return _resolve_scopes([[path[: end + 1] for end in range(len(path))] for path in segments], module_at)


def _resolve_scopes(
    paths: Sequence[Sequence[list[str]]], module_at: Callable[[Sequence[str]], str | None]
) -> list[Scope]:
    """Turn the nodes' paths into scopes.

    Each node has a path for each module around it. All paths begin with the wrappers' names, if there were any.
    """
    distinct = {tuple(path) for path in itertools.chain(*paths)}
    hits = Counter({skip: sum(bool(module_at(path[skip:])) for path in distinct) for skip in range(MOST_WRAPPERS + 1)})
    [(skip, _)] = hits.most_common(1)
    scopes = []
    for around in paths:
        modules = [module_at(path[skip:]) for path in around if path[skip:]]
        scopes.append(Scope(frozenset(["", *filter(None, modules)]), is_astray=bool(modules) and not modules[-1]))
    return scopes


def _traced_path(calls: Calls, call: int) -> tuple[str, ...]:
    """Return a call's path as the tracing exporter writes it: blocks.0.mixer.0 is /blocks/blocks.0/mixer/mixer.0."""
    names = [calls.all[index].name for index in calls.around(call)][::-1]
    return tuple(re.sub(r"^.*\.(?=[^.]*[^.\d])", "", name) for name in names if name)
