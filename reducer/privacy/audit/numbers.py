"""Look for the original's weights, inputs and activations: copied, disguised, or printed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .contents import Content
from .secrets import Allowed, Secrets

TINY, SMALL = 16, 4096  # elements; in a larger tensor any one value occurs by chance
RUN_BYTES = 16
SAMPLE = 256
CHANCE = 1e-11  # of a fit this good between unrelated tensors
DECIMAL = re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?(?:e[-+]?\d+)?(?![\w]|\.\d)")


Private = Sequence[tuple[str, np.ndarray]]  # each with what it is


@dataclass(frozen=True)
class Shared:
    where: str
    array: np.ndarray


def find(contents: Sequence[Content], secrets: Secrets, allowed: Allowed) -> Iterator[str]:
    permitted = np.concatenate([np.empty(0), *(_floats(a) for a in allowed.values if _is_numeric(a))])
    shared = list(_shared(contents, permitted))
    # Short lists of whole numbers in a model are its shapes and axes, which a repro may share.
    private = [
        (kind, array)
        for kind, array in secrets.arrays()
        if _is_numeric(array)
        and (kind == "input" or array.dtype.kind != "i" or array.itemsize < 4 or array.size > TINY)
    ]
    yield from _single_values(shared, private, permitted)
    yield from _runs(shared, private, permitted)
    yield from _disguises(shared, private, permitted)
    printable = np.concatenate([permitted, *(_floats(a) for a in allowed.results if _is_numeric(a))])
    printable = np.concatenate([printable, *(_floats(one.array.ravel()[:SMALL]) for one in shared)])
    yield from _printed(contents, private, printable)


def _shared(contents: Sequence[Content], permitted: np.ndarray) -> Iterator[Shared]:
    """Each tensor once, though the zip holds it again. Resize scales are structure."""
    seen = set()
    for content in contents:
        for name, array in content.fields.arrays:
            key = (array.shape, array.dtype, array.ravel()[:SMALL].tobytes())
            if _is_numeric(array) and key not in seen and not (name in content.fields.scales and array.size <= 8):
                seen.add(key)
                if not np.isin(_floats(array.ravel()[:SMALL]), permitted).all():
                    yield Shared(content.where, array)


def _is_numeric(array: np.ndarray) -> bool:
    return array.size > 0 and array.dtype.kind not in "OSUbc"


def _floats(array: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64).ravel()


def _odd(values: np.ndarray) -> np.ndarray:
    """The finite values that nobody would choose: they need over 13 binary and over 3 decimal digits."""
    values = values[np.isfinite(values) & (values != 0)]
    mantissas = values / 10.0 ** np.floor(np.log10(np.abs(values)).clip(-300))
    return values[(np.frexp(values)[0] * 2**13 % 1 != 0) & (np.abs(mantissas - mantissas.round(2)) > 1e-5)]


def _single_values(shared: Sequence[Shared], private: Private, permitted: np.ndarray) -> Iterator[str]:
    """A tensor whose odd values all, or mostly, come out of one small original tensor."""
    odd = [(one, np.setdiff1d(_odd(_floats(one.array.ravel()[:SMALL])), permitted)) for one in shared]
    odd = [(one, values) for one, values in odd if values.size]
    small = [(kind, array) for kind, array in private if array.size <= SMALL] if odd else []
    pool = np.unique(np.concatenate([np.empty(0), *(_floats(array) for _, array in small)]))
    for one, values in odd if pool.size else ():
        if (pool[np.searchsorted(pool, values).clip(max=pool.size - 1)] == values).mean() > 0.5:
            for kind, array in small:
                if (values.size > 1 or array.size <= TINY) and np.isin(values, _floats(array)).mean() > 0.5:
                    yield f"values of an original {kind} in a {list(one.array.shape)} tensor in {one.where}"


def _runs(shared: Sequence[Shared], private: Private, permitted: np.ndarray) -> Iterator[str]:
    """Consecutive values from anywhere in an original tensor of any size."""
    probes: dict[int, dict[bytes, Shared]] = {}
    for one in shared:
        width = max(RUN_BYTES // one.array.itemsize, 4)
        start = one.array.ravel()[:SAMPLE]
        for at in range(min(start.size - width + 1, 64)):
            if _is_telling_run(start[at : at + width], permitted):
                run = start[at : at + width].tobytes()
                probes.setdefault(int.from_bytes(run[:8], "little"), {})[run] = one
    if not probes:
        return
    keys = np.array(sorted(probes), np.uint64)
    marked = np.zeros(1 << 24, bool)
    marked[_hash(keys)] = True
    for kind, array in private:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        words = data[: data.size // 8 * 8].view(np.uint64)[::2]  # every run of the probes' length spans one of these
        for first in range(0, words.size, 1 << 20):
            block = words[first : first + (1 << 20)]
            candidates = np.flatnonzero(marked[_hash(block)])
            for index in candidates[np.isin(block[candidates], keys)][:SMALL].tolist():
                for run, one in probes[int(block[index])].items():
                    if data[(first + index) * 16 :][: len(run)].tobytes() == run:
                        yield f"a run of an original {kind} in a {list(one.array.shape)} tensor in {one.where}"


def _is_telling_run(run: np.ndarray, permitted: np.ndarray) -> bool:
    """Whether the run holds too much to be in the original by chance."""
    values = _floats(run)
    if not np.isfinite(values).all() or len(set(values)) < 0.6 * values.size or len(set(np.diff(values))) == 1:
        return False
    if run.dtype.kind in "iu":
        telling = np.ptp(values) > (8 if run.itemsize == 1 else 1000)
    else:
        telling = _odd(values).size > 1 or (run.itemsize < 4 and (values * 16 % 1 != 0).any())
    return bool(telling) and not np.isin(values, permitted).all()


def _hash(words: np.ndarray) -> np.ndarray:
    return (words * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(40)


def _disguises(shared: Sequence[Shared], private: Private, permitted: np.ndarray) -> Iterator[str]:
    """An original, or its start or first corner, after rounding, rescaling, noising or shuffling."""
    table = np.full((len(private), SAMPLE), np.nan)
    for row, (_, array) in zip(table, private):
        row[: array.size] = _floats(array.ravel()[:SAMPLE])
    for one in shared:
        mine = _floats(one.array.ravel()[:SAMPLE])
        compared = np.isfinite(mine) & ~np.isin(mine, permitted)
        if compared.sum() < 5 or np.unique(mine[compared]).size < 3:
            continue
        corners = [
            _floats(array[tuple(map(slice, one.array.shape))])
            for _, array in (private if one.array.size <= SAMPLE else ())
            if array.ndim == one.array.ndim > 1 and all(map(int.__le__, one.array.shape, array.shape))
        ]
        mine, rows = mine[compared], np.vstack([table[:, : mine.size], *corners])[:, compared]
        rows = rows[np.isfinite(rows).all(axis=1)]
        if _follows(mine, rows) or (one.array.size <= SAMPLE and _shuffles(mine, rows)):
            yield f"a {list(one.array.shape)} tensor that follows an original one in {one.where}"


def _follows(mine: np.ndarray, rows: np.ndarray) -> bool:
    if (np.diff(mine) >= 0).all() or (np.diff(mine) <= 0).all():
        return False  # any two sorted lists are alike
    keep = np.abs(mine - np.median(mine)) < np.abs(mine - np.median(mine)).max()  # one outlier would decide the fit
    mine, rows = mine[keep], rows[:, keep]
    if mine.size < 4 or np.unique(mine).size < 3:
        return False
    with np.errstate(all="ignore"):
        ours, theirs = mine - mine.mean(), rows - rows.mean(axis=1, keepdims=True)
        unexplained = np.maximum(1 - (theirs @ ours) ** 2 / ((theirs**2).sum(axis=1) * (ours @ ours)), 1e-14)
        # Ties and repeats are not independent evidence.
        fitting = rows[unexplained < 0.3], unexplained[unexplained < 0.3]
        return any(_is_telling(row) and left ** (np.unique(row).size / 2 - 1) < CHANCE for row, left in zip(*fitting))


def _shuffles(mine: np.ndarray, rows: np.ndarray) -> bool:
    same = rows[(np.sort(rows, axis=1) == np.sort(mine)).all(axis=1)]
    return any(_is_telling(row) and np.unique(row).size >= 6 for row in same)


def _is_telling(values: np.ndarray) -> bool:
    """Small whole numbers, and counts, are anybody's."""
    return bool((values % 1 != 0).any() or np.ptp(values) > max(8, 2 * np.unique(values).size))


def _printed(contents: Sequence[Content], private: Private, printable: np.ndarray) -> Iterator[str]:
    """Numbers in a text: three in a row from a small tensor, or a long one from a tiny tensor."""
    small = [(kind, array) for kind, array in private if array.size <= SMALL]
    pool = np.concatenate([np.empty(0), *(_floats(array) for _, array in small)])
    owners = np.repeat(np.arange(len(small)), [array.size for _, array in small])
    for prose, where in {
        content.prose: content.where for content in reversed(contents) if not content.fields.texts
    }.items():
        tokens = DECIMAL.findall(prose)
        digits = [len(re.sub(r"e.*|\D", "", token).strip("0")) for token in tokens]
        for at, token in enumerate(tokens):
            if digits[at] < 4 or len(token) > 30 or _near(printable, token).any():
                continue
            for index in np.flatnonzero(_near(pool, token))[:64].tolist():
                kind, array = small[owners[index]]
                following = list(zip(tokens[at + 1 : at + 3], pool[index + 1 : index + 3]))
                in_a_row = (
                    len(following) == 2 and min(digits[at : at + 3]) >= 3 and all(_near(v, t) for t, v in following)
                )
                if in_a_row or (digits[at] >= 6 and "." in token and array.size <= TINY):
                    yield f"the value {token} of an original {kind} in {where}"


def _near(values: np.ndarray, token: str) -> np.ndarray:
    """Which values would be printed as this token."""
    mantissa, _, exponent = token.partition("e")
    last_place = 10.0 ** min(int(exponent[:5] or 0) - len(mantissa.partition(".")[2]), 300)
    with np.errstate(all="ignore"):
        return np.abs(values - float(token)) <= (0.51 * last_place if "." in token or exponent else 0)
