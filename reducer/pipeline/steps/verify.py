"""Run repro.py in new processes, and take the results that may be published from there."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ...errors import Lost
from ...explain.findings import Repro
from ...oracle.oracle import Oracle
from ...privacy.clean import public_side
from ...runtime import witness
from ...runtime.witness import Witness
from ...standalone.compare import difference
from .rebuild import script_runners

NOT_BY_THE_SCRIPT = (
    "the repro fails in our workers, but not when repro.py runs it in a new process. If the failure comes and goes, "
    "pass --repeat 20; else it depends on what the process did before"
)


@contextlib.contextmanager
def verify(files: Mapping[str, bytes], repro: Repro, oracle: Oracle, work: Path) -> Iterator[Callable[[], Witness]]:
    """Start the script, and yield a function that waits for what it saw."""
    with witness.running(files, work, _script_arguments(repro, oracle)) as wait:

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


def _script_arguments(repro: Repro, oracle: Oracle) -> list[str]:
    arguments = []
    for runner in script_runners(oracle) or [oracle.target]:
        setup = repro.setups.get(runner.role)
        arguments += runner.script_arguments(public_side(runner.side).withheld if setup and setup.needs else ())
    return arguments
