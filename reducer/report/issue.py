"""Write repro.md, which holds a title and then the fields of the engine's issue form.

The last functions print a model in ONNX's text syntax, for people to read.
"""

import math
import re

import onnx
from onnx import ModelProto, TensorProto, helper, numpy_helper

from ..conversion.tolerance import QUANTIZED
from ..cure.change import Change
from ..explain.findings import PublicSetup, Repro
from ..model import graph
from ..model.case import Case
from ..model.save import MARKER
from ..runtime import providers, trackers
from ..runtime.api_lines import native_command
from ..runtime.sides import Side
from ..standalone.compare import show
from ..version import __version__
from . import costs, wording

OPERATORS_IN_TITLE = 6
PRINTED_INPUTS = 8
PRINTED_ERROR = 4000  # characters
UNFOLDED_LINES = 12
INVALID_MODEL = (
    "**ONNX's checker refuses this model, and the one that it was cut from. So this report is for the authors of the "
    "exporter or converter that wrote it.**"
)

PRINTED_VALUES = 64
PRINTED_CHARACTERS = 16_000  # an issue on GitHub holds 65,536 characters
# ONNX's printer gives values of these types as their bits, so that 3.0 in float16 reads 16896.
AS_BITS = re.compile(r"\b(b?float16|float[48]\w+|u?int4)(?:\[([\d,]*)\])? +(?:\w+ = +)?\{([-\d,]+)\}")


def issue(repro: Repro) -> str:
    """Return the text of repro.md."""
    wrong = repro.wrong_side
    side, release = (wrong.side, wrong.release) if wrong else (None, "")
    is_quantized = any(map(QUANTIZED.search, repro.operators)) if repro.cost else None
    answers = trackers.Answers(_description(repro), _steps(repro), side, release, repro.machine, is_quantized)
    fields = trackers.fields(answers)
    warnings = [f"> **{line}**" for line in wording.warnings(repro.disclosure)]
    blocks = [
        f"<!-- {MARKER} -->",
        *warnings,
        f"# {title(repro)}",
        *(f"### {name}\n\n{text}" for name, text in fields.items()),
    ]
    return "\n\n".join(blocks) + "\n"


def title(repro: Repro) -> str:
    """Return the issue's title: the operators, the provider, and what goes wrong."""
    operators = wording.some(repro.operators, OPERATORS_IN_TITLE)
    what = wording.failure(repro.failure, with_size=False)
    if repro.wrong_side is None:
        return f"{operators}: a program {what}"
    side, change = repro.wrong_side.side, repro.explanation.workaround
    at_level = f" with {wording.name_level(side)}" if change and change.spares_optimizers else ""
    tag = "[Performance] " if repro.cost else "[Web] " if side.engine is providers.WEB_RUNTIME else ""
    return f"{tag}{operators}: {wording.name_provider(side)} {what}{at_level}"


def _description(repro: Repro) -> str:
    wrong, right = repro.wrong_side, repro.right_side
    user_model = f"With {wording.name_side(wrong.side)}, {_release(wrong)}" if wrong else "Our own program"
    model = f"a model of {wording.count(repro.case.node_count, 'node')}"
    sentences = [f"{user_model} {wording.failure(repro.failure, with_size=False)} on {model}."]
    if right and repro.cost:
        sentences.append(f"It is compared with {_release(right)}, with {wording.name_side(right.side)}.")
        sentences += costs.of_repro(repro, repro.cost)
    elif right:
        what = "The expected result is that of" if repro.failure.is_mismatch else "The model runs on"
        sentences.append(f"{what} {_release(right)} with {wording.name_side(right.side)}.")
    if size := wording.size(repro.failure):
        sentences.append(f"Against that, {size}.")
    if (opinion := repro.explanation.opinion) and opinion.text:
        is_decisive = (
            repro.failure.is_mismatch and opinion.agrees_with in ("reference", "target") and not opinion.is_originals
        )
        sentences.append("`onnx.reference` gives the expected result too." if is_decisive else opinion.text)
    if repro.fixed_in:
        sentences.insert(0, f"**Release {repro.fixed_in} does not have this bug, so it needs no report.**")
    if repro.model_is_invalid:
        sentences.insert(0, INVALID_MODEL)
    return " ".join(sentences)


def _release(setup: PublicSetup) -> str:
    needs = f" (and {wording.count(len(setup.needs), 'private setting')} that it needs)" if setup.needs else ""
    return f"{setup.side.engine.label} {setup.release}{needs}"


def _steps(repro: Repro) -> str:
    """Return the steps to reproduce: the short script if there is one, the attachment, and the findings."""
    if repro.snippet:
        blocks = ["This script needs no attachment.", fenced(repro.snippet, "python"), *_findings(repro)]
        blocks.append(_folded("The same as files", _with_attachment(repro)))
    else:
        blocks = [_with_attachment(repro), *_model(repro), *_findings(repro)]
    values = "mostly synthetic values" if repro.disclosure.real_values else "synthetic values"
    blocks.append(f"ortreduce {__version__} cut the model from a larger one, and gave it neutral names and {values}.")
    return "\n\n".join(blocks)


def _model(repro: Repro) -> list[str]:
    blocks = [_listing("The model", readable_model(repro.case.model))]
    if not repro.cost and (inputs := _inputs(repro.case)):
        heading = "Its inputs" if len(inputs) <= PRINTED_INPUTS else f"The first {PRINTED_INPUTS} of its inputs"
        blocks.append(_listing(heading, "\n".join(inputs[:PRINTED_INPUTS])))
    return blocks


def _inputs(case: Case) -> list[str]:
    entries = []
    for run, feed in enumerate(case.feeds, start=1):
        in_run = f" in run {run}" if len(case.feeds) > 1 else ""
        carried = case.state if run > 1 else {}  # the session never sees what the feed holds for state inputs
        entries += [f"{name}{in_run}: {show(array)}" for name, array in feed.items() if name not in carried]
    return entries


def _findings(repro: Repro) -> list[str]:
    name, blocks = repro.failure.output or repro.case.outputs[0], []
    if repro.right_result is not None:
        blocks.append(_listing(f"Expected {name}", show(repro.right_result)))
    if repro.wrong_result is not None:
        blocks.append(_listing(f"Actual {name}", show(repro.wrong_result)))
    elif repro.failure.text:
        blocks += ["Actual:", fenced(repro.failure.text[-PRINTED_ERROR:])]
    if repro.explanation.optimized:
        blocks.append(_listing("The graph after optimization", "\n".join(repro.explanation.optimized)))
    for heading, lines in (("What makes it pass", _passing(repro)), ("What else was tried", _other_trials(repro))):
        if lines:
            blocks.append(_section(heading, "\n".join(f"- {line}" for line in lines)))
    return blocks


def _passing(repro: Repro) -> list[str]:
    """Return a sentence for each change that makes the repro pass."""
    found, lines = repro.explanation, []
    if found.workaround and repro.target and _is_public(found.workaround, repro.target.side):
        change = wording.name_change(found.workaround, repro.target.side)
        lines.append(f"It passes {change}.{' So does the full model.' if found.cures_model else ''}")
    return [*lines, *(f"It passes {twin.change}." for twin in found.twins if twin.passes)]


def _is_public(change: Change, public: Side) -> bool:
    """Return whether a change of settings may be named in public.

    What it adds is ours or the engine's. What it takes away is the user's, and may have been withheld.
    """
    taken_away = [*change.removed, *(key for key, value in change.added if not value)]
    return dict(public.settings()).keys() >= set(taken_away)


def _other_trials(repro: Repro) -> list[str]:
    lines = wording.circumstances(repro.explanation)
    if failing := [twin.change for twin in repro.explanation.twins if not twin.passes]:
        lines.append(f"It also fails {'; '.join(failing)}.")
    if repro.providers:
        names = [providers.provider(name).full_name or name for name in repro.providers]
        lines.append(f"The nodes ran on {wording.list_settings(names)}.")
    return lines


def _with_attachment(repro: Repro) -> str:
    """Return the instructions for running the attached repro.zip."""
    if repro.is_in_browser:
        return "Open `repro.html` from the attached `repro.zip`. It runs with no click, and shows `REPRODUCED`."
    packages = wording.needs(setup.side.engine for setup in repro.setups.values())
    opening = f"Unpack the attached `repro.zip` and run this; it needs only {packages}."
    if repro.cost:
        opening += " It prints the figures of both sides." + " It draws the large inputs from a seed." * bool(
            repro.cost.drawn
        )
    if len(repro.case.feeds) > 1:
        opening += f" It feeds one session {len(repro.case.feeds)} times."
    for name, output in repro.case.state.items():
        opening += f" From the second run on, `{name}` is that session's own last `{output}`."
    blocks = [opening, fenced(_command(repro)), "It ends with `REPRODUCED` or `NOT REPRODUCED`."]
    if (
        repro.target
        and _is_one_engine(repro, repro.target)
        and (native := native_command(repro.target.side, repro.case, repro.machine))
    ):
        blocks += [f"With {repro.target.side.facts.label}'s own tool:", fenced(native)]
    return "\n\n".join(blocks)


def _is_one_engine(repro: Repro, target: PublicSetup) -> bool:
    """Return whether the engine gets the whole file as it is, with no optimizer at fault and no private setting."""
    change = repro.explanation.workaround
    return len(repro.providers) <= 1 and not target.needs and not (change and change.spares_optimizers)


def _command(repro: Repro) -> str:
    if repro.target is None:
        return f'python repro.py --check "PROGRAM {{model}} {{inputs}}{" {outputs}" if repro.reference else ""}"'
    words, reference = ["python repro.py"], repro.reference
    if reference and reference.side.engine is repro.target.side.engine and reference.release != repro.target.release:
        words += [f"--{role}-python PYTHON_WITH_{setup.release}" for role, setup in repro.setups.items()]
    words += [f"--{role}-set {need}" for role, setup in repro.setups.items() for need in setup.needs]
    return " ".join(words)


def _listing(heading: str, text: str) -> str:
    return _section(heading, fenced(text))


def _section(heading: str, body: str) -> str:
    """Return a heading with its body, folded away if the body is long."""
    return _folded(heading, body) if len(body.splitlines()) > UNFOLDED_LINES else f"{heading}:\n\n{body}"


def _folded(heading: str, body: str) -> str:
    return f"<details><summary>{heading}</summary>\n\n{body}\n\n</details>"


def fenced(text: str, language: str = "") -> str:
    """Return a Markdown code block whose fence is longer than any run of backticks in the text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def readable_model(model: ModelProto) -> str:
    """Return the model in ONNX's text syntax. Large weights are listed among the inputs, without their values."""
    model = graph.copy_of(model)
    large = [tensor for tensor in model.graph.initializer if math.prod(tensor.dims) > PRINTED_VALUES]
    model.graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in large)
    graph.retain(model.graph.initializer, [math.prod(t.dims) <= PRINTED_VALUES for t in model.graph.initializer])
    text = AS_BITS.sub(_with_numbers, _to_text(model))
    return text if len(text) <= PRINTED_CHARACTERS else text[:PRINTED_CHARACTERS] + "\n..."


def without_weights(model: ModelProto) -> str | None:
    """Return the model without its weights, as text for ONNX's parser.

    Return None if a tensor inside a node would show as its bits.
    """
    model = graph.copy_of(model)
    model.graph.ClearField("initializer")
    text = _to_text(model)
    return None if AS_BITS.search(text) else text


def _to_text(model: ModelProto) -> str:
    """Return the model as text, with its header on one line. This clears the given model's producer name."""
    model.ClearField("producer_name")
    header, _, rest = onnx.printer.to_text(model).partition("\n>\n")
    return f"<{' '.join(header.removeprefix('<').split())}>\n{rest}".strip()


def _with_numbers(match: re.Match[str]) -> str:
    """Return a tensor that AS_BITS has matched, with numbers in the place of its bits."""
    type_name, dims, bits = match.groups()
    tensor = TensorProto(
        data_type=TensorProto.DataType.Value(type_name.upper()),
        dims=[int(size) for size in re.findall(r"\d+", dims or "")],
        int32_data=[int(word) for word in bits.split(",")],
    )
    numbers = ",".join(str(float(f"{value:.5g}")) for value in numpy_helper.to_array(tensor).astype(float).flat)
    return f"{match[0].rpartition('{')[0]}{{{numbers}}}"
