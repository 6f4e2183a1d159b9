"""Put into words why there is nothing to reduce. `rounding/` has measured it."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..errors import last_words
from ..model.case import Case
from ..model.names import Names
from ..oracle.checker import Complaint
from ..result import Verdict
from ..rounding.causes import Cause, Rounding
from ..runtime import precision, trackers
from ..runtime.providers import INT8, ONNX_RUNTIME, SPECIFICATION, Setting
from ..runtime.sides import Side
from ..standalone.compare import Tolerance
from ..standalone.settings import runtime_variables, split_key
from .findings import Conclusion, Conversion, Reason
from .input_changes import InputChange
from .observed import Match
from .shares import error, percent

NODES_NAMED = 12
STATES_NAMED = 2


def measured(share: float) -> str:
    words = error(share) if share else "the outputs are identical"
    return words[0].upper() + words[1:]


def ends_well(side: Side) -> Conclusion:
    """For a side that gives no outputs."""
    if side.build_only:
        cure = "Leave out build_only=1 to run it and compare its outputs."
        return Conclusion(Verdict.AGREE, f"{side.facts.label} builds the model. It was not run.", cure)
    return Conclusion(Verdict.AGREE, "The --check command exits 0 on the model.")


def small_difference(
    rounding: Rounding | None, share: float, side: Side, tolerance: Tolerance, lowered: str
) -> Conclusion:
    """Or a difference of any size that goes away once the sides compute in float32."""
    if not share or share > (tolerance.share or math.inf):
        size = f"{measured(share)}."
    elif tolerance.share:
        size = f"{measured(share)}, and up to {percent(tolerance.share)} is normal here."
    else:
        size = f"{measured(share)}, within your --atol and --rtol."
    if rounding is None:
        cure = "If you need the outputs to be closer than that, set your own limit with --atol and --rtol."
        text = f"The target agrees with the reference. {size}"
        return Conclusion(Verdict.AGREE, text, cure if share and tolerance.share else "")
    if rounding.cause is Cause.TF32:
        return _tf32(rounding, side, size)
    if rounding.cause is Cause.JITTER:
        return Conclusion(
            Verdict.JITTER,
            f"Run-to-run jitter, not a bug. {size} Two runs of the target on the same inputs differ by "
            f"{percent(rounding.left)}.",
            "Compare with a tolerance. Untried: set SessionOptions.use_deterministic_compute.",
        )
    if rounding.cause is Cause.LOWERED:
        exact = precision.in_float32(side)
        return Conclusion(
            Verdict.AMPLIFIED if lowered == INT8 else Verdict.FP16_ROUNDING,
            f"Rounding to {lowered}, not a bug. {size} In float32 the difference falls to {percent(rounding.left)}.",
            f"Run it as {exact.own_settings()}." if exact != side else "",
        )
    text = f"fp16 rounding, not a bug. {size}"
    if rounding.against_float32:
        reference, target = map(percent, rounding.against_float32)
        text += f" Against a float32 run the reference is off by {reference} and the target by {target}."
    return Conclusion(
        Verdict.FP16_ROUNDING,
        text,
        "Where you need more digits, --atol or --rtol with --fix finds nodes to keep in float32.",
    )


def meets_metric(share: float) -> Conclusion:
    return Conclusion(Verdict.AGREE, f"The target meets your metric, so no node was examined. {measured(share)}.")


def missing_metric(found: Conclusion, share: float) -> Conclusion:
    """For a difference that is no bug."""
    if found.verdict is not Verdict.AGREE:
        return replace(found, text=f"The target misses your metric. {found.text}")
    text = f"The target misses your metric by rounding alone, and no node is wrong. {measured(share)}."
    return Conclusion(Verdict.AMPLIFIED, text, "--fix FIXED.onnx looks for a model that meets it.")


def _tf32(rounding: Rounding, side: Side, size: str) -> Conclusion:
    assert side.tf32_off
    key, value = side.tf32_off
    part, name = split_key(key)
    cure = f"Set {name}={value} in the environment." if part == "env" else f"Set the provider option {name}={value}."
    text = f"TF32, not a bug. {size} With TF32 off the difference falls to {percent(rounding.left)}."
    return Conclusion(Verdict.TF32, text, cure)


def stale_cache(side: Side, cache_off: Setting) -> Conclusion:
    key, _ = cache_off
    return Conclusion(
        Verdict.STALE_CACHE,
        f"A stale {side.facts.label} engine, not a bug: with the engine cache off, the target is right.",
        f"Empty the cache folder whenever the model changes, or unset {key.removeprefix('env.')}.",
    )


def unexplained(share: float) -> Conclusion:
    return Conclusion(
        Verdict.UNEXPLAINED,
        f"{measured(share)}, which is more than normal. No rounding that was tried explains that, and no part of "
        "the model fails on its own.",
        "--rtol reduces the difference itself, and --fix FIXED.onnx looks for a model without it.",
    )


def random_numbers(nodes: Sequence[str], case: Case, names: Names) -> Conclusion:
    node = _node(nodes[0], case, names)
    text = f"The target agrees with the reference once {node}, which is random, gives both the same numbers."
    cure = _untried("Feed the noise as an input to get comparable runs.")
    return Conclusion(Verdict.AGREE, text, cure, list(map(names.restore, nodes)))


def with_doubt(conclusion: Conclusion) -> Conclusion:
    doubt = "Not every part of the model could be tried alone, so a bug could hide there"
    return replace(conclusion, text=f"{conclusion.text} {doubt}; --rtol reduces the difference itself.")


def large_difference(rounding: Rounding, case: Case, share: float, names: Names, half: bool) -> Conclusion:
    if rounding.cause is Cause.HALF_PRECISION:
        return Conclusion(
            Verdict.FP16_ROUNDING,
            f"Low-precision rounding that builds up, not a bug. {measured(share)}. No part of the model was found "
            "wrong on its own, and in float32, with the same values fed to random operators and to those that "
            "compare or round, the target is right.",
            "--fix FIXED.onnx looks for the fewest nodes to keep in float32.",
        )
    if not rounding.nodes:
        return Conclusion(
            Verdict.FP16_ROUNDING if half else Verdict.AMPLIFIED,
            f"Rounding that builds up over many nodes, not a bug. {measured(share)}. No part of the model was found "
            "wrong on its own, and noise of the size of rounding moves the reference as far.",
            "--fix FIXED.onnx looks for a model without the difference.",
        )
    nodes = [names.restore(name) for name in rounding.nodes]
    node = _node(rounding.nodes[0], case, names)
    conclusion = {
        Cause.OVERFLOW: Conclusion(
            Verdict.FP16_OVERFLOW,
            f"fp16 overflow, not a bug in the runtime. In a float32 run, {node} gives values past 65504.",
            f"Keep these nodes in float32: {', '.join(nodes[:NODES_NAMED])}.",
        ),
        Cause.QUANTIZED: Conclusion(
            Verdict.AMPLIFIED,
            f"Quantization noise at {node}, not a bug. {measured(share)}; rounding its operand to 8 bits does as much.",
            "Set the config session.qdq_matmulnbits_accuracy_level=1, or accuracy_level=1 on MatMulNBits.",
        ),
        Cause.FLIP: Conclusion(
            Verdict.FLIP,
            f"Rounding that flips a tie or threshold at {node}, not a bug. {measured(share)}, but what goes "
            "into that node differs by rounding only.",
            "Compare the values before that node, or judge by your task's own metric.",
        ),
        Cause.AMPLIFIED: Conclusion(
            Verdict.FP16_ROUNDING if half else Verdict.AMPLIFIED,
            f"Rounding that {node} amplifies, not a bug. {measured(share)}, but noise of the size of rounding "
            "moves the reference as far.",
            f"Keep that node and its operands in {'float32' if half else 'float64'}, or reformulate it.",
        ),
    }[rounding.cause]
    return replace(conclusion, cure=_untried(conclusion.cure), nodes=nodes)


def _node(name: str, case: Case, names: Names) -> str:
    operator = next((names.kind_of(node) for node in case.nodes if node.name == name), None)
    return f"'{names.restore(name)}' ({operator})" if operator else f"'{names.restore(name)}'"


def _untried(cure: str) -> str:
    return f"Untried: {cure} --fix FIXED.onnx looks for a cure that works."


def broken_conversion(found: Conversion, error_text: str) -> Conclusion:
    symptom = f"fails to run ({last_words(error_text)})" if found.share is None else "is wrong"
    text = f"The conversion is at fault: the model {symptom} where its original is right."
    if not found.regions:
        return Conclusion(Verdict.CONVERSION, f"{text} No parts of the original were found that make it right.")
    nodes = dict.fromkeys(node for region in found.regions for node in region.converted)
    cure = (
        f"Convert again with {found.option} as below."
        if found.option
        else "Tell the converter's authors of these nodes."
    )
    return Conclusion(
        Verdict.CONVERSION, text, f"{cure} --fix FIXED.onnx writes the model with them restored.", list(nodes)
    )


def broken_export(found: Conversion, error_text: str, is_lossy: bool) -> Conclusion:
    symptom = f"fails to run ({last_words(error_text)})" if found.share is None else "is wrong"
    if found.modules and all(module.reason is Reason.REFERENCE for module in found.modules):
        return Conclusion(Verdict.UNEXPLAINED, f"The model {symptom} against PyTorch.", Reason.REFERENCE.value)
    text = f"The export is at fault: the model {symptom} where PyTorch is right."
    if not found.modules:
        cause = "its coarser types may add up" if is_lossy else "its nodes may have lost their modules' names"
        cure = "Give the file as it was exported, and then that file as the --original of this one."
        return Conclusion(Verdict.CONVERSION, f"{text} No single module was found wrong; {cause}.", cure)
    cure = "Change those modules, and export again."
    if at_fault := next((module for module in found.modules if module.reason is Reason.OPERATOR), None):
        link = trackers.pytorch_search_link(at_fault.operators[-1:])
        cure = f"Write that module with other operators, and look for an earlier report at {link} or file one."
    return Conclusion(Verdict.CONVERSION, text, cure, [node for module in found.modules for node in module.nodes])


def open_conversion(advice: str) -> Conclusion:
    text = "The measures leave it open whether the conversion is right, since that depends on what the outputs are for."
    return Conclusion(Verdict.UNDECIDED, text, advice)


def invalid_conversion(found: Complaint, by_checker: bool) -> Conclusion:
    where = f" at the node '{found.nodes[0]}'" if found.nodes else ""
    judge = "ONNX's checker" if by_checker else "ONNX's checker accepts it, but the runtime"
    return Conclusion(
        Verdict.CONVERSION,
        f"The converted model is {'invalid' if by_checker else 'refused'}{where}. {judge} says: {found.reason[:400]}",
        "Tell the converter's authors. --fix FIXED.onnx tries to repair the model with nodes of the original.",
        found.nodes,
    )


def observed_matches(conclusion: Conclusion, match: Match) -> Conclusion:
    return replace(conclusion, text=f"{conclusion.text} Your program's outputs match {match.in_words}.")


def other_input(conclusion: Conclusion, match: Match, changes: Sequence[InputChange], name: str) -> Conclusion:
    done = ", and ".join(change.in_words for change in changes)
    return Conclusion(
        Verdict.YOUR_PROGRAM,
        f"Your program feeds {name} {done}: with that change to your inputs, the reference gives the outputs that you "
        f"observed, and without it {error(match.share)}. Between the two sides: {conclusion.text}",
        "Make your program prepare that input as the one that you gave here, or the other way round.",
        input_change=[change.kind for change in changes],
    )


def observed_differs(conclusion: Conclusion, match: Match, evaluator_agrees_with: str | None) -> Conclusion:
    """`evaluator_agrees_with` is "observed", "sides" or None."""
    text = f"The outputs that you observed match {match.in_words}: {error(match.share)}."
    between = f"Between those two: {conclusion.text}"
    if evaluator_agrees_with == "observed":
        return Conclusion(
            Verdict.UNEXPLAINED,
            f"{text} onnx.reference gives your outputs, so both may be wrong. {between}",
            f"Reduce that with --reference {SPECIFICATION}.",
        )
    causes = [
        "your program feeds other inputs, which `ortreduce capture` would show",
        "it runs another model, as from before an export, a conversion or quantizing",
        "it uses other settings or another release",
    ]
    if evaluator_agrees_with == "sides":
        text += " onnx.reference agrees with those two."
    else:
        text += " onnx.reference gives neither, or cannot run the model."
        causes.append("the reference and the target may both be wrong")
    return Conclusion(Verdict.YOUR_PROGRAM, f"{text} {between}", f"The causes that remain: {'; '.join(causes)}.")


def not_tried(side: Side, generated: bool, half: bool) -> list[str]:
    untried = []
    if generated:
        untried.append("your real inputs (give --inputs)")
    if not half:
        untried.append("fp16")
    is_runtime = side.engine is ONNX_RUNTIME
    if is_runtime and side.feeding.get("io") != "binding":
        untried.append("I/O binding (add io=binding to the target)")
    if side.threads == 1 and not side.engine.takes_one_file:
        untried.append("several threads (add threads=4)")
    variables = ", ".join(f"{name}={value}" for name, value in runtime_variables().items())
    return [
        f"Not tried: {', '.join([*untried, 'the C API (see --check)' if is_runtime else 'other inputs'])}.",
        f"Set in the environment: {variables}." if variables else "No ORT_* variable is set.",
    ]


def state_not_tried(likely: Sequence[str]) -> list[str]:
    if not likely:
        return []
    flags = " ".join(f"--state {spec}" for spec in likely[:STATES_NAMED])
    more = f", and so for {len(likely) - STATES_NAMED} more" if len(likely) > STATES_NAMED else ""
    return [f"Not tried: feeding each side its own state, which can drift. An output looks like one: {flags}{more}."]
