"""Hold the calls of a PyTorch model's modules, and tell which modules each exported node came from."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from onnx import NodeProto

from ..model.case import Feed
from ..model.names import dynamo_scopes
from .truth import TorchTruth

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
    functions: Sequence[str] = ()  # the names of the PyTorch functions that its own code calls
    reads_data: bool = False  # its own code hands a tensor's values to Python
    has_weights: bool = False


class Calls:
    """Calls are all the calls of a PyTorch model's modules in one run."""

    def __init__(self, answer: Sequence[Mapping[str, Any]]) -> None:
        self.all = [Call(**one) for one in answer]

    def inside(self, call: int) -> list[int]:
        """Return this call and all the calls that lie in it."""
        return [index for index in range(call, len(self.all)) if call in self.around(index)]

    def functions_inside(self, call: int) -> set[str]:
        return {name for index in self.inside(call) for name in self.all[index].functions}

    def maker_of(self, tensor: int) -> int:
        """Return the innermost call that has made this tensor."""
        for index, call in enumerate(self.all):
            if tensor in call.outputs and tensor not in call.inputs:
                inner = (one for one in self.inside(index) if tensor in self.all[one].outputs)
                return [one for one in inner if tensor not in self.all[one].inputs][-1]
        readers = (call.parent or 0 for call in self.all if tensor in call.inputs)
        return next(readers, 0)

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
    is_noted: bool = True  # False for a node that an optimizer or a quantizer has made, and given no scope


def scopes_of(nodes: Sequence[NodeProto], calls: Calls) -> list[Scope]:
    """Return the scope of each node. The `nodes` must be as the exporter wrote them."""
    if any(dynamo_scopes(node) is not None for node in nodes):
        paths = [[name.split(".") for name in dynamo_scopes(node) or () if name] for node in nodes]
        found = _resolve_scopes(paths, lambda atoms: ".".join(atoms) if ".".join(atoms) in calls.by_module else None)
        return [replace(scope, is_noted=dynamo_scopes(node) is not None) for scope, node in zip(found, nodes)]
    known = {_traced_path(calls, index): call.name for index, call in enumerate(calls.all)}

    def module_at(segments: Sequence[str]) -> str | None:
        """Return the module with this path. The exporter adds a number to a module that is called again."""
        return known.get(tuple(segments)) or known.get(tuple(re.sub(r"_\d+$", "", one) for one in segments))

    segments = [node.name.split("/")[1:-1] for node in nodes]
    found = _resolve_scopes([[path[: end + 1] for end in range(len(path))] for path in segments], module_at)
    return [replace(scope, is_noted=node.name.startswith("/")) for scope, node in zip(found, nodes)]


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


@dataclass(frozen=True)
class Recording:
    """A recording holds one run of the user's model in PyTorch."""

    calls: Calls
    arrays: Sequence[np.ndarray]
    outputs: Sequence[int | None]  # the tensors of the model's result; None where there was no room for one
    has_sizes_from_data: bool  # a size or a Python number in it may follow from the values that were fed
    names: Sequence[str]  # of the user's modules, classes, weights and inputs

    @staticmethod
    def of(truth: TorchTruth, feed: Feed) -> "Recording | None":
        """Run the model on this feed. Return None if its calls cannot be followed, as in a scripted model."""
        caller = truth.caller
        answer = caller.ask({"for": "calls", "call": truth.called.wiring.code()}, feed)
        if answer.error or not answer.fields["calls"]:
            return None
        calls = Calls(answer.fields["calls"])
        names = [*caller.about["names"], *(call.kind for call in calls.all), *caller.inputs, *truth.called.keys]
        return Recording(calls, answer.arrays, answer.fields["outputs"], answer.fields["has_sizes_from_data"], names)
