"""repro.md: a title, then the fields of the engine's issue form."""

import math
import re

import onnx
from onnx import helper

from ..explain.findings import PublicSetup, Repro
from ..model import graph
from ..model.case import Case
from ..model.io.save import MARKER
from ..runtime import trackers
from ..runtime.native_tool import native_command
from ..standalone.compare import show
from ..version import __version__
from . import wording

PRINTED_VALUES = 64
PRINTED_INPUTS = 8
PRINTED_CHARACTERS = 16_000  # an issue holds 65,536


def issue(repro: Repro) -> str:
    wrong = repro.wrong_side
    side, release = (wrong.side, wrong.release) if wrong else (None, "")
    fields = trackers.fields(trackers.Answers(_description(repro), _steps(repro), side, release, repro.machine))
    warnings = [f"> **{line}**" for line in wording.warnings(repro.disclosure)]
    blocks = [
        f"<!-- {MARKER} -->",
        *warnings,
        f"# {title(repro)}",
        *(f"### {name}\n\n{text}" for name, text in fields.items()),
    ]
    return "\n\n".join(blocks) + "\n"


def title(repro: Repro) -> str:
    operators = wording.some([name.partition(" ")[0] for name in repro.disclosure.operators], 6)
    what = wording.failure(repro.failure, with_size=False)
    if repro.wrong_side is None:
        return f"{operators}: a program {what}"
    return f"[{repro.wrong_side.side.facts.label}] {operators}: {what}"


def model_text(case: Case) -> str:
    """The model in ONNX's text syntax. Large weights are listed among the inputs, without their values."""
    model = graph.copy_of(case.model)
    model.ClearField("producer_name")
    large = [tensor for tensor in model.graph.initializer if math.prod(tensor.dims) > PRINTED_VALUES]
    model.graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in large)
    graph.retain(model.graph.initializer, [math.prod(t.dims) <= PRINTED_VALUES for t in model.graph.initializer])
    text = onnx.printer.to_text(model)
    return text if len(text) <= PRINTED_CHARACTERS else text[:PRINTED_CHARACTERS] + "\n..."


def results(repro: Repro) -> tuple[str, str]:
    """What the reference and the target give, where they differ."""
    name = repro.failure.output or repro.case.outputs[0]
    expected = "none: no reference ran this model" if repro.expected is None else f"{name}: {show(repro.expected)}"
    return expected, repro.failure.text if repro.actual is None else f"{name}: {show(repro.actual)}"


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _side(setup: PublicSetup) -> str:
    about = f"{setup.side.engine.label} {setup.release}"
    if setup.needs:
        about += f", and {wording.count(len(setup.needs), 'private setting')} that it needs"
    return f"`{setup.side}` ({about})"


def _description(repro: Repro) -> str:
    subject = _side(repro.wrong_side) if repro.wrong_side else "Our own program"
    opening = f"{subject} {wording.failure(repro.failure)} on this model."
    if repro.reference_is_wrong and repro.target:
        opening += f" It is called the reference below. The target, which is right, is {_side(repro.target)}."
    elif repro.reference:
        opening += f" The reference is {_side(repro.reference)}."
    if repro.fixed_in:
        opening = f"**Release {repro.fixed_in} does not have this bug, so it needs no report.** {opening}"
    blocks = [opening, _fenced(model_text(repro.case))]
    if inputs := [f"{name}: {show(array)}" for feed in repro.case.feeds for name, array in feed.items()]:
        blocks += ["Inputs:", _fenced("\n".join(inputs[:PRINTED_INPUTS]))]
    expected, actual = results(repro)
    blocks += ["Reference:", _fenced(expected), "Target:", _fenced(actual[-4000:])]
    if facts := _experiments(repro):
        blocks.append("\n".join(f"- {fact}" for fact in facts))
    return "\n\n".join(blocks)


def _experiments(repro: Repro) -> list[str]:
    found = repro.explanation
    lines = wording.evidence(found)
    if repro.providers:
        lines.append(f"The nodes ran on: {', '.join(repro.providers)}.")
    if change := found.workaround:
        lines.append(f"`{wording.workaround(change)}` {wording.what_it_cures(change, 'the')}.")
    lines += [f"It passes {twin.change}." for twin in found.twins if twin.passes]
    if failing := [twin.change for twin in found.twins if not twin.passes]:
        lines.append(f"It also fails {'; '.join(failing)}.")
    return lines


def _steps(repro: Repro) -> str:
    packages = wording.needs(setup.side.engine for setup in repro.setups.values())
    opening = f"Unpack the attached `repro.zip` and run this; it needs only {packages}."
    if len(repro.case.feeds) > 1:
        opening += f" It feeds one session {len(repro.case.feeds)} times."
    for name, output in repro.case.state.items():
        opening += f" From the second run on, `{name}` is that side's own last `{output}`."
    values = "mostly synthetic values" if repro.disclosure.real_values else "synthetic values"
    blocks = [
        opening,
        _fenced(_command(repro)),
        f"It ends with `REPRODUCED` or `NOT REPRODUCED`. ortreduce {__version__} cut the model from a larger one, "
        f"with neutral names and {values}.",
    ]
    if repro.target and (native := native_command(repro.target.side, repro.case, repro.machine)):
        blocks += [f"With {repro.target.side.facts.label}'s own tool:", _fenced(native)]
    return "\n\n".join(blocks)


def _command(repro: Repro) -> str:
    if repro.target is None:
        return 'python repro.py --check "PROGRAM {model} {inputs}"'
    words, reference = ["python repro.py"], repro.reference
    if reference and reference.side.engine is repro.target.side.engine and reference.release != repro.target.release:
        words += [f"--{role}-python PYTHON_WITH_{setup.release}" for role, setup in repro.setups.items()]
    words += [f"--{role}-set {need}" for role, setup in repro.setups.items() for need in setup.needs]
    return " ".join(words)
