"""Find ONNX Runtime's plugin providers without importing it."""

from __future__ import annotations

import functools
import pkgutil

PLUGIN_PREFIX = "onnxruntime_ep_"


def short_name(provider: str) -> str:
    return provider.lower().replace("executionprovider", "")


@functools.lru_cache(None)
def installed_plugins() -> list[str]:
    packages = [module.name for module in pkgutil.iter_modules()]
    return [package[len(PLUGIN_PREFIX) :] for package in packages if package.startswith(PLUGIN_PREFIX)]
