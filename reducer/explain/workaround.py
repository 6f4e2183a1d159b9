"""Find the smallest change of settings that makes the repro pass."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ..errors import SideCannotStart
from ..model.case import Case
from ..model.edit.cut import Fetch
from ..oracle import discontinuities
from ..oracle.oracle import Oracle
from ..oracle.trial import Status
from ..privacy.clean import public_side
from ..runtime.outcome import Outcome
from ..runtime.sides import Side
from ..runtime.worker_runner import SideRunner, trivial_case
from ..standalone.settings import LEVELS
from .findings import Workaround

# The log shows these only as their rule-based transformer, but each can be disabled by name. Fusions come first:
# where two rules clash, they are the likelier culprit.
REWRITE_RULES = (
    *("DivMulFusion", "FuseReluClip", "GemmSumFusion", "GemmTransposeFusion", "NotWhereFusion", "ConvAddFusion"),
    *("ConvMulFusion", "ConvBNFusion", "Pad_Fusion", "MatMul_BatchNormalization_Fusion", "LabelEncoderFusion"),
    *("ClipQuantRewrite", "ReluQuantRewrite", "EliminateIdentity", "EliminateSlice", "UnsqueezeElimination"),
    *("EliminateDropout", "ExpandElimination", "CastElimination", "CastChainElimination", "PreShapeNodeElimination"),
    "NoopElimination",
)
INFO = 1


def find(case: Case, oracle: Oracle, target: SideRunner) -> Workaround | None:
    def passes(change: Workaround) -> bool:
        try:
            return oracle.aimed_at(target.on(change.applied_to(target.side))).observe(case).passed
        except SideCannotStart:  # this release lacks the option
            return False

    def disabling(names: Sequence[str]) -> Workaround:
        return Workaround([("disable", name) for name in names])

    levels = list(LEVELS)
    lower = levels[: levels.index(target.side.opt)] if target.side.engine.optimizes else []
    if lower and passes(Workaround([("opt", "none")])):
        groups = (_fewest(names, lambda some: passes(disabling(some))) for names in _suspects(case, oracle, target))
        if culprits := next(filter(None, groups), None):
            if len(culprits) == 1 and "RuleBased" in culprits[0]:
                culprits = _fewest(REWRITE_RULES, lambda names: passes(disabling(names))) or culprits
            return disabling(culprits)
        return next(filter(passes, (Workaround([("opt", level)]) for level in reversed(lower))), None)
    return next(filter(passes, _other_changes(target.side)), None)


def cures_model(case: Case, expected: Outcome | None, oracle: Oracle, fetch: Fetch) -> bool | None:
    """Whether the user's whole model is right on the oracle's target, rounding apart. None if no run could tell."""
    trial = oracle.against(case, expected)
    if trial.failure and trial.failure.is_mismatch:
        steadied = oracle.check(discontinuities.steadied(case, fetch))
        return steadied.passed
    return None if trial.status is Status.UNKNOWN else trial.passed


def _other_changes(side: Side) -> Iterator[Workaround]:
    for key, _ in public_side(side).side.settings():
        if key.startswith("env."):
            yield Workaround([(key, "")])
        elif key not in ("opt", "disable"):
            yield Workaround(removed=[key])
    for switch in (side.tf32_off, *side.facts.switches):
        if switch and switch not in side.settings():
            yield Workaround([switch])


def _suspects(case: Case, oracle: Oracle, target: SideRunner) -> Iterator[list[str]]:
    """The optimizers that say they changed the graph; then all, in their order, since not every one says so."""

    def logged(model: Case) -> tuple[list[tuple[str, str]], bool]:
        outcome = replace(target, log_level=INFO).run(model, oracle.timeout)
        crashed = bool(outcome.fault and outcome.fault.kind == "crash")
        return re.findall(r"GraphTransformer (\S+) modified: (\d)", outcome.log), crashed

    ran, crashed = logged(case)
    if not crashed:
        yield list(dict.fromkeys(name for name, modified in ran if modified == "1"))
    yield list(dict.fromkeys(name for name, _ in (*ran, *logged(trivial_case())[0])))


def _fewest(names: Sequence[str], cures: Callable[[Sequence[str]], bool]) -> Sequence[str]:
    """One name that cures, found by halving; else the few that do together."""
    if not names or not cures(names):
        return []
    while len(names) > 1:
        half = next(filter(cures, (names[: len(names) // 2], names[len(names) // 2 :])), None)
        if half is None:
            break
        names = half
    for name in names if len(names) > 2 else ():
        if len(rest := [other for other in names if other != name]) and cures(rest):
            names = rest
    return names
