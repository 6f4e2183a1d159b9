"""Run repro.py and the short script of repro.md in new processes. The results that are published come from there."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from ..errors import Lost
from ..explain.findings import Repro
from ..model.case import Case
from ..oracle.failure import Failure
from ..oracle.run import Run
from ..report import script
from ..report.snippet import snippets
from ..runtime import snippet_run, witness
from ..runtime.providers import WEB_RUNTIME
from ..runtime.snippet_run import Ending
from ..runtime.witness import Witness
from ..standalone.compare import alike, difference
from ..standalone.endings import crash_name
from .draft import PAGE_ROLE, Draft, script_runners

START_SECONDS = 60
NOT_BY_THE_SCRIPT = (
    "the repro fails in our workers, but not when repro.py runs it in a new process. If the failure comes and goes, "
    "pass --repeat 20; else it depends on what the process did before"
)


def prepare(run: Run) -> None:
    """Start the interpreters for the scripts, which takes longer than running them will."""
    runners = script_runners(run)
    if run.target.side.engine is WEB_RUNTIME:
        run.target.pool.prepare(witness.interpreter_for(run.target))
        if run.reference:
            run.target.pool.process(PAGE_ROLE, run.reference.side)
        return
    for interpreter in (*map(witness.interpreter_for, runners), *map(snippet_run.interpreter_for, runners[-1:])):
        run.target.pool.prepare(interpreter)


@contextlib.contextmanager
def verify(draft: Draft, run: Run) -> Iterator[Callable[[], Witness]]:
    """Start the script, and yield a function that waits for what it saw."""
    pool, check = run.target.pool, run.target.side.check
    path, settings = witness.written(draft.files, pool), script.settings_of(draft.repro)
    if check and draft.repro.failure.kind == "check":
        running = witness.with_command(path, check, pool)
    elif draft.repro.is_in_browser:
        running = witness.in_browser(path, draft.sides["target"], draft.expected)
    else:
        running = witness.on_sides(path, settings, draft.sides, script.judge_of(draft.repro))
    with running as wait:

        def seen() -> Witness:
            found = wait()
            if found is None:
                raise Lost(NOT_BY_THE_SCRIPT)
            return found

        yield seen


def as_witnessed(repro: Repro, seen: Witness, clean: Callable[[str, Case], str]) -> Repro:
    """Add the failing output of each side, or the error."""
    failure, outputs = repro.failure, repro.case.outputs
    if seen.error:
        failure = replace(failure, text=clean(seen.error, repro.case))
    if not seen.expected:
        return replace(repro, failure=failure)
    position = failure.run * len(outputs) + (outputs.index(failure.output) if failure.output else 0)
    expected = seen.expected[position]
    in_each_session = seen.actual[position :: len(outputs) * len(repro.case.feeds)]
    worst = max(in_each_session, key=lambda array: difference(expected, array, repro.tolerance).share, default=None)
    return replace(repro, failure=failure, expected=expected, actual=worst)


@contextlib.contextmanager
def trying_snippets(draft: Repro, run: Run) -> Iterator[Callable[[Repro], str]]:
    """Yields a function that gives the finished repro's script, or "" if it has none that shows the failure.

    The draft's first script is nearly always the one, so it runs meanwhile.
    """
    runners = {runner.role: runner for runner in script_runners(run)}
    with contextlib.ExitStack() as processes:
        endings: dict[str, Callable[[], Ending | None]] = {}

        def start(text: str, repro: Repro) -> Callable[[], Ending | None]:
            if text not in endings:
                runner = runners["reference" if repro.reference_is_wrong else "target"]
                timeout = START_SECONDS + (1 + repro.sessions) * repro.timeout
                endings[text] = processes.enter_context(snippet_run.running(text, runner, timeout))
            return endings[text]

        def proven(repro: Repro) -> str:
            for text in snippets(repro):
                ending = start(text, repro)()
                if ending and _shows(repro.failure, ending):
                    return text
            return ""

        for text in snippets(draft)[:1]:
            start(text, draft)
        yield proven


def _shows(failure: Failure, ending: Ending) -> bool:
    if failure.kind == "crash":
        return crash_name(ending.status) == failure.text
    if failure.kind == "hang":
        return ending.status == 1 and re.search(r"^Timeout \(", ending.printed, re.MULTILINE) is not None
    is_asserted = ending.status == 1 and re.search(r"^AssertionError", ending.printed, re.MULTILINE) is not None
    return is_asserted and (failure.is_mismatch or alike(failure.text, ending.printed))
