"""Find the smallest change of settings that makes a case pass."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..errors import SideCannotStart
from ..model.case import Case
from ..oracle.run import Oracle
from ..oracle.trial import Status
from ..rounding.judge import RoundingJudge
from ..rounding.number_types import largest_share
from ..runtime.outcome import Outcome
from ..runtime.providers import Setting
from ..runtime.runner import trivial_case
from ..runtime.sides import Side
from ..search.minimize import smallest_subset
from ..standalone.settings import LEVELS, REPEATED_KEYS, SINGLE_KEYS, split_key

# The log shows these only as their rule-based transformer, but each can be disabled by name. Fusions come first:
# where two rules clash, they are the likelier culprit.
REWRITE_RULES = (
    *("DivMulFusion", "FuseReluClip", "GemmSumFusion", "GemmTransposeFusion", "NotWhereFusion", "ConvAddFusion"),
    *("ConvMulFusion", "ConvBNFusion", "Pad_Fusion", "MatMul_BatchNormalization_Fusion", "LabelEncoderFusion"),
    *("ClipQuantRewrite", "ReluQuantRewrite", "EliminateIdentity", "EliminateSlice", "UnsqueezeElimination"),
    *("EliminateDropout", "ExpandElimination", "CastElimination", "CastChainElimination", "PreShapeNodeElimination"),
    "NoopElimination",
)
INFO = 1  # a log level
OPTIMIZER_RAN = re.compile(r"GraphTransformer (\S+) modified: (\d)")


@dataclass(frozen=True)
class Workaround:
    added: Sequence[Setting] = ()
    removed: Sequence[str] = ()
    cures_model: bool | None = None
    share_left: float | None = None  # the error of the user's model with it

    @property
    def spares_optimizers(self) -> bool:
        return any(key in ("opt", "disable") for key, _ in self.added)

    def applied_to(self, side: Side) -> Side:
        return side.without(self.removed).with_settings(self.added)

    def then(self, later: "Workaround") -> "Workaround":
        return Workaround([*self.added, *later.added], [*self.removed, *later.removed])


Works = Callable[[Workaround], bool]


def find(case: Case, oracle: Oracle, works: Works | None = None) -> Workaround | None:
    """`works` judges a change to the oracle's target. By default, the case has to pass with it."""
    works = works or partial(_passes, case=case, oracle=oracle)
    side = oracle.target.side
    levels = list(LEVELS)
    lower_levels = levels[: levels.index(side.opt)] if side.engine.optimizes else []
    if lower_levels and works(Workaround([("opt", "none")])):
        if culprits := _culprits(case, oracle, works):
            return _disabling(culprits)
        changes = [Workaround([("opt", level)]) for level in reversed(lower_levels)]
    else:
        changes = list(_other_changes(side))
    return next(filter(works, changes), None)


def tried_on_model(change: Workaround, case: Case, expected: Outcome | None, judge: RoundingJudge) -> Workaround:
    """With whether the user's whole model is then right, rounding apart, which stays None if no run could tell."""
    changed = judge.aimed_at(change.applied_to(judge.oracle.target.side))
    trial = changed.oracle.against(case, expected)
    if trial.status is Status.UNKNOWN:
        return change
    if expected and trial.actual and not trial.actual.fault:
        change = replace(change, share_left=largest_share(expected.runs, trial.actual.runs))
    if trial.failure and trial.failure.is_mismatch:
        trial = changed.test_steadied(case)
    return replace(change, cures_model=trial.passed)


def _passes(change: Workaround, case: Case, oracle: Oracle) -> bool:
    try:
        return oracle.aimed_at(change.applied_to(oracle.target.side)).observe(case).passed
    except SideCannotStart:  # this release lacks the option
        return False


def _disabling(optimizers: Sequence[str]) -> Workaround:
    return Workaround([("disable", name) for name in optimizers])


def _culprits(case: Case, oracle: Oracle, works: Works) -> list[str]:
    """The fewest optimizers that have to be off."""

    def cures(optimizers: Sequence[str]) -> bool:
        return works(_disabling(optimizers))

    for suspects in _suspects(case, oracle):
        culprits = smallest_subset(suspects, cures)
        if culprits:
            return _with_single_rules(culprits, cures)
    return []


def _with_single_rules(culprits: list[str], cures: Callable[[Sequence[str]], bool]) -> list[str]:
    """In place of a whole rule-based transformer, the fewest of its rules."""
    others = [name for name in culprits if "RuleBased" not in name]
    if others == culprits:
        return culprits
    rules = smallest_subset(REWRITE_RULES, lambda rules: cures([*others, *rules]))
    return [*others, *rules] if rules else culprits


def _suspects(case: Case, oracle: Oracle) -> Iterator[list[str]]:
    """The optimizers that say they changed the graph; then all, in their order, since not every one says so."""
    logging = replace(oracle.target, log_level=INFO)
    outcome = logging.run(case, oracle.timeout)
    ran = OPTIMIZER_RAN.findall(outcome.log)
    if not (outcome.fault and outcome.fault.kind == "crash"):  # the culprit of a crash has had no time to say so
        yield list(dict.fromkeys(name for name, modified in ran if modified == "1"))
    ran += OPTIMIZER_RAN.findall(logging.run(trivial_case(), oracle.timeout).log)
    yield list(dict.fromkeys(name for name, _ in ran))


def _other_changes(side: Side) -> Iterator[Workaround]:
    """Without each of the user's own settings, then with each of the provider's switches."""
    for key, _ in side.settings():
        part, _ = split_key(key)
        if part == "env":
            yield Workaround([(key, "")])
        elif part not in (*SINGLE_KEYS, *REPEATED_KEYS) and key != "build_only":
            yield Workaround(removed=[key])
    options = (*side.facts.precision.exact[:1], *side.facts.switches)
    for switch in (side.tf32_off, *(side.spelled(*setting) for setting in options)):
        if switch and switch not in side.settings():
            yield Workaround([switch])
