"""Look for the user's weights, inputs and activations in the shared files: copied, disguised, or printed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .contents import SMALL, Allowed, Content, Secrets, as_floats, is_numeric

TINY = 16  # the most elements in a tiny tensor
SHORT = 64  # the most elements in a short tensor
RUN_BYTES = 16
SAMPLE = 256
DECIMAL = re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?(?:e[-+]?\d+)?(?![\w]|\.\d)")


Private = Sequence[tuple[str, np.ndarray]]  # each array with its kind: "input", "weight" or "activation"

CHANCE = 1e-11  # a fit counts if unrelated tensors would fit so well with a lower probability than this
BLOCK = 256  # the number of shared tensors that are compared with all private tensors at once
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Shared:
    """This is a tensor in a shared file."""

    where: str
    array: np.ndarray
    listed: np.ndarray  # the numbers that the receipt has for its place

    def __str__(self) -> str:
        return f"a {list(self.array.shape)} tensor in {self.where}"

    def unlisted(self, most: int) -> np.ndarray:
        """Return the first values, with NaN for those that the receipt lists."""
        values = as_floats(self.array.ravel()[:most])
        return np.where(np.isin(values, self.listed), np.nan, values)


def find(contents: Sequence[Content], secrets: Secrets, allowed: Allowed) -> Iterator[str]:
    """Yield a description of each place where the user's numbers were found."""
    shared = list(_shared(contents, allowed))
    private = [(kind, array) for kind, array in secrets.arrays() if is_numeric(array)]
    yield from _find_single_values(shared, private, secrets)
    yield from _find_copied_sequences(shared, private)
    starts = [(one.array.shape, one.unlisted(SAMPLE)) for one in shared]
    for index in disguised(starts, [array for _, array in private], SAMPLE):
        yield f"an original tensor in disguise as {shared[index]}"
    printable = [*allowed.printed, *allowed.numbers.values(), *(one.array.ravel()[:SMALL] for one in shared)]
    numbers = np.concatenate([np.empty(0), *(as_floats(array) for array in printable if is_numeric(array))])
    yield from _find_printed(contents, private, numbers)


def _shared(contents: Sequence[Content], allowed: Allowed) -> Iterator[Shared]:
    """Yield each shared tensor once, although the zip file holds it again."""
    seen = set()
    for content in contents:
        for place, array in content.fields.arrays:
            key = (place, array.shape, array.dtype, array.ravel()[:SMALL].tobytes())
            if is_numeric(array) and key not in seen:
                seen.add(key)
                yield Shared(content.where, array, as_floats(allowed.numbers.get(place, np.empty(0))))


def _odd(values: np.ndarray) -> np.ndarray:
    """Return the finite values that nobody would choose: they need over 13 binary and over 3 decimal digits."""
    values = values[np.isfinite(values) & (values != 0)]
    mantissas = values / 10.0 ** np.floor(np.log10(np.abs(values)).clip(-300))
    return values[(np.frexp(values)[0] * 2**13 % 1 != 0) & (np.abs(mantissas - mantissas.round(2)) > 1e-5)]


def _find_single_values(shared: Sequence[Shared], private: Private, secrets: Secrets) -> Iterator[str]:
    """Report single values of the user's in the shared tensors.

    In a short tensor, any such number counts. In a longer tensor, odd values count if most are from one private tensor.
    """
    for one in shared:
        values = one.unlisted(SMALL)
        if one.array.size <= SHORT:
            if secrets.holds(values).any():
                yield f"values of an original tensor, which the receipt does not list, in {one}"
            continue
        odd = np.unique(_odd(values))
        if odd.size and secrets.holds(odd).mean() > 0.5:
            for kind, array in private:
                if array.size <= (SMALL if odd.size > 1 else TINY) and np.isin(odd, as_floats(array)).mean() > 0.5:
                    yield f"values of an original {kind} in {one}"


def _find_copied_sequences(shared: Sequence[Shared], private: Private) -> Iterator[str]:
    """Report consecutive values that were copied from anywhere in a private tensor of any size.

    The probes are sequences of 16 bytes that start at each of a shared tensor's first values. If that start was copied,
    one probe lies at a multiple of 16 bytes in the private tensor, so only those places are looked at, through a hash
    table.
    """
    probes: dict[int, dict[bytes, Shared]] = {}
    for one in shared:
        for run in _telling_sequences(one):
            probes.setdefault(int.from_bytes(run[:8], "little"), {})[run] = one
    if not probes:
        return
    keys = np.array(sorted(probes), np.uint64)
    marked = np.zeros(1 << 24, bool)
    marked[_hash(keys)] = True
    for kind, array in private:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        words = data[: data.size // 8 * 8].view(np.uint64)[::2]
        for first in range(0, words.size, 1 << 20):
            block = words[first : first + (1 << 20)]
            candidates = np.flatnonzero(marked[_hash(block)])
            nearest_keys = keys[np.searchsorted(keys, block[candidates]).clip(max=keys.size - 1)]
            for index in candidates[nearest_keys == block[candidates]][:SMALL].tolist():
                for run, one in probes[int(block[index])].items():
                    if data[(first + index) * 16 :][: len(run)].tobytes() == run:
                        yield f"a run of an original {kind} in {one}"


def _telling_sequences(one: Shared) -> list[bytes]:
    """Return the byte sequences at the start of a tensor that are too varied to match the user's by chance."""
    width = max(RUN_BYTES // one.array.itemsize, 4)
    start = one.array.ravel()[: SHORT + width - 1]
    if start.size < width:
        return []
    values = sliding_window_view(as_floats(start), width)
    with np.errstate(all="ignore"):
        distinct = 1 + (np.diff(np.sort(values)) != 0).sum(axis=1)
        varied = np.isfinite(values).all(axis=1) & (distinct >= 0.6 * width) & np.diff(values, 2).any(axis=1)
        if start.dtype.kind in "iu":
            telling = np.ptp(values, axis=1) > (8 if start.itemsize == 1 else 1000)
        else:
            telling = np.isin(values, _odd(as_floats(start))).sum(axis=1) > 1
            telling |= (start.itemsize < 4) & (values * 16 % 1 != 0).any(axis=1)
    unlisted = ~np.isin(values, one.listed).all(axis=1)
    return [start[at : at + width].tobytes() for at in np.flatnonzero(varied & telling & unlisted)]


def _hash(words: np.ndarray) -> np.ndarray:
    return (words * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(40)


def _find_printed(contents: Sequence[Content], private: Private, printable: np.ndarray) -> Iterator[str]:
    """Report the user's numbers in a text: three in a row from a small tensor, or a long one from a tiny tensor."""
    small = [(kind, array) for kind, array in private if array.size <= SMALL]
    pool = np.concatenate([np.empty(0), *(as_floats(array) for _, array in small)])
    owners = np.repeat(np.arange(len(small)), [array.size for _, array in small])
    first_places = {content.prose: content.where for content in reversed(contents) if not content.fields.texts}
    for prose, where in first_places.items():  # the zip holds each text again
        tokens = DECIMAL.findall(prose)
        for at, token in enumerate(tokens):
            if _digits(token) < 4 or len(token) > 30 or _near(printable, token).any():
                continue
            for index in np.flatnonzero(_near(pool, token))[:64].tolist():
                kind, array = small[owners[index]]
                is_long = _digits(token) >= 6 and "." in token and array.size <= TINY
                if is_long or _three_in_a_row(tokens[at : at + 3], pool[index : index + 3]):
                    yield f"the value {token} of an original {kind} in {where}"


def _three_in_a_row(tokens: Sequence[str], values: np.ndarray) -> bool:
    if not len(tokens) == len(values) == 3:
        return False
    return all(_digits(token) >= 3 and _near(value, token) for token, value in zip(tokens, values))


def _digits(token: str) -> int:
    """Count the significant digits of a printed number."""
    return len(re.sub(r"e.*|\D", "", token).strip("0"))


def _near(values: np.ndarray, token: str) -> np.ndarray:
    """Return a mask of the values that would be printed as this token."""
    mantissa, _, exponent = token.partition("e")
    last_place = 10.0 ** min(int(exponent[:5] or 0) - len(mantissa.partition(".")[2]), 300)
    with np.errstate(all="ignore"):
        return np.abs(values - float(token)) <= (0.51 * last_place if "." in token or exponent else 0)


def disguised(shared: Sequence[tuple[Shape, np.ndarray]], private: Sequence[np.ndarray], sample: int) -> Iterator[int]:
    """Yield the indices of the shared tensors that are a private tensor in disguise.

    This recognizes a tensor, its start or its first corner, after rounding, rescaling, added noise or shuffling. Each
    shared tensor is given as its shape and its first `sample` values. Values that are not finite do not count.
    """
    starts = np.full((len(private), sample), np.nan)
    for row, array in zip(starts, private):
        row[: array.size] = as_floats(array.ravel()[:sample])
    groups: dict[Shape | None, list[int]] = {}  # the small ones by shape, and all large ones under None
    for index, (shape, values) in enumerate(shared):
        counted = values[np.isfinite(values)]
        if counted.size >= 5 and np.unique(counted).size >= 3:
            groups.setdefault(shape if np.prod(shape) <= sample else None, []).append(index)
    for group, indices in groups.items():
        ours = np.array([shared[index][1] for index in indices])
        theirs = np.vstack([starts[:, : ours.shape[1]], *(_corners(private, group) if group else ())])
        shuffled = _shuffles(ours, theirs) if group else set()
        for first in range(0, len(indices), BLOCK):
            following = {first + row for row in _fits(ours[first : first + BLOCK], theirs)}
            yield from (indices[row] for row in sorted(following - shuffled))
        yield from (indices[row] for row in sorted(shuffled))


def _corners(private: Sequence[np.ndarray], shape: Shape) -> Iterator[np.ndarray]:
    for array in private:
        if array.ndim == len(shape) > 1 and array.shape[1:] != shape[1:] and all(map(int.__le__, shape, array.shape)):
            yield as_floats(array[tuple(map(slice, shape))])


def _shuffles(ours: np.ndarray, theirs: np.ndarray) -> set[int]:
    """Return the rows of `ours` that hold the values of a row of `theirs`, in any order."""
    originals = {row.tobytes() for row in np.sort(theirs)}
    alike = (at for at, row in enumerate(np.sort(ours)) if row.tobytes() in originals)
    return {at for at in alike if np.isfinite(ours[at]).all() and _is_telling(ours[at]) and len(set(ours[at])) >= 6}


def _fits(ours: np.ndarray, theirs: np.ndarray) -> Iterator[int]:
    """Yield the rows of `ours` that a straight line maps to a row of `theirs`. Matrix products fit all pairs."""
    compared = np.array([_compared(row) for row in ours])
    weights, counts = compared.astype(float), compared.sum(axis=1, keepdims=True)
    known = np.isfinite(theirs)
    with np.errstate(all="ignore"):
        x = _centre(ours, compared)
        y = _centre(theirs, known)
        spread = weights @ (y**2).T - (weights @ y.T) ** 2 / counts
        explained = (x @ y.T) ** 2 / (spread * (x**2).sum(axis=1, keepdims=True))
    close = (explained > 0.7) & (weights @ (~known).T == 0)
    for row, other in zip(*np.nonzero(close)):
        unexplained = max(1 - explained[row, other], 1e-14)
        # Ties and repeats are not independent evidence, so the count of all values is only a first sieve.
        if unexplained ** (counts[row, 0] / 2 - 1) < CHANCE:
            original = theirs[other, compared[row]]
            if _is_telling(original) and unexplained ** (np.unique(original).size / 2 - 1) < CHANCE:
                yield int(row)


def _compared(values: np.ndarray) -> np.ndarray:
    """Return a mask of the values that a fit may use.

    It leaves out the value furthest from the median, and all of a sorted list, since any two sorted lists are alike.
    """
    finite = np.isfinite(values)
    rises = np.diff(values[finite])
    distances = np.abs(np.where(finite, values, np.nan) - np.median(values[finite]))
    inner = distances < np.nanmax(distances)
    if (rises >= 0).all() or (rises <= 0).all() or inner.sum() < 4 or np.unique(values[inner]).size < 3:
        return np.zeros_like(finite)
    return inner


def _centre(rows: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Subtract each row's mean, and put zero where a value does not count."""
    values = np.where(counted, rows, 0)
    means = values.sum(axis=1, keepdims=True) / counted.sum(axis=1, keepdims=True).clip(1)
    return np.where(counted, values - means, 0)


def _is_telling(values: np.ndarray) -> bool:
    """Return whether the values could identify a tensor. Small integers and counts cannot, since anybody has them."""
    return bool((values % 1 != 0).any() or np.ptp(values) > max(8, 2 * np.unique(values).size))
