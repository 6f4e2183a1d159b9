"""Rank the regions by what each one's error does to the outputs that are judged, in a single session.

The original gets an input that is added to each matched tensor. Each run feeds one region's own error, and zeros.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import helper

from ..model import graph, tensors
from ..model.case import Case
from ..oracle.run import Run
from ..rounding.step_functions import multiplies
from . import likeness
from .restore import Regions

FEW_REGIONS, MOST_RUNS = 8, 160
COST_OF_A_PRODUCT = 8  # against another node. A conversion is mostly done for the sake of the products


def by_local_error(regions: Regions) -> list[str]:
    return sorted(regions.in_original, key=lambda name: -regions.matches.local_errors[name])


def by_effect(regions: Regions, original: Case, run: Run) -> list[str]:
    """`original` has the one sample on which the regions were matched, and so has the run's metric."""
    ranked, values = by_local_error(regions), regions.matches.local_values
    sizeless = [name for name in ranked if math.isinf(regions.matches.local_errors[name])]
    sized = [name for name in ranked if name not in sizeless and values[name][0].dtype.kind == "f"]
    noisiest = sorted(sized, key=lambda name: -likeness.distance(*values[name]))[:MOST_RUNS]
    effects = _effects(regions, original, noisiest, run) if len(ranked) > FEW_REGIONS else {}

    def together(name: str) -> list[str]:
        """A tensor stays quantized as long as any node around it is."""
        return [name, *sorted(regions.readers[name])] if regions.matches.taps[name].grid else [name]

    def worth(name: str) -> float:
        nodes = [original.nodes[index] for region in together(name) for index in regions.in_original[region]]
        return effects[name] ** 2 / (1 + COST_OF_A_PRODUCT * sum(map(multiplies, nodes)))

    worthy = [region for name in sorted(effects, key=worth, reverse=True) for region in together(name)]
    floats = [name for name in sizeless if tensors.is_float(regions.matches.types.get(name, 0))]
    return list(dict.fromkeys([*floats, *worthy, *ranked]))


def _effects(regions: Regions, original: Case, names: Sequence[str], run: Run) -> dict[str, float]:
    assert run.reference
    values = regions.matches.local_values
    zeros = {f"{name}_error": np.zeros((), values[name][0].dtype) for name in names}
    feed = {**original.feeds[0], **zeros}
    opened = run.reference.open(replace(_with_errors(original, names, regions), feeds=(feed,)), run.timeout, None)
    plain = opened if opened.fault else run.reference.resume(opened, [feed], run.timeout)
    effects = {}
    for name in names if not plain.fault else ():
        wanted, got = values[name]
        error = np.nan_to_num(got - wanted, posinf=0, neginf=0).astype(wanted.dtype)
        moved = run.reference.resume(opened, [{**feed, f"{name}_error": error}], run.timeout)
        if moved.fault or run.should_stop():
            break
        outputs = zip(regions.pair.converted.outputs, plain.runs[0], moved.runs[0])
        effects[name] = max(_moved_by(*run.metric.seen(output, 0, right, given)) for output, right, given in outputs)
    return effects


def _moved_by(wanted: np.ndarray, got: np.ndarray) -> float:
    """Without each row's mean, which may be far larger than what tells its labels apart."""
    if wanted.shape == got.shape and wanted.dtype.kind == "f" and wanted.ndim and wanted.shape[-1] > 1:
        with np.errstate(all="ignore"):
            wanted, got = (array - array.mean(axis=-1, keepdims=True, dtype=float) for array in (wanted, got))
    return min(likeness.distance(wanted, got), 10)


def _with_errors(case: Case, names: Sequence[str], regions: Regions) -> Case:
    model, nodes = graph.copy_of(case.model), []
    for node in model.graph.node:
        moved = [name for name in node.output if name in names]
        node.output[:] = [f"{name}_exact" if name in moved else name for name in node.output]
        nodes += [node, *(helper.make_node("Add", [f"{name}_exact", f"{name}_error"], [name]) for name in moved)]
    graph.assign(model.graph.node, nodes)
    types = regions.matches.types
    model.graph.input.extend(helper.make_tensor_value_info(f"{name}_error", types[name], None) for name in names)
    return case.edited(model)
