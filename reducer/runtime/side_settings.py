"""Read and change the settings of a side that concern its precision, its caches and its dumps.

A provider may compute float32 tensors in a coarser type. It may also read and write caches, and dump the model into
files. Our sessions run on private copies of the user's caches, and candidates lose most of these settings.
"""

import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .providers import ASK_ENGINE, BFLOAT16, FLOAT16, INT8, Cache, Setting
from .sides import Side

FINE_TO_COARSE = ("", FLOAT16, BFLOAT16, INT8)
SPELLINGS = {"f16": FLOAT16, "fp16": FLOAT16, "bf16": BFLOAT16, "i8": INT8, "f32": "", "fp32": ""}

COMPILED_CONTEXT = r"config\.ep\.context_\w+"
CALIBRATION_TABLE = "trt_int8_calibration_table_name"  # this file is read from the engine cache's folder


def lowered_type(side: Side, about: Callable[[], Mapping[str, Any]]) -> str:
    """Return the coarser type in which a side computes float32 tensors, or "" if it uses float32.

    `about` asks the engine, which only some sides need.
    """
    facts = side.facts.precision
    if (named := side.option(facts.named_by).lower()) in SPELLINGS:
        return SPELLINGS[named]
    if any(side.option(key).lower() == value.lower() for key, value in facts.exact):
        return ""
    if facts.default == ASK_ENGINE:
        return SPELLINGS.get(about()["precision"].get(side.option("device").upper() or "CPU"), FLOAT16)
    by_device = (kind for key, pattern, kind in facts.by_device if re.search(pattern, side.option(key), re.IGNORECASE))
    return coarsest_type(
        [next(by_device, facts.default), *(kind for key, kind in facts.switches.items() if side.is_on(key))]
    )


def coarsest_type(types: Iterable[str]) -> str:
    return max(types, key=FINE_TO_COARSE.index)


def in_float32(side: Side) -> Side:
    """Return the side with the settings that make it compute in float32."""
    facts = side.facts.precision
    if facts.exact:
        return side.with_settings(facts.exact[:1])
    if side.option(facts.named_by):
        return side.with_settings([(facts.named_by, "FP32")])
    return side.with_settings(_switches_off(side))


def strongly_typed(side: Side) -> list[Setting]:
    """Return the settings that make a side keep the model's own types, if it was told to choose 16 bits by itself."""
    facts = side.facts.precision
    chosen = coarsest_type(["", *(kind for key, kind in facts.switches.items() if side.is_on(key))])
    if facts.strongly_typed is None or chosen not in (FLOAT16, BFLOAT16):
        return []
    return [*_switches_off(side), *facts.strongly_typed]


def _switches_off(side: Side) -> list[Setting]:
    """Return the settings that turn off the side's precision switches, each in the spelling that turned it on."""
    on = [key for key in side.facts.precision.switches if side.is_on(key)]
    return [side.spelled(key, "0" if side.options.get(key) == "1" else "False") for key in on]


def for_any_model(side: Side) -> Side:
    """Return the side without the settings that belong to one model. Its timing cache and its table stay."""
    timings, engines = side.facts.timing_cache, side.facts.engine_cache
    if (
        timings
        and engines
        and _is_on(side, timings)
        and not side.option(timings.folder)
        and side.option(engines.folder)
    ):
        side = side.with_settings([side.as_read(timings.folder, side.option(engines.folder))])
    if engines and side.option(CALIBRATION_TABLE) and side.option(engines.folder):
        table = Path(side.option(engines.folder), side.option(CALIBRATION_TABLE)).absolute()
        side = side.with_settings([side.as_read(CALIBRATION_TABLE, str(table))])
    return _without(side, [key for key, _ in side.settings() if is_for_one_model(side, key)])


def is_for_one_model(side: Side, key: str) -> bool:
    """Return whether a setting suits only the user's whole model, such as a shape profile, a cache or a dump."""
    return _is_dump(side, key) or bool(re.fullmatch(side.facts.for_one_model, key, re.IGNORECASE))


def engine_cache_off(side: Side) -> Setting | None:
    """Return the setting that would switch the side's engine cache off, or None if it uses none."""
    cache = side.facts.engine_cache
    if cache is None or not _is_on(side, cache):
        return None
    return side.spelled(cache.switch, "False") if cache.switch else (cache.folder, "")


class PrivateCaches:
    """This holds copies of the user's caches. A build starts from what they hold, and writes only into a copy."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._copies: dict[tuple[Path | None, str], Path] = {}
        self._lock = threading.Lock()

    def applied(self, side: Side) -> Side:
        """Return the side without dumps, and with its caches redirected to copies.

        Kernel timings are most of a build's time, so sides that have no timing cache of their own share ours.
        """
        side = _without(side, [key for key, _ in side.settings() if _is_dump(side, key)])
        timings, shared = side.facts.timing_cache, []
        if timings and not _is_on(side, timings):
            shared = [(timings.switch, "True"), (timings.folder, str(self._copy(None, timings.files)))]
        return side.with_settings([*self.redirections(side), *(side.as_read(*pair) for pair in shared if pair[0])])

    def redirections(self, side: Side) -> list[Setting]:
        """Return the settings that point the side's caches at private copies."""
        engines, timings, settings = side.facts.engine_cache, side.facts.timing_cache, []
        home = side.option(engines.folder) if engines else ""
        if engines and _is_on(side, engines):
            files = f"{engines.files}|{re.escape(side.option(CALIBRATION_TABLE))}"
            settings.append(side.as_read(engines.folder, str(self._copy(Path(home), files))))
        if timings and _is_on(side, timings):
            source = Path(side.option(timings.folder) or home)
            settings.append(side.as_read(timings.folder, str(self._copy(source, timings.files))))
        return settings

    def _copy(self, source: Path | None, files: str) -> Path:
        """Return a private folder with copies of the matching files in `source`. It is made on first use."""
        key = source and source.resolve(), files
        with self._lock:
            if key not in self._copies:
                self._copies[key] = copy = Path(tempfile.mkdtemp(dir=self._folder))
                entries = source.iterdir() if source and source.is_dir() else ()
                for entry in (entry for entry in entries if re.fullmatch(files, entry.name)):
                    (shutil.copytree if entry.is_dir() else shutil.copyfile)(entry, copy / entry.name)
            return self._copies[key]


def _is_on(side: Side, cache: Cache) -> bool:
    return side.is_on(cache.switch) if cache.switch else bool(side.option(cache.folder))


def _is_dump(side: Side, key: str) -> bool:
    return bool(re.fullmatch(f"{side.facts.dumps}|{COMPILED_CONTEXT}", key, re.IGNORECASE))


def _without(side: Side, keys: Sequence[str]) -> Side:
    """Return the side without these settings. Variables are unset explicitly, since a worker inherits them."""
    cleared = side.without(keys).with_settings((key, "") for key in keys if key.startswith("env."))
    if cleared.reads_variables and not side.reads_variables:  # the variables were switched off, and must stay so
        return cleared.with_settings([("device_id", "0")])
    return cleared
