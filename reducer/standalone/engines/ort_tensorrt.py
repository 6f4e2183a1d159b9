"""Support ONNX Runtime's TensorRT provider: load its libraries, and watch standard error for its build errors.

The cause of such an error is picked out of TensorRT's log, since the exceptions only say that there is no engine.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import re
import tempfile
from pathlib import Path
from typing import Any, Iterable, Iterator

from ..compare import gist
from ..processes import printed_text
from .session import BuildError, CannotStart

LINKED_LIBRARY = re.compile(rb"libnvinfer\.so\.(\d+)|nvinfer(?:_(\d+))?\.dll")
LOGGED_ERROR = re.compile(r"\[[\d: -]+ (?:ERROR|BUG)\] ([^\n\x1b]*)")
PARSER_LINE = re.compile(r"Importer|While parsing|In node |--- (Begin|End) node|IPluginRegistry|getPluginCreator")
NO_ENGINE = re.compile(r"failed to create engine|could not build engine", re.IGNORECASE)

# After any error TensorRT also asks the device for its state, which fails where there is no device.
AFTERTHOUGHT = re.compile(r"\s*\[checkMacros\.cpp::catchCudaError::.*driver version is insufficient.*")


@functools.lru_cache(None)
def load_tensorrt(ort: Any) -> str:
    """Load the library that this release links, from pip's package if need be, and give its version."""
    providers = Path(ort.__file__).parent.glob("capi/*onnxruntime_providers_tensorrt.*")
    linked = LINKED_LIBRARY.search(b"".join(path.read_bytes() for path in providers))
    if linked is None:
        return ""
    name, major = linked[0].decode(), int(linked[1] or linked[2] or 8)
    with contextlib.suppress(OSError):
        return version_of(name)
    with contextlib.suppress(ImportError, OSError):
        importlib.import_module("tensorrt_libs")  # which loads the libraries in its folder
        return version_of(name)
    cuda = (getattr(ort, "cuda_version", None) or "12").partition(".")[0]
    raise CannotStart(
        f"ONNX Runtime {ort.__version__} needs TensorRT {major}, and {name} was not found",
        f'pip install "tensorrt-cu{cuda}=={major}.*", or put its folder on the library path',
    )


def version_of(library: str) -> str:
    number = ctypes.CDLL(library, winmode=0).getInferLibVersion()
    # From TensorRT 10 on, the minor version has two digits.
    major, rest = divmod(number, 10_000 if number >= 10_000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def apply_profile_variables(side: dict[str, Any]) -> None:
    """They differ from one model to the next, so the process cannot have been started with them."""
    for name, value in side["env"].items():
        if name.startswith("ORT_TENSORRT_PROFILE_"):
            os.environ[name] = value


def after_partitioning(errors: list[str]) -> list[str]:
    """The parser logs an error for each node that it leaves to CUDA, which harms nothing. The build comes later."""
    of_parser = [position for position, error in enumerate(errors) if PARSER_LINE.search(error)]
    return errors[of_parser[-1] + 1 :] if of_parser else errors


@contextlib.contextmanager
def telling_build_errors() -> Iterator[None]:
    """The provider raises the same words for every failed build, even for want of memory, and prints the cause."""
    with tempfile.TemporaryFile() as log:
        standard_error = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield
        except Exception as error:
            log.seek(0)
            cause = logged_cause(after_partitioning(LOGGED_ERROR.findall(printed_text(log.read()))))
            if NO_ENGINE.search(str(error)):
                raise BuildError(cause or "TensorRT EP failed to create engine from network") from None
            raise
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
            log.seek(0)
            os.write(2, log.read())


def logged_cause(messages: Iterable[str]) -> str:
    """The parser's first complaint, since it lists one for every node. Else each different error."""
    cleaned = [AFTERTHOUGHT.sub("", message).strip() for message in messages]
    for message in cleaned:
        if message.startswith("In node "):
            return message
    by_gist = {gist(message): message for message in cleaned if "Error Code" in message}
    return "\n".join(by_gist.values())
