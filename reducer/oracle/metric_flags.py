"""Make a metric of --metric, --outputs and --mask, or say in one line what is wrong with them."""

import contextlib
import math
import os
import runpy
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UsageError
from ..model.case import Feed
from ..model.io.inputs import Ports, find_port
from ..options import FUNCTION_IN_A_FILE, Options
from ..runtime.sides import suggest
from .metric import AT_LEAST, AT_MOST, Function, Limit, Metric

KINDS = [*AT_MOST, *AT_LEAST]


def parse(options: Options, outputs: Ports, fed: Ports) -> Metric:
    judged = [find_port(name, outputs).name for name in options.outputs] or list(outputs)
    limits, functions = [], []
    for spec in options.metric:
        if callable(spec):
            functions.append(_checked(spec, getattr(spec, "__name__", "given")))
        elif in_a_file := FUNCTION_IN_A_FILE.fullmatch(spec.strip()):
            functions.append(_checked(_function_in(Path(os.path.expanduser(in_a_file[1])), in_a_file[2]), in_a_file[2]))
        else:
            limits.append(_limit(spec, outputs))
    masks = dict(_mask(spec, outputs, fed) for spec in options.mask)
    for name in filter(None, (*(limit.output for limit in limits), *masks)):
        if name not in judged:
            raise UsageError(f"'{name}' has a --metric or a --mask, but is not among --outputs; add it there")
    return Metric(limits, functions, frozenset(outputs) - set(judged), masks)


def _limit(spec: str, outputs: Ports) -> Limit:
    output, has_output, rest = spec.rpartition("=")
    kind, _, number = (part.strip().lower() for part in rest.partition(":"))
    if kind not in KINDS:
        raise UsageError(f"'{spec}' is no metric, which is KIND:LIMIT or FILE.py:FUNCTION; {suggest(kind, KINDS)}")
    try:
        value = float(number[:-1]) / 100 if number.endswith("%") else float(number)
    except ValueError:
        value = math.nan
    least, most = (-1 if kind == "cosine" else 0), (1 if kind in AT_LEAST else sys.float_info.max)
    if not least <= value <= most:
        span = f"from {least} to 1, as in {kind}:0.99" if kind in AT_LEAST else f"of zero or more, as in {kind}:0.01"
        raise UsageError(f"--metric {spec} needs a number {span}")
    return Limit(find_port(output, outputs).name if has_output else None, kind, value)


def _mask(spec: str, outputs: Ports, fed: Ports) -> tuple[str, str]:
    """Both names may hold an = of their own."""
    splits = [(spec[:at], spec[at + 1 :]) for at, character in enumerate(spec) if character == "="]
    if not splits:
        raise UsageError(f"'{spec}' is no mask; write it as OUTPUT=INPUT")
    output, given = next((split for split in splits if split[0].strip() in outputs), splits[0])
    return find_port(output, outputs).name, find_port(given, fed).name


def _function_in(path: Path, name: str) -> Any:
    """The file may import its neighbours, as it could if Python ran it."""
    if not path.is_file():
        raise UsageError(f"{path} is not a file; --metric takes FILE.py:FUNCTION")
    sys.path.insert(0, str(path.parent.resolve()))
    try:
        with _users_code(str(path)):
            function = runpy.run_path(str(path)).get(name)
    finally:
        sys.path.remove(str(path.parent.resolve()))
    if not callable(function):
        raise UsageError(f"{path} has no function '{name}'; check its name")
    return function


def _checked(function: Callable[..., Any], name: str) -> Function:
    def judge(*given: Feed) -> bool:
        with _users_code(f"your metric '{name}'"):
            answer = function(*({key: array.copy() for key, array in arrays.items()} for arrays in given))
        if not isinstance(answer, bool | np.bool_):
            raise UsageError(f"your metric '{name}' has returned {type(answer).__name__}; it must return True or False")
        return bool(answer)

    return judge


@contextlib.contextmanager
def _users_code(what: str) -> Iterator[None]:
    """What it prints must not get into the JSON."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        raise UsageError(f"{what} has raised {type(error).__name__}: {error}") from None
