"""Settle whether the model itself is at fault. It is, if a repair that has run takes its failure away.

The runtime is then tried on the repaired model.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..explain.conclusions import BadModel
from ..explain.findings import Finding, Report
from ..job import Job
from ..model import edits, graph
from ..model.case import Case
from ..oracle.comparator import Comparator
from ..oracle.prepare import UserModel, reference_timeout, target_timeout
from ..repair import declarations, frozen
from ..repair.flaws import Flaw, Repair
from ..runtime.runner import Outcome, Runner
from ..runtime.sides import Side
from ..standalone.compare import alike
from .loop import sort_by_severity
from .whole_model import WholeModel

MOST_REPAIRS = 12


@dataclass(frozen=True)
class Repaired:
    """This holds the user's model before and after its repairs."""

    given: UserModel
    user_model: UserModel
    repairs: Sequence[Repair]
    error: float = math.inf  # the relative error of the model as it was; infinite if it did not run
    error_text: str = ""
    seconds: float | None = None  # of one run as it was

    @staticmethod
    def of(given: UserModel, repairs: Sequence[Repair]) -> "Repaired":
        return Repaired(given, given.with_file(given.file.edited(repairs[-1].model)), repairs)

    def add_to(self, report: Report) -> Report:
        """Return the report with the model's flaws among its findings."""
        finding = Finding(BadModel(self.repairs, self.error, self.error_text), error=self.error)
        findings = sort_by_severity([finding, *report.causes])
        return replace(report, findings=findings, passes=False, nodes_before=self.given.case.node_count, measures=None)


def repair_model(job: Job, user_model: UserModel, side: Side, whole: WholeModel | None) -> Repaired | None:
    """Return the repaired model, or None if the model is not shown to be at fault.

    `whole` holds its first runs. It is None if the target has refused the model's versions.
    """
    comparator = job.make_comparator(user_model, side)
    if comparator.reference is None or not side.engine.has_sessions:
        return None
    comparator = replace(comparator, timeout=reference_timeout(job.options.timeout), excuses=None)
    model = graph.copy_of(user_model.file.as_written)
    edits.sort_nodes(model.graph)
    case = Case(model, tuple(user_model.feeds), user_model.file.folder, state=user_model.file.state)
    if whole is None or whole.reference_fault:
        return _repair_errors(user_model, case, comparator, job.options.timeout)
    if whole.trial.failure and (repaired := _repair_stale_shapes(user_model, case, whole)):
        return repaired
    largest = max(case.feeds, key=lambda feed: sum(array.size for array in feed.values()))
    unmixed = frozen.unmix_rows(replace(case, feeds=(largest,), state={}), comparator)
    return replace(Repaired.of(user_model, [unmixed[0]]), error=unmixed[1], seconds=whole.seconds) if unmixed else None


def _repair_errors(user_model: UserModel, case: Case, comparator: Comparator, timeout: float | None) -> Repaired | None:
    """Repair one error after the other, until the reference runs the model and the target takes its versions."""
    assert comparator.reference
    reference, target = comparator.reference, comparator.target
    timeout = timeout or target_timeout(target.side, None)
    repairs: list[Repair] = []
    said = _error_of(target.run(case, timeout))
    runner, outcome = reference, reference.run(case, comparator.timeout)
    # A kernel that only the reference lacks is no flaw, and says nothing about the target's failure.
    lacks_same_kernel = alike(said, _error_of(outcome))
    while len(repairs) < MOST_REPAIRS and not comparator.should_stop():
        if not outcome.fault and runner is reference:
            runner, outcome = target, target.run(case, timeout)
        proposed = _propose(case, outcome, comparator, is_reference=runner is reference)
        allowed = (repair for repair in proposed if repair.flaw is not Flaw.NO_KERNEL or lacks_same_kernel)
        if not (step := _find_progress(case, outcome, allowed, runner, comparator.timeout)):
            break
        repairs.append(step[0])
        case, outcome = case.edited(step[0].model), step[1]
    is_as_before = outcome.fault is not None and outcome.fault.text == said
    if not repairs or runner is reference or is_as_before or reference.run(case, comparator.timeout).fault:
        return None
    return replace(Repaired.of(user_model, repairs), error_text=said)


def _error_of(outcome: Outcome) -> str:
    return outcome.fault.text if outcome.fault and outcome.fault.kind == "error" else ""


def _propose(case: Case, outcome: Outcome, comparator: Comparator, is_reference: bool) -> Iterator[Repair]:
    """Yield the repairs that may take this error away. What only the target refuses is its bug, except a version."""
    if not (error := _error_of(outcome)):
        return
    yield from declarations.lower_versions(case.model, error)
    if is_reference:
        yield from declarations.state_later_opset(case.model, error)
        yield from declarations.fit_attributes(case.model, error)
        yield from declarations.cast_around(case.model, error)
        if outcome.fault and outcome.fault.stage == "run":
            failing = replace(case, feeds=(case.feeds[len(outcome.runs)],), state={}, lineage=object())
            if opened := frozen.open_frozen_sizes(failing, error, comparator):
                yield opened
        yield from declarations.drop_stale_shapes(case, error)


def _find_progress(
    case: Case, before: Outcome, repairs: Iterator[Repair], runner: Runner, timeout: float | None
) -> tuple[Repair, Outcome] | None:
    """Return the first repair with which this error is gone, and what the model does then."""
    for repair in repairs:
        after = runner.run(case.edited(repair.model), timeout)
        lacks_kernel_again = repair.flaw is Flaw.NO_KERNEL and f" for {repair.subject}(" in _error_of(after)
        if not after.fault or (_error_of(after) not in ("", _error_of(before)) and not lacks_kernel_again):
            return repair, after
    return None


def _repair_stale_shapes(user_model: UserModel, case: Case, whole: WholeModel) -> Repaired | None:
    """Blame declared shapes if the samples contradict them, and the target is right once it cannot believe them."""
    for repair in declarations.drop_stale_shapes(case, error=""):
        actual = whole.comparator.target.run(case.edited(repair.model), whole.comparator.timeout)
        if whole.comparator.judge(user_model.case, whole.trial.expected, actual).passed and not whole.unvaried:
            assert whole.trial.failure
            return replace(
                Repaired.of(user_model, [repair]),
                error_text=whole.trial.failure.text,
                error=whole.relative_error,
                seconds=whole.seconds,
            )
    return None
