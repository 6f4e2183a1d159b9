"""Turn nodes that are slow, or take too much memory, into shared files.

Shrinking flattens every ratio, since a run has fixed costs. So the search keeps a ratio and a gap that still show
clearly, and the figures that are published are those that repro.py has printed.
"""

import re
from dataclasses import replace
from typing import Any

from ..cure.change import Change
from ..errors import Lost
from ..explain.costs import ReproCost
from ..explain.evidence import read_optimized_graph
from ..explain.findings import Repro
from ..job import Job, Progress
from ..model import save
from ..model.case import Case
from ..oracle.cost import Cost, CostComparator, Limit, device_of
from ..oracle.failure import SLOW
from ..oracle.prepare import UserModel
from ..report import issue, script
from ..runtime import witness
from ..search.state import FailingCase
from ..values import recipes, slots
from .auditor import Auditor
from .draft import Draft, draft_repro
from .make import VerifiedRepro
from .simplify import make_oracle, private_values, refuse_real_values, require_valid, simplify

CLEAR_SECONDS = 4e-4  # a smaller gap drowns in the fixed cost of a run on another machine
CLEAR_BYTES = 64e6
CLEAR_MARGIN = 1.6  # the repro keeps this many times the ratio that the user has asked for, if the nodes have as much
KEPT_OF_OWN = 0.7  # or else this fraction of what their ratio is above one
LARGE_INPUT = 1 << 14  # elements; the script draws such an input, and the archive leaves it out
NOT_BY_THE_SCRIPT = "the gap shows in our workers, but not when repro.py measures it; run it again on a quiet machine"


def make_costly_repro(
    job: Job,
    user_model: UserModel,
    comparator: CostComparator,
    small: Case,
    own: Cost,
    setting: Change | None,
    progress: Progress,
) -> VerifiedRepro:
    """Replace the values of the nodes that hold a gap, shrink them, and verify and audit the result.

    `own` is what they cost with the user's values, and `setting` is known to cure them.
    """
    auditor = Auditor(user_model.file, job.plan.sides, job.options, job.pool.folder)
    secrets = auditor.secrets(user_model.feeds, private_values(small, comparator.recorder))
    start = FailingCase(small, comparator.failure_of(own))
    for gap_factor in (1, 8):  # if noise has let the search shrink too far, it starts again and stops earlier
        clear = replace(comparator, limit=clear_limit(comparator, own, gap_factor))
        try:
            draft, repro = _find_repro(job, user_model, auditor, clear, start, progress, comparator.limit.ratio)
            break
        except Lost:
            if gap_factor > 1 or progress.stopped:
                raise
    repro = _explain(repro, clear, setting)
    assert repro.cost
    job.control.show("audit")
    loose = {**draft.files, ".py": script.script(repro).encode(), ".md": issue.issue(repro).encode()}
    stored = [
        {name: array for name, array in feed.items() if name not in repro.cost.drawn} for feed in repro.case.feeds
    ]
    zipped = {f"repro{suffix}": content for suffix, content in {**loose, ".npz": save.npz_bytes(stored)}.items()}
    files = {**loose, ".zip": save.zip_bytes(zipped)}
    named = {job.outputs.public(suffix).name: content for suffix, content in files.items()}
    receipt = auditor.audit(named, draft.rebuilt, repro.case, secrets)
    return VerifiedRepro(repro, files, receipt, None, clear, comparator.target.sessions)


def clear_limit(comparator: CostComparator, own: Cost, gap_factor: float) -> Limit:
    """Return the ratio and the gap that a repro has to keep."""
    asked = comparator.limit
    ratio = min(CLEAR_MARGIN * asked.ratio, 1 + KEPT_OF_OWN * (own.ratio - 1))
    gap = min(gap_factor * (CLEAR_SECONDS if comparator.gauge.kind == SLOW else CLEAR_BYTES), KEPT_OF_OWN * own.gap)
    if comparator.gauge.is_growth:
        return Limit(asked.ratio, max(asked.gap, min(gap, 2 * asked.gap)))
    return Limit(max(ratio, asked.ratio), max(gap, asked.gap))


def _find_repro(
    job: Job,
    user_model: UserModel,
    auditor: Auditor,
    comparator: CostComparator,
    start: FailingCase,
    progress: Progress,
    asked: float,
) -> tuple[Draft, Repro]:
    oracle = require_valid(make_oracle(job, comparator), start.case, comparator, job.pool)
    repair = oracle.repair
    is_timed = comparator.gauge.kind == SLOW
    oracle = replace(
        oracle, has_sharp_sizes=False, repair=(lambda case: _without_periods(repair(case))) if is_timed else repair
    )
    failing = simplify(start, oracle, comparator.recorder, progress)
    refuse_real_values(failing, user_model.names, progress.stopped, job.options.allow_real_values)
    job.control.show("verify", failing.case.node_count)
    as_asked = replace(comparator, limit=comparator.gauge.limit_for(asked))
    draft = draft_repro(failing, as_asked, auditor.public_message, job.options)
    case, opened = draft.repro.case, draft.trial.actual
    assert opened and comparator.reference
    on_cpu = () if comparator.target.side.is_on_cpu else opened.nodes_on("cpu") or ()
    cost = ReproCost(
        comparator.gauge,
        asked,
        0,
        0,
        {"reference": device_of(comparator.reference), "target": device_of(comparator.target)},
        _drawn_inputs(case),
        list(dict.fromkeys(node.op_type for node in case.nodes if node.name in on_cpu)),
    )
    repro = replace(draft.repro, cost=cost)
    path = witness.written({**draft.files, ".py": script.script(repro).encode()}, job.pool)
    job.pool.wait_for_starts()
    printed = witness.run_whole_script(path, script.settings_of(repro), draft.sides, job.pool)
    figures = re.findall(r"^(?:reference|target): (\S+)", printed, re.MULTILINE)
    if len(figures) != 2 or printed.splitlines()[-1] != "REPRODUCED":
        raise Lost(NOT_BY_THE_SCRIPT)
    reference, target = map(float, figures)
    failure = replace(repro.failure, ratio=target / reference, gap=0.0)
    return draft, replace(repro, failure=failure, cost=replace(cost, reference=reference, target=target))


def _without_periods(case: Case) -> Case:
    """Return the case with inputs that do not repeat themselves, since a processor learns to predict a period."""
    large = (slot for slot in slots.slots(case) if slot.place == "input" and slot.size > recipes.PERIOD)
    periodic = {slot.key: replace(slot.recipe, repeats=False) for slot in large if slot.recipe and slot.recipe.repeats}
    return slots.with_recipes(case, periodic) if periodic else case


def _drawn_inputs(case: Case) -> dict[str, Any]:
    large = {name: array for name, array in case.feeds[0].items() if array.size >= LARGE_INPUT and name in case.recipes}
    found = {name: recipes.for_a_script(case.recipes[name], array) for name, array in large.items()}
    return {name: how for name, how in found.items() if how}


def _explain(repro: Repro, comparator: CostComparator, setting: Change | None) -> Repro:
    """Return the repro with the setting that cures the user's nodes, if that cures it too."""
    assert repro.cost
    as_asked = replace(comparator, limit=comparator.gauge.limit_for(repro.cost.ratio))
    side = comparator.target.side
    if setting is None or not as_asked.on(setting.on_side(side)).passes(repro.case):
        return repro
    is_optimizers = setting.spares_optimizers and side.engine.records and not side.facts.builds
    optimized = read_optimized_graph(repro.case, comparator.target, comparator.timeout) if is_optimizers else ()
    return replace(repro, explanation=replace(repro.explanation, workaround=setting, optimized=optimized))
