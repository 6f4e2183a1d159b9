"""Describe this machine's system, GPU and libraries for an issue form."""

import contextlib
import platform
import subprocess
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from .providers import Provider


class Machine(NamedTuple):
    """A Machine holds the facts that an issue form asks for. Nothing here names the machine or its user."""

    system: str
    os: str
    cpu: str
    libraries: dict[str, str]  # the version of each library, and also the entries "driver" and "GPU"


class Gpu(NamedTuple):
    name: str
    driver: str


def describe(provider: Provider, about: Mapping[str, Any], loaded: Mapping[str, str]) -> Machine:
    """Return the facts about this machine that matter for a provider.

    `about` is what the engine says of itself, and `loaded` has the versions of the libraries that it has loaded.
    """
    os = f"{platform.system()} {platform.release()}"
    with contextlib.suppress(OSError):  # a kernel's release may carry its builder's name
        os = platform.freedesktop_os_release()["PRETTY_NAME"]
    libraries = {"CUDA": about.get("cuda", "") if provider.on_nvidia else "", **loaded}
    libraries |= {label: _installed_version(packages) for label, packages in provider.libraries.items()}
    if provider.on_nvidia and (gpu := nvidia_gpu()):
        libraries |= {"driver": gpu.driver, "GPU": gpu.name}
    known = {label: version for label, version in libraries.items() if version}
    return Machine(platform.system(), os, platform.machine(), known)


def _installed_version(packages: tuple[str, ...]) -> str:
    """Return the version of the first of these packages that is installed, or "" if none is."""
    from importlib import metadata  # slow to import, and this module is on the way to starting the workers

    for package in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(package)
    return ""


@cache
def nvidia_gpu() -> Gpu | None:
    """Return the first NVIDIA GPU that nvidia-smi lists, or None."""
    name, _, driver = _ask_nvidia_smi("name,driver_version").partition("\n")[0].rpartition(", ")
    return Gpu(name, driver) if name else None


@cache
def free_on_nvidia_gpu() -> int:
    """Return the bytes that were free on the fullest NVIDIA GPU when this was first asked, or 0 if that is unknown."""
    return min((int(word) << 20 for word in _ask_nvidia_smi("memory.free").split() if word.isdigit()), default=0)


def _ask_nvidia_smi(fields: str) -> str:
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
