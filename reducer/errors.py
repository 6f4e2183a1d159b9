"""The errors that end a run with one line for the user."""

QUOTED_CHARACTERS = 240


def last_words(message: str) -> str:
    """The end of a runtime's message, which is where it names the cause, on one line."""
    return " ".join(message.split())[-QUOTED_CHARACTERS:]


class UsageError(Exception):
    """Bad input, or a side that cannot start. The message names the cause and the fix."""


class InvalidGraph(UsageError):
    """The file is an ONNX model, but its nodes do not make a graph."""


class SideCannotStart(UsageError):
    """A side's interpreter, provider or options do not work, or its provider takes nothing of the model."""


class OutOfTime(Exception):
    """The time limit has passed, and no more sessions are made."""


class NotShareable(Exception):
    """There is a failure, but no repro that is safe to publish. The message says why."""


class Lost(NotShareable):
    """The failure did not show again where it had to. The message says where that was."""
