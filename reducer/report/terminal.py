"""How a summary is laid out in a terminal."""

from collections.abc import Sequence

Rows = list[tuple[str, str]]  # a row without a label goes on from the one before, and one without a text is left out


def layout(rows: Rows, aside: str, next_step: str) -> str:
    """The one thing to do next comes last, where the eye lands."""
    *lines, last = table([*rows, ("Next", next_step)]).splitlines()
    return "\n".join([*lines, "", aside, "", last] if aside else [*lines, last])


def table(rows: Rows, indent: str = "") -> str:
    width = max(len(label) for label, _ in rows) + 2
    lines = (f"{indent}{label:{width}}{text}" for label, text in rows if text)
    return "\n".join(map(printable, lines))


def printable(line: str) -> str:
    """Escape control characters. A model's names may hold some, and they must not reach a terminal."""
    return "".join(one if one.isprintable() else one.encode("unicode_escape").decode() for one in line)


def labelled(label: str, lines: Sequence[str]) -> Rows:
    return [("" if number else label, line) for number, line in enumerate(lines)]
