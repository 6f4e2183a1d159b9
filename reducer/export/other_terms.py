"""Say some of PyTorch's functions in other terms, which both exporters get right, at any size.

The product never imports this file. `export/lines.py` copies a function's source into the lines that --fix prints,
where it takes the place of the function, method or operator of the same name.
"""

import math
from typing import Any

import torch


def avg_pool2d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Any:
    pool = torch.nn.functional.avg_pool2d
    return _pool_with_divisor(
        pool, 2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def avg_pool3d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Any:
    pool = torch.nn.functional.avg_pool3d
    return _pool_with_divisor(
        pool, 3, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def _pool_with_divisor(
    pool: Any,
    rank: int,
    x: Any,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    counts_pad: bool,
    divisor: Any,
) -> Any:
    if not divisor and not (ceil_mode and counts_pad):
        return pool(x, kernel, stride or kernel, padding, ceil_mode, counts_pad)
    kernel, stride, padding = (_for_each_axis(one, rank) for one in (kernel, stride or kernel, padding))
    plain = pool(x, kernel, stride, padding, ceil_mode, False)
    padded = torch.nn.functional.pad(x, [size for size in reversed(padding) for _ in range(2)])
    overhang = [size for step in reversed(stride) for size in (0, step - 1 if ceil_mode else 0)]
    result = pool(torch.nn.functional.pad(padded, overhang), kernel, stride)
    if divisor:
        result = result * (math.prod(kernel) / divisor)
    else:
        result = result / pool(torch.nn.functional.pad(torch.ones_like(padded), overhang), kernel, stride)
    for axis in range(-rank, 0):
        result = result.narrow(axis, 0, plain.shape[axis])
    return result


def _for_each_axis(setting: Any, rank: int) -> Any:
    listed = list(setting) if isinstance(setting, (list, tuple)) else [setting]
    return listed * (rank // len(listed))


def adaptive_avg_pool1d(input: Any, output_size: Any) -> Any:
    return _adaptive_pool(input, _for_each_axis(output_size, 1), False)


def adaptive_avg_pool2d(input: Any, output_size: Any) -> Any:
    return _adaptive_pool(input, _for_each_axis(output_size, 2), False)


def adaptive_avg_pool3d(input: Any, output_size: Any) -> Any:
    return _adaptive_pool(input, _for_each_axis(output_size, 3), False)


def adaptive_max_pool1d(input: Any, output_size: Any, return_indices: bool = False) -> Any:
    return _adaptive_pool(input, _for_each_axis(output_size, 1), True)


def adaptive_max_pool2d(input: Any, output_size: Any, return_indices: bool = False) -> Any:
    return _adaptive_pool(input, _for_each_axis(output_size, 2), True)


def adaptive_max_pool3d(input: Any, output_size: Any, return_indices: bool = False) -> Any:
    return _adaptive_pool(input, _for_each_axis(output_size, 3), True)


def _adaptive_pool(x: Any, counts: Any, takes_largest: bool) -> Any:
    for axis, count in zip(range(x.ndim - len(counts), x.ndim), counts):
        if count is not None:
            x = x.transpose(axis, x.ndim - 1)
            size, bins = x.shape[-1], torch.arange(count).unsqueeze(1)
            places = torch.arange(size)
            inside = ((places + 1) * count > bins * size) & (places * count < (bins + 1) * size)
            if takes_largest:
                x = x.unsqueeze(-2).masked_fill(~inside, -math.inf).amax(-1)
            else:
                x = x @ (inside.to(x.dtype) / inside.to(x.dtype).sum(1, keepdim=True)).t()
            x = x.transpose(axis, x.ndim - 1)
    return x


def scatter_reduce(input: Any, dim: int, index: Any, src: Any, reduce: str, *, include_self: bool = True) -> Any:
    for axis in range(src.ndim):
        src = src.narrow(axis, 0, index.shape[axis])
    counts = torch.zeros_like(input).scatter_add(dim, index, torch.ones_like(src))
    limits = torch.finfo(input.dtype) if input.is_floating_point() else torch.iinfo(input.dtype)
    neutral = {"prod": 1, "amax": limits.min, "amin": limits.max}.get(reduce, 0)
    start = input if include_self else input.masked_fill(counts > 0, neutral)
    if reduce not in ("sum", "mean"):
        return start.scatter_reduce(dim, index, src, reduce)
    total = start.scatter_add(dim, index, src)
    rounding = None if input.is_floating_point() else "floor"
    return (
        total
        if reduce == "sum"
        else torch.div(total, (counts + int(include_self)).clamp(min=1), rounding_mode=rounding)
    )


def scatter_reduce_(input: Any, *arguments: Any, **keywords: Any) -> Any:
    return input.copy_(scatter_reduce(input, *arguments, **keywords))


def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return torch.where(input * beta > threshold, input, torch.nn.functional.softplus(input * beta) / beta)


def roll(input: Any, shifts: Any, dims: Any = None) -> Any:
    if dims is None:
        return roll(input.flatten(), shifts, 0).reshape(input.shape)
    count = len(dims) if isinstance(dims, (list, tuple)) else 1
    for shift, dim in zip(_for_each_axis(shifts, count), _for_each_axis(dims, count)):
        places = torch.arange(input.shape[dim])
        input = input.index_select(dim, (places - shift) % torch.ones_like(places).sum())
    return input


def floor_divide(input: Any, other: Any) -> Any:
    return torch.div(input, other, rounding_mode="floor")


def __floordiv__(input: Any, other: Any) -> Any:
    return floor_divide(input, other)


def cummax(input: Any, dim: int) -> Any:
    return torch.return_types.cummax(_running_extreme(input, dim, 1))


def cummin(input: Any, dim: int) -> Any:
    return torch.return_types.cummin(_running_extreme(input, dim, -1))


def _running_extreme(x: Any, dim: int, sign: int) -> Any:
    dim, last = dim % x.ndim, x.ndim - 1
    x = x.transpose(dim, last)
    places = torch.arange(x.shape[-1])
    is_later = places > places.unsqueeze(1)
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    seen = (x * sign).unsqueeze(-2).masked_fill(is_later, lowest)
    indices = x.shape[-1] - 1 - seen.flip(-1).argmax(-1)
    return x.gather(last, indices).transpose(dim, last), indices.transpose(dim, last)


def kthvalue(input: Any, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    chosen = [one.narrow(dim, k - 1, 1) for one in input.sort(dim=dim)]
    return torch.return_types.kthvalue([one if keepdim else one.squeeze(dim) for one in chosen])


def median(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None:
        return median(input.flatten(), 0).values
    return torch.return_types.median(kthvalue(input, (input.shape[dim] + 1) // 2, dim, keepdim))


def searchsorted(
    sorted_sequence: Any, input: Any, *, out_int32: bool = False, right: bool = False, side: Any = None
) -> Any:
    edges = sorted_sequence if sorted_sequence.ndim == 1 else sorted_sequence.unsqueeze(-2)
    is_before = edges <= input.unsqueeze(-1) if right or side == "right" else edges < input.unsqueeze(-1)
    return is_before.long().sum(-1).to(torch.int32 if out_int32 else torch.int64)


def erfinv(input: Any) -> Any:
    """Start from Winitzki's approximation, and take steps of Newton's method."""
    inside = input.abs() < 1
    x = input.masked_fill(~inside, 0)
    logarithm = torch.log((1 - x) * (1 + x))
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    y = x.sign() * (torch.sqrt(middle * middle - logarithm / 0.147) - middle).clamp(min=0).sqrt()
    for _ in range(2):
        y = y - (y.erf() - x) * (math.sqrt(math.pi) / 2) * torch.exp(y * y)
    return torch.where(inside, y, torch.where(input.abs() == 1, input * math.inf, torch.full_like(y, math.nan)))


def special_erfinv(input: Any) -> Any:
    return erfinv(input)


def lgamma(input: Any) -> Any:
    """Use Stirling's series six places further on, and the reflection formula below a half."""
    x = torch.where(input < 0.5, 1 - input, input)
    z = x + 6
    series = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + 1 / (12 * z) - 1 / (360 * z**3)
    result = series - sum((x + step).log() for step in range(6))
    sine = torch.sin(math.pi * (input - input.round())).abs()
    return torch.where(input < 0.5, math.log(math.pi) - sine.log() - result, result)


def special_gammaln(input: Any) -> Any:
    return lgamma(input)
