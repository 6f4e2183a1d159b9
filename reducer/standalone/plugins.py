"""Find ONNX Runtime's plugin providers without importing it."""

from __future__ import annotations

import functools
import pkgutil
import re

PLUGIN_PACKAGE = re.compile(r"onnxruntime_(?:ep_(\w+)|(qnn))")


def short_name(provider: str) -> str:
    return provider.lower().replace("executionprovider", "")


@functools.lru_cache(None)
def installed_plugins() -> dict[str, str]:
    """Each one's package, by the name that a side calls it."""
    matches = [PLUGIN_PACKAGE.fullmatch(module.name) for module in pkgutil.iter_modules()]
    return {match[1] or match[2]: match[0] for match in matches if match}


def plugin_versions(provider: str) -> dict[str, str]:
    """By the name that pip installs it under, which may end in a CUDA version."""
    if provider not in installed_plugins():
        return {}
    from importlib import metadata  # slow to import

    prefix = installed_plugins()[provider].replace("_", "-")
    found = {one.metadata["Name"].lower().replace("_", "-"): one.version for one in metadata.distributions()}
    return {name: version for name, version in found.items() if name.startswith(prefix)}
