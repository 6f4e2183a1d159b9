"""Cut the model down with the user's own values, and judge whether what is left is a bug or rounding."""

from dataclasses import dataclass, replace

from ...errors import Lost
from ...model.case import Case
from ...model.names import Names
from ...oracle.failure import Failure
from ...oracle.oracle import SMALL_NODES
from ...rounding import amplifiers
from ...rounding.causes import Rounding
from ...rounding.judge import RoundingJudge
from ...search import table
from ...search.state import NOT_UNDER_NEUTRAL_NAMES, Found, Lab, Search
from ...standalone.compare import alike
from .progress import Progress

OTHER_ERROR = (
    "under neutral names the same graph fails in another way than your file, so the failure depends on a name or on "
    "how the file is laid out"
)
NOT_WITH_STEPS_PINNED = (
    "the sides differ on your file, but not once its step functions are fed the same values on both, and none of those "
    "flips. If the failure comes and goes, pass --repeat 20"
)


@dataclass(frozen=True)
class Cut:
    found: Found
    local_errors: dict[str, float]  # of each stretch of the model, from the run that first located the fault


def cut(
    whole: Case, failure: Failure, names: Names, judge: RoundingJudge, lab: Lab, progress: Progress
) -> Cut | Rounding:
    if failure.kind == "error":
        return _cut_down(_under_neutral_names(whole, failure, names, lab), whole, judge, lab, progress)
    if not failure.is_mismatch:
        return _cut_down(Found(whole, failure, confirmed=False), whole, judge, lab, progress)
    cuts = []

    def cut_down(start: Case, seen: Failure) -> Case:
        cuts.append(_cut_down(Found(start, seen, confirmed=seen is not failure), whole, judge, lab, progress))
        return cuts[-1].found.case

    outcome = amplifiers.rounding_or_bug(whole, failure, judge, cut_down)
    if outcome is None:
        raise Lost(NOT_WITH_STEPS_PINNED)
    return outcome if isinstance(outcome, Rounding) else cuts[-1]


def _under_neutral_names(whole: Case, failure: Failure, names: Names, lab: Lab) -> Found:
    """An error's text is its signature, so the search needs it as the neutral model words it."""
    found = lab.test(whole).failure
    if found is None:
        raise Lost(NOT_UNDER_NEUTRAL_NAMES)
    if found.kind != "error" or not alike(names.restore(found.text), failure.text):
        raise Lost(OTHER_ERROR)
    return Found(whole, found)


def _cut_down(start: Found, whole: Case, judge: RoundingJudge, lab: Lab, progress: Progress) -> Cut:
    local_errors: dict[str, float] = {}

    def suspect(pinned: Case, names: list[str]) -> str | None:
        worst, errors = judge.oracle.against_recording(pinned, lab.fetch(pinned, names))
        if worst and not local_errors:
            local_errors.update(errors)
        return worst

    search = Search(start, replace(lab, suspect=suspect), progress.should_stop, progress.cutting)
    search.run(table.NARROW)
    # Rounding that builds up over many nodes cannot be cut down, and trying would take a session for each of them.
    may_build_up = start.failure.is_mismatch and len(search.best.nodes) > SMALL_NODES
    if not (may_build_up and judge.cause_of_part(search.best, whole)):
        search.run(table.CUT)
    progress.cutting(search.found)
    return Cut(search.found, local_errors)
