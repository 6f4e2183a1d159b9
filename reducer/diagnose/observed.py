"""With --observed: find what explains the outputs that the user's own program has saved."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from .. import thresholds
from ..explain import observed
from ..explain.conclusions import Conclusion, Observed
from ..explain.observed import Changes
from ..job import Job
from ..model import graph
from ..model.case import Feed
from ..model.inputs import Sample
from ..oracle.failure import Status, Trial
from ..oracle.prepare import input_ports
from ..oracle.validity import Specification
from ..runtime.runner import Outcome
from .whole_model import WholeModel


def explain_observed(conclusion: Conclusion, whole: WholeModel, saved: Sequence[Sample], job: Job) -> Conclusion:
    """Return the conclusion with what explains the saved outputs: a side, a changed input, or ONNX's evaluator.

    Outputs that match neither side are put to the evaluator too, since a kernel can be wrong on both sides.
    """
    match = match_observed(whole, whole.trial, saved)
    if match.roles:
        return Observed(conclusion, match)
    if found := _find_input_change(whole, saved, job):
        return Observed(conclusion, match, *found)
    evaluated = Specification(job.pool).evaluate_whole(whole.user_model.case)
    sides_with = ""
    if not evaluated.fault:
        if _gives(whole, evaluated, saved):
            sides_with = "observed"
        elif whole.comparator.judge(whole.user_model.case, evaluated, whole.trial.actual or Outcome()).passed:
            sides_with = "sides"
    return Observed(conclusion, match, evaluator_agrees_with=sides_with)


def match_observed(whole: WholeModel, trial: Trial, saved: Sequence[Sample]) -> observed.Match:
    """Return which sides of the trial give the saved outputs."""
    outputs = graph.output_names(whole.user_model.file.as_written.graph)
    return observed.matching_sides(saved, outputs, trial, whole.comparator.tolerance)


def _gives(whole: WholeModel, outcome: Outcome, saved: Sequence[Sample]) -> bool:
    return not outcome.fault and bool(match_observed(whole, Trial(Status.PASSED, expected=outcome), saved).roles)


def _find_input_change(whole: WholeModel, saved: Sequence[Sample], job: Job) -> tuple[list[str], Changes] | None:
    """Return the inputs and the fewest changes to them that give all saved outputs.

    If changes of different kinds give them, none is named.
    """
    reference, user_model, timeout = whole.comparator.reference, whole.user_model, whole.comparator.timeout
    arrays = [array for sample in saved for array in sample.values()]
    # One float tells as much as many labels do.
    labels = sum(array.size * (thresholds.LEAST_TELLING_LABELS if array.dtype.kind == "f" else 1) for array in arrays)
    is_telling = labels >= thresholds.LEAST_TELLING_LABELS
    if reference is None or not user_model.sample_names or not is_telling:
        return None
    file, feeds = user_model.file, user_model.feeds[: len(saved)]
    session = reference.open(replace(file.as_written_case(feeds), state={}), timeout, file.loadable_path)
    types = {name: port.element_type for name, port in input_ports(file).items()}

    def gives_saved(names: Sequence[str], changes: Changes, count: int) -> bool:
        changed = [dict(feed) for feed in feeds[:count]]
        for feed in changed:
            feed.update({name: observed.apply_changes(changes, feed[name], types[name]) for name in names})
        return _gives(whole, reference.resume(session, changed, timeout), saved)

    for candidates in _candidates(feeds[0]) if not session.fault else ():
        found = []
        for names, changes in candidates:
            if job.control.should_stop():
                return None
            if gives_saved(names, changes, 1) and (len(feeds) == 1 or gives_saved(names, changes, len(feeds))):
                found.append((names, changes))
        if found:
            return found[0] if len({frozenset(one.kind for one in changes) for _, changes in found}) == 1 else None
    return None


def _candidates(feed: Feed) -> Iterator[list[tuple[list[str], Changes]]]:
    """Yield a list of single changes and then one of pairs, each with the inputs to make it to.

    These are each input that may be a picture or a sound, and all such inputs of one shape together.
    """
    names = [
        name for name, array in feed.items() if array.size > 1 and (array.dtype.kind == "f" or array.dtype == np.uint8)
    ]
    alike = [[other for other in names if feed[other].shape == feed[name].shape] for name in names]
    groups = [list(group) for group in dict.fromkeys([*((name,) for name in names), *map(tuple, alike)])]
    seen = set()
    for stage in zip(*(observed.alone_then_in_pairs(feed[group[0]].shape) for group in groups)):
        fresh = []
        for group, listed in zip(groups, stage):
            for changes in listed:
                result = observed.apply_changes(changes, feed[group[0]], TensorProto.FLOAT)
                mark = *group, result.shape, hashlib.sha256(result.tobytes()).digest()
                if mark not in seen:
                    fresh.append((group, changes))
                seen.add(mark)
        yield fresh
