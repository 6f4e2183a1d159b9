"""Look for numbers and texts in a shared PyTorch script that are neither ours nor on the receipt."""

import ast
import re
from collections.abc import Iterator, Sequence

from .words import NEUTRAL


def find(source: str, listed: Sequence[str]) -> Iterator[str]:
    """Yield a description of each literal in the source that none of the `listed` texts holds."""
    known = "\n".join(listed)
    numbers = {float(number) for number in re.findall(r"\d+(?:\.\d+)?(?:e[-+]?\d+)?", known)}
    for node in ast.walk(ast.parse(source)):
        value = node.value if isinstance(node, ast.Constant) else None
        if isinstance(value, str) and value not in known and not NEUTRAL.fullmatch(value):
            yield f"the text '{value[:80]}', which the receipt does not list, in repro.py"
        elif isinstance(value, int | float) and not isinstance(value, bool) and float(value) not in numbers:
            yield f"the number {value}, which the receipt does not list, in repro.py"
