"""Make up inputs: guesses at what a model accepts, and variations on a feed that it has accepted."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
from onnx import TensorProto

from ..errors import UsageError
from . import edits, tensors
from .inputs import Port, Ports, Sample, find_port, parse_shape

# The sizes to try for open dimensions. Networks that halve an image several times need multiples of 32, and some
# networks need large sizes.
OPEN_SIZES = (32, 64, 224, 256, 1, 3, 512, 640, 4096, 16000)
MAX_ELEMENTS = 1 << 26
LARGER = 30  # times as large; a normal value then makes an exponential overflow


def parse_shapes(specs: Iterable[str], known: Ports) -> dict[str, list[int]]:
    """Parse the --shape arguments into a shape for each input that they name."""
    shapes = {}
    for spec in specs:
        name, equals, text = spec.rpartition("=")
        if not equals:
            raise UsageError(f"--shape '{spec}' names no input; write it as NAME=1x3x224x224")
        port, shape = find_port(name, known), parse_shape(text)
        if -1 in shape or not port.accepts(shape):
            raise UsageError(f"{port}, so it cannot have shape {shape}")
        edits.refuse_if_huge(port.name, port.element_type, shape)
        shapes[port.name] = shape
    return shapes


def guesses(
    wanted: Sequence[Port], shapes: Mapping[str, Sequence[int]], seed: int, names_last: bool = False
) -> Iterator[Sample]:
    """Yield feeds for these inputs, the likeliest first.

    With `names_last`, each size is first tried without the hints in the names of the dimensions.
    """
    symbols = {
        dim: size for port in wanted if port.name in shapes for dim, size in zip(port.dims or (), shapes[port.name])
    }
    has_batch = any(len(port.dims or ()) > 1 for port in wanted)
    tried: list[object] = []
    for size, hinted in itertools.product(OPEN_SIZES, (False, True) if names_last else (True,)):
        chosen = {
            port.name: tuple(shapes.get(port.name) or _guess_shape(port, size, symbols, hinted, has_batch))
            for port in wanted
        }
        if chosen in tried or (tried and sum(np.prod(shape) for shape in chosen.values()) > MAX_ELEMENTS):
            continue
        tried.append(chosen)
        length = _likely_length(wanted, chosen)
        for ceiling in (100, 2, 1):
            random = np.random.default_rng([seed, 7])
            yield {port.name: _guess_values(port, chosen[port.name], length, ceiling, random) for port in wanted}


def _likely_length(wanted: Sequence[Port], shapes: Mapping[str, Sequence[int]]) -> int:
    """Guess the value of an input that is a length: the longest open dimension, or else the longest dimension."""
    sizes, open_sizes = [1], []
    for port in wanted:
        for dim, size in zip(port.dims or (), shapes[port.name]):
            sizes.append(size)
            if size > 1 and not isinstance(dim, int):
                open_sizes.append(size)
    return max(open_sizes or sizes)


def _guess_shape(
    port: Port, size: int, symbols: Mapping[int | str | None, int], hinted: bool, has_batch: bool
) -> list[int]:
    """Guess an input's shape. An open dimension gets `size`, unless its name or position suggests another size."""
    dims = [None, None] if port.dims is None else port.dims
    starts_with_batch = len(dims) > 1 or (has_batch and tensors.is_integer(port.element_type))  # a length for each row
    shape = []
    for axis, dim in enumerate(dims):
        label = str(dim).lower() if hinted else ""
        if isinstance(dim, int):
            shape.append(dim)
        elif dim and dim in symbols:
            shape.append(symbols[dim])
        elif re.fullmatch(r"past\w*", label):
            shape.append(0)  # an empty cache, so that the total length is that of the tokens
        elif "batch" in label or (axis == 0 and starts_with_batch):
            shape.append(1)
        else:
            shape.append(3 if "channel" in label else size)
    return shape


def _guess_values(
    port: Port, shape: tuple[int, ...], length: int, ceiling: int, random: np.random.Generator
) -> np.ndarray:
    """Guess an input's values from its name and type."""
    name, floats = port.name.lower(), tensors.is_float(port.element_type)
    values: np.ndarray
    if port.element_type == TensorProto.STRING:
        values = np.char.add("s", random.integers(0, 4, shape).astype(str))
    elif "mask" in name or (port.element_type == TensorProto.BOOL and "cache" not in name):
        values = np.ones(shape)
    elif floats:  # a handful of floats is more often a setting than a signal
        values = random.uniform(0.5, 1, shape) if np.prod(shape) <= 4 or ceiling == 1 else random.normal(size=shape)
    elif ceiling == 1:
        values = np.ones(shape)
    elif re.search(r"len|size", name):
        values = np.full(shape, length)
    elif "position" in name and shape:
        values = np.broadcast_to(np.arange(shape[-1]), shape)
    elif re.search(r"type|segment|cache", name) or np.prod(shape) == 1:
        values = np.zeros(shape)
    else:
        values = random.integers(0, min(ceiling, tensors.limits(port.element_type).most), shape)
    return tensors.convert(np.asarray(values), port.element_type)


def moved(feed: Mapping[str, np.ndarray], places: int) -> Sample:
    """Return a feed like this one, with its values rotated by this many places."""
    return {name: np.roll(array, places) if _is_signal(name, array) else array for name, array in feed.items()}


def nearby(feed: Mapping[str, np.ndarray], count: int) -> list[Sample]:
    """Return feeds whose floats are a little larger or smaller than these, in the same range.

    The list is empty if the feed has no floats that may be changed.
    """
    random = np.random.default_rng(0)
    signals = {name: array for name, array in feed.items() if array.dtype.kind == "f" and _is_signal(name, array)}

    def perturb(array: np.ndarray) -> np.ndarray:
        return np.clip(array * random.uniform(0.7, 1.3, array.shape), array.min(), array.max()).astype(array.dtype)

    return [{**feed, **{name: perturb(signals[name]) for name in signals}} for _ in range(count if signals else 0)]


def _is_signal(name: str, array: np.ndarray) -> bool:
    return array.size > 4 and "mask" not in name.lower()


def reshaped(feed: Mapping[str, np.ndarray], known: Ports) -> Iterator[Sample]:
    """Yield feeds like this one: one with a doubled batch, and one with halved open sizes."""
    open_axes = {name: [i for i, d in enumerate(known[name].dims or ()) if not isinstance(d, int)] for name in feed}
    if any(0 in axes for axes in open_axes.values()):
        yield {name: np.concatenate([a, a]) if 0 in open_axes[name] else a for name, a in feed.items()}
    later_axes = {name: set(axes) - {0} for name, axes in open_axes.items()}
    if any(later_axes.values()):
        yield {name: _halve(array, later_axes[name]) for name, array in feed.items()}


def at_other_sizes(feed: Mapping[str, np.ndarray], known: Ports) -> Iterator[Sample]:
    """Yield feeds like this one: with a larger batch of unlike rows, with longer and with shorter other open sizes."""
    dims = {
        (name, axis): dim
        for name in feed
        for axis, dim in enumerate(known[name].dims or ())
        if not isinstance(dim, int)
    }
    batch_names = {dim for (_, axis), dim in dims.items() if axis == 0 and dim}
    batch = [place for place, dim in dims.items() if place[1] == 0 or dim in batch_names]
    others = [place for place in dims if place not in batch]

    def repeated(start: Mapping[str, np.ndarray], places: Sequence[tuple[str, int]], times: int) -> Sample:
        larger = dict(start)
        for name, axis in places:
            larger[name] = np.concatenate([moved(larger, turn)[name] for turn in range(times)], axis)
        return larger

    if batch:
        yield repeated(feed, batch, 3)
    if others:
        yield repeated(feed, others, 2)
        yield {name: _halve(array, [axis for of, axis in others if of == name]) for name, array in feed.items()}
    if batch and others:
        yield repeated(repeated(feed, others, 2), batch, 2)


def extreme(feed: Mapping[str, np.ndarray], known: Ports) -> Iterator[Sample]:
    """Yield feeds like this one: one with much larger floats, and one with an empty batch."""
    signals = {name: array for name, array in feed.items() if array.dtype.kind == "f" and _is_signal(name, array)}
    if signals:
        yield {**feed, **{name: array * array.dtype.type(LARGER) for name, array in signals.items()}}
    for doubled in with_double_batch(feed, known):
        yield {name: array if array.shape == doubled[name].shape else array[:0] for name, array in feed.items()}


def with_double_batch(feed: Mapping[str, np.ndarray], known: Ports) -> Iterator[Sample]:
    """Yield the feed with a doubled batch, or nothing if no input has an open first size."""
    is_open = {}
    for name in feed:
        dims = known[name].dims or ()
        is_open[name] = len(dims) > 0 and not isinstance(dims[0], int)
    if any(is_open.values()):
        yield {name: np.concatenate([array, array]) if is_open[name] else array for name, array in feed.items()}


def _halve(array: np.ndarray, axes: Collection[int]) -> np.ndarray:
    ends = [(size + 1) // 2 if axis in axes else size for axis, size in enumerate(array.shape)]
    return np.array(array[tuple(map(slice, ends))])
