"""Cut the model down with the user's own values, and judge whether what is left is a bug or rounding."""

import hashlib
from dataclasses import dataclass, replace
from functools import partial

from ..errors import Lost
from ..explain import locate
from ..model.case import Case
from ..model.edit.cut import Fetch
from ..model.names import Names
from ..oracle.failure import Failure
from ..oracle.run import SMALL_NODES, Oracle
from ..rounding import amplifiers
from ..rounding.amplifiers import Part
from ..rounding.causes import Rounding
from ..rounding.judge import RoundingJudge
from ..search import table
from ..search.passes import hints
from ..search.state import NOT_UNDER_NEUTRAL_NAMES, Found, Lab, Search
from ..standalone.compare import alike
from .progress import Progress

OTHER_ERROR = (
    "under neutral names the same graph fails in another way than your file, so the failure depends on a name or on "
    "how the file is laid out"
)


@dataclass(frozen=True)
class Cut:
    found: Found
    local_errors: dict[str, float]  # of each stretch of the model, from the run that first located the fault
    built_up: Rounding | None = None  # no stretch is wrong on its own, and this moves the output as far


def cut(
    whole: Case, failure: Failure, names: Names, judge: RoundingJudge, lab: Lab, progress: Progress
) -> Cut | Rounding:
    if failure.kind == "error":
        return _cut_down(_under_neutral_names(whole, failure, names, lab), whole, judge, lab, progress)
    if not failure.is_mismatch:
        return _cut_down(Found(whole, failure, confirmed=False), whole, judge, lab, progress)
    cuts: dict[Case, Cut] = {}

    def cut_down(start: Case, seen: Failure) -> Part:
        shortened = judge.oracle.up_to_failure(start, seen)
        small = _cut_down(
            Found(shortened, seen, confirmed=seen is not failure), whole, judge, lab, progress, bool(cuts)
        )
        cuts[small.found.case] = small
        return Part(small.found.case, small.built_up)

    outcome = amplifiers.rounding_or_bug(whole, failure, judge, cut_down, partial(locate.same_pattern, whole))
    if outcome is None:
        raise Lost(NOT_UNDER_NEUTRAL_NAMES)
    if isinstance(outcome, Rounding):
        return outcome
    progress.cutting(cuts[outcome].found)
    return cuts[outcome]


def _under_neutral_names(whole: Case, failure: Failure, names: Names, lab: Lab) -> Found:
    """An error's text is its signature, so the search needs it as the neutral model words it."""
    found = lab.test(whole).failure
    if found is None:
        raise Lost(NOT_UNDER_NEUTRAL_NAMES)
    if found.kind != "error" or not alike(names.restore(found.text), failure.text):
        raise Lost(OTHER_ERROR)
    return Found(whole, found)


class _Stretches:
    """Runs all stretches of a model at once, each on its recorded inputs, and remembers what that has shown."""

    def __init__(self, oracle: Oracle, fetch: Fetch) -> None:
        self._oracle, self._fetch = oracle, fetch
        self._wrong: dict[bytes, list[str]] = {}
        self.errors: dict[str, float] = {}  # from the first run that found a wrong one

    def suspects(self, pinned: Case, names: list[str]) -> list[str] | None:
        key = hashlib.sha256(pinned.serialized).digest()
        if key not in self._wrong:
            wrong, errors = self._oracle.against_recording(pinned, self._fetch(pinned, names))
            if not errors:
                return None
            self._wrong[key] = wrong
            if wrong and not self.errors:
                self.errors = errors
        return self._wrong[key]


def _cut_down(
    start: Found, whole: Case, judge: RoundingJudge, lab: Lab, progress: Progress, past_rounding: bool = False
) -> Cut:
    """With `past_rounding`, one amplifier has been named already, and stretches that only amplify are passed over."""
    stretches = _Stretches(judge.oracle, lab.fetch)
    lab = replace(lab, suspects=stretches.suspects)
    but_for_rounding = replace(lab, test=judge.test_other_values)

    def search_from(found: Found, with_lab: Lab) -> Search:
        return Search(found, with_lab, progress.should_stop, progress.cutting)

    # Rounding that builds up over many nodes cannot be cut down, and trying would take a session for each of them.
    search = search_from(start, but_for_rounding if past_rounding else lab)
    search.run(table.LOCATE)
    if hints.all_are_right(search) and (built_up := judge.cause_of_build_up(search.best, whole)):
        return Cut(search.found, {}, built_up)
    # A corner has other values than the whole, so it is checked for rounding as synthetic ones are.
    cropping = search_from(search.found, but_for_rounding)
    if judge.oracle.reference and judge.oracle.target.side.engine.has_sessions:
        cropping.run(table.CROP)
    if past_rounding or cropping.best is not search.best:
        search = search_from(cropping.found, lab)
    search.run(table.NARROW)
    may_build_up = start.failure.is_mismatch and len(search.best.nodes) > SMALL_NODES
    if not (may_build_up and judge.cause_of_part(search.best, whole)):
        search.run(table.CUT)
    progress.cutting(search.found)
    return Cut(search.found, stretches.errors)
