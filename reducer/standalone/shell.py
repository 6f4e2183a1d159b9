"""Commands for a user to paste."""

from __future__ import annotations

import os
import shlex
import subprocess
from typing import Sequence


def command_line(words: Sequence[str]) -> str:
    """For this system's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
