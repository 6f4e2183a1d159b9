"""Choose the runner that a side needs."""

from .command_runner import CommandRunner
from .pool import Pool
from .runner import Runner
from .sides import Side
from .worker_runner import WorkerRunner


def runner_for(side: Side, role: str, pool: Pool) -> Runner:
    return CommandRunner(side, role, pool) if side.check else WorkerRunner(side, role, pool)
