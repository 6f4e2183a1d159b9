"""Run repro.py in new processes, and take the results that may be published from there."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from ..errors import Lost
from ..explain.findings import Repro
from ..runtime import witness
from ..runtime.witness import Witness
from ..standalone.compare import difference
from .draft import Draft

NOT_BY_THE_SCRIPT = (
    "the repro fails in our workers, but not when repro.py runs it in a new process. If the failure comes and goes, "
    "pass --repeat 20; else it depends on what the process did before"
)


@contextlib.contextmanager
def verify(draft: Draft, work: Path) -> Iterator[Callable[[], Witness]]:
    """Start the script, and yield a function that waits for what it saw."""
    with witness.running(draft.files, work, draft.script_arguments) as wait:

        def seen() -> Witness:
            found = wait()
            if found is None:
                raise Lost(NOT_BY_THE_SCRIPT)
            return found

        yield seen


def as_witnessed(repro: Repro, seen: Witness, clean: Callable[[str], str]) -> Repro:
    """Add the failing output of each side, or the error."""
    failure, outputs = repro.failure, repro.case.outputs
    if seen.error:
        failure = replace(failure, text=clean(seen.error))
    if not seen.expected:
        return replace(repro, failure=failure)
    position = failure.run * len(outputs) + (outputs.index(failure.output) if failure.output else 0)
    expected = seen.expected[position]
    in_each_session = seen.actual[position :: len(outputs) * len(repro.case.feeds)]
    worst = max(in_each_session, key=lambda array: difference(expected, array, repro.tolerance).share, default=None)
    return replace(repro, failure=failure, expected=expected, actual=worst)
