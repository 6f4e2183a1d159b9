"""Run the experiments that maintainers would ask for."""

from collections.abc import Mapping
from dataclasses import replace

from ..cure import workarounds
from ..cure.remedies import Remedies
from ..cure.workarounds import Workaround
from ..errors import SideCannotStart
from ..explain import locate, opinion, twins
from ..explain.findings import Behind, Explanation, Point, Repro
from ..explain.optimized import optimized_graph
from ..model.case import Case
from ..model.names import Names
from ..options import Options
from ..oracle.refusals import Triaged
from ..oracle.run import Oracle
from ..oracle.specification import Specification
from ..oracle.trial import Status, Trial
from ..rounding.judge import RoundingJudge
from ..runtime.sides import Side
from ..standalone.shell import command_line

TWIN_SESSIONS = 20
COSTLY_TWIN_SESSIONS = {"crash": 6, "hang": 2, "check": 6}  # each takes a restart, a timeout, or the user's program
TWIN_SESSIONS_WITH_BUILDS = 4


def explain(
    repro: Repro,
    trial: Trial,
    known: Remedies,
    triaged: Triaged,
    judge: RoundingJudge,
    specification: Specification,
) -> Explanation:
    """`trial` is the repro's. `known` is what cured the same nodes with the user's values."""
    oracle = replace(judge.oracle, tolerance=repro.tolerance)  # "passes" means what it does in repro.py
    side = oracle.target.side
    third = opinion.third_opinion(repro.case, trial, oracle.tolerance, specification)
    target_is_right = repro.failure.is_mismatch and third.agrees_with == "target"
    change = None if target_is_right else known.change  # it would only make the target as wrong as the reference
    if not known.settings_tried and side.engine.has_sessions and not target_is_right:
        change = workarounds.find(repro.case, oracle)
    if change:
        change = workarounds.tried_on_model(change, triaged.case, triaged.trial.expected, judge)
    sessions = COSTLY_TWIN_SESSIONS.get(repro.failure.kind, TWIN_SESSIONS)
    if side.facts.builds:
        sessions = min(sessions, TWIN_SESSIONS_WITH_BUILDS)
    is_optimizers_bug = change is not None and change.spares_optimizers and not side.facts.builds
    return replace(
        repro.explanation,
        optimized=optimized_graph(repro.case, oracle.target, oracle.timeout) if is_optimizers_bug else (),
        workaround=change,
        twins=twins.twins(repro.case, repro.failure, oracle, specification, sessions),
        opinion=third,
        behind=None if target_is_right else _on_provider_behind(repro.case, judge),
        needs=_feeding_needed(repro.case, oracle),
    )


def error_profile(
    triaged: Triaged, small: Case, known_errors: Mapping[str, float], judge: RoundingJudge, names: Names
) -> list[Point]:
    """The error along the user's model. The search has often measured it already."""
    whole, failure, errors = triaged.case, triaged.trial.failure, known_errors
    if failure and failure.is_mismatch and not errors:
        errors = locate.local_errors(whole, locate.fault_indices(whole, small), judge.oracle, judge.recorder.fetch)
    return locate.profile(whole, errors, names)


def next_command(change: Workaround | None, side: Side, options: Options) -> str:
    """What reduces the bug that is left after a workaround which cures only the repro."""
    if change is None or change.cures_model is not False:
        return ""
    words = options.words_to_reduce(str(change.applied_to(side).own_settings()))
    return command_line([*words, "--out", str(options.second_out)])


def _feeding_needed(case: Case, oracle: Oracle) -> dict[str, bool]:
    side, sides_without = oracle.target.side, {}
    if side.threads > 1:
        sides_without[f"threads={side.threads}"] = side.without(["threads"])
    if side.feeding.get("io") == "binding":
        sides_without["io=binding"] = side.without(["io", side.facts.graph_switch])
    trials = {setting: oracle.aimed_at(without).observe(case) for setting, without in sides_without.items()}
    return {setting: trial.passed for setting, trial in trials.items() if trial.status is not Status.UNKNOWN}


def _on_provider_behind(case: Case, judge: RoundingJudge) -> Behind | None:
    side = judge.oracle.target.side.behind()
    if side is None:
        return None
    try:
        trial = judge.aimed_at(side).test(case)
    except SideCannotStart:
        return None
    return None if trial.status is Status.UNKNOWN else Behind(side.facts.label, fails=not trial.passed)
