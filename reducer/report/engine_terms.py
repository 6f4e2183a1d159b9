"""A side in the words of its engine's own documentation. A maintainer does not know our grammar."""

from collections.abc import Iterable

from ..cure.change import Change
from ..runtime.providers import WEB_RUNTIME, Setting
from ..runtime.sides import Side
from ..standalone.settings import LEVELS, split_key


def level(side: Side) -> str:
    return f"ORT_{LEVELS[side.opt]}"


def provider(side: Side) -> str:
    if side.engine is WEB_RUNTIME:
        return side.option("backend") or "wasm"
    return side.facts.full_name or side.facts.label


def of_side(side: Side) -> str:
    """Such as "`CUDAExecutionProvider`, `ORT_ENABLE_ALL` and the option `use_tf32=0`"."""
    terms = [f"`{provider(side)}`", f"`{level(side)}`"] if side.engine.optimizes else []
    terms += [of_setting(setting) for setting in side.settings() if setting[0] not in ("opt", "backend")]
    return listed(terms) if terms else "its default settings"


def of_change(change: Change, side: Side) -> str:
    """To follow "It passes"."""
    before = dict(side.settings())
    added = [f"with {of_setting(setting)}" for setting in change.added]
    return listed([*added, *(f"without {of_setting((key, before.get(key, '')))}" for key in change.removed)])


def of_setting(setting: Setting) -> str:
    key, value = setting
    part, name = split_key(key)
    if part == "opt":
        return f"`ORT_{LEVELS[value]}`"
    if part == "disable":
        return f"`{value}` in `disabled_optimizers`"
    if part == "config":
        return f"the session config entry `{name}={value}`"
    if part == "env":
        return f"the environment variable `{name}={value}`" if value else f"`{name}` unset"
    if part == "feeding":
        return {"io": "I/O binding", "threads": f"{value} threads that call one session", "build_only": "no run"}[key]
    return f"the option `{key}={value}`"


def listed(items: Iterable[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last
