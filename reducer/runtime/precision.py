"""The type in which a side computes float32 tensors, where that is a coarser one."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .providers import ASK_ENGINE, BFLOAT16, FLOAT16, INT8, Setting
from .sides import Side

FINE_TO_COARSE = ("", FLOAT16, BFLOAT16, INT8)
SPELLINGS = {"f16": FLOAT16, "fp16": FLOAT16, "bf16": BFLOAT16, "i8": INT8, "f32": "", "fp32": ""}


def lowered(side: Side, about: Callable[[], Mapping[str, Any]]) -> str:
    """Empty for float32. `about` asks the engine, which only some sides need."""
    facts = side.facts.precision
    if (named := side.option(facts.named_by).lower()) in SPELLINGS:
        return SPELLINGS[named]
    if any(side.option(key).lower() == value.lower() for key, value in facts.exact):
        return ""
    if facts.default == ASK_ENGINE:
        return SPELLINGS.get(about()["precision"].get(side.option("device").upper() or "CPU"), FLOAT16)
    by_device = (kind for key, pattern, kind in facts.by_device if re.search(pattern, side.option(key), re.IGNORECASE))
    return coarsest(
        [next(by_device, facts.default), *(kind for key, kind in facts.switches.items() if side.is_on(key))]
    )


def coarsest(types: Iterable[str]) -> str:
    return max(types, key=FINE_TO_COARSE.index)


def in_float32(side: Side) -> Side:
    facts = side.facts.precision
    if facts.exact:
        return side.with_settings(facts.exact[:1])
    if side.option(facts.named_by):
        return side.with_settings([(facts.named_by, "FP32")])
    return side.with_settings(_switches_off(side))


def strongly_typed(side: Side) -> list[Setting]:
    """The settings with which the model's own types bind, for a side that was told to choose 16 bits by itself."""
    facts = side.facts.precision
    chosen = coarsest(["", *(kind for key, kind in facts.switches.items() if side.is_on(key))])
    if facts.strongly_typed is None or chosen not in (FLOAT16, BFLOAT16):
        return []
    return [*_switches_off(side), *facts.strongly_typed]


def _switches_off(side: Side) -> list[Setting]:
    """Each in the spelling that turned it on."""
    on = [key for key in side.facts.precision.switches if side.is_on(key)]
    return [side.spelled(key, "0" if side.options.get(key) == "1" else "False") for key in on]
