"""Reduce an ONNX model that fails in ONNX Runtime to a tiny, verified repro that is safe to post.

The names in `__all__` are the whole public interface; the submodules are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import UsageError
from .version import __version__

if TYPE_CHECKING:
    from .api import anonymize, bisect, compare, reduce
    from .result import Result
    from .runtime.capture import capture

__all__ = ["Result", "UsageError", "__version__", "anonymize", "bisect", "capture", "compare", "reduce"]
_HOMES = {"Result": ".result", "capture": ".runtime.capture"} | dict.fromkeys(
    ["anonymize", "bisect", "compare", "reduce"], ".api"
)


def __getattr__(name: str) -> Any:
    """Import on first use, which keeps `ortreduce --help` quick."""
    if name not in _HOMES:
        raise AttributeError(f"module 'reducer' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
