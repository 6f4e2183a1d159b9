"""When a whole model is right: by the user's own measure, or else by a default. Nodes are never judged so."""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ..errors import UsageError
from ..model.case import Feed
from ..standalone.compare import Tolerance, difference
from .figures import Figures, measure

Function = Callable[[Feed, Feed, Feed], bool]  # of the expected outputs, the actual ones and the inputs
AT_MOST, AT_LEAST = {"max": "largest", "kl": "kl"}, {"cosine": "cosine", "top1": "top1"}  # each kind's figure

# For a lossy conversion without a metric. docs/conversions.md has the rule.
ALL_LABELS = 0.98
TIES = ((0.85, 0.05), (0.0, 0.005))  # so many agreeing labels do, if the centred error is no more than that
CHANGED_ERROR = 0.25
FEW_ROWS, MOVED_KL = 32, 0.1  # so few labels can agree by chance


class Ruling(enum.IntEnum):
    RIGHT = 0
    OPEN = 1  # the measures disagree, and only the user knows which one counts
    WRONG = 2


class Limit(NamedTuple):
    output: str | None  # None for all
    kind: str
    value: float

    def figure(self, figures: Figures) -> float:
        return getattr(figures, (AT_MOST | AT_LEAST)[self.kind])

    def holds(self, figures: Figures) -> bool:
        return self.figure(figures) <= self.value if self.kind in AT_MOST else self.figure(figures) >= self.value

    def applies(self, output: str, figures: Figures) -> bool:
        """Labels have no size and no direction."""
        return self.output == output or (self.output is None and (figures.is_float or self.kind == "top1"))

    def __str__(self) -> str:
        return f"{f'{self.output}=' if self.output else ''}{self.kind}:{self.value:g}"


@dataclass(frozen=True)
class Score:
    """Of some samples."""

    figures: Mapping[str, Figures] = field(default_factory=dict)  # by the user's name of each output that is judged
    refused: int = 0  # the samples that the user's function calls wrong

    def __add__(self, other: "Score") -> "Score":
        names = dict.fromkeys([*self.figures, *other.figures])
        added = {name: self.figures.get(name, Figures()) + other.figures.get(name, Figures()) for name in names}
        return Score(added, self.refused + other.refused)


@dataclass(frozen=True)
class Metric:
    """All names are the user's. The empty one judges every output by the run's tolerance."""

    limits: Sequence[Limit] = ()
    functions: Sequence[Function] = ()
    ignored: frozenset[str] = frozenset()
    masks: Mapping[str, str] = field(default_factory=dict)  # the input, by output
    is_lossy: bool = False  # a conversion has made the model coarser
    feeds: Sequence[Feed] = ()  # of the runs that it is to judge
    users_name: Callable[[str], str] = str  # of a case's output
    margin: float = 1.0  # each error counts as so many times its size

    @property
    def is_users(self) -> bool:
        return bool(self.limits or self.functions)

    @property
    def decides(self) -> bool:
        """Else the tolerance does."""
        return self.is_users or self.is_lossy

    def selecting_only(self) -> "Metric":
        return replace(self, limits=(), functions=(), is_lossy=False)

    def seen(self, output: str, run: int, wanted: np.ndarray, got: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The two arrays as they are judged: alike wherever they do not count."""
        name = self.users_name(output)
        if name in self.ignored:
            return wanted, wanted
        if wanted.shape != got.shape:
            return wanted, got
        if self.margin != 1 and wanted.dtype.kind == "f":
            with np.errstate(all="ignore"):
                got = np.where(np.isfinite(wanted), wanted + self.margin * (got.astype(float) - wanted), got)
        if name not in self.masks:
            return wanted, got
        counts = self._counts(name, run, wanted)
        return np.where(counts, wanted, np.zeros_like(wanted)), np.where(counts, got, np.zeros_like(got))

    def score(
        self,
        outputs: Sequence[str],
        run: int,
        wanted: Sequence[np.ndarray],
        got: Sequence[np.ndarray],
        limit: Tolerance,
    ) -> Score:
        figures, expected, actual = {}, {}, {}
        for output, right, given in zip(outputs, wanted, got):
            if (name := self.users_name(output)) not in self.ignored:
                expected[name], actual[name] = both = self.seen(output, run, right, given)
                found = difference(*both, limit)
                plain = Figures(bool(found.kind), found.share)
                figures[name] = measure(*both, self._counts(name, run, right), found) if self.decides else plain
        is_refused = not all(function(expected, actual, self.feeds[run]) for function in self.functions)
        return Score(figures, int(is_refused))

    def ruling(self, score: Score, tolerance: Tolerance) -> Ruling:
        rulings = [self.on_output(name, figures, tolerance) for name, figures in score.figures.items()]
        return Ruling.WRONG if score.refused else max(rulings, default=Ruling.RIGHT)

    def on_output(self, name: str, figures: Figures, tolerance: Tolerance) -> Ruling:
        holding = [limit.holds(figures) for limit in self.limits if limit.applies(name, figures)]
        if not tolerance.share:  # --atol and --rtol
            holding.append(not figures.is_beyond)
        if holding or self.functions:
            return Ruling.RIGHT if all(holding) else Ruling.WRONG
        if self.is_lossy:
            return _by_default(figures)
        return Ruling.WRONG if figures.is_beyond else Ruling.RIGHT

    def _counts(self, name: str, run: int, output: np.ndarray) -> np.ndarray:
        """A mask has the output's first axes. Where it is longer, as with a cache, the output is for its end."""
        if name not in self.masks:
            return np.broadcast_to(True, output.shape)
        mask = self.feeds[run][self.masks[name]] != 0
        if 1 < mask.ndim < output.ndim and mask.shape[-1] > output.shape[mask.ndim - 1]:
            mask = mask[..., mask.shape[-1] - output.shape[mask.ndim - 1] :]
        try:
            return np.broadcast_to(mask.reshape(mask.shape + (1,) * (output.ndim - mask.ndim)), output.shape)
        except ValueError:
            raise UsageError(
                f"the mask '{self.masks[name]}' has shape {list(mask.shape)}, which is not how '{name}' begins, "
                f"{list(output.shape)}; name another input in --mask"
            ) from None


def _by_default(figures: Figures) -> Ruling:
    """We do not know whether an output holds scores or values, so it is right or wrong only where it is so as both."""
    if not figures.is_float:
        return Ruling.RIGHT if figures.top1 >= ALL_LABELS else Ruling.WRONG
    if not figures.may_be_scores or math.isinf(figures.share):
        return Ruling.WRONG if figures.is_beyond else Ruling.RIGHT
    only_ties_flip = any(figures.top1 >= labels and figures.centred_error <= error for labels, error in TIES)
    if figures.top1 >= ALL_LABELS or only_ties_flip:
        if not figures.is_beyond:
            return Ruling.RIGHT
        has_moved_far = figures.kl > MOVED_KL or figures.centred_error > CHANGED_ERROR
        return Ruling.WRONG if figures.rows < FEW_ROWS and has_moved_far else Ruling.OPEN
    return Ruling.WRONG if figures.is_beyond or figures.centred_error > CHANGED_ERROR else Ruling.OPEN
