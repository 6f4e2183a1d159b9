"""Choose the runner that a side needs."""

from .command_runner import CommandRunner
from .pool import Pool
from .runner import Runner
from .sides import Side
from .worker_runner import WorkerRunner


def runner_for(side: Side, role: str, pool: Pool) -> Runner:
    return WorkerRunner(side, role, pool) if side.engine.has_sessions else CommandRunner(side, role, pool)
