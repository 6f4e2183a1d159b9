"""Put each kind of conclusion into words. The summary, the private page and JSON all take them from here."""

import math
import textwrap
from collections.abc import Collection
from dataclasses import replace
from functools import singledispatch
from typing import NamedTuple

from ..errors import last_words
from ..explain import conclusions as kinds
from ..explain.conclusions import Conclusion, UsersNode
from ..explain.conversions import Conversion, Reason
from ..explain.findings import Finding, Report, Repro
from ..oracle.failure import Failure
from ..repair.flaws import Flaw
from ..result import OF_CONVERSIONS, Verdict
from ..rounding.causes import Cause
from ..runtime.providers import SPECIFICATION
from ..standalone.compare import Tolerance
from ..standalone.settings import split_key
from ..thresholds import LARGE_ERRORS, LEAST_SHARE_OF_GAP
from . import conversion, costs, flaws, measures, wording
from .wording import describe_error, percent

NODES_NAMED, OPERATORS_NAMED = 12, 4
QUOTED_CHARACTERS = 400
TOLERANCE_FLAGS = ("--atol", "--rtol")


class Advice(NamedTuple):
    """An Advice is a step that the user could take next."""

    text: str
    flags: Collection[str] = ()  # the advice is left out if the user has given one of these


FIX = Advice("--fix FIXED.onnx looks for a model that works.", ["--fix"])
NEW_EXPORT = Advice("--fix FIXED.onnx looks for an export that is right.", ["--fix"])
OWN_TOLERANCE = Advice("--rtol reduces the difference itself.", TOLERANCE_FLAGS)


class Words(NamedTuple):
    """A Words holds a conclusion as text: the answer, the evidence for it, and advice."""

    answer: str  # one sentence
    evidence: str = ""
    advice: tuple[Advice, ...] = ()

    @property
    def text(self) -> str:
        return f"{self.answer} {self.evidence}".strip()

    def advice_text(self, given_flags: Collection[str]) -> str:
        """Return the advice that does not ask for a flag which was given."""
        return " ".join(one.text for one in self.advice if not any(flag in given_flags for flag in one.flags))


def in_words(finding: Finding) -> Words:
    """Return the answer, the evidence and the advice for a finding."""
    return _words(finding.conclusion, finding)


def answer(report: Report) -> str:
    """Return the first line of a report: what the user has asked, answered in a sentence or two."""
    line, converted = in_words(report.most_severe).answer, report.conversion
    is_blamed = any(
        isinstance(finding.conclusion, kinds.AboutConversion | kinds.ExportRounds)
        or finding.conclusion.verdict in OF_CONVERSIONS
        for finding in report.findings
    )
    if converted and converted.relative_error is not None and not is_blamed and not report.costs:
        is_right = f"The {'export' if converted.kind == 'export' else 'conversion'} is right."
        line = f"{is_right} {line}" if report.passes and not report.most_severe.bug else f"{line} {is_right}"
    more = len(report.causes) - 1
    if more <= 0:
        return line
    return f"{line} There is 1 more cause." if more == 1 else f"{line} There are {more} more causes."


def cause(found: Finding, report: Report) -> str:
    """Return one line of the list of causes."""
    portion = report.portion_of(found)
    # A crash or a NaN has no size. If one is among the causes, the portions are of the error that is left without it.
    all_have_a_size = all(report.portion_of(other) is not None for other in report.causes)
    whole = "the gap" if report.costs else "the error" if all_have_a_size else "the remaining error"
    size = "" if portion is None else f"{percent(portion)} of {whole}. "
    if found.nodes and found.failure:
        nodes = wording.some([f"{node.name} ({node.operator})" for node in found.nodes], OPERATORS_NAMED)
        what = ("A cause" if report.costs else "A bug") if found.repro else in_words(found).text.removesuffix(".")
        side = "reference" if found.repro and found.repro.reference_is_wrong else "target"
        does = wording.failure(with_needed_run(found.failure, found), with_size=False)
        return f"{size}{what}: the {side} {does} at {nodes}."
    return f"{size}{in_words(found).answer if found is report.most_severe else in_words(found).text}"


def with_needed_run(failure: Failure, found: Finding) -> Failure:
    """Return the failure without its run's number if its repro fails in the first run.

    The number then only said which sample was the worst.
    """
    return replace(failure, run=0) if found.repro and not found.repro.failure.run else failure


@singledispatch
def _words(conclusion: Conclusion, finding: Finding) -> Words:
    """Word a conclusion. Each class of conclusion has its own function, registered below."""
    raise NotImplementedError(type(conclusion).__name__)


@_words.register
def _nodes_fail(found: kinds.NodesFail, finding: Finding) -> Words:
    assert finding.repro
    if found.invalid:
        answer = "Your model is invalid, which is the fault of the tool that wrote it, not of the runtime."
        return Words(answer, f"ONNX's checker says: {_first_words(found.invalid.reason)}")
    repro, failure = finding.repro, finding.repro.failure
    operators = wording.some(repro.operators, OPERATORS_NAMED)
    if repro.reference_is_wrong:
        return _wrong_reference(repro, operators)
    if repro.saturates:
        answer = f"Sums of 8-bit products saturate at {operators}, as ONNX Runtime documents for x86 without VNNI."
        return Words(answer, "These nodes are right with session.x64quantprecision=1, which keeps the 8-bit kernels.")
    if found.kind is Verdict.BEYOND_TOLERANCE:
        evidence = "At this size it may well be rounding." if failure.relative_error < min(LARGE_ERRORS) else ""
        return Words(f"The difference at {operators} is beyond your --atol and --rtol.", evidence)
    if found.kind is Verdict.FAILS_ON_BOTH:
        return Words(f"The model fails on both sides, at {operators}.", "So first check the model and its inputs.")
    if found.kind is Verdict.COMMAND_FAILS:
        return Words(f"Your command fails at {operators}.", "It fails in the same way on these nodes alone.")
    values = "" if repro.disclosure.real_values else ", on synthetic values"
    rounding = ", and rounding does not explain it" if failure.is_mismatch else ""
    answer = f"A bug: the target {wording.failure(failure, with_size=False)} at {operators}."
    return Words(answer, f"These nodes fail on their own{values}{rounding}.")


def _wrong_reference(repro: Repro, operators: str) -> Words:
    opinion = repro.explanation.opinion
    judge = "your original" if opinion and opinion.is_originals else "onnx.reference"
    evidence = f"At {operators}, {judge} gives the target's results."
    if repro.fixed_in:
        evidence += f" So release {repro.fixed_in} has fixed a bug, and your outputs have changed for the better."
    return Words("It is the reference that is wrong.", evidence)


@_words.register
def _unshared(found: kinds.Unshared, finding: Finding) -> Words:
    return Words(
        "There is a failure, but no shareable repro was written.", _sentence(found.reason), _resume(found.resume)
    )


@_words.register
def _stopped(found: kinds.Stopped, finding: Finding) -> Words:
    again = _resume(found.resume) or (Advice("Run it again, and give it more time."),)
    if found.passes:
        return Words("The difference is within the tolerance.", "It was stopped before its cause was found.", again)
    evidence = "It was stopped before it could tell rounding from a bug, so no node is blamed."
    if found.is_random:
        evidence += " The model draws random numbers, which alone can make two runs differ."
    return Words("The outputs differ.", evidence, again)


@_words.register
def _ends_well(found: kinds.EndsWell, finding: Finding) -> Words:
    if not found.side.build_only:
        return Words("The --check command exits 0 on the model.")
    advice = Advice("Leave out build_only=1 to run it and compare its outputs.")
    return Words(f"{found.side.facts.label} builds the model.", "It was not run.", (advice,))


@_words.register
def _agreement(found: kinds.Agreement, finding: Finding) -> Words:
    closer = Advice(
        "If you need the outputs to be closer than that, set your own tolerance with --atol and --rtol.",
        TOLERANCE_FLAGS,
    )
    words = Words(
        "The target agrees with the reference.",
        _error_sentence(found.relative_error, found.tolerance),
        (closer,) if found.relative_error else (),
    )
    return _with_doubt(words, found.in_doubt)


@_words.register
def _meets_metric(found: kinds.MeetsMetric, finding: Finding) -> Words:
    answer = "The target writes the same text." if found.is_text else "The target meets your metric."
    return Words(answer, "No node was examined, since the outputs are right.")


@_words.register
def _misses_metric(found: kinds.MissesMetric, finding: Finding) -> Words:
    misses = "The target writes another text" if found.is_text else "The target misses your metric"
    if found.cause.verdict is Verdict.AGREE:
        return Words(
            f"{misses} by rounding alone.",
            f"No node is wrong. {_measured(found.relative_error)}.",
            (FIX,),
        )
    words = _words(found.cause, finding)
    return words._replace(answer=f"{misses}. {words.answer}")


@_words.register
def _rounded(found: kinds.Rounded, finding: Finding) -> Words:
    return _with_doubt(_at_a_node(found) if found.at else _in_the_whole(found), found.in_doubt)


def _in_the_whole(found: kinds.Rounded) -> Words:
    """Word a kind of rounding that no single node causes."""
    cause = found.rounding.cause
    size = _error_sentence(found.relative_error, found.tolerance)
    left = percent(found.rounding.left)
    if cause is Cause.TF32:
        assert found.side.tf32_off
        key, value = found.side.tf32_off
        part, name = split_key(key)
        step = (
            f"Set {name}={value} in the environment." if part == "env" else f"Set the provider option {name}={value}."
        )
        return Words("TF32, not a bug.", f"{size} With TF32 off it falls to {left}.", (Advice(step),))
    if cause is Cause.JITTER:
        advice = Advice("Compare with a tolerance. Untried: set SessionOptions.use_deterministic_compute.")
        evidence = f"{size} Two runs of the target on the same inputs differ by {left}."
        return Words("Run-to-run jitter, not a bug.", evidence, (advice,))
    if cause is Cause.LOWERED:
        exact = (Advice(f"Run it as {found.exact_side.own_settings()}."),) if found.exact_side != found.side else ()
        return Words(f"Rounding to {found.lowered}, not a bug.", f"{size} In float32 it falls to {left}.", exact)
    if cause is Cause.HALF_PRECISION and found.relative_error <= found.tolerance.share:
        if found.rounding.against_float32:
            reference, target = map(percent, found.rounding.against_float32)
            size += f" Against a float32 run the reference is off by {reference} and the target by {target}."
        more_digits = Advice(
            "Where you need more digits, set your own tolerance with --atol or --rtol.", TOLERANCE_FLAGS
        )
        fix = Advice("--fix then finds nodes to keep in float32.", ["--fix"])
        return Words("fp16 rounding, not a bug.", size, (more_digits, fix))
    shown = "noise of the size of rounding moves the reference as far"
    if cause is Cause.HALF_PRECISION:
        shown = "the target is right in float32, once the operators that draw, compare or round get the same values"
    rounding = "Low-precision rounding" if cause is Cause.HALF_PRECISION else "Rounding"
    answer = f"{rounding} that builds up over many nodes, not a bug."
    return Words(answer, f"{size} No subgraph was found wrong on its own, and {shown}.", (FIX,))


def _at_a_node(found: kinds.Rounded) -> Words:
    """Word a kind of rounding that arises at the nodes which it names."""
    cause, node, size = found.rounding.cause, _named(found.at[0]), _measured(found.relative_error)
    if cause is Cause.OVERFLOW:
        answer = "fp16 overflow, not a bug in the runtime."
        evidence = f"In a float32 run, {node} gives values past 65504."
        step = f"Keep these nodes in float32: {', '.join(found.nodes[:NODES_NAMED])}."
    elif cause is Cause.QUANTIZED:
        answer = f"Quantization noise at {node}, not a bug."
        evidence = f"{size}; rounding its operand to 8 bits does as much."
        setting = found.side.facts.exact_operands
        step = f"Run it with {wording.name_setting(setting)}." if setting else "Keep that node's weights in float."
    elif cause is Cause.FLIP:
        answer = f"Rounding that flips a tie or threshold at {node}, not a bug."
        evidence = f"{size}, but what goes into that node differs by rounding only."
        step = "Compare the values before that node, or judge by your task's own metric."
    else:
        answer = f"Rounding that {node} amplifies, not a bug."
        evidence = f"{size}, but noise of the size of rounding moves the reference as far."
        wider = "float32" if found.is_low_precision else "float64"
        step = f"Keep that node and its operands in {wider}, or reformulate it."
    return Words(answer, evidence, (Advice(f"Untried: {step}"), FIX))


@_words.register
def _just_beyond_tolerance(found: kinds.JustBeyondTolerance, finding: Finding) -> Words:
    evidence = (
        f"{_measured(found.relative_error)}, and the tolerance is {percent(found.tolerance.share)}. "
        f"With the nodes that are slightly wrong made right, it is still {percent(found.without_them)}."
    )
    return Words("Small errors add up to just beyond the tolerance, and most of that is rounding.", evidence, (FIX,))


@_words.register
def _random_numbers(found: kinds.RandomNumbers, finding: Finding) -> Words:
    node = _named(found.at[0])
    answer = f"The target agrees with the reference once {node}, which is random, gives both the same numbers."
    return Words(answer, "", (Advice("Untried: Feed the noise as an input to get comparable runs."),))


@_words.register
def _stale_cache(found: kinds.StaleCache, finding: Finding) -> Words:
    advice = Advice(
        f"Empty the cache folder whenever the model changes, or unset {found.cache_off[0].removeprefix('env.')}."
    )
    answer = f"A stale {found.side.facts.label} engine, not a bug."
    return Words(answer, "With the engine cache off, the target is right.", (advice,))


@_words.register
def _unexplained(found: kinds.Unexplained, finding: Finding) -> Words:
    tried = "No rounding that was tried explains that, and no subgraph fails on its own."
    evidence = f"{_measured(found.relative_error)}. {tried}"
    return Words(
        "The outputs differ by more than the tolerance, and the cause was not found.", evidence, (OWN_TOLERANCE, FIX)
    )


@_words.register
def _bad_model(found: kinds.BadModel, finding: Finding) -> Words:
    texts = [flaws.in_words(repair) for repair in found.repairs]
    culprit = "The conversion" if found.verdict is Verdict.CONVERSION else "The model"
    if found.error_text:
        symptom = f"As it is, it fails ({last_words(found.error_text)})."
    elif found.repairs[0].flaw is Flaw.FROZEN_SIZE:
        symptom = f"The rows of a batch get mixed: against each row alone, {describe_error(found.relative_error)}."
    else:
        symptom = (
            "As it is, it does not load." if math.isinf(found.relative_error) else f"{_measured(found.relative_error)}."
        )
    fix = Advice("--fix FIXED.onnx writes the repaired model.", ["--fix"])
    advice = [Advice(text) for text in dict.fromkeys(one.advice for one in texts)]
    return Words(
        f"{culprit} is at fault: {'; '.join(one.flaw for one in texts)}.",
        f"{symptom} A repair has run, and takes that away.",
        (fix, *advice),
    )


@_words.register
def _bad_conversion(found: kinds.BadConversion, finding: Finding) -> Words:
    measured = found.found
    culprits = {"quantization": "Quantization", "float16": "The conversion to 16 bits"}
    culprit = culprits.get(measured.kind, "The conversion")
    answer = f"{culprit} broke this model: {_symptom(measured, found.error_text)}."
    if not measured.regions:
        return Words(answer, "No regions of the original were found that make it right.")
    step = (
        "Convert again, and leave these nodes out."
        if measured.lacks_names
        else "Tell the converter's authors of these nodes."
    )
    if measured.option:
        step = f"Convert again with {measured.option} as above."
    fix = Advice("--fix FIXED.onnx writes the model with them restored.", ["--fix"])
    return Words(answer, "The conversion is at fault: its original is right on the same inputs.", (Advice(step), fix))


@_words.register
def _bad_export(found: kinds.BadExport, finding: Finding) -> Words:
    modules, symptom = found.modules, _symptom(found.found, found.error_text)
    if found.may_be_runtime:
        reason = max((module.reason for module in modules), key=lambda reason: reason is Reason.REFERENCE)
        advice = Advice(f"Reduce that with --reference {SPECIFICATION}, or with another release as the reference.")
        return Words(f"The model differs from PyTorch: {symptom}.", conversion.REASONS[reason], (advice,))
    answer = f"The export is at fault: {symptom}."
    if not modules:
        why = "its coarser types may add up" if found.is_lossy else "its nodes may have lost their modules' names"
        advice = Advice("Give the file as it was exported, and then that file as the original of this one.")
        return Words(answer, f"No single module was found wrong; {why}.", (advice, NEW_EXPORT))
    reasons, step = {module.reason for module in modules}, "Change those modules, and export again."
    if reasons == {Reason.OPSET}:
        step = "Export again without opset_version."
    elif reasons <= {Reason.TRAINING, Reason.EXAMPLE}:
        step = "Export again, in eval mode and with these weights. If that does not help, change those modules."
    elif reasons == {Reason.CONVERTED}:
        answer = f"The conversion after the export is at fault: {symptom}."
        step = "Give the file as it was exported as the --original, to find the fewest nodes to leave out."
    return Words(answer, "PyTorch is right on the same inputs.", (Advice(step), NEW_EXPORT))


@_words.register
def _exporter_fault(found: kinds.ExporterFault, finding: Finding) -> Words:
    functions = wording.some(wording.name_functions(found.functions), OPERATORS_NAMED)
    if found.symptom == "raises":
        return Words(
            f"The export fails: {found.exporter} raises an error at {functions}.",
            f"It says: {found.evidence}",
            (NEW_EXPORT,),
        )
    does = "gets {} wrong" if found.symptom == "wrong" else "writes nodes for {} that do not run"
    evidence = f"A short script shows it on synthetic values, and {found.evidence} confirms it."
    return Words(f"The export is at fault: {found.exporter} {does.format(functions)}.", evidence, (NEW_EXPORT,))


@_words.register
def _export_raises(found: kinds.ExportRaises, finding: Finding) -> Words:
    advice = Advice("Change that code, or try the other --exporter.")
    return Words(
        f"The export fails: {found.exporter} raises an error.", f"It says: {found.error_text}", (advice, NEW_EXPORT)
    )


@_words.register
def _misnamed(found: kinds.Misnamed, finding: Finding) -> Words:
    swaps = wording.list_settings(f"'{name}' is really '{other}'" for name, other in found.really.items())
    order = "the example's arguments" if found.kind == "input" else "the module's results"
    advice = Advice(f"Export again, with {found.kind}_names in the order of {order}.")
    evidence = f"With those {found.kind}s taken for each other, it gives PyTorch's results."
    return Words(f"The export's {found.kind}_names are swapped: {swaps}.", evidence, (advice, NEW_EXPORT))


@_words.register
def _export_rounds(found: kinds.ExportRounds, finding: Finding) -> Words:
    where = wording.some([name or "the model's own forward()" for name in found.modules], OPERATORS_NAMED)
    answer = f"Rounding, or a tie, that {where or 'the model'} amplifies, not a fault of the export."
    evidence = f"{_measured(found.relative_error)}, but noise of the size of rounding moves PyTorch's results as far."
    return Words(answer, evidence, (Advice("Judge by your task's own --metric.", ["--metric"]),))


@_words.register
def _invalid_conversion(found: kinds.InvalidConversion, finding: Finding) -> Words:
    where = f" at the node '{found.nodes[0]}'" if found.nodes else ""
    subject = "export" if found.is_export else "converted model"
    judge = "ONNX's checker" if found.by_checker else "ONNX's checker accepts it, but the runtime"
    fix = Advice("--fix FIXED.onnx tries to repair the model with nodes of the original.", ["--fix"])
    other_way = Advice("Change the code that gives that node, or try the other exporter.")
    return Words(
        f"The {subject} is {'invalid' if found.by_checker else 'refused'}{where}.",
        f"{judge} says: {_first_words(found.complaint.reason)}",
        (other_way, NEW_EXPORT) if found.is_export else (Advice("Tell the converter's authors."), fix),
    )


@_words.register
def _errors_add_up(found: kinds.ErrorsAddUp, finding: Finding) -> Words:
    evidence = (
        f"On the target, against the original, {describe_error(found.relative_error)}. "
        f"Against the reference, {describe_error(found.of_target)}."
    )
    return Words("The conversion and the target are each within the tolerance, but not together.", evidence, (FIX,))


@_words.register
def _open_conversion(found: kinds.OpenConversion, finding: Finding) -> Words:
    question = measures.ask(found.measures)
    answer = "The measures leave it open whether the conversion is right."
    return Words(answer, _sentence(question.doubt), (Advice(question.advice),))


@_words.register
def _observed(found: kinds.Observed, finding: Finding) -> Words:
    sides, match = _words(found.between_sides, finding), found.match
    if match.roles:
        return sides._replace(evidence=f"{sides.evidence} Your program's outputs match {match.in_words}.".strip())
    between = f"Between the two sides: {sides.text}"
    if found.changes:
        names = " and ".join(f"'{name}'" for name in found.inputs)
        done = ", and ".join(change.in_words for change in found.changes)
        evidence = (
            "With that change to your inputs, the reference gives the outputs that you observed, "
            f"and without it {describe_error(match.relative_error)}."
        )
        advice = Advice("Make your program prepare that input as the one that you gave here, or the other way round.")
        return Words(f"Your program feeds {names} {done}.", f"{evidence} {between}", (advice,))
    answer = f"The outputs that you observed match {match.in_words}: {describe_error(match.relative_error)}."
    if found.evaluator_agrees_with == "observed":
        advice = Advice(f"Reduce that with --reference {SPECIFICATION}.")
        return Words(answer, f"onnx.reference gives your outputs, so both may be wrong. {between}", (advice,))
    remaining = [
        "your program feeds other inputs, which `ortreduce capture` would show",
        "it runs another model, as from before an export, a conversion or quantizing",
        "it uses other settings or another release",
    ]
    evaluator = "onnx.reference agrees with those two."
    if not found.evaluator_agrees_with:
        evaluator = "onnx.reference gives neither, or cannot run the model."
        remaining.append("the reference and the target may both be wrong")
    return Words(answer, f"{evaluator} {between}", (Advice(f"The causes that remain: {'; '.join(remaining)}."),))


@_words.register
def _costly_nodes(found: kinds.CostlyNodes, finding: Finding) -> Words:
    assert finding.repro
    operators, gauge = wording.some(finding.repro.operators, OPERATORS_NAMED), found.costs.gauge
    what = "growth" if gauge.is_growth else "gap"
    alone = "" if gauge.is_growth else f", where the ratio is {found.alone:.1f}"
    evidence = f"These nodes show it on their own{alone}, and on synthetic values too."
    return Words(
        f"The target {costs.symptom(found.costs)}, and {percent(found.share)} of that {what} is at {operators}.",
        evidence,
    )


@_words.register
def _costly_as_a_whole(found: kinds.CostlyAsAWhole, finding: Finding) -> Words:
    answer = f"The target {costs.symptom(found.costs)}"
    if found.is_feeding:
        advice = Advice("Keep your inputs and outputs on the GPU with I/O binding, or give each run a larger batch.")
        return Words(
            f"{answer}, because of the copies to and from the GPU.",
            "Without those copies it is within your ratio.",
            (advice,),
        )
    if found.was_stopped:
        return Words(
            f"{answer}.",
            "It was stopped before the cause was found.",
            (Advice("Run it again, and give it more time."),),
        )
    evidence = f"No few nodes hold {percent(LEAST_SHARE_OF_GAP)} of the gap and show your ratio on their own."
    share = Advice("To show maintainers the whole model without its weights, run `ortreduce anonymize`.")
    return Words(
        f"{answer}, and the gap is spread over the model.",
        evidence,
        (Advice("--fix FIXED.onnx tries the engine's settings.", ["--fix"]), share),
    )


@_words.register
def _costly_conversion(found: kinds.CostlyConversion, finding: Finding) -> Words:
    culprit = {"quantization": "The quantized model", "float16": "The 16-bit model"}.get(
        found.found.kind, "The converted model"
    )
    answer = f"{culprit} {costs.symptom(found.costs)} as its original."
    if found.restored is None:
        return Words(answer, "No few regions hold the gap.", (Advice("Use the original on this target."),))
    evidence = f"With the regions below restored, it takes {costs.both_sides(found.costs.gauge, found.restored)}."
    step = (
        f"Convert again with {found.found.option} as above."
        if found.found.option
        else "Convert again, and leave these nodes out."
    )
    return Words(
        answer, evidence, (Advice(step), Advice("--fix FIXED.onnx writes the model with them restored.", ["--fix"]))
    )


@_words.register
def _within_ratio(found: kinds.WithinRatio, finding: Finding) -> Words:
    measured = found.costs
    figures = f"It {costs.symptom(measured)}: {costs.both_sides(measured.gauge, measured.whole)}."
    if measured.whole.is_open:
        advice = Advice("Run it again on a quiet machine, or add cores=1 to both sides.")
        return Words(
            f"The noise leaves it open whether the target is beyond your ratio of {measured.asked:g}.",
            figures,
            (advice,),
        )
    advice = Advice("If your program shows more, give its real inputs and settings. `ortreduce capture` saves them.")
    if measured.whole.ratio >= measured.asked:
        return Words("The target takes only a few MB more, which is no failure.", figures, (advice,))
    return Words(f"The target is within your ratio of {measured.asked:g}.", figures, (advice,))


def _symptom(found: Conversion, error_text: str) -> str:
    """Describe how a converted model is wrong: it fails to run, misses a metric, or has this error."""
    if found.relative_error is None:
        return f"it fails to run ({last_words(error_text)})"
    return (found.measures and measures.describe_missed_limit(found.measures)) or describe_error(found.relative_error)


def _measured(relative_error: float) -> str:
    """Return a sentence that gives the relative error, without its full stop."""
    text = describe_error(relative_error) if relative_error else "the outputs are identical"
    return _sentence(text).removesuffix(".")


def _error_sentence(relative_error: float, tolerance: Tolerance) -> str:
    """Return a sentence that gives the relative error, and the tolerance if the error is within it."""
    is_beyond = 0 < tolerance.share < relative_error  # the share is 0 if the user has given --atol or --rtol
    if not relative_error or is_beyond:
        return f"{_measured(relative_error)}."
    if tolerance.share:
        return f"{_measured(relative_error)}, and the tolerance is {percent(tolerance.share)}."
    return f"{_measured(relative_error)}, within your --atol and --rtol."


def _with_doubt(words: Words, in_doubt: bool) -> Words:
    """Return the words with a warning added if some subgraphs could not be tried alone."""
    if not in_doubt:
        return words
    doubt = "Not every subgraph could be tried alone, so a bug could hide there."
    return words._replace(evidence=f"{words.evidence} {doubt}", advice=(*words.advice, OWN_TOLERANCE))


def _resume(command: str) -> tuple[Advice, ...]:
    return (Advice(f"To go on from the smallest failing model so far, run: {command}"),) if command else ()


def _named(node: UsersNode) -> str:
    return f"'{node.name}' ({node.operator})" if node.operator else f"'{node.name}'"


def _first_words(message: str) -> str:
    return textwrap.shorten(message, QUOTED_CHARACTERS, placeholder=" ...")


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."
