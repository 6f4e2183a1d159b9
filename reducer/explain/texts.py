"""Find the token at which the text of the target parts from the true text."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..model.language import Language
from ..oracle.figures import Pick

Tokens = Sequence[int]


@dataclass(frozen=True)
class Parting:
    """This compares the two texts that were written from one prompt, in one row of its batch."""

    name: str  # of the prompt
    expected: Tokens
    actual: Tokens  # it may end at the first difference
    step: int | None = None  # of the first clear difference, or else of the first near tie
    pick: Pick | None = None  # at that step; None if the target has failed there
    near_ties: int = 0  # at which the target chose another token, before that step if it is a clear difference

    @property
    def is_clear(self) -> bool:
        return self.step is not None and (self.pick is None or self.pick.is_clear)


@dataclass(frozen=True)
class Texts:
    """This holds the comparison of all texts, and what turns their tokens into words."""

    partings: Sequence[Parting]
    language: Language

    @property
    def worst(self) -> Parting:
        """The first text with a clear difference, or else the first with a near tie, or else the first of all."""
        return max(self.partings, key=lambda one: (one.is_clear, one.step is not None))


def find_partings(
    name: str, expected: Sequence[Tokens], picks: Sequence[Sequence[Pick]], own: Sequence[Tokens] = ()
) -> list[Parting]:
    """Compare each row of one prompt.

    `picks` has the target's choice at each step of the true text, as far as it has run. `own` has the texts that it
    wrote when it was fed its own tokens, if that was done.
    """
    partings = []
    for row, true in enumerate(expected):
        label = f"row {row} of {name}" if len(expected) > 1 else name
        chosen = [pick for step in picks for pick in step if pick.row == row]
        differing = [step for step, pick in enumerate(chosen) if pick.actual != pick.expected]
        clear = next((step for step in differing if chosen[step].is_clear), None)
        if clear is None and len(chosen) < len(true):
            partings.append(Parting(label, true, true[: len(chosen)], len(chosen)))
        elif not differing:
            partings.append(Parting(label, true, true))
        else:
            step = differing[0] if clear is None else clear
            actual: Tokens = [*true[:step], chosen[step].actual]
            if own and own[row][: step + 1] == actual:
                actual = own[row]
            ties = len(differing) if clear is None else differing.index(clear)
            partings.append(Parting(label, true, actual, step, chosen[step], ties))
    return partings
