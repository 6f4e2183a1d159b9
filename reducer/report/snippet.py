"""Write the short script in repro.md.

The script builds the repro, runs it and ends in a failed assertion. It needs no attachment.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import numpy_helper

from ..explain.findings import PublicSetup, Repro
from ..model import tensors
from ..model.case import Feed
from ..runtime import api_lines
from ..runtime.api_lines import Opening
from ..runtime.sides import Side
from ..standalone.settings import installed_plugins
from ..standalone.worker import ROUNDS
from . import issue

MOST_LINES = 30
MOST_VALUES = 1024
MOST_FEED_LINES = 3


def snippets(repro: Repro) -> list[str]:
    """Return the scripts that are short enough, the most convincing first.

    Only running a script can show that it has the failure.
    """
    wrong, text = repro.wrong_side, issue.without_weights(repro.case.model)
    if wrong is None or wrong.needs or text is None:
        return []
    side = _without_needless_feeding(wrong.side, repro)
    opening = api_lines.opening(side, wrong.release, repro.case, repro.machine)
    needs_a_run = repro.failure.is_mismatch or repro.failure.stage == "run"
    if opening is None or (needs_a_run and not opening.call):
        return []
    scripts = (_script(repro, text, side, opening, expected) for expected in _ways_to_expect(repro))
    return [script for script in scripts if script]


def _without_needless_feeding(side: Side, repro: Repro) -> Side:
    needless = [setting.partition("=")[0] for setting, is_needed in repro.explanation.needs.items() if not is_needed]
    if "io" in needless:
        needless.append(side.facts.graph_switch)
    return side.without(needless)


def _script(repro: Repro, model: str, side: Side, opening: Opening, expected: list[str]) -> str:
    """Return one script, or "" if it has too many lines or values. `expected` has the lines of the right side."""
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in repro.case.model.graph.initializer}
    feeds = repro.case.feeds if expected or opening.call else ()
    if not _can_be_written([*weights.values(), *(array for feed in feeds for array in feed.values())]):
        return ""
    building = [
        *f'model = onnx.parser.parse_model("""{model}""")'.splitlines(),
        *(
            f'model.graph.initializer.append(onnx.numpy_helper.from_array({_literal(array)}, "{name}"))'
            for name, array in weights.items()
        ),
        *_feeds(feeds),
    ]
    parts = (_imports(repro, side, opening), building, expected, _failing(repro, opening, side.threads))
    paragraphs = ["\n".join(lines) for lines in parts if lines]
    layouts = ("\n\n".join(paragraphs), "\n".join(paragraphs))
    return next((layout for layout in layouts if len(layout.splitlines()) <= MOST_LINES), "")


def _can_be_written(arrays: list[np.ndarray]) -> bool:
    """Return whether the arrays are small enough, and of types that numpy has, to be written as literals."""
    are_numpys_own = all(array.dtype.isbuiltin == 1 or array.dtype.kind == "U" for array in arrays)
    return are_numpys_own and sum(array.size for array in arrays) <= MOST_VALUES


def _imports(repro: Repro, side: Side, opening: Opening) -> list[str]:
    lines = []
    if variables := {name: value for name, value in {**side.env, **opening.variables}.items() if value}:
        lines += ["import os", f"os.environ.update({variables!r})"]
    if repro.failure.kind == "hang":
        lines.append("import faulthandler")
    if side.threads > 1 and opening.call:
        lines.append("from concurrent.futures import ThreadPoolExecutor")
    return [*lines, "import numpy as np", "import onnx", *opening.imports]


def _feeds(feeds: Sequence[Feed]) -> list[str]:
    def entries(feed: Feed) -> str:
        return "{" + ", ".join(f'"{name}": {_literal(array)}' for name, array in feed.items()) + "}"

    if len(feeds) > MOST_FEED_LINES:
        return [f"feeds = [{', '.join(map(entries, feeds))}]"]
    if len(feeds) > 1:
        return ["feeds = [", *(f"    {entries(feed)}," for feed in feeds), "]"]
    return [f"feed = {entries(feed)}" for feed in feeds]


def _ways_to_expect(repro: Repro) -> Iterator[list[str]]:
    """Yield the alternative lines that give the expected result.

    The best way is to run the right side in the same process. Where it cannot run there, or fails there too, the script
    gives its numbers.
    """
    wrong, right = repro.wrong_side, repro.right_side
    may_run_first = repro.failure.kind != "hang"  # nothing would end the script if the right side hung too
    if wrong and right and may_run_first and _can_share_process(right, wrong):
        opening = api_lines.opening(right.side, right.release, repro.case, repro.machine)
        if opening and opening.call:
            yield [*opening.lines, *_running(repro, opening.call, "expected")]
    if not repro.failure.is_mismatch:
        yield []
    elif right and repro.right_result is not None and _can_be_written([repro.right_result]):
        yield [f"expected = {_literal(repro.right_result)}  # from {right.side.engine.label} {right.release}"]


def _can_share_process(right: PublicSetup, wrong: PublicSetup) -> bool:
    """Return whether the right side can run in a process with the wrong side's engine, release and environment."""
    if right.side.engine is not wrong.side.engine or right.release != wrong.release:
        return False
    if right.needs or right.side.feeding or right.side.provider in installed_plugins():
        return False
    if right.side.provider == wrong.side.provider:
        return right.side.env == wrong.side.env
    return right.side.env.items() <= wrong.side.env.items()


def _failing(repro: Repro, opening: Opening, threads: int) -> list[str]:
    """Return the lines that run the wrong side, and that make the script end badly when it fails."""
    lines = [*opening.lines, *_checked_runs(repro, opening.call, threads)] if opening.call else opening.lines
    if repro.failure.kind == "hang":
        lines = [f"faulthandler.dump_traceback_later({repro.timeout:g}, exit=True)  # it would never end", *lines]
    if repro.sessions > 1:
        lines = [f"for _ in range({repro.sessions}):  # it does not fail in every session", *_indented(lines)]
    if repro.failure.kind == "error":
        failed = ["except Exception as error:", '    raise AssertionError("the model does not run") from error']
        return ["try:", *_indented(lines), *failed]
    if repro.failure.kind == "crash":
        return [*lines, "# The process has crashed before it gets here."]
    return lines


def _checked_runs(repro: Repro, call: str, threads: int) -> list[str]:
    """Return the lines that run the wrong side's feeds and, for a mismatch, check the result."""
    assertion = [_assertion(repro)] if repro.failure.is_mismatch else []
    if threads == 1:
        return [*_running(repro, call, "actual"), *assertion]
    count = len(repro.case.feeds)
    many_feeds = f"{'feeds' if count > 1 else '[feed]'} * {ROUNDS * threads}"
    lines = [
        f"with ThreadPoolExecutor({threads}) as threads:",
        f"    results = list(threads.map(lambda feed: {call.format('feed')}, {many_feeds}))",
    ]
    if assertion:
        of_failing_feed = f"results[{repro.failure.run}::{count}]" if count > 1 else "results"
        lines += [f"for outputs in {of_failing_feed}:", *_indented([f"actual = outputs{_output(repro)}", *assertion])]
    return lines


def _running(repro: Repro, call: str, result: str) -> list[str]:
    """Return the lines that feed the samples in order, and keep the failing output in the variable `result`."""
    case, run = repro.case, repro.failure.run
    if len(case.feeds) == 1:
        return [f"{result} = {call.format('feed')}{_output(repro)}"]
    if not case.state:
        return [f"{result} = [{call.format('feed')} for feed in feeds][{run}]{_output(repro)}"]
    carried = "".join(f', "{name}": outputs[{position}]' for name, position in case.state_positions.items())
    return [
        f"outputs = {call.format('feeds[0]')}",
        f"for feed in feeds[1:{run + 1}]:",
        f"    outputs = {call.format('{**feed' + carried + '}')}",
        f"{result} = outputs{_output(repro)}",
    ]


def _output(repro: Repro) -> str:
    """Return the subscript that picks the wrong output, or "" if the failure is no mismatch."""
    return f"[{repro.case.outputs.index(repro.failure.output)}]" if repro.failure.is_mismatch else ""


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _assertion(repro: Repro) -> str:
    failure, tolerance = repro.failure, repro.tolerance
    if failure.kind == "shape":
        return "assert actual.shape == expected.shape, (actual.shape, expected.shape)"
    output = repro.case.model.graph.output[repro.case.outputs.index(failure.output)]
    if not tolerance.share:
        tolerances = f"rtol={tolerance.rtol:g}, atol={tolerance.atol:g}"
    elif not tensors.is_float(output.type.tensor_type.elem_type):
        return "np.testing.assert_array_equal(actual, expected)"
    elif failure.finite_reference:
        tolerances = f"atol={tolerance.share:g} * np.abs(expected).max()"
    else:
        tolerances = f"rtol={tolerance.share:g}, atol={tolerance.share:g}"
    return f"np.testing.assert_allclose(actual, expected, {tolerances})"


def _literal(array: np.ndarray) -> str:
    """Return an expression for the array, with as many digits as give the same bits again."""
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
