"""Run cases through the user's own program."""

import time
from dataclasses import dataclass
from pathlib import Path

from ..errors import SideCannotStart
from ..model.case import Case
from ..model.io import save
from ..standalone.engines import command
from ..standalone.engines.session import CannotStart
from .outcome import Fault, Outcome
from .owner import kill_family
from .runner import Runner, trivial_case
from .sides import Check


@dataclass(frozen=True)
class CommandRunner(Runner):
    @property
    def _check(self) -> Check:
        assert self.side.check
        return self.side.check

    def _run(self, case: Case, timeout: float | None, path: Path | None) -> Outcome:
        """The program gets files of its own, never the user's."""
        model, inputs = self.pool.folder / "candidate.onnx", self.pool.folder / "candidate.npz"
        save.write_model(case.model, case.folder, model)
        inputs.write_bytes(save.npz_bytes(case.feeds, compress=False))
        started, mark = time.perf_counter(), self.pool.owner.new_mark()
        try:
            ending, output = command.run_check(
                self._check.command, model, inputs, self._check.match, timeout, mark=mark
            )
        except CannotStart as error:
            raise SideCannotStart(str(error)) from None
        if ending == command.HANG:
            kill_family(mark)
        fault = None
        if ending != command.GOOD:
            fault = Fault(
                "unknown" if ending == command.CANNOT_TELL else "check",
                "run",
                ending,
                command.error_lines(ending, output, self._check.match),
            )
        return Outcome(fault=fault, seconds=time.perf_counter() - started, log=output)

    def prove_alive(self, timeout: float | None) -> None:
        outcome = self.run(trivial_case(), timeout)
        if outcome.fault and outcome.fault.kind == "check":
            last_line = outcome.log.strip().rpartition("\n")[-1]
            said = f"{outcome.fault.text}: {last_line[:160]}" if last_line else outcome.fault.text
            raise SideCannotStart(
                f"the --check command fails even on a trivial model ({said}); "
                "it must exit 0 on a good model, whatever its inputs are called"
            )
