"""Run the short script for repro.md. One that does not show the failure is left out."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ..explain.findings import Repro
from ..oracle.failure import Failure
from ..oracle.run import Oracle
from ..report.snippet import snippets
from ..runtime import snippet_run
from ..runtime.snippet_run import Ending
from ..standalone.compare import alike
from ..standalone.endings import crash_name
from .draft import script_runners

START_SECONDS = 60


@contextlib.contextmanager
def trying(draft: Repro, oracle: Oracle, work: Path) -> Iterator[Callable[[Repro], str]]:
    """Yields a function that gives the finished repro's script, or "" if it has none that shows the failure.

    The draft's first script is nearly always the one, so it runs meanwhile.
    """
    interpreters = {runner.role: (runner.side, runner.python) for runner in script_runners(oracle)}
    with contextlib.ExitStack() as processes:
        endings: dict[str, Callable[[], Ending | None]] = {}

        def start(text: str, repro: Repro) -> Callable[[], Ending | None]:
            if text not in endings:
                side, python = interpreters["reference" if repro.reference_is_wrong else "target"]
                run = snippet_run.running(
                    text, side, python, work, START_SECONDS + (1 + repro.sessions) * repro.timeout
                )
                endings[text] = processes.enter_context(run)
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
