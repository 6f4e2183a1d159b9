"""Send messages between the reducer and a worker.

A message is one line of JSON, followed by the bytes of its arrays. Nothing is pickled.
"""

from __future__ import annotations

import json
from typing import IO, Any, Sequence

GREETING = b"ortreduce worker\n"


def send(stream: IO[bytes], message: dict[str, Any], arrays: Sequence[Any] = ()) -> None:
    layout = [(array.dtype.str, dict(array.dtype.metadata or {}), array.shape) for array in arrays]
    stream.write(json.dumps({**message, "arrays": layout}).encode() + b"\n")
    for array in arrays:
        stream.write(array.ravel().view("u1").data)
    stream.flush()


def receive(stream: Any) -> tuple[dict[str, Any], list[Any]]:
    """Read one message, and return its fields and arrays. Raise EOFError if the other end is gone."""
    import numpy as np  # late, so that the reducer can send its first message before it has imported numpy

    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    message = json.loads(line)
    arrays = [
        np.empty(shape, np.dtype(code, metadata=metadata) if metadata else code)
        for code, metadata, shape in message.pop("arrays")
    ]
    for array in arrays:
        if array.size and stream.readinto(array.reshape(-1).view("u1").data) != array.nbytes:
            raise EOFError
    return message, arrays
