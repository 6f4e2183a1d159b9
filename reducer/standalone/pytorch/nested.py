"""Find and replace the tensors in nested values, and turn tensors into arrays."""

from __future__ import annotations

import copy
from typing import Any, Callable, Iterator, Mapping, NamedTuple

import numpy as np
import torch

MOST_DEPTH = 6  # how deep to look for tensors


class Found(NamedTuple):
    key: str  # the last key on the way to the tensor
    path: str  # the whole way, as Python, such as ['logits'][0]
    tensor: Any


def tensors_in(
    value: Any, with_numbers: bool = False, key: str = "", path: str = "", depth: int = 0
) -> Iterator[Found]:
    """Yield the tensors in a nested value, in the order in which an exporter flattens them."""
    if torch.is_tensor(value):
        yield Found(key, path, value)
    elif with_numbers and depth < 2 and isinstance(value, (int, float)):
        yield Found(key, path, torch.tensor(value))
    elif depth < MOST_DEPTH:
        for inner_key, step, part in _parts_of(value):
            yield from tensors_in(part, with_numbers, inner_key, path + step, depth + 1)


def _parts_of(value: Any) -> list[tuple[str, str, Any]]:
    """Return the key, the Python that picks it, and the value of each part of a container."""
    if isinstance(value, Mapping):
        return [(str(key), f"[{key!r}]", part) for key, part in value.items()]
    if isinstance(value, (list, tuple)):
        keys = getattr(value, "_fields", None) or getattr(value, "__match_args__", None) or [""] * len(value)
        return [(key, f"[{position}]", part) for position, (key, part) in enumerate(zip(keys, value))]
    if callable(value):
        return []
    attributes = getattr(value, "__dict__", {})  # a dataclass, or a cache of transformers
    return [(name, f".{name}", part) for name, part in attributes.items() if not name.startswith("_")]


def with_tensors(value: Any, replacement: Callable[[Any], Any], modules: Mapping[int, Any]) -> Any:
    """Return a copy of a nested value with each tensor replaced. The `modules`, given by their ids, are not copied.

    Objects are copied too, since a module may add to a cache that it is given.
    """
    replaced = {id(found.tensor): replacement(found.tensor) for found in tensors_in(value)}
    try:
        return copy.deepcopy(value, {**modules, **replaced})
    except Exception:  # it holds something that cannot be copied, such as a lock
        return torch.utils._pytree.tree_map(lambda part: replaced.get(id(part), part), value)


def as_numpy(tensor: Any) -> np.ndarray:
    """Return a tensor as an export would give it. A complex one gets a last axis of two reals."""
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = tensor.to_padded_tensor(0)
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
        tensor = tensor.float()
    return tensor.to_dense().cpu().resolve_neg().numpy()


def arrays_in(value: Any) -> list[np.ndarray]:
    return [as_numpy(found.tensor) for found in tensors_in(value)]


def type_name(tensor: Any) -> str:
    return str(tensor.dtype).rpartition(".")[2]
