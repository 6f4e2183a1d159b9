"""Facts about this machine."""

import contextlib
import platform
import subprocess
from functools import cache


def describe(provider: str) -> dict[str, str]:
    """What an issue form asks for. Nothing here names the machine or its user."""
    facts = {"system": platform.system(), "os": f"{platform.system()} {platform.release()}", "cpu": platform.machine()}
    with contextlib.suppress(OSError):  # a kernel's release may carry its builder's name
        facts["os"] = platform.freedesktop_os_release()["PRETTY_NAME"]
    if provider in ("cuda", "tensorrt") and (gpu := nvidia_gpu()):
        facts |= {"gpu": gpu[0], "driver": gpu[1]}
        facts |= _installed("cuDNN", "nvidia-cudnn-cu13", "nvidia-cudnn-cu12")
        facts |= _installed("TensorRT", "tensorrt") if provider == "tensorrt" else {}
    return facts | _installed("plugin", f"onnxruntime-ep-{provider}")


def _installed(label: str, *distributions: str) -> dict[str, str]:
    from importlib import metadata  # slow to import, and this module is on the way to starting the workers

    for distribution in distributions:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return {label: metadata.version(distribution)}
    return {}


@cache
def nvidia_gpu() -> tuple[str, str] | None:
    """The first GPU's name and its driver's version."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    name, _, driver = lines[0].rpartition(", ") if lines else ("", "", "")
    return (name, driver) if name else None
