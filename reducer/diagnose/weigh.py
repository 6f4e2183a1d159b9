"""Measure what one bug does to the user's outputs when nothing else is wrong.

On the target, a later bug can hide an earlier one, and any change shuffles the rounding behind it. So the error that
the target makes in these nodes is put into the reference's run of the whole model, where all other nodes are right.
The control is the same run with only rounding put in.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import helper

from .. import thresholds
from ..model import cut, graph, tensors
from ..model.case import Case
from ..model.cut import Style, Value
from ..oracle.comparator import Comparator
from ..oracle.failure import Trial
from ..rounding import noise
from .whole_model import WholeModel


class Weight(NamedTuple):
    """A weight is what one bug does to the user's outputs."""

    error: float  # the relative error in the user's outputs
    spoils: bool  # whether the bug alone takes them beyond the tolerance, or makes them miss the user's metric


class _Errors(NamedTuple):
    """Errors hold what the target gets wrong in the outputs of a subgraph."""

    added: Mapping[str, Value]  # the differences to add to these computed values
    replaced: Mapping[str, Value]  # the target's own values, where a difference has no size


def weigh(whole: WholeModel, nodes: Sequence[int], on_nodes: Comparator) -> Weight | None:
    """Return the effect of these nodes of the user's unchanged model, or None if no run can tell.

    `on_nodes` is the comparator on which they fail.
    """
    subgraph = cut.keep(whole.case, nodes, on_nodes.fetch, Style())
    trial = on_nodes.trial_given(subgraph, on_nodes.recorded_outcome(subgraph))
    errors = _extract_errors(subgraph, trial, on_nodes.recorder.types(subgraph))
    if errors is None:
        return None
    has_control = errors.added and not errors.replaced
    trials = _run_on_reference(whole, [errors, _as_rounding(errors, subgraph, trial)] if has_control else [errors])
    spoiled = next(trials)
    if spoiled is None:
        return None
    error = spoiled.relative_error or 0.0
    if spoiled.passed and error <= whole.comparator.tolerance.share:
        return Weight(error, spoils=False)
    control = None if math.isinf(error) else next(trials, None)
    if control is None:
        return Weight(error, spoils=True)
    return Weight(error, spoils=error > thresholds.LEAST_LEAD_OVER_ROUNDING * (control.relative_error or 0))


def _extract_errors(subgraph: Case, trial: Trial, types: Mapping[str, int]) -> _Errors | None:
    if not trial.mismatch or not trial.expected or not trial.actual or not types.keys() >= set(subgraph.outputs):
        return None
    added, replaced = {}, {}
    for position, name in enumerate(subgraph.outputs):
        wanted, got = ([run[position] for run in side.runs] for side in (trial.expected, trial.actual))
        pairs = list(zip(wanted, got))
        if all(np.array_equal(*pair) for pair in pairs):
            continue
        has_size = tensors.is_float(types[name]) and all(right.shape == given.shape for right, given in pairs)
        with np.errstate(all="ignore"):
            if has_size and all(np.isfinite(given - right)[right != given].all() for right, given in pairs):
                added[name] = Value(types[name], [np.where(right == given, 0, given - right) for right, given in pairs])
            else:
                replaced[name] = Value(types[name], got)
    return _Errors(added, replaced)


def _as_rounding(errors: _Errors, subgraph: Case, trial: Trial) -> _Errors:
    """Return errors in the same values that are only as large as their types' rounding."""
    assert trial.expected
    random, added = np.random.default_rng(0), {}
    for name, error in errors.added.items():
        right = [np.nan_to_num(run[subgraph.outputs.index(name)], posinf=0, neginf=0) for run in trial.expected.runs]
        step = noise.NOISE.get(error.element_type, 0) / 2
        arrays = [np.asarray(one * random.uniform(-step, step, one.shape)).astype(one.dtype) for one in right]
        added[name] = Value(error.element_type, arrays)
    return _Errors(added, {})


def _run_on_reference(whole: WholeModel, each: Sequence[_Errors]) -> Iterator[Trial | None]:
    """Run the whole model on the reference with each of these errors in it, and judge that as the target's run is."""
    comparator, expected = replace(whole.comparator, excuses=None), whole.trial.expected
    assert comparator.reference
    outcomes = comparator.run_in_turn(comparator.reference, (_with_errors(whole.case, one) for one in each), expected)
    return (None if outcome.fault else comparator.judge(whole.case, expected, outcome) for outcome in outcomes)


def _with_errors(case: Case, errors: _Errors) -> Case:
    model, nodes = graph.copy_of(case.model), []
    for node in model.graph.node:
        changed = [name for name in node.output if name in errors.added or name in errors.replaced]
        node.output[:] = [f"{name}_right" if name in changed else name for name in node.output]
        nodes.append(node)
        for name in changed:
            operator, operands = ("Add", [f"{name}_right"]) if name in errors.added else ("Identity", [])
            nodes.append(helper.make_node(operator, [*operands, f"{name}_error"], [name], f"{name}_spoiled"))
    graph.assign(model.graph.node, nodes)
    given = {f"{name}_error": value for name, value in {**errors.added, **errors.replaced}.items()}
    spoiled = cut.with_operands(case, model, given)
    graph.prune(model)  # the reference would run a node whose results are all replaced
    return replace(spoiled.edited(model), lineage=object())
