"""Run a model with TensorRT or TensorRT-RTX, not through ONNX Runtime but Polygraphy, which knows their versions."""

from __future__ import annotations

import contextlib
import functools
import glob
import importlib
import importlib.util
import os
import re
from typing import Any, Container, Iterator

import numpy as np

from .ort_tensorrt import logged_cause
from .session import BuildError, Caller, CannotStart, CannotTell, Feed, Session

PROFILE_KEYS = ("min_shapes", "opt_shapes", "max_shapes")
OUR_KEYS = (*PROFILE_KEYS, "strongly_typed", "plugins", "timing_cache")
TYPES_NUMPY_LACKS = ("BF16", "FP8", "INT4", "FP4")
RTX_VARIABLE = "POLYGRAPHY_USE_TENSORRT_RTX"
PRECISION_FLAGS = ("fp16", "bf16", "int8", "fp8")
# How Polygraphy says that a call of TensorRT has failed.
NO_RESULT = re.compile(r"Could not (parse|deserialize)|Invalid Engine|execute_async|execution failed")
LOGGED_ERRORS: list[str] = []


class TensorRt(Session):
    def __init__(self, model: str | bytes, side: dict[str, Any], log_level: int = 3) -> None:
        loaders, options = import_polygraphy(), side["options"]
        refuse_missing_flags(options)
        config = builder_config(loaders, options)
        if "plugins" in options:
            loaders.load_plugins([options["plugins"]])
        typed = "rtx" in import_tensorrt().__name__ or options.get("strongly_typed", "").lower() in ("1", "true")
        parse = loaders.network_from_onnx_path if isinstance(model, str) else loaders.network_from_onnx_bytes
        with telling_cause(BuildError):
            builder, network, parser = parse(model, strongly_typed=typed)
            config.profiles = [profile_for(loaders, network, options, side["fed"])]
            built = loaders.engine_bytes_from_network((builder, network, parser), config, config.timing_cache_path)
        self.outputs = [network.get_output(index).name for index in range(network.num_outputs)]
        if side["feeding"].get("build_only") != "1":
            with telling_cause(RuntimeError):
                self.engine = loaders.engine_from_bytes(built)

    @staticmethod
    def about() -> dict[str, Any]:
        import_polygraphy()
        return {"version": import_tensorrt().__version__}

    @staticmethod
    def libraries(side: dict[str, Any]) -> dict[str, str]:
        module = import_tensorrt()
        return {"TensorRT-RTX" if "rtx" in module.__name__ else "TensorRT": module.__version__}

    def watching(self) -> Any:
        return telling_cause(RuntimeError)

    def caller(self) -> Caller:
        if any(self.engine.get_tensor_dtype(name).name in TYPES_NUMPY_LACKS for name in self.engine):
            raise CannotTell("an input or output has a type that numpy lacks; add build_only=1")
        runner = import_polygraphy().TrtRunner(self.engine.create_execution_context())
        runner.activate()
        types = {name: found.dtype for name, found in runner.get_input_metadata(use_numpy_dtypes=True).items()}

        def run(feed: Feed) -> list[np.ndarray]:
            # TensorRT 8 holds int64 as int32.
            typed = {name: feed[name_in_model(name, feed)].astype(types[name], order="C") for name in types}
            results = runner.infer(typed)
            return [np.array(results[name]) for name in self.outputs]

        return run


@functools.lru_cache(None)
def import_tensorrt() -> Any:
    """TensorRT if it is there, unless Polygraphy's own variable asks for TensorRT-RTX."""
    has_only_rtx = not importlib.util.find_spec("tensorrt") and importlib.util.find_spec("tensorrt_rtx")
    wants_rtx = os.environ.setdefault(RTX_VARIABLE, "1" if has_only_rtx else "0") != "0"
    return importlib.import_module("tensorrt_rtx" if wants_rtx else "tensorrt")


@functools.lru_cache(None)
def import_polygraphy() -> Any:
    import_tensorrt()
    os.environ["POLYGRAPHY_AUTOINSTALL_DEPS"] = "0"
    logger = importlib.import_module("polygraphy.logger").G_LOGGER
    logger.module_severity = logger.CRITICAL
    logger.error = lambda message, **_: LOGGED_ERRORS.append(str(message))
    return importlib.import_module("polygraphy.backend.trt")


@contextlib.contextmanager
def telling_cause(error_type: type[Exception]) -> Iterator[None]:
    LOGGED_ERRORS.clear()
    try:
        yield
    except importlib.import_module("polygraphy.exception").PolygraphyException as error:
        if not LOGGED_ERRORS and not NO_RESULT.search(str(error)):
            raise CannotTell(f"Polygraphy, and not TensorRT, says: {error}") from None
        raise error_type(logged_cause(LOGGED_ERRORS) or str(error)) from None


def config_arguments(options: dict[str, str]) -> dict[str, Any]:
    """Any key but ours is an argument of Polygraphy's CreateConfig. TF32 is on, as it is in TensorRT itself."""
    arguments: dict[str, Any] = {"tf32": True}
    for key in options.keys() - OUR_KEYS:
        arguments[key] = int({"true": "1", "false": "0"}.get(options[key].lower(), options[key]))
    return arguments


def refuse_missing_flags(options: dict[str, str]) -> None:
    trt = import_tensorrt()
    for flag in (flag for flag in PRECISION_FLAGS if options.get(flag, "").lower() in ("1", "true")):
        if "rtx" in trt.__name__ or not hasattr(trt.BuilderFlag, flag.upper()):
            raise CannotStart(
                f"{trt.__name__} {trt.__version__} has no flag for {flag}, and takes its types from the model",
                f"convert the model itself to that type, and leave out {flag}=1",
            )


def builder_config(loaders: Any, options: dict[str, str]) -> Any:
    try:
        arguments = config_arguments(options)
        if "timing_cache" in options and "rtx" not in import_tensorrt().__name__:
            arguments["load_timing_cache"] = os.path.join(options["timing_cache"], "timings")
        return loaders.CreateConfig(**arguments)
    except Exception as error:
        advice = "its options are the numbers and switches of Polygraphy's CreateConfig, such as max_aux_streams=0"
        raise CannotStart(str(error), advice) from None


def profile_for(loaders: Any, network: Any, options: dict[str, str], fed: list[dict[str, Any]]) -> Any:
    """The side's ranges, and for any other input just what it is fed."""
    least, usual, most = (named_shapes(options.get(key, "")) for key in PROFILE_KEYS)
    profile = loaders.Profile()
    for given in map(network.get_input, range(network.num_inputs)):
        name, pattern = name_in_model(given.name, fed[0]), glob.escape(given.name)  # Polygraphy takes wildcards
        if name in least:
            profile.add(pattern, least[name], usual[name], most[name])
        elif seen := [feed[name]["values" if given.is_shape_tensor else "shape"] for feed in fed if name in feed]:
            profile.add(pattern, tuple(map(min, zip(*seen))), tuple(seen[0]), tuple(map(max, zip(*seen))))
        elif given.is_shape_tensor or -1 in tuple(given.shape):
            raise CannotTell(f"TensorRT has an input '{name}' whose sizes are not known")
    return profile


def name_in_model(name: str, fed: Container[str]) -> str:
    """The parser renames an input that is also an output."""
    return name[2:] if name.startswith("__") and name not in fed else name


def named_shapes(text: str) -> dict[str, tuple[int, ...]]:
    entries = [entry.rpartition(":") for entry in text.split(",") if entry.strip()]
    return {name.strip(" '"): tuple(map(int, shape.lower().split("x"))) for name, _, shape in entries}
