"""Facts about this machine."""

import contextlib
import platform
import subprocess
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from .providers import Provider


class Machine(NamedTuple):
    """What an issue form asks for. Nothing here names the machine or its user."""

    system: str
    os: str
    cpu: str
    libraries: list[str]


class Gpu(NamedTuple):
    name: str
    driver: str


def describe(provider: Provider, about: Mapping[str, Any]) -> Machine:
    """`about` is what the engine says of itself."""
    os = f"{platform.system()} {platform.release()}"
    with contextlib.suppress(OSError):  # a kernel's release may carry its builder's name
        os = platform.freedesktop_os_release()["PRETTY_NAME"]
    libraries = []
    if provider.on_nvidia and about.get("cuda"):
        libraries.append(f"CUDA {about['cuda']}")
    for label, packages in provider.libraries.items():
        libraries += _installed(label, packages)
    if provider.plugin:
        libraries += _installed("plugin", (provider.plugin,))
    if provider.on_nvidia and (gpu := nvidia_gpu()):
        libraries += [f"driver {gpu.driver}", f"on {gpu.name}"]
    return Machine(platform.system(), os, platform.machine(), libraries)


def _installed(label: str, packages: tuple[str, ...]) -> list[str]:
    """The label with the version of the first of these that is installed."""
    from importlib import metadata  # slow to import, and this module is on the way to starting the workers

    for package in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return [f"{label} {metadata.version(package)}"]
    return []


@cache
def nvidia_gpu() -> Gpu | None:
    """The first one."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    name, _, driver = listed.partition("\n")[0].rpartition(", ")
    return Gpu(name, driver) if name else None
