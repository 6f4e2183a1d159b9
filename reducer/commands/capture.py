"""The `capture` command runs a program, and prints the command that reduces each of its sessions."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import UsageError
from ..result import Result, Verdict, Written, result_of
from ..runtime import capture
from ..standalone.processes import crash_name

NO_SESSION = (
    "The program made no session that could be captured. That takes Python's onnxruntime, in an interpreter that "
    "heeds PYTHONPATH, as `python -I` and `python -E` do not."
)


def run(program: Sequence[str], folder: str, max_runs: int, quiet: bool) -> Result:
    """Capture a program into `folder`, and return the result that lists its sessions."""
    if not program:
        raise UsageError("name the program, as in: ortreduce capture -- python app.py")
    if max_runs < 1:
        raise UsageError("--max-runs must be more than zero")
    status = capture.run_program(program, folder, max_runs, quiet)
    sessions, missed = capture.sessions_in(Path(folder)), capture.uncaptured_in(Path(folder))
    ending = f"The program ended with {crash_name(status)}."
    findings = {"status": status, "sessions": [session._asdict() for session in sessions], "missed": missed}
    if not sessions:
        return result_of(Verdict.NOTHING_CAPTURED, " ".join([ending, *(missed or [NO_SESSION])]), findings=findings)
    heading = f"{ending} Its real inputs are in {folder}, which is private. To reduce a session, run:"
    text = f"{heading}\n{capture.report(sessions, missed, '--max-runs {}')}"
    return result_of(Verdict.CAPTURED, text, Written(private=(Path(folder),)), findings)
