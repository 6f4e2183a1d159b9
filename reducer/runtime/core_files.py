"""A core file is a process's memory, with the user's model in it, in their folder and under no private name."""

import contextlib
import sys
from collections.abc import Iterator

# Too small for any file. Unlike 0, it also keeps Linux from piping the memory to a crash reporter.
NO_CORE_BYTES = 1


@contextlib.contextmanager
def without_core_files() -> Iterator[None]:
    """For this process and those that it starts meanwhile. Windows writes none unless an administrator asks for it."""
    if sys.platform == "win32":
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (NO_CORE_BYTES if hard else 0, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_CORE, (soft, hard))
