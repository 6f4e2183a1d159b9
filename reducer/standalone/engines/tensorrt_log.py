"""Pick the cause out of what TensorRT has logged. The exceptions above it only say that there is no engine."""

from __future__ import annotations

import re
from typing import Iterable

from ..compare import gist

# After any error TensorRT also asks the device for its state, which fails where there is no device.
AFTERTHOUGHT = re.compile(r"\s*\[checkMacros\.cpp::catchCudaError::.*driver version is insufficient.*")


def logged_cause(messages: Iterable[str]) -> str:
    """The parser's first complaint, since it lists one for every node. Else each different error."""
    cleaned = [AFTERTHOUGHT.sub("", message).strip() for message in messages]
    for message in cleaned:
        if message.startswith("In node "):
            return message
    by_gist = {gist(message): message for message in cleaned if "Error Code" in message}
    return "\n".join(by_gist.values())
