"""What the KEY in a side's KEY=VALUE means."""

from __future__ import annotations

from typing import Any

LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
SINGLE_KEYS = ("opt", "python", "ort")
REPEATED_KEYS = ("disable", "ops")
FEEDING_KEYS = ("build_only", "io", "threads")
PREFIXES = ("env", "config")


def split_key(key: str) -> tuple[str, str]:
    """The part of a side that the key sets, and the name within that part.

    env.HOME gives ("env", "HOME"), disable gives ("disable", ""), and use_tf32 gives ("options", "use_tf32").
    """
    prefix, _, name = key.partition(".")
    if prefix in PREFIXES and name:
        return prefix, name
    if key in SINGLE_KEYS or key in REPEATED_KEYS:
        return key, ""
    return "feeding" if key in FEEDING_KEYS else "options", key


def apply_setting(side: dict[str, Any], key: str, value: str) -> None:
    part, name = split_key(key)
    if part in REPEATED_KEYS:
        side[part].append(value)
    elif part in SINGLE_KEYS:
        side[part] = value
    else:
        side[part][name] = value
