"""Trouble that is no failure of the model, and how long a side may take before it counts as one."""

import re

from ..errors import SideCannotStart, UsageError
from ..model.case import Feed
from ..model.names import Names
from ..runtime.outcome import Fault, Outcome
from ..runtime.runner import Runner
from ..runtime.sides import Side

HANG_AFTER_WITHOUT_REFERENCE = 600


def reference_timeout(given: float | None) -> float:
    """For the reference's first run, which has nothing to be scaled from and may be far slower than the target's."""
    return 10 * (given or HANG_AFTER_WITHOUT_REFERENCE)


def target_timeout(side: Side, expected: Outcome | None) -> float:
    patience = side.facts.patience
    if expected is None:
        return max(patience.seconds, HANG_AFTER_WITHOUT_REFERENCE)
    return patience.seconds + patience.times_reference * expected.seconds


def refuse_if_not_a_failure(fault: Fault, runner: Runner, timeout: float | None, names: Names) -> None:
    if fault.out_of_resources:
        raise UsageError(
            f"the {runner.role} ran out of memory or disk, or was killed ({names.quote(fault.text)}); "
            "free some, or use smaller inputs"
        )
    if fault.kind == "unknown" and runner.side.engine.has_sessions:
        raise UsageError(f"'{runner.side}' cannot be tried on this model: {fault.text}")
    if fault.kind == "unknown":
        raise UsageError("the --check command exits 125 on the model, or fails without matching --match; check both")
    if fault.stage != "run" or fault.kind == "check":
        runner.prove_alive(timeout)


def refuse_if_unloadable(fault: Fault, side: Side, names: Names) -> None:
    for pattern, fix in side.engine.unloadable.items():
        if re.search(pattern, fault.text, re.IGNORECASE):
            raise UsageError(f"{side.engine.label} cannot load the model ({names.quote(fault.text)}); {fix}")


def prove_placement(side: Side, actual: Outcome) -> None:
    if actual.providers and side.provider not in actual.providers:
        raise SideCannotStart(
            f"the target '{side}' took none of the model's nodes, which ran on {', '.join(actual.providers)}; "
            "choose another --target"
        )


def refuse_other_shapes(feeds: list[Feed], side: Side) -> None:
    if side.replays_graph and any(
        array.shape != feeds[0].get(name, array).shape for feed in feeds for name, array in feed.items()
    ):
        raise UsageError(
            f"with {side.facts.graph_switch}, each run replays the first, but your samples differ in shape; "
            "give samples of one shape, or leave that option out"
        )
