"""Metrics decide whether a whole model is right, by the user's own measure or else by a default.

Single nodes are never judged by a metric. `parse_metric` makes one from the command's options.
"""

import contextlib
import enum
import math
import os
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import thresholds
from ..errors import UsageError
from ..model.case import Feed
from ..model.inputs import Ports, find_port
from ..options import FUNCTION_IN_A_FILE, Options
from ..runtime.sides import suggest
from ..standalone.compare import Tolerance, difference
from .figures import Figures, measure

Function = Callable[[Feed, Feed, Feed], bool]  # takes the expected outputs, the actual ones and the inputs
# For each kind of limit, the attribute of `Figures` that it bounds.
AT_MOST = {"max": "largest", "kl": "kl"}
AT_LEAST = {"cosine": "cosine", "top1": "top1"}
KINDS = [*AT_MOST, *AT_LEAST]


class Ruling(enum.IntEnum):
    RIGHT = 0
    OPEN = 1  # the measures disagree, and only the user knows which one counts
    WRONG = 2


class Limit(NamedTuple):
    """A limit is one `--metric [OUTPUT=]KIND:LIMIT`."""

    output: str | None  # None for all outputs
    kind: str
    value: float

    def figure(self, figures: Figures) -> float:
        return getattr(figures, (AT_MOST | AT_LEAST)[self.kind])

    def holds(self, figures: Figures) -> bool:
        return self.figure(figures) <= self.value if self.kind in AT_MOST else self.figure(figures) >= self.value

    def applies(self, output: str, figures: Figures) -> bool:
        """Return whether the limit judges this output.

        Labels have no size and no direction, so of the limits that name no output only `top1` judges them.
        """
        return self.output == output or (self.output is None and (figures.is_float or self.kind == "top1"))

    def __str__(self) -> str:
        prefix = f"{self.output}=" if self.output else ""
        return f"{prefix}{self.kind}:{self.value:g}"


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
    functions: Sequence[Function] = ()
    ignored: frozenset[str] = frozenset()
    masks: Mapping[str, str] = field(default_factory=dict)  # for each masked output, the input that masks it
    is_lossy: bool = False  # a conversion has made the model coarser
    feeds: Sequence[Feed] = ()  # the feeds of the runs that the metric judges
    users_name: Callable[[str], str] = str  # gives the user's name for an output of a case
    margin: float = 1.0  # each error is multiplied by this before it is judged

    @property
    def is_users(self) -> bool:
        return bool(self.limits or self.functions)

    @property
    def decides(self) -> bool:
        """Whether the metric decides if the model is right. Otherwise the tolerance does."""
        return self.is_users or self.is_lossy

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
        tolerance: Tolerance,
    ) -> Score:
        """Return the score of one run."""
        figures, expected, actual = {}, {}, {}
        for output, right, given in zip(outputs, wanted, got):
            if (name := self.users_name(output)) not in self.ignored:
                expected[name], actual[name] = both = self.select(output, run, right, given)
                found = difference(*both, tolerance)
                plain = Figures(bool(found.kind), found.share)
                figures[name] = measure(*both, self._counts(name, run, right), found) if self.decides else plain
        is_refused = not all(function(expected, actual, self.feeds[run]) for function in self.functions)
        return Score(figures, int(is_refused))

    def ruling(self, score: Score, tolerance: Tolerance) -> Ruling:
        """Return the worst ruling on any output, or WRONG if a function of the user's has refused a sample."""
        rulings = [self.on_output(name, figures, tolerance) for name, figures in score.figures.items()]
        return Ruling.WRONG if score.refused else max(rulings, default=Ruling.RIGHT)

    def on_output(self, name: str, figures: Figures, tolerance: Tolerance) -> Ruling:
        """Return the ruling on one output."""
        holding = [limit.holds(figures) for limit in self.limits if limit.applies(name, figures)]
        if not tolerance.share:  # --atol and --rtol
            holding.append(not figures.is_beyond)
        if holding or self.functions:
            return Ruling.RIGHT if all(holding) else Ruling.WRONG
        if self.is_lossy:
            return _judge_by_default(figures)
        return Ruling.WRONG if figures.is_beyond else Ruling.RIGHT

    def _counts(self, name: str, run: int, output: np.ndarray) -> np.ndarray:
        """Return a boolean array that marks the elements of an output that count.

        A mask has the output's first axes. Where it is longer, as with a cache, its end belongs to the output.
        """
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
        def badness(entry: tuple[str, Figures]) -> tuple[Ruling, float]:
            return self.metric.on_output(*entry, self.tolerance), entry[1].relative_error

        return sorted(self.score.figures.items(), key=badness, reverse=True)


def _judge_by_default(figures: Figures) -> Ruling:
    """Judge one output of a lossy conversion for which the user has given no metric.

    We do not know whether an output holds scores or values, so it is right or wrong only where both readings agree.
    """
    if not figures.is_float:
        return Ruling.RIGHT if figures.top1 >= thresholds.AGREEING_LABELS else Ruling.WRONG
    if not figures.may_be_scores or math.isinf(figures.relative_error):
        return Ruling.WRONG if figures.is_beyond else Ruling.RIGHT
    only_ties_flip = any(
        figures.top1 >= labels and figures.centred_error <= error for labels, error in thresholds.TIED_LABELS
    )
    if figures.top1 >= thresholds.AGREEING_LABELS or only_ties_flip:
        if not figures.is_beyond:
            return Ruling.RIGHT
        has_moved_far = figures.kl > thresholds.CHANGED_KL or figures.centred_error > thresholds.CHANGED_CENTRED_ERROR
        return Ruling.WRONG if figures.rows < thresholds.LEAST_TELLING_LABELS and has_moved_far else Ruling.OPEN
    has_changed = figures.is_beyond or figures.centred_error > thresholds.CHANGED_CENTRED_ERROR
    return Ruling.WRONG if has_changed else Ruling.OPEN


def parse_metric(options: Options, outputs: Ports, fed: Ports) -> Metric:
    """Make a metric from --metric, --outputs and --mask, or raise UsageError with what is wrong with them."""
    judged = [find_port(name, outputs).name for name in options.outputs] or list(outputs)
    limits, functions = [], []
    for spec in options.metric:
        if callable(spec):
            functions.append(_wrap_function(spec, getattr(spec, "__name__", "given")))
        elif in_a_file := FUNCTION_IN_A_FILE.fullmatch(spec.strip()):
            functions.append(
                _wrap_function(_load_function(Path(os.path.expanduser(in_a_file[1])), in_a_file[2]), in_a_file[2])
            )
        else:
            limits.append(_parse_limit(spec, outputs))
    masks = dict(_parse_mask(spec, outputs, fed) for spec in options.mask)
    for name in filter(None, (*(limit.output for limit in limits), *masks)):
        if name not in judged:
            raise UsageError(f"'{name}' has a --metric or a --mask, but is not among --outputs; add it there")
    return Metric(limits, functions, frozenset(outputs) - set(judged), masks)


def _parse_limit(spec: str, outputs: Ports) -> Limit:
    output, has_output, rest = spec.rpartition("=")
    kind, _, number = (part.strip().lower() for part in rest.partition(":"))
    if kind not in KINDS:
        raise UsageError(f"'{spec}' is no metric, which is KIND:LIMIT or FILE.py:FUNCTION; {suggest(kind, KINDS)}")
    try:
        value = float(number[:-1]) / 100 if number.endswith("%") else float(number)
    except ValueError:
        value = math.nan
    least = -1 if kind == "cosine" else 0
    most = 1 if kind in AT_LEAST else sys.float_info.max
    if not least <= value <= most:
        span = f"from {least} to 1, as in {kind}:0.99" if kind in AT_LEAST else f"of zero or more, as in {kind}:0.01"
        raise UsageError(f"--metric {spec} needs a number {span}")
    return Limit(find_port(output, outputs).name if has_output else None, kind, value)


def _parse_mask(spec: str, outputs: Ports, fed: Ports) -> tuple[str, str]:
    """Return the output and the input that OUTPUT=INPUT names. Both names may hold an = of their own."""
    splits = [(spec[:at], spec[at + 1 :]) for at, character in enumerate(spec) if character == "="]
    if not splits:
        raise UsageError(f"'{spec}' is no mask; write it as OUTPUT=INPUT")
    output, given = next((split for split in splits if split[0].strip() in outputs), splits[0])
    return find_port(output, outputs).name, find_port(given, fed).name


def _load_function(path: Path, name: str) -> Any:
    """Run the user's file and return its function. The file may import its neighbours, as it could if Python ran it."""
    if not path.is_file():
        raise UsageError(f"{path} is not a file; --metric takes FILE.py:FUNCTION")
    sys.path.insert(0, str(path.parent.resolve()))
    try:
        with _guard_users_code(str(path)):
            function = runpy.run_path(str(path)).get(name)
    finally:
        sys.path.remove(str(path.parent.resolve()))
    if not callable(function):
        raise UsageError(f"{path} has no function '{name}'; check its name")
    return function


def _wrap_function(function: Callable[..., Any], name: str) -> Function:
    """Wrap the user's function, so that it gets copies of the arrays and has to return True or False."""

    def judge(*given: Feed) -> bool:
        with _guard_users_code(f"your metric '{name}'"):
            answer = function(*({key: array.copy() for key, array in arrays.items()} for arrays in given))
        if not isinstance(answer, bool | np.bool_):
            raise UsageError(f"your metric '{name}' has returned {type(answer).__name__}; it must return True or False")
        return bool(answer)

    return judge


@contextlib.contextmanager
def _guard_users_code(what: str) -> Iterator[None]:
    """Turn an exception in the user's code into a UsageError, and keep what that code prints out of the JSON."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        raise UsageError(f"{what} has raised {type(error).__name__}: {error}") from None
