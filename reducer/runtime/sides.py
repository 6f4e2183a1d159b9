"""A side is one way to run a model: PROVIDER[,KEY=VALUE...]."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..errors import UsageError
from ..standalone.settings import (
    BEHIND,
    FEEDING_KEYS,
    LEVELS,
    PREFIXES,
    REPEATED_KEYS,
    SINGLE_KEYS,
    apply_setting,
    options_behind,
    runtime_variables,
    split_key,
)
from . import providers
from .providers import Engine, Provider, Setting

KEYS = (*SINGLE_KEYS, *REPEATED_KEYS, *FEEDING_KEYS)
MOST_THREADS = 256
TENSORRT_SWITCH = re.compile(
    r"trt_(\w+_enable|(dump|force)_\w+|int8_use_native_calibration_table|layer_norm_fp32_fallback|detailed_build_log"
    r"|engine_hw_compatible|load_user_initializer)"
)
WEB_CHOICES = {"backend": ("wasm", "webgpu"), "build": ("jsep", "native"), "preferredLayout": ("NCHW", "NHWC")}
WEB_KEYS = (*WEB_CHOICES, "browser", "opt", "ort", "python", "disable", "build_only")
TRUE = ("1", "true")


class Check(NamedTuple):
    """A Check is the user's own program, as --check and --match give it."""

    command: str
    match: str | None

    @property
    def side(self) -> "Side":
        """This is the side that runs the program. It raises UsageError if the command or pattern is malformed."""
        from ..standalone.engines.command import split_command  # late, so that workers need not wait for numpy

        try:
            split_command(self.command)
            re.compile(self.match or "")
        except (ValueError, re.error) as error:
            raise UsageError(f"cannot read --check or --match: {error}") from None
        if "{model}" not in self.command:
            raise UsageError("the --check command never sees the model; put {model} where its path goes")
        return Side(providers.PROGRAM if "{outputs}" in self.command else providers.CHECK, check=self)


@dataclass(frozen=True)
class Side:
    """A Side is an engine or provider with its settings. `parse` makes one from text, and `str` gives the text."""

    provider: str  # a key of providers.PROVIDERS, or else a name in lower case without "ExecutionProvider"
    opt: str = "all"
    python: str = ""
    release: str = ""
    env: Mapping[str, str] = field(default_factory=dict)  # an empty value unsets the variable
    config: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, str] = field(default_factory=dict)
    disable: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    check: Check | None = None
    feeding: Mapping[str, str] = field(default_factory=dict)

    @property
    def facts(self) -> Provider:
        return providers.provider(self.provider)

    @property
    def engine(self) -> Engine:
        return self.facts.engine

    @property
    def is_on_cpu(self) -> bool:
        """This is true if the side runs on the CPU, so that ONNX Runtime has nowhere else to put a node."""
        return self.provider == providers.CPU or (self.provider == providers.WEB and self.option("backend") != "webgpu")

    @property
    def build_only(self) -> bool:
        return self.feeding.get("build_only") == "1"

    @property
    def gives_outputs(self) -> bool:
        """This is true if the side returns outputs. Otherwise it only says whether it has failed."""
        return self.engine.has_sessions and not self.build_only

    @property
    def threads(self) -> int:
        return int(self.feeding.get("threads", 1))

    @property
    def replays_graph(self) -> bool:
        """This is true if the side records the first run's kernels and buffers, and replays them.

        The shapes must then stay the same from run to run.
        """
        return self.is_on(self.facts.graph_switch)

    def settings(self) -> list[Setting]:
        """Return each setting that differs from the provider's defaults, as a KEY and a VALUE of the grammar."""
        single = [("opt", self.opt if self.opt != "all" else ""), ("python", self.python), ("ort", self.release)]
        return [
            *((key, value) for key, value in single if value),
            *((f"env.{name}", value) for name, value in self.env.items()),
            *((f"config.{key}", value) for key, value in self.config.items()),
            *self.options.items(),
            *self.feeding.items(),
            *(("disable", name) for name in self.disable),
            *(("ops", library) for library in self.ops),
        ]

    def __str__(self) -> str:
        if self.check:
            return self.facts.label
        settings = self.settings()
        if self.provider == providers.CPU and self.opt == "all":  # or it would look like the default reference
            settings.insert(0, ("opt", "all"))
        return ",".join([self.provider, *(f"{key}={value}" for key, value in settings)])

    def for_session(self) -> dict[str, Any]:
        """Return the side as an engine takes it, and as repro.py stores it."""
        return {
            "provider": self.provider,
            "opt": self.opt,
            "disable": list(self.disable),
            "ops": list(self.ops),
            "options": dict(self.options),
            "config": dict(self.config),
            "env": dict(self.env),
            "feeding": dict(self.feeding),
        }

    def with_settings(self, settings: Iterable[Setting]) -> "Side":
        parts = {**self.for_session(), "python": self.python, "ort": self.release}
        for key, value in settings:
            apply_setting(parts, key, value)
        return replace(from_session(parts), python=parts["python"], release=parts["ort"], check=self.check)

    def without(self, keys: Iterable[str]) -> "Side":
        dropped = set(keys)
        kept = [(key, value) for key, value in self.settings() if key not in dropped]
        return Side(self.provider, check=self.check).with_settings(kept)

    def inheriting(self) -> "Side":
        """Return the same side, with the environment variables that it would inherit spelled out."""
        relevant = {name: value for name, value in runtime_variables().items() if self._heeds(name)}
        return replace(self, env={**relevant, **self.env})

    def _heeds(self, variable: str) -> bool:
        """Return whether an environment variable can affect this side."""
        if variable.startswith("NVIDIA_"):
            return self.facts.on_nvidia
        owner = variable.split("_")[1].lower()  # as in ORT_WEBGPU_...
        is_for_another = owner in providers.NAMES and owner not in (self.provider, self.facts.behind, providers.CPU)
        return self.engine is providers.ONNX_RUNTIME and not is_for_another

    def own_settings(self) -> "Side":
        """Return the side as the user would type it: without the variables that it merely inherits."""
        return self.without(f"env.{name}" for name, value in runtime_variables().items() if self.env.get(name) == value)

    def unoptimized(self) -> "Side":
        return replace(self, opt="none") if self.engine.optimizes else self

    @property
    def own_options(self) -> dict[str, str]:
        """These are the options without those for the provider behind this one, such as cuda.prefer_nhwc=1."""
        return {key: value for key, value in self.options.items() if not key.startswith(BEHIND)}

    @property
    def reads_variables(self) -> bool:
        """This is true if the provider takes its options from environment variables.

        Any option at all switches those variables off.
        """
        return bool(self.facts.variable_prefix) and not self.own_options

    def option(self, key: str) -> str:
        """Return a provider option's value, or that of the variable which stands in for it, or "" if neither counts."""
        return self.env.get(self._variable_for(key), "") if self.reads_variables else self.options.get(key, "")

    def is_on(self, key: str) -> bool:
        return self.option(key).lower() in TRUE

    def as_read(self, key: str, value: str) -> Setting:
        """Return a provider option as a variable if the side reads variables, so that those stay in force."""
        if not self.reads_variables:
            return key, value
        return f"env.{self._variable_for(key)}", {"True": "1", "False": "0"}.get(value, value)

    def spelled(self, key: str, value: str) -> Setting:
        """Return a provider option for the user to read: as a variable only if they rely on variables."""
        has_variables = any(name.startswith(self.facts.variable_prefix) for name in self.env)
        return self.as_read(key, value) if has_variables else (key, value)

    def _variable_for(self, key: str) -> str:
        return self.facts.variable_prefix + self.facts.odd_variables.get(key, key.partition("_")[2].upper())

    @property
    def tf32_off(self) -> Setting | None:
        """This is the setting that would turn TF32 off, or None if the side has no TF32 or it is off already."""
        switch, settings = self.facts.tf32_off, self.settings()
        return None if switch in settings or providers.NO_TF32_ANYWHERE in settings else switch

    def provider_variables(self) -> list[str]:
        """Return the names of the environment variables that are set in place of provider options."""
        prefix = self.facts.variable_prefix
        return [name for name, value in self.env.items() if prefix and name.startswith(prefix) and value]

    def behind(self) -> "Side | None":
        """Return the provider that takes the nodes which this one leaves, as a side of its own, or None."""
        if not self.facts.behind:
            return None
        return replace(self, provider=self.facts.behind, options=options_behind(self.options))


def from_session(parts: Mapping[str, Any]) -> Side:
    """Return the side that `Side.for_session` has turned into these parts."""
    return Side(
        parts["provider"],
        parts["opt"],
        env=parts["env"],
        config=parts["config"],
        options=parts["options"],
        disable=tuple(parts["disable"]),
        ops=tuple(parts["ops"]),
        feeding=parts.get("feeding", {}),  # the first release of ortreduce wrote no such key
    )


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return the advice for a mistyped word: the closest choice, or else all choices."""
    choices = list(dict.fromkeys(choices))
    close = difflib.get_close_matches(word, choices, 1)
    return f"did you mean '{close[0]}'?" if close else f"use one of {', '.join(choices)}"


def parse(text: str) -> Side:
    """Return the side that a text such as `cuda,use_tf32=0` names. Raise UsageError if it is malformed."""
    # A comma inside a value, as in TensorRT's shape profiles, is not followed by a key.
    first, *parts = re.split(r",(?=\s*[\w.-]+\s*=)", text.strip().strip(","))
    provider = first.strip().lower().removesuffix("executionprovider")
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", provider) or "\0" in text or provider == providers.PROGRAM:
        raise UsageError(f"'{text}' is not a side; write PROVIDER[,KEY=VALUE...], such as cuda,use_tf32=0")
    side = Side(providers.ALIASES.get(provider, provider))
    for part in parts:
        key, _, value = part.partition("=")
        key = _in_lower_case(key.strip())
        _refuse_unknown_key(side, key)
        side = side.with_settings([(key, _checked_value(key, _checked_choice(side, key, value.strip())))])
    if side.python and side.release and side.provider != providers.WEB:
        raise UsageError(f"'{text}' has both python= and ort=; keep one")
    if side.replays_graph and "io" not in side.feeding:  # with run(), a replay would read buffers that are gone
        return side.with_settings([("io", "binding")])
    return side


def _in_lower_case(key: str) -> str:
    """Return one of our own keys in lower case. Variables, config entries and provider options keep their case."""
    start, dot, name = key.partition(".")
    return start.lower() + dot + name if start.lower() in (*KEYS, *PREFIXES) else key


def _refuse_unknown_key(side: Side, key: str) -> None:
    of_any_engine = ["python", "env.NAME", "build_only", "threads", *["cores"] * side.engine.sets_cores]
    known = [*KEYS, "env.NAME", "config.KEY"] if side.engine.optimizes else of_any_engine
    part, _ = split_key(key)
    if side.provider == providers.WEB and key not in WEB_KEYS and part not in PREFIXES:
        raise UsageError(f"'web' has no option '{key}'; {suggest(key, WEB_KEYS)}")
    if key.startswith(BEHIND) and not side.facts.behind:
        raise UsageError(
            f"{BEHIND}KEY is for the CUDA provider behind TensorRT; write {key.removeprefix(BEHIND)} alone"
        )
    if part == "options" and side.facts.takes_options:
        return
    if key not in known and part not in (name.partition(".")[0] for name in known):
        raise UsageError(f"'{side.provider}' has no option '{key}'; {suggest(key, known)}")


def _checked_choice(side: Side, key: str, value: str) -> str:
    choices = WEB_CHOICES.get(key) if side.provider == providers.WEB else None
    spellings = {choice.lower(): choice for choice in choices or ()}
    if choices and value.lower() not in spellings:
        raise UsageError(f"{key}= cannot be '{value}'; {suggest(value.lower(), choices)}")
    return spellings.get(value.lower(), value)


def _checked_value(key: str, value: str) -> str:
    """Return a setting's value in its standard spelling. Raise UsageError if the key does not take it."""
    if key == "opt":
        if value.lower() not in LEVELS:
            raise UsageError(f"there is no optimization level '{value}'; {suggest(value.lower(), LEVELS)}")
        return value.lower()
    if key == "ort" and not re.fullmatch(r"[0-9]{1,4}(\.[0-9]{1,4}){1,2}", value):
        raise UsageError(f"'{value}' is not a release; write it as ort=1.20.1")
    if key in FEEDING_KEYS:
        return _checked_feeding(key, value.lower())
    if key in KEYS and not value:
        raise UsageError(f"{key}= needs a value")
    if TENSORRT_SWITCH.fullmatch(key) or (key.startswith("trt_") and value.lower() in ("true", "false")):
        return {"1": "True", "0": "False"}.get(value, value.capitalize())  # the provider takes no other spelling
    return os.path.expanduser(value) if key in ("python", "ops", "browser") else value


def _checked_feeding(key: str, value: str) -> str:
    if key in ("threads", "cores"):
        if not re.fullmatch(r"[0-9]{1,3}", value) or not 1 <= int(value) <= MOST_THREADS:
            raise UsageError(f"{key}= takes a number from 1 to {MOST_THREADS}")
        return str(int(value))
    spellings = {"binding": "binding", "run": "run"} if key == "io" else {"1": "1", "0": "0", "true": "1", "false": "0"}
    if value not in spellings:
        raise UsageError(f"{key}= cannot be '{value}'; {suggest(value, spellings)}")
    return spellings[value]
