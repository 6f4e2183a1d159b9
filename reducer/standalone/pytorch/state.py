"""Keep what a model holds between its calls, so that each experiment starts from the same model."""

from __future__ import annotations

import contextlib
import copy
from typing import Any, Iterator

import torch

BOOKKEEPING = frozenset(vars(torch.nn.Module())) | {"_flat_weights", "_flat_weight_refs"}


class SavedState:
    """A SavedState holds the buffers and plain attributes of a model's modules, as they were when it was made."""

    def __init__(self, model: Any) -> None:
        self._saved = [
            (name, module, {key: (value, _copy_of(value)) for key, value in _state_of(module).items()})
            for name, module in model.named_modules()
        ]

    def changed_modules(self) -> list[str]:
        return [name for name, module, saved in self._saved if _changed_keys(module, saved)]

    def restore(self) -> None:
        for _, module, saved in self._saved:
            for key in _changed_keys(module, saved):
                value, content = saved[key]
                if torch.is_tensor(value):
                    value.data = content.clone()
                setattr(module, key, value if torch.is_tensor(value) else _copy_of(content))


def _state_of(module: Any) -> dict[str, Any]:
    attributes = {key: value for key, value in vars(module).items() if key not in BOOKKEEPING}
    held = {**attributes, **dict(module._buffers.items())}
    kinds = (torch.Tensor, int, float, list, tuple, dict, type(None))
    return {key: value for key, value in held.items() if isinstance(value, kinds)}


def _copy_of(value: Any) -> Any:
    return value.detach().clone() if torch.is_tensor(value) else copy.copy(value)


def _changed_keys(module: Any, saved: dict[str, tuple[Any, Any]]) -> list[str]:
    return [key for key, (_, content) in saved.items() if not _is_same(getattr(module, key, None), content)]


def _is_same(now: Any, before: Any) -> bool:
    if type(now) is not type(before) and not (torch.is_tensor(now) and torch.is_tensor(before)):
        return False
    if torch.is_tensor(now):
        return now.layout != torch.strided or (now.dtype == before.dtype and torch.equal(now, before))
    if isinstance(now, dict):
        now, before = list(now.values()), list(before.values())
    if isinstance(now, (list, tuple)):
        return len(now) == len(before) and all(one is other for one, other in zip(now, before))
    return bool(now == before)


@contextlib.contextmanager
def fast_attention(is_on: bool) -> Iterator[None]:
    """Switch the fast path of PyTorch's transformer layers in the block.

    That path packs a padded batch and leaves zeros in the padding. No exporter takes it.
    """
    switch = getattr(torch.backends, "mha", None)  # releases before 2.3 lack it
    was_on = switch and switch.get_fastpath_enabled()
    if switch:
        switch.set_fastpath_enabled(is_on)
    try:
        yield
    finally:
        if switch:
            switch.set_fastpath_enabled(was_on)
