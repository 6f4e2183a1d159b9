"""Run cases through the user's own program."""

import re
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import SideCannotStart, UsageError
from ..model.case import Case
from ..model.io import save
from ..standalone.engines import command
from .outcome import Fault, Outcome
from .worker_runner import trivial_case


@dataclass(frozen=True)
class CommandRunner:
    command: str
    match: str | None
    folder: Path
    timeout: float | None
    tally: Counter[str] = field(default_factory=Counter)
    provider = "command"

    def __post_init__(self) -> None:
        try:
            command.split_command(self.command)
            re.compile(self.match or "")
        except (ValueError, re.error) as error:
            raise UsageError(f"cannot read --check or --match: {error}") from None
        if "{model}" not in self.command:
            raise UsageError("the --check command never sees the model; put {model} where its path goes")

    def run(self, case: Case, timeout: float | None, path: Path | None = None) -> Outcome:
        """The program gets files of its own, never the user's. With `path`, the case has the user's names."""
        self.tally["sessions"] += 1
        model, inputs = self.folder / "candidate.onnx", self.folder / "candidate.npz"
        save.write_model(case.model, case.folder, model)
        inputs.write_bytes(save.npz_bytes(case.feeds, compress=False))
        started = time.perf_counter()
        try:
            ending, output = command.run_check(self.command, model, inputs, self.match, timeout)
        except OSError as error:
            if error.filename != command.split_command(self.command)[0]:
                raise
            raise SideCannotStart(
                f"cannot start '{error.filename}' ({error.strerror}); no shell reads --check"
            ) from None
        fault = (
            None
            if ending == command.GOOD
            else Fault("unknown" if ending == command.CANNOT_TELL else "check", "run", ending)
        )
        return Outcome(fault=fault, seconds=time.perf_counter() - started, log=output)

    def prove_alive(self) -> None:
        outcome = self.run(trivial_case(), self.timeout)
        if outcome.fault and outcome.fault.kind == "check":
            said = "".join(f": {line[:160]}" for line in outcome.log.strip().splitlines()[-1:])
            raise SideCannotStart(
                f"the --check command fails even on a trivial model ({outcome.fault.text}{said}); "
                "it must exit 0 on a good model, whatever its inputs are called"
            )
