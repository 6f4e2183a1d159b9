"""Find and restore regions inside the branches of an If whose condition is an input.

A merged decoder is such a model: one If holds it twice, for the first step and for all later ones. To reach its nodes,
both branches are moved out into the main graph. Each branch is matched on a sample that takes it, and after regions
have been restored, the nodes are moved back in.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import zip_longest

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from ..model import edits, graph
from ..model.case import Case
from .match import Matches
from .pair import Pair
from .restore import Regions

BRANCHES = {True: "then_branch", False: "else_branch"}  # by the condition; a moved value's name begins with one


def find_switch(case: Case) -> NodeProto | None:
    """Return the model's If whose condition is an input, if there is exactly one."""
    switches = [node for node in case.nodes if node.op_type == "If" and node.input[0] in case.feeds[0]]
    return switches[0] if len(switches) == 1 else None


def sample_for_each_branch(pair: Pair, worst: int) -> dict[str, int]:
    """Return a sample that takes each branch, the worst one first. Return none unless both models take both."""
    ours, theirs = find_switch(pair.converted), find_switch(pair.original)
    if ours is None or theirs is None or pair.inputs[theirs.input[0]] != ours.input[0]:
        return {}
    found: dict[str, int] = {}
    for sample in (worst, *reversed(range(len(pair.converted.feeds)))):
        found.setdefault(BRANCHES[bool(pair.converted.feeds[sample][ours.input[0]].all())], sample)
    return found if len(found) == len(BRANCHES) and len(ours.output) == len(theirs.output) else {}


def move_out(pair: Pair) -> Pair:
    """Return the pair with the nodes of both branches in the main graph. It must not run, since it would run both."""
    return replace(pair, original=_move_out(pair.original), converted=_move_out(pair.converted))


def _move_out(case: Case) -> Case:
    model = graph.copy_of(case.model)
    for branch in BRANCHES.values():
        body = _body(_switch_in(model, case), branch)
        own = {*(name for node in body.node for name in node.output), *(tensor.name for tensor in body.initializer)}
        moved = {name: f"{branch}:{name}" for name in own - {""}}
        for tensor in body.initializer:
            tensor.name = moved[tensor.name]
        for node in body.node:
            edits.redirect(node, moved)
            node.output[:] = [moved.get(name, name) for name in node.output]
        model.graph.node.extend(body.node)
        model.graph.initializer.extend(body.initializer)
        results = [moved.get(value.name, value.name) for value in body.output]
        for position, value in enumerate(body.output):
            value.name = f"{branch}:{position}:{value.name}"
        graph.assign(
            body.node, [helper.make_node("Identity", [name], [one.name]) for name, one in zip(results, body.output)]
        )
        del body.initializer[:], body.value_info[:]
    edits.sort_nodes(model.graph)
    return case.edited(model)


def _move_back(case: Case) -> Case:
    """Return the case in which each branch holds the nodes that only it needs."""
    model = graph.copy_of(case.model)
    switch = _switch_in(model, case)
    needed = {branch: case.ancestors(_results(switch, branch)) for branch in BRANCHES.values()}
    outside = case.ancestors(case.outputs, known=switch.output) | set.intersection(*needed.values())
    moved_weights = set()
    for branch, indices in needed.items():
        body, own = _body(switch, branch), indices - outside
        graph.assign(body.node, [*(case.nodes[index] for index in sorted(own)), *body.node])
        for tensor in model.graph.initializer:
            if tensor.name.startswith(f"{branch}:") and own.issuperset(case.readers.get(tensor.name, ())):
                body.initializer.append(tensor)
                moved_weights.add(tensor.name)
    moved = set.union(*needed.values()) - outside
    graph.retain(model.graph.node, [index not in moved for index in range(len(case.nodes))])
    graph.retain(model.graph.initializer, [tensor.name not in moved_weights for tensor in model.graph.initializer])
    return case.edited(model)


def only_branch(moved_out: Pair, branch: str, shows_results: bool = False) -> Pair:
    """Return a pair that can run, since it has only this branch.

    With `shows_results`, the branch's results are outputs too, so that they are matched whatever they hold.
    """
    cases = moved_out.original, moved_out.converted
    results = [_results(_switch_in(case.model, case), branch) for case in cases]
    are_computed = [all(name in case.varying for name, case in zip(both, cases)) for both in zip(*results)]

    def specialize(case: Case, names: Sequence[str]) -> Case:
        model = graph.copy_of(case.model)
        switch = _switch_in(model, case)
        copies = [helper.make_node("Identity", [name], [output]) for name, output in zip(names, switch.output)]
        graph.assign(model.graph.node, [*(node for node in model.graph.node if node != switch), *copies])
        shown = [name for name, is_computed in zip(names, are_computed) if is_computed and shows_results]
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, shown))
        edits.sort_nodes(model.graph)
        graph.prune(model, keep_inputs=case.feeds[0])
        return case.edited(model)

    original, converted = map(specialize, cases, results)
    return replace(moved_out, original=original, converted=converted)


class BranchRegions(Regions):
    """These are the regions of both branches. Those of the same name are restored together, as a converter would."""

    def __init__(self, moved_out: Pair, of_branches: Sequence[Matches]) -> None:
        merged = [
            {key: value for one in reversed(tables) for key, value in one.items()} for tables in zip(*of_branches)
        ]
        super().__init__(moved_out, Matches(*merged))

    def merge_rankings(self, rankings: Sequence[Sequence[str]]) -> list[str]:
        """Return one ranking that takes turns between the branches. The If itself is never restored."""
        switch = _switch_in(self.pair.original.model, self.pair.original)
        first_of_name: dict[str, str] = {}
        for name in (name for turn in zip_longest(*rankings) for name in turn if name and name not in switch.output):
            first_of_name.setdefault(_without_branch(name), name)
        return list(first_of_name.values())

    def restore(self, chosen: Collection[str], in_8_bits: Collection[str] = ()) -> Case:
        return _move_back(super().restore(self._in_both_branches(chosen), in_8_bits))

    def own_weights(self, chosen: Collection[str]) -> list[TensorProto]:
        return super().own_weights(self._in_both_branches(chosen))

    def _in_both_branches(self, chosen: Collection[str]) -> set[str]:
        names = set(map(_without_branch, chosen))
        switch = _switch_in(self.pair.original.model, self.pair.original)
        return {name for name in self.in_original if _without_branch(name) in names and name not in switch.output}


def _switch_in(model: ModelProto, case: Case) -> NodeProto:
    """Return the If that an input of this case decides, in the case's model or a copy of it."""
    is_switch = (node for node in model.graph.node if node.op_type == "If" and node.input[0] in case.feeds[0])
    return next(is_switch)


def _body(switch: NodeProto, branch: str) -> GraphProto:
    return next(attribute.g for attribute in switch.attribute if attribute.name == branch)


def _results(switch: NodeProto, branch: str) -> list[str]:
    """Return the values that a branch gives, once its nodes have been moved out."""
    return [node.input[0] for node in _body(switch, branch).node]


def _without_branch(name: str) -> str:
    prefix, _, rest = name.partition(":")
    return rest if prefix in BRANCHES.values() else name
