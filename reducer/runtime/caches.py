"""Caches and other settings that belong to one model, which a side must lose before it runs our candidates."""

import re
from pathlib import Path

from .providers import Setting
from .sides import Side

COMPILED_CONTEXT = r"config\.ep\.context_\w+"


def for_any_model(side: Side) -> Side:
    """The side without the settings that belong to one model. Variables are unset, since a worker inherits them."""
    bound = [key for key, _ in side.settings() if is_for_one_model(side, key)]
    cleared = side.without(bound).with_settings((key, "") for key in bound if key.startswith("env."))
    if side.facts.variable_prefix and side.options and not cleared.options:
        # Any option at all switches the variables off, and they must stay off.
        return cleared.with_settings([("device_id", "0")])
    return cleared


def is_for_one_model(side: Side, key: str) -> bool:
    return bool(re.fullmatch(f"{side.facts.for_one_model}|{COMPILED_CONTEXT}", key, re.IGNORECASE))


def engine_cache_off(side: Side) -> Setting | None:
    """The setting that would switch the side's engine cache off; None if it uses none."""
    if side.facts.cache_off is None:
        return None
    key, off = side.facts.cache_off
    is_switch = bool(off)  # else it is a folder
    return side.spelled(key, off) if (side.is_on(key) if is_switch else side.option(key)) else None


def with_timing_cache(side: Side, folder: Path) -> Side:
    """Share kernel timings between builds. They depend on the GPU alone, and are most of a build's time."""
    uses_variables = side.facts.variable_prefix and not side.options
    settings = side.facts.timing_cache_variables if uses_variables else side.facts.timing_cache
    return side.with_settings((key, value or str(folder)) for key, value in settings) if settings else side
