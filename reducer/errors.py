"""Define the errors that end a command with one line for the user."""

QUOTED_CHARACTERS = 240


def last_words(message: str) -> str:
    """Return the end of a runtime's message, which is where it names the cause, on one line.

    A cut is marked with "... ". It falls between two words, unless that would lose most of the quote to one long word.
    """
    line = " ".join(message.split())
    if len(line) <= QUOTED_CHARACTERS:
        return line
    whole_words = line[-QUOTED_CHARACTERS - 1 :].partition(" ")[2]
    return f"... {whole_words if len(whole_words) >= QUOTED_CHARACTERS // 2 else line[-QUOTED_CHARACTERS:]}"


class UsageError(Exception):
    """The input is bad, or a side cannot start. The message names the cause and the fix."""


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


class Unloadable(UsageError):
    """An engine refuses the model for a reason that is no bug, such as its version."""
