"""Install releases of ONNX Runtime, each into a folder of its own.

Only this module uses the network, through uv and npm.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import SideCannotStart
from . import providers
from .sides import Side

FIRST_WITH_NUMPY_2 = FIRST_FOR_CUDA_12 = (1, 19)
FIRST_WITH_LIBRARIES = (1, 21)
WEB_PACKAGE = providers.PROVIDERS[providers.WEB].distribution
FOR_A_PAGE = re.compile(r"package/(package\.json|dist/[\w-][\w.-]*\.(?:min\.js|mjs|wasm))")


def version_key(version: str) -> tuple[int, ...]:
    """Return the first three numbers of a version, for sorting and comparing."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def cache_folder() -> Path:
    base = os.environ.get("LOCALAPPDATA") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("ORTREDUCE_CACHE") or Path(base, "ortreduce"))


def interpreter(side: Side) -> str:
    """Return the Python that runs a side, or "" for our own. A release is installed on first use."""
    if not side.release or side.provider == providers.WEB:
        return side.python
    package = side.facts.distribution
    plugins = [side.facts.plugin] if side.facts.plugin else []
    folder = cache_folder() / "-".join([package, side.release, *plugins, sys.implementation.cache_tag])
    if not folder.exists():
        numpy = "numpy<2" if version_key(side.release) < FIRST_WITH_NUMPY_2 else "numpy"
        has_extras = package == providers.GPU_PACKAGE and version_key(side.release) >= FIRST_WITH_LIBRARIES
        _install(folder, [f"{package}{'[cuda,cudnn]' if has_extras else ''}=={side.release}", numpy, *plugins])
    return str(_python_in(folder))


def available(distribution: str) -> list[str]:
    """Return the releases that have a wheel for this Python, the oldest first.

    uv names one version at a time, so it is asked once for each.
    """
    if distribution == WEB_PACKAGE:
        listed = json.loads(_npm(["view", WEB_PACKAGE, "versions", "--json"], f"list the releases of {WEB_PACKAGE}"))
        return sorted((version for version in listed if re.fullmatch(r"[\d.]+", version)), key=version_key)
    found: list[str] = []
    command = ["pip", "compile", "-", "--python", sys.executable, "--no-deps", "--no-header", "--only-binary", ":all:"]
    while True:
        done = _uv(command, distribution + (f"<{found[0]}" if found else ""))
        version = re.search(r"==([\d.]+)", done.stdout)
        if not version and not found:
            raise SideCannotStart(f"cannot list ONNX Runtime's releases ({_complaint(done)}); check the network")
        if not version:
            return found
        found.insert(0, version[1])


def web_package(side: Side) -> Path:
    """Return the folder of the side's release of onnxruntime-web.

    Without ort=, it is the one in the user's own project.
    """
    if side.release:
        folder = cache_folder() / f"{WEB_PACKAGE}-{side.release}"
        if not folder.exists():
            _unpack(folder, f"{WEB_PACKAGE}@{side.release}")
        return folder
    homes = (home / "node_modules" / WEB_PACKAGE for home in (Path.cwd(), *Path.cwd().parents))
    found = next((folder for folder in homes if (folder / "package.json").is_file()), None)
    if found is None:
        raise SideCannotStart(
            f"no {WEB_PACKAGE} was found; run npm install {WEB_PACKAGE}, or add ort=VERSION to the side"
        )
    return found


def web_version(side: Side) -> str:
    return json.loads((web_package(side) / "package.json").read_bytes())["version"]


def _unpack(folder: Path, requirement: str) -> None:
    """Fetch an npm package, and unpack only the files that a page loads. No script of the package is run."""
    with _drafting(folder) as draft:
        command = ["pack", "--silent", "--ignore-scripts", "--pack-destination", str(draft), requirement]
        packed = draft / _npm(command, f"fetch {requirement}").split()[-1]
        (draft / "dist").mkdir()
        with tarfile.open(packed) as archive:
            for member in archive:
                if (wanted := FOR_A_PAGE.fullmatch(member.name)) and (content := archive.extractfile(member)):
                    (draft / wanted[1]).write_bytes(content.read())
        packed.unlink()


def _npm(arguments: list[str], purpose: str) -> str:
    npm = shutil.which("npm")
    if npm is None:
        raise SideCannotStart(f"it takes npm to {purpose}; install Node.js")
    done = subprocess.run([npm, *arguments], capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise SideCannotStart(f"cannot {purpose} ({_complaint(done) or 'npm has no such release'}); try another")
    return done.stdout


def _install(folder: Path, requirements: list[str]) -> None:
    with _drafting(folder) as draft:
        install = ["pip", "install", "--python", str(_python_in(draft)), "--only-binary", ":all:"]
        for command in (["venv", "--python", sys.executable, str(draft)], [*install, *requirements]):
            if (done := _uv(command)).returncode:
                raise SideCannotStart(f"cannot install {requirements[0]} ({_complaint(done)}); try another, or python=")


@contextlib.contextmanager
def _drafting(folder: Path) -> Iterator[Path]:
    """Yield a folder beside the final one, and rename it afterwards, so that a half-made release is never used."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent, prefix="draft-"))
    try:
        yield draft
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # else another run of ours got there first
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _python_in(folder: Path) -> Path:
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def _uv(arguments: list[str], given: str = "") -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "uv", "--quiet", *arguments]
    return subprocess.run(command, input=given, capture_output=True, encoding="utf-8", errors="replace")


def _complaint(done: subprocess.CompletedProcess[str]) -> str:
    return " ".join(done.stderr.split())[:240]


def libraries_lacking(side: Side) -> str:
    """Return what the user has to do if the release's package does not bring NVIDIA's libraries, or else ""."""
    if side.facts.distribution != providers.GPU_PACKAGE or version_key(side.release) >= FIRST_WITH_LIBRARIES:
        return ""
    needed = "CUDA 12 and cuDNN 9" if version_key(side.release) >= FIRST_FOR_CUDA_12 else "CUDA 11.8 and cuDNN 8"
    return f"this release brings no libraries, so put {needed} on the library path, or try one from 1.21 on"
