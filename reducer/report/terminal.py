"""How a summary is laid out in a terminal."""

from collections.abc import Sequence

Rows = list[tuple[str, str]]  # a row without a label goes on from the one before, and one without a text is left out


def layout(rows: Rows, aside: str, next_step: str) -> str:
    """The one thing to do next comes last, where the eye lands."""
    *lines, last = table([*rows, ("Next", next_step)]).splitlines()
    return "\n".join([*lines, "", aside, "", last] if aside else [*lines, last])


def table(rows: Rows, indent: str = "") -> str:
    """A model's names may hold control characters, which must not reach a terminal."""
    width = max(len(label) for label, _ in rows) + 2
    lines = (f"{indent}{label:{width}}{text}" for label, text in rows if text)
    return "\n".join("".join(map(_printable, line)) for line in lines)


def _printable(character: str) -> str:
    return character if character.isprintable() else character.encode("unicode_escape").decode()


def labelled(label: str, lines: Sequence[str]) -> Rows:
    return [("" if number else label, line) for number, line in enumerate(lines)]
