"""The short script in repro.md. It builds the repro, runs it and ends in a failed assertion, with no attachment."""

from collections.abc import Iterator

import numpy as np
from onnx import numpy_helper

from ..explain.findings import PublicSetup, Repro
from ..model import tensors
from ..runtime import providers
from ..runtime.releases import version_key
from ..runtime.sides import Side
from ..standalone.plugins import installed_plugins
from . import engine_terms, model_text

MOST_LINES = 30
MOST_VALUES = 1024
FIRST_TO_PRELOAD = (1, 21)


def snippets(repro: Repro) -> list[str]:
    """Those that fit, the most convincing first. Only a run can show that one has the failure."""
    scripts = (_script(repro, expected) for expected in _ways_to_expect(repro))
    return [script for script in scripts if script]


def _script(repro: Repro, expected: list[str]) -> str:
    wrong, text = repro.wrong_side, model_text.without_weights(repro.case.model)
    needs_more_than_a_run = repro.case.state or repro.sessions > 1 or repro.failure.kind == "hang"
    if wrong is None or text is None or needs_more_than_a_run or not _is_plain(wrong):
        return ""
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in repro.case.model.graph.initializer}
    if not _can_be_written([*weights.values(), *(array for feed in repro.case.feeds for array in feed.values())]):
        return ""
    building = [
        *f'model = onnx.parser.parse_model("""{text}""")'.splitlines(),
        *(
            f'model.graph.initializer.append(onnx.numpy_helper.from_array({_literal(array)}, "{name}"))'
            for name, array in weights.items()
        ),
        *_feeds(repro),
    ]
    paragraphs = ["\n".join(lines) for lines in (_imports(wrong), building, expected, _actual(repro, wrong)) if lines]
    layouts = ("\n\n".join(paragraphs), "\n".join(paragraphs))
    return next((layout for layout in layouts if len(layout.splitlines()) <= MOST_LINES), "")


def _is_plain(setup: PublicSetup) -> bool:
    return bool(setup.side.facts.full_name) and not setup.needs and not setup.side.feeding


def _can_be_written(arrays: list[np.ndarray]) -> bool:
    are_numpys_own = all(array.dtype.isbuiltin == 1 or array.dtype.kind == "U" for array in arrays)
    return are_numpys_own and sum(array.size for array in arrays) <= MOST_VALUES


def _imports(setup: PublicSetup) -> list[str]:
    lines = []
    if variables := {name: value for name, value in setup.side.env.items() if value}:
        lines += ["import os", f"os.environ.update({variables!r})"]
    lines += ["import numpy as np", "import onnx", "import onnxruntime as ort"]
    if setup.side.facts.on_nvidia and version_key(setup.release) >= FIRST_TO_PRELOAD:
        lines.append("ort.preload_dlls()")
    return lines


def _feeds(repro: Repro) -> list[str]:
    def entries(feed: dict[str, np.ndarray]) -> str:
        return "{" + ", ".join(f'"{name}": {_literal(array)}' for name, array in feed.items()) + "}"

    feeds = [entries(dict(feed)) for feed in repro.case.feeds]
    return [f"feed = {feeds[0]}"] if len(feeds) == 1 else ["feeds = [", *(f"    {feed}," for feed in feeds), "]"]


def _ways_to_expect(repro: Repro) -> Iterator[list[str]]:
    """Run the right side in the same process. Where it cannot run there, or fails there too, give its numbers."""
    wrong, right = repro.wrong_side, repro.right_side
    if wrong and right and _can_share_process(right, wrong):
        yield [*_session(right.side), f"expected = {_running(repro)}"]
    if not repro.failure.is_mismatch:
        yield []
    elif right and repro.right_result is not None and _can_be_written([repro.right_result]):
        yield [f"expected = {_literal(repro.right_result)}  # from {right.side.engine.label} {right.release}"]


def _can_share_process(right: PublicSetup, wrong: PublicSetup) -> bool:
    """The process has the wrong side's release and environment."""
    if not _is_plain(right) or right.side.provider in installed_plugins() or right.release != wrong.release:
        return False
    if right.side.provider == wrong.side.provider:
        return right.side.env == wrong.side.env
    return right.side.env.items() <= wrong.side.env.items()


def _actual(repro: Repro, wrong: PublicSetup) -> list[str]:
    lines = [*_session(wrong.side), f"actual = {_running(repro)}"]
    if repro.failure.is_mismatch:
        return [*lines, _assertion(repro)]
    if repro.failure.kind == "error":
        failed = ["except Exception as error:", '    raise AssertionError("the model does not run") from error']
        return ["try:", *(f"    {line}" for line in lines), *failed]
    return [*lines, "# The process has crashed before it gets here."]


def _session(side: Side) -> list[str]:
    lines = [
        "options = ort.SessionOptions()",
        f"options.graph_optimization_level = ort.GraphOptimizationLevel.{engine_terms.level(side)}",
        *(f"options.add_session_config_entry({key!r}, {value!r})" for key, value in side.config.items()),
    ]
    arguments = ["model.SerializeToString()", "options"]
    if package := installed_plugins().get(side.provider):
        lines += [
            f"import {package} as plugin",
            "ort.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())",
            "devices = [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()]",
            f"options.add_provider_for_devices(devices[:1], {dict(side.options)!r})",
        ]
    else:
        first = f'"{side.facts.full_name}"'
        chosen = [f"({first}, {dict(side.options)!r})" if side.options else first]
        if side.facts.behind:
            chosen.append(f'"{providers.provider(side.facts.behind).full_name}"')
        arguments.append(f"[{', '.join(chosen)}]")
    if side.disable:
        arguments.append(f"disabled_optimizers={list(side.disable)!r}")
    if side.provider != providers.CPU:
        arguments.append("enable_fallback=False")
    return [*lines, f"session = ort.InferenceSession({', '.join(arguments)})"]


def _running(repro: Repro) -> str:
    failure = repro.failure
    output = f"[{repro.case.outputs.index(failure.output)}]" if failure.is_mismatch else ""
    if len(repro.case.feeds) == 1:
        return f"session.run(None, feed){output}"
    return f"[session.run(None, feed) for feed in feeds][{failure.run}]{output}"


def _assertion(repro: Repro) -> str:
    failure, tolerance = repro.failure, repro.tolerance
    if failure.kind == "shape":
        return "assert actual.shape == expected.shape, (actual.shape, expected.shape)"
    output = repro.case.model.graph.output[repro.case.outputs.index(failure.output)]
    if not tolerance.share:
        limits = f"rtol={tolerance.rtol:g}, atol={tolerance.atol:g}"
    elif not tensors.is_float(output.type.tensor_type.elem_type):
        return "np.testing.assert_array_equal(actual, expected)"
    elif failure.finite_reference:
        limits = f"atol={tolerance.share:g} * np.abs(expected).max()"
    else:
        limits = f"rtol={tolerance.share:g}, atol={tolerance.share:g}"
    return f"np.testing.assert_allclose(actual, expected, {limits})"


def _literal(array: np.ndarray) -> str:
    """With as many digits as give the same bits again."""
    type_name = "object" if array.dtype.kind in "OU" else array.dtype.name
    if not array.size:
        return f'np.zeros({array.shape}, "{type_name}")'
    return f'np.array({_nested(array)}, "{type_name}")'


def _nested(array: np.ndarray) -> str:
    if array.ndim:
        return f"[{', '.join(_nested(array[index, ...]) for index in range(len(array)))}]"
    if array.dtype.kind == "f":
        return str(array[()]).replace("inf", "np.inf").replace("nan", "np.nan")
    return repr(array.item())
