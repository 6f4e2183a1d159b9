"""Run the search: cut the model down with the user's values, make sure that it is no rounding, then replace them."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..errors import NotShareable
from ..explain import verdict
from ..explain.findings import Conclusion
from ..model import graph
from ..model.case import Case
from ..model.edit import cut
from ..oracle import discontinuities
from ..oracle.failure import LARGE_SHARES, Failure
from ..oracle.oracle import SMALL_NODES
from ..oracle.recording import Recorder
from ..privacy.shapes.experiment import with_sizes_marked
from ..rounding.judge import Rounding
from ..search import table
from ..search.ordering import data_left
from ..search.passes import numbers, synthesize
from ..search.state import Lost, Search, Stopped
from ..standalone.compare import alike
from ..values import policy, slots
from . import leaks
from .job import Bench, Job

AMPLIFIERS_TO_REMOVE = 4
BEYOND_FLIPS = 0.15  # of a float output's scale; flipped quantizers move a healthy model by a few percent
CHECKPOINT_SECONDS = 3


@dataclass
class Progress:
    """What is worth keeping from the search, however it ends."""

    best: Case
    failure: Failure | None = None
    with_own_values: Case | None = None  # the smallest case from before any value was replaced
    shareable: tuple[Case, Failure] | None = None  # the smallest case whose data is all synthetic
    activations: Sequence[np.ndarray] = field(default_factory=list)
    local_errors: dict[str, float] = field(default_factory=dict)  # from the run that first located the fault
    stopped: bool = False
    saved: Case | None = None
    next_save: float = CHECKPOINT_SECONDS


def cut_down(bench: Bench, progress: Progress) -> Search | Conclusion:
    case, failure = bench.triaged.case, bench.triaged.trial.failure
    assert failure
    if not failure.is_mismatch:
        return _cut(bench, progress, case, *_under_neutral_names(bench, case, failure))
    found = _cut_mismatch(bench, progress, case, failure)
    if isinstance(found, Search):
        return found
    half = bench.judge.in_16_bits(case)
    return verdict.amplified(found, case, failure.share, bench.job.original.names, half)


def rewrite(bench: Bench, search: Search, progress: Progress) -> None:
    """Replace the values and shrink. After a stop, only the replacing is still tried."""
    progress.with_own_values, progress.shareable = search.best, None
    own = [array for slot in slots.slots(search.best) if slot.place == "input" for array in slot.arrays]
    # From here on the recorder also holds synthetic values, which the audit must not take for secrets.
    progress.activations = [*own, *(progress.activations or bench.recorder.arrays())]
    search.check = lambda case: _check(bench, case, against_rounding=True)
    search.on_attempt = lambda best: _note(bench, progress, search, "synthesize" if data_left(best) else "shrink")
    _run(search, table.REWRITE, progress)
    search.should_stop = lambda: False
    if progress.stopped and not progress.shareable:
        _replace_in_haste(search, bench.recorder)
    search.best = with_sizes_marked(search.best, bench.recorder)
    if policy.with_real_values(search.best) and progress.shareable:
        earlier = with_sizes_marked(progress.shareable[0], bench.recorder)
        if not policy.with_real_values(earlier):  # a node or two more is a small price
            search.best, search.failure = earlier, progress.shareable[1]
    if policy.with_real_values(search.best):
        _keep_fewest_real(bench, search, progress)
    progress.best, progress.failure = search.best, search.failure
    if policy.with_real_values(search.best):
        if progress.stopped:
            raise NotShareable("it was stopped before all values were replaced")
        if not bench.job.options.allow_real_values:
            raise NotShareable(_needs_real(bench.job, search.best))


def _replace_in_haste(search: Search, recorder: Recorder) -> None:
    """The sizes are told apart first, since one of them among the data would spoil replacing it all at once."""
    model = graph.copy_of(search.best.model)
    graph.prune(model)
    search.attempt(search.best.edited(model))
    search.best = with_sizes_marked(search.best, recorder)
    if len(search.best.nodes) <= SMALL_NODES:
        synthesize.synthesize(search)
    else:
        synthesize.synthesize_at_once(search)


def _keep_fewest_real(bench: Bench, search: Search, progress: Progress) -> None:
    if progress.stopped:
        numbers.replace_real(search)
        return
    search.should_stop = bench.job.control.should_stop
    with contextlib.suppress(Stopped):
        synthesize.keep_fewest_real(search)
    search.best = with_sizes_marked(search.best, bench.recorder)


def _needs_real(job: Job, case: Case) -> str:
    needed = [
        f"{policy.real_values(slot)} of the values in {leaks.users_place(job, slot)}"
        for slot in policy.with_real_values(case)
    ]
    return f"the failure needs {' and '.join(needed[:6])}; --allow-real-values publishes those"


def _under_neutral_names(bench: Bench, case: Case, failure: Failure) -> tuple[Failure, bool]:
    """An error's text is its signature, so the search needs it as the neutral model words it."""
    if failure.kind != "error":
        return failure, False
    found = _check(bench, case)
    if not found or found.kind != "error" or not alike(bench.job.original.names.restore(found.text), failure.text):
        raise Lost
    return found, True


def _cut_mismatch(bench: Bench, progress: Progress, case: Case, failure: Failure) -> Search | Rounding:
    """Each node that turns out to amplify rounding is taken out, in case a real bug hides behind it."""
    removed = {node.name for node in case.nodes if discontinuities.is_random(node)}
    explanation = Rounding("random", tuple(sorted(removed))) if removed else None
    for _ in range(AMPLIFIERS_TO_REMOVE):
        if len(removed) == len(case.nodes):
            break
        start, found, flip = _starting_point(
            bench, discontinuities.without(case, removed, bench.recorder.fetch), failure, bool(removed)
        )
        explanation = flip if flip and (not explanation or explanation.cause == "random") else explanation
        if found is None:
            break
        search = _cut(bench, progress, start, found, confirmed=found is not failure)
        cause = _rounding_in(bench, search)
        if cause is None:
            return search
        if cause.cause == "overflow":
            return cause
        explanation = explanation if explanation and explanation.cause != "random" else cause
        if not any(node.name in cause.nodes for node in case.nodes):
            break  # it lies in a body
        removed.update(cause.nodes)
    else:
        explanation = explanation and replace(explanation, all_of_it=False)
    if explanation is None:
        raise Lost
    return explanation


def _starting_point(
    bench: Bench, case: Case, failure: Failure, changed: bool
) -> tuple[Case, Failure | None, Rounding | None]:
    """A form of the case that fails although its step functions cannot amplify rounding; else the first that flips."""
    oracle, fetch = bench.oracle, bench.recorder.fetch
    edges = [] if oracle.user_set_bar else discontinuities.step_edges(case, fetch)
    if not edges:
        return case, oracle.check(case).failure if changed else failure, None
    pinned = discontinuities.pin_before(case, edges, fetch)
    least = min(*LARGE_SHARES, failure.share / 4)  # a smaller difference is not what the user has seen
    if (found := oracle.check(pinned).failure) and found.share > least:
        return pinned, found, None
    pinned = discontinuities.pin_after(
        case, edges, fetch
    )  # a fusion may need the step together with what comes before it
    trial = oracle.observe(pinned)
    differing = oracle.compare(pinned.outputs, *(side.runs if side else [] for side in (trial.expected, trial.actual)))
    flipped = [case.producers[one.output] for one in differing if one.difference.kind and one.output in case.producers]
    flips = [case.nodes[index].name for index in sorted(flipped) if discontinuities.is_step(case.nodes[index])]
    flip = Rounding("flip", (flips[0],)) if flips else None
    if trial.failure and trial.failure.share > least:
        return pinned, trial.failure, flip
    if flip and not BEYOND_FLIPS < failure.share < np.inf:
        return case, None, flip
    return case, oracle.check(case).failure, flip


def _rounding_in(bench: Bench, search: Search) -> Rounding | None:
    case, judge = search.best, bench.judge
    if bench.oracle.user_set_bar:
        return None
    if judge.in_16_bits(case) and judge.out_of_range(case):
        beyond = judge.overflowing(bench.triaged.case)
        if any(name.removesuffix("_pinned") in beyond for name in (*case.producers, *case.feeds[0])):
            return Rounding("overflow", tuple(dict.fromkeys(beyond.values())))
    return judge.cause(case, bench.oracle.observe(case))


def _cut(bench: Bench, progress: Progress, case: Case, failure: Failure, confirmed: bool) -> Search:
    oracle, fetch = bench.oracle, bench.recorder.fetch
    progress.local_errors = {}

    def suspect(pinned: Case, names: list[str]) -> str | None:
        worst, errors = oracle.against_recording(pinned, fetch(pinned, names))
        progress.local_errors = progress.local_errors or (errors if worst else {})
        return worst

    search = Search(
        case,
        failure,
        check=lambda candidate: _check(bench, candidate),
        fetch=fetch,
        empty_outputs=oracle.empty_outputs,
        suspect=suspect,
        should_stop=bench.job.control.should_stop,
        keeps_size=not oracle.user_set_bar,
        confirmed=confirmed,
        seed=bench.job.options.seed,
    )
    search.on_attempt = lambda best: _note(bench, progress, search, "cut")
    _run(search, table.NARROW, progress)
    # Rounding that builds up over many nodes cannot be cut down, and trying would take a session for each of them.
    if len(search.best.nodes) <= SMALL_NODES or not failure.is_mismatch or not _rounding_in(bench, search):
        _run(search, table.CUT, progress)
    progress.best, progress.failure = search.best, search.failure
    return search


def _check(bench: Bench, case: Case, against_rounding: bool = False) -> Failure | None:
    if bench.target is None:  # the user's program may be stricter about declarations than ONNX Runtime is
        case = cut.declare_edges(case, bench.recorder.fetch)
    trial = bench.oracle.observe(case)
    failure = bench.oracle.beyond_tf32(case, trial).failure
    return None if failure and against_rounding and bench.judge.cause(case, trial) else failure


def _run(search: Search, passes: Sequence[table.Pass], progress: Progress) -> None:
    try:
        table.run_to_fixed_point(search, passes)
    except Stopped:
        progress.stopped = True


def _note(bench: Bench, progress: Progress, search: Search, stage: str) -> None:
    """Show progress, and save the best case now and then, spending at most a tenth of the time on that."""
    control, best = bench.job.control, search.best
    progress.best, progress.failure = best, search.failure
    if stage == "shrink":
        progress.shareable = best, search.failure
    control.show(stage, best.node_count)
    if (started := control.seconds) > progress.next_save and best is not progress.saved and search.confirmed:
        bench.job.outputs.checkpoint(cut.declare_edges(best, bench.recorder.fetch), bench.job.original.names)
        progress.saved = best
        progress.next_save = control.seconds + max(CHECKPOINT_SECONDS, 10 * (control.seconds - started))
