"""A side is one way to run a model: PROVIDER[,KEY=VALUE...]."""

import difflib
import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import UsageError

LEVELS = ("none", "basic", "extended", "all")
KEYS = ("opt", "python", "ort", "disable", "ops")
ALIASES = {"trt": "tensorrt"}
COMMON_PROVIDERS = ("cpu", "cuda", "tensorrt", "webgpu", "openvino")
# Variables that change what ONNX Runtime computes, and that people forget they have set.
RUNTIME_VARIABLES = re.compile(r"ORT_(?!DISABLE_TELEMETRY$)\w+|NVIDIA_TF32_OVERRIDE")
TRUE = ("1", "true")


@dataclass(frozen=True)
class Side:
    provider: str  # in lower case, without "ExecutionProvider"
    opt: str = "all"
    python: str = ""
    release: str = ""
    env: Mapping[str, str] = field(default_factory=dict)  # an empty value unsets the variable
    config: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, str] = field(default_factory=dict)
    disable: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()

    def settings(self) -> list[tuple[str, str]]:
        """All that differs from the provider's defaults, as the grammar has it."""
        single = [("opt", self.opt if self.opt != "all" else ""), ("python", self.python), ("ort", self.release)]
        return [
            *((key, value) for key, value in single if value),
            *((f"env.{name}", value) for name, value in self.env.items()),
            *((f"config.{key}", value) for key, value in self.config.items()),
            *self.options.items(),
            *(("disable", name) for name in self.disable),
            *(("ops", library) for library in self.ops),
        ]

    def __str__(self) -> str:
        level = ["opt=all"] if (self.provider, self.opt) == ("cpu", "all") else []
        return ",".join([self.provider, *level, *(f"{key}={value}" for key, value in self.settings())])

    def with_settings(self, settings: Iterable[tuple[str, str]]) -> "Side":
        side = self
        for key, value in settings:
            group, _, name = key.partition(".")
            changes: dict[str, Any] = {"options": {**side.options, key: value}}
            if group in ("env", "config") and name:
                changes = {group: {**getattr(side, group), name: value}}
            elif key in ("disable", "ops"):
                changes = {key: (*getattr(side, key), value)}
            elif key in KEYS:
                changes = {"release" if key == "ort" else key: value}
            side = replace(side, **changes)
        return side

    def without(self, keys: Iterable[str]) -> "Side":
        dropped = set(keys)
        return Side(self.provider).with_settings(pair for pair in self.settings() if pair[0] not in dropped)

    def inheriting(self) -> "Side":
        """The same side, with the variables that it would inherit spelled out."""
        return replace(self, env={**runtime_variables(), **self.env})

    def own_settings(self) -> "Side":
        """The side as the user would type it: without the variables that it merely inherits."""
        return self.without(f"env.{name}" for name, value in runtime_variables().items() if self.env.get(name) == value)

    def for_session(self) -> dict[str, Any]:
        """The side as `standalone.session` takes it."""
        mappings = {name: dict(getattr(self, name)) for name in ("options", "config", "env")}
        return {
            "provider": self.provider,
            "opt": self.opt,
            "disable": list(self.disable),
            "ops": list(self.ops),
        } | mappings

    @property
    def rounds_to_half(self) -> bool:
        """Whether the side was told to compute a float32 model in 16 bits."""
        return bool(self.half_precision_keys())

    def half_precision_keys(self) -> list[str]:
        switches = re.compile(r"(fp16|bf16)_enable$", re.IGNORECASE)
        return [
            key
            for key, value in self.settings()
            if (switches.search(key) and value.lower() in TRUE) or re.search(r"\b(fp|bf|f)16\b", value, re.IGNORECASE)
            if key not in KEYS
        ]

    def without_tf32(self) -> "Side | None":
        """None where TF32 is not in play."""
        if self.env.get("NVIDIA_TF32_OVERRIDE") == "0" or self.options.get("use_tf32") == "0":
            return None
        switch = {"cuda": ("use_tf32", "0"), "tensorrt": ("env.NVIDIA_TF32_OVERRIDE", "0")}.get(self.provider)
        return self.with_settings([switch]) if switch else None


def runtime_variables() -> dict[str, str]:
    return {name: value for name, value in sorted(os.environ.items()) if RUNTIME_VARIABLES.fullmatch(name) and value}


def command_line(words: Sequence[str]) -> str:
    """A command to paste into this system's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def suggest(word: str, choices: Iterable[str]) -> str:
    choices = list(dict.fromkeys(choices))
    close = difflib.get_close_matches(word, choices, 1)
    return f"did you mean '{close[0]}'?" if close else f"use one of {', '.join(choices)}"


def parse(text: str) -> Side:
    # A comma inside a value, as in TensorRT's shape profiles, is not followed by a key.
    first, *parts = re.split(r",(?=\s*[\w.-]+\s*=)", text.strip().strip(","))
    provider = first.strip().lower().removesuffix("executionprovider")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", provider) or "\0" in text:
        raise UsageError(f"'{text}' is not a side; write PROVIDER[,KEY=VALUE...], such as cuda,use_tf32=0")
    provider = ALIASES.get(provider, provider)
    pairs = [(key.strip(), value.strip()) for key, _, value in (part.partition("=") for part in parts)]
    side = Side(provider).with_settings(_checked(provider, key, value) for key, value in pairs)
    if side.python and side.release:
        raise UsageError(f"'{text}' has both python= and ort=; keep one")
    return side


def _checked(provider: str, key: str, value: str) -> tuple[str, str]:
    group, dot, name = key.partition(".")
    key = group.lower() + dot + name if group.lower() in (*KEYS, "env", "config") else key
    if key == "opt":
        if value.lower() not in LEVELS:
            raise UsageError(f"there is no optimization level '{value}'; {suggest(value.lower(), LEVELS)}")
        return key, value.lower()
    if key == "ort" and not re.fullmatch(r"[0-9]{1,4}(\.[0-9]{1,4}){1,2}", value):
        raise UsageError(f"'{value}' is not a release; write it as ort=1.20.1")
    if key in KEYS and not value:
        raise UsageError(f"{key}= needs a value")
    if provider == "cpu" and key not in KEYS and not re.fullmatch(r"(env|config)\..+", key):
        raise UsageError(f"the CPU has no option '{key}'; {suggest(key, [*KEYS, 'env.NAME', 'config.KEY'])}")
    if key.startswith("trt_") and (key.endswith("_enable") or value.lower() in ("true", "false")):
        return key, {"1": "True", "0": "False"}.get(value, value.capitalize())  # it takes no other spelling
    return key, os.path.expanduser(value) if key in ("python", "ops") else value
