"""A provider's caches and dumps. Sessions run on private copies of the user's, and candidates lose most of them."""

import re
import shutil
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from .providers import Cache, Setting
from .sides import Side

COMPILED_CONTEXT = r"config\.ep\.context_\w+"
CALIBRATION_TABLE = "trt_int8_calibration_table_name"  # it is read from the engine cache's folder


def for_any_model(side: Side) -> Side:
    """The side without the settings that belong to one model. Its timings stay where they were."""
    timings, engines = side.facts.timing_cache, side.facts.engine_cache
    if (
        timings
        and engines
        and _is_on(side, timings)
        and not side.option(timings.folder)
        and side.option(engines.folder)
    ):
        side = side.with_settings([side.as_read(timings.folder, side.option(engines.folder))])
    return _without(side, [key for key, _ in side.settings() if is_for_one_model(side, key)])


def is_for_one_model(side: Side, key: str) -> bool:
    return _is_dump(side, key) or bool(re.fullmatch(side.facts.for_one_model, key, re.IGNORECASE))


def engine_cache_off(side: Side) -> Setting | None:
    """The setting that would switch the side's engine cache off; None if it uses none."""
    cache = side.facts.engine_cache
    if cache is None or not _is_on(side, cache):
        return None
    return side.spelled(cache.switch, "False") if cache.switch else (cache.folder, "")


class PrivateCaches:
    """A build starts from what the user's caches hold, and whatever it writes goes into a copy."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._copies: dict[tuple[Path | None, str], Path] = {}
        self._lock = threading.Lock()

    def applied(self, side: Side) -> Side:
        """Kernel timings are most of a build's time, so sides that have none of their own share ours."""
        side = _without(side, [key for key, _ in side.settings() if _is_dump(side, key)])
        timings, shared = side.facts.timing_cache, []
        if timings and not _is_on(side, timings):
            shared = [(timings.switch, "True"), (timings.folder, str(self._copy(None, timings.files)))]
        return side.with_settings([*self.redirections(side), *(side.as_read(*pair) for pair in shared if pair[0])])

    def redirections(self, side: Side) -> list[Setting]:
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
    """Variables are unset, since a worker inherits them."""
    cleared = side.without(keys).with_settings((key, "") for key in keys if key.startswith("env."))
    if cleared.reads_variables and not side.reads_variables:  # they were switched off, and must stay so
        return cleared.with_settings([("device_id", "0")])
    return cleared
