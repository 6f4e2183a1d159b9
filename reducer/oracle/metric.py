"""Metrics decide whether a whole model is right, by the user's own measure or else by a default.

Single nodes are never judged by a metric. `metric_options.py` makes one from the command's options.

Every pass has a control. Where a model that ignores its inputs would meet a limit too, meeting it shows nothing. The
model then passes only if its scores themselves follow the truth.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from .. import thresholds
from ..errors import UsageError
from ..model.case import Feed
from ..model.decoder import Decoder
from ..standalone.compare import Tolerance, difference
from .figures import Figures, Labels, Pair, count_marked, find_picks, measure
from .outputs import Kind, Output
from .users_function import UsersFunction

AT_MOST = ("max", "kl")
AT_LEAST = ("cosine", "top1", "rank")
TEXT = "text"  # the kind of limit that --generate sets: no token differs, except at a near tie
RANK_BY_CHANCE = 0.5


class Ruling(enum.IntEnum):
    """A ruling says whether a model is right. Those between RIGHT and WRONG leave it open, each for its reason."""

    RIGHT = enum.auto()
    MEASURES_DISAGREE = enum.auto()  # only the user knows which one counts
    READINGS_DISAGREE = enum.auto()  # only the user knows how the output becomes labels
    CANNOT_FAIL = enum.auto()  # a model that ignores its inputs would pass too
    FUNCTION_CANNOT_FAIL = enum.auto()
    NO_LABELS = enum.auto()  # a limit needs labels or scores, and the output has none
    NOTHING_COMPARED = enum.auto()
    WRONG = enum.auto()

    @property
    def is_open(self) -> bool:
        return self not in (Ruling.RIGHT, Ruling.WRONG)


class Limit(NamedTuple):
    """A limit is one `--metric [OUTPUT=]KIND:LIMIT`."""

    output: str | None  # None for all outputs that it can judge
    kind: str
    value: float

    def figures(self, found: Figures) -> list[float]:
        """Return the figure that this limit bounds, once for each reading. There is none if it has no meaning."""
        if self.kind in ("max", "cosine"):
            return [found.largest if self.kind == "max" else found.cosine]
        if self.kind == TEXT:
            return [sum(pick.is_clear for step in found.picks for pick in step)]
        if self.kind == "top1":
            return [labels.top1 for labels in found.readings.values()]
        if not found.is_float or not found.readings:
            return []
        if self.kind == "kl":
            return [labels.kl for labels in found.readings.values()]
        order = found.order.total
        return [order.agreeing / order.pairs] if order.pairs else []

    def worst_figure(self, found: Figures) -> float | None:
        return (min if self.kind in AT_LEAST else max)(self.figures(found), default=None)

    def is_met_by(self, figure: float) -> bool:
        return figure >= self.value if self.kind in AT_LEAST else figure <= self.value

    def applies(self, output: str, found: Figures) -> bool:
        """Return whether the limit judges this output. Whole numbers are labels, which have no size or direction."""
        if self.output is not None:
            return self.output == output
        return bool(self.figures(found)) and (found.is_float or self.kind == "top1")

    def rule_on(self, found: Figures) -> Ruling:
        holding = [self.is_met_by(figure) for figure in self.figures(found)]
        if not holding:
            return Ruling.NO_LABELS
        if not all(holding):
            return Ruling.READINGS_DISAGREE if any(holding) else Ruling.WRONG
        return Ruling.CANNOT_FAIL if self._could_pass_ruined(found) else Ruling.RIGHT

    def _could_pass_ruined(self, found: Figures) -> bool:
        """Return whether a constant answer would meet this limit, and the scores do not show that this is none."""
        if self.kind == "max":  # it bounds the very values, so it is as strict as the user wants
            return False
        if self.kind == "cosine":
            is_met = self.is_met_by(max(found.cosine_of_constant, found.cosine_of_flat))
            return found.is_float and is_met and not found.spread.follows_truth
        unproven = [labels for labels in found.readings.values() if not labels.is_no_constant]
        return any(map(self._is_met_by_constant, unproven))

    def _is_met_by_constant(self, labels: Labels) -> bool:
        if self.kind == "rank":
            return self.is_met_by(RANK_BY_CHANCE)
        if self.kind == "top1":
            return self.is_met_by(labels.top1_of_constant)
        has_one_label = labels.top1_of_constant >= thresholds.AGREEING_LABELS
        if self.kind == TEXT:  # if no token agrees and none is clear, the logits are flat
            return has_one_label or not labels.agreeing
        return has_one_label or self.is_met_by(labels.divergence_of_flat / max(labels.rows, 1))

    def __str__(self) -> str:
        prefix = f"{self.output}=" if self.output else ""
        return f"{prefix}{self.kind}:{self.value:g}"


class Mask(NamedTuple):
    """A mask is an input that says which positions of an output count."""

    input: str
    marks_padding: bool = False  # if so, the positions that count are those where it is 0

    def marks(self, feed: Feed) -> np.ndarray:
        """Return True for each position that counts."""
        return (feed[self.input] != 0) != self.marks_padding


@dataclass(frozen=True)
class Score:
    """A score holds the figures of one or more samples. Scores add up."""

    figures: Mapping[str, Figures] = field(default_factory=dict)  # by the user's name of each output that is judged
    refused: int = 0  # the samples that the user's function calls wrong

    def __add__(self, other: "Score") -> "Score":
        names = dict.fromkeys([*self.figures, *other.figures])
        added = {name: self.figures.get(name, Figures()) + other.figures.get(name, Figures()) for name in names}
        return Score(added, self.refused + other.refused)


@dataclass(frozen=True)
class Metric:
    """A metric says which outputs and elements count, and when they are right.

    All names in it are the user's. The empty metric judges every output by the comparator's tolerance.
    """

    limits: Sequence[Limit] = ()
    functions: Sequence[UsersFunction] = ()
    ignored: frozenset[str] = frozenset()
    masks: Mapping[str, Mask] = field(default_factory=dict)  # by the output that each one masks
    outputs: Mapping[str, Output] = field(default_factory=dict)  # what each output holds
    decoder: Decoder | None = None  # with --generate, only the logits for the next token count
    is_lossy: bool = False  # a conversion has made the model coarser
    feeds: Sequence[Feed] = ()  # the feeds of the runs that the metric judges
    users_name: Callable[[str], str] = str  # gives the user's name for an output of a case
    margin: float = 1.0  # each error is multiplied by this before it is judged
    only_rules: bool = False  # nobody will read the scores, so they may lack the figures that no ruling needs

    @property
    def is_users(self) -> bool:
        return bool(self.limits or self.functions)

    @property
    def decides(self) -> bool:
        """Whether the metric decides if the model is right. Otherwise the tolerance does."""
        return self.is_users or self.is_lossy

    @property
    def judges_text(self) -> bool:
        return any(limit.kind == TEXT for limit in self.limits)

    def kind_of(self, name: str) -> Kind:
        return self.outputs.get(name, Output()).kind

    def without_limits(self) -> "Metric":
        """Return a metric that selects the same outputs and elements, but leaves the decision to the tolerance."""
        return replace(self, limits=(), functions=(), is_lossy=False)

    def select(self, output: str, run: int, wanted: np.ndarray, got: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the two arrays as they are judged, which is equal wherever they do not count."""
        name = self.users_name(output)
        if name in self.ignored:
            return wanted, wanted
        if wanted.shape != got.shape:
            return wanted, got
        if self.decoder and name == self.decoder.logits:
            wanted, got = map(self.decoder.for_next_token, (wanted, got))
        if self.margin != 1 and wanted.dtype.kind == "f":
            wide = np.promote_types(wanted.dtype, np.float32)
            with np.errstate(all="ignore"):
                got = np.where(np.isfinite(wanted), wanted + self.margin * (got.astype(wide) - wanted), got)
        if name not in self.masks and self.decoder is None:
            return wanted, got
        counts = self.counts(name, run, wanted.shape)
        return np.where(counts, wanted, np.zeros((), wanted.dtype)), np.where(counts, got, np.zeros((), got.dtype))

    def score(
        self,
        outputs: Sequence[str],
        run: int,
        wanted: Sequence[np.ndarray],
        got: Sequence[np.ndarray],
        tolerance: Tolerance,
    ) -> Score:
        """Return the score of one run."""
        figures, expected, actual = {}, {}, {}
        for output, right, given in zip(outputs, wanted, got):
            if (name := self.users_name(output)) not in self.ignored:
                expected[name], actual[name] = self.select(output, run, right, given)
                pair = Pair(expected[name], actual[name], self.counts(name, run, expected[name].shape))
                figures[name] = self._measure(name, pair, tolerance)
        is_refused = not all(function.accepts(expected, actual, self.feeds[run]) for function in self.functions)
        return Score(figures, int(is_refused))

    def _measure(self, name: str, pair: Pair, tolerance: Tolerance) -> Figures:
        found = difference(pair.wanted, pair.got, tolerance)
        if not self.decides:
            return Figures(bool(found.kind), found.share, count_marked(pair.counts))
        # Without a limit the default judges the output, by all figures. "rank" may turn out to have nothing to judge.
        has_limit = any(limit.output in (None, name) and limit.kind != "rank" for limit in self.limits)
        asked = {limit.kind for limit in self.limits}
        figures = measure(pair, found, self.outputs.get(name, Output()), asked, self.only_rules and has_limit)
        if self.kind_of(name) is not Kind.NEXT_TOKEN:
            return figures
        return replace(figures, picks=(() if found.kind == "shape" else find_picks(pair, tolerance),))

    def ruling(self, score: Score, tolerance: Tolerance) -> Ruling:
        """Return the worst ruling on any output, or the one that concerns them all."""
        if score.refused:
            return Ruling.WRONG
        figures = score.figures.values()
        if self.is_users and figures and not any(one.counted or one.is_beyond for one in figures):
            return Ruling.NOTHING_COMPARED
        if self.unused_limit(score) and not any(one.is_broken for one in figures):
            return Ruling.NO_LABELS
        rulings = [self.on_output(name, found, tolerance) for name, found in score.figures.items()]
        if figures and not all(function.has_control for function in self.functions):
            rulings.append(Ruling.FUNCTION_CANNOT_FAIL)
        return max(rulings, default=Ruling.RIGHT)

    def unused_limit(self, score: Score) -> Limit | None:
        """Return a limit on labels or scores that has found no output to judge."""
        for limit in self.limits:
            is_used = any(limit.applies(name, found) for name, found in score.figures.items())
            if score.figures and limit.kind in ("top1", "kl", "rank") and not is_used:
                return limit
        return None

    def on_output(self, name: str, found: Figures, tolerance: Tolerance) -> Ruling:
        """Return the ruling on one output."""
        if not found.counted and not found.is_beyond:
            return Ruling.NOTHING_COMPARED if name in self.masks else Ruling.RIGHT
        limits = [limit for limit in self.limits if limit.applies(name, found)]
        if found.is_broken and (self.limits or not self.functions):  # a function may accept another shape
            return Ruling.WRONG
        if not tolerance.share and found.is_beyond:  # --atol and --rtol
            return Ruling.WRONG
        if limits or self.functions or not tolerance.share:
            return max((limit.rule_on(found) for limit in limits), default=Ruling.RIGHT)
        if self.decides and self.kind_of(name) is Kind.STATE and found.is_float:
            return Ruling.WRONG if found.largest > thresholds.MOST_ERROR_OF_STATE else Ruling.RIGHT
        if self.is_lossy:
            return _judge_by_default(found, self.kind_of(name))
        return Ruling.WRONG if found.is_beyond else Ruling.RIGHT

    def counts(self, name: str, run: int, shape: tuple[int, ...]) -> np.ndarray:
        """Return a boolean array that marks the elements of an output that count.

        A mask has the output's first axes. Where it is longer, as with a cache, its end belongs to the output.
        """
        if self.decoder and name == self.decoder.logits and len(shape) == 2:
            return np.broadcast_to(self.decoder.unfinished_rows(self.feeds[run])[:, None], shape)
        if name not in self.masks:
            return np.broadcast_to(True, shape)
        given = self.masks[name]
        mask = given.marks(self.feeds[run])
        if 1 < mask.ndim < len(shape) and mask.shape[-1] > shape[mask.ndim - 1]:
            mask = mask[..., mask.shape[-1] - shape[mask.ndim - 1] :]
        try:
            return np.broadcast_to(mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim)), shape)
        except ValueError:
            raise UsageError(
                f"the mask '{given.input}' has shape {list(mask.shape)}, which is not how '{name}' begins, "
                f"{list(shape)}; name another input in {'--padding' if given.marks_padding else '--mask'}"
            ) from None


@dataclass(frozen=True)
class Measures:
    """Measures are the figures of all samples, with the metric and the tolerance that judge them."""

    metric: Metric
    tolerance: Tolerance
    score: Score

    @property
    def ruling(self) -> Ruling:
        return self.metric.ruling(self.score, self.tolerance)

    def worst_first(self) -> list[tuple[str, Figures]]:
        """Return each output with its figures. States come after the outputs that are as right as they are."""

        def badness(entry: tuple[str, Figures]) -> tuple[Ruling, bool, float]:
            is_result = self.metric.kind_of(entry[0]) is not Kind.STATE
            return self.metric.on_output(*entry, self.tolerance), is_result, entry[1].relative_error

        return sorted(self.score.figures.items(), key=badness, reverse=True)


def _judge_by_default(found: Figures, kind: Kind) -> Ruling:
    """Judge one output of a lossy conversion for which the user has given no metric."""
    readings = found.readings.values()
    if not found.is_float:
        limit = Limit(None, "top1", thresholds.AGREEING_LABELS)
        return limit.rule_on(found)
    if kind is Kind.EMBEDDING:
        if found.is_beyond:
            return Ruling.MEASURES_DISAGREE if found.cosine >= thresholds.SAME_DIRECTION else Ruling.WRONG
        return Ruling.RIGHT if found.spread.follows_truth else Ruling.MEASURES_DISAGREE
    if not found.may_be_scores or not readings:
        return Ruling.WRONG if found.is_beyond else Ruling.RIGHT
    return max(_judge_scores_by_default(labels, found.is_beyond) for labels in readings)


def _judge_scores_by_default(labels: Labels, is_beyond: bool) -> Ruling:
    """Judge an output that may hold scores or values. It is right or wrong only where both views agree."""
    error = labels.spread.centred_error
    only_ties_flip = any(labels.top1 >= least and error <= most for least, most in thresholds.TIED_LABELS)
    if labels.top1 < thresholds.AGREEING_LABELS and not only_ties_flip:
        has_barely_moved = error <= max(most for _, most in thresholds.TIED_LABELS)
        has_changed = (is_beyond and not has_barely_moved) or error > thresholds.CHANGED_CENTRED_ERROR
        return Ruling.WRONG if has_changed else Ruling.MEASURES_DISAGREE
    could_be_constant = labels.top1_of_constant >= thresholds.AGREEING_LABELS and not labels.is_no_constant
    if not is_beyond:
        return Ruling.MEASURES_DISAGREE if could_be_constant else Ruling.RIGHT
    has_moved_far = labels.kl > thresholds.CHANGED_KL or error > thresholds.CHANGED_CENTRED_ERROR
    says_little = labels.rows < thresholds.LEAST_TELLING_LABELS or could_be_constant
    return Ruling.WRONG if says_little and has_moved_far else Ruling.MEASURES_DISAGREE
