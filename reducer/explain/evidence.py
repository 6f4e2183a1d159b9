"""Run the experiments on a repro that give evidence about its bug.

- `third_opinion` asks ONNX's own reference implementation which side is right.
- `optimized_graph` shows what ONNX Runtime's optimizers make of the repro.
- `find_twins` tries the same case with one change each, derived from the operators' schemas.
- `what_spares` and `is_spared_alike` tell two bugs in one operator apart, by the attributes that avoid them.
"""

import itertools
import re
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import AttributeProto, NodeProto, TensorProto, defs, helper

from ..cure.change import Change
from ..cure.rewrites import REWRITES, CannotRewrite, by_definition
from ..model import cut, edits, graph, tensors
from ..model.case import Case
from ..model.cut import Value
from ..model.graph import key_of, onnx_versions
from ..oracle.comparator import Comparator
from ..oracle.failure import Failure, Status, Trial
from ..oracle.validity import Specification
from ..runtime.providers import ONNX_REFERENCE
from ..runtime.runner import Outcome, Runner
from ..search.passes.shrink import SMALL
from ..standalone.compare import Tolerance, difference
from ..values import sizes, slots
from ..values.sizes import couplings
from .findings import Opinion, Twin

MOST_REWRITTEN = 4  # of a repro's nodes
TEXTS = {
    "reference": "onnx.reference agrees with the reference.",
    "target": "onnx.reference agrees with the target, so it is the reference that is wrong.",
    "both": "onnx.reference is within the tolerance of both results.",
    "neither": "onnx.reference agrees with neither result.",
}

SHOWN_TYPES = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.STRING)

MAX_TWINS = 12
WORDS_TO_TRY = 3

MOST_TRIED = 8


def ask_third_opinion(
    comparator: Comparator, case: Case, trial: Trial, specification: Specification, own: Case | None = None
) -> Opinion:
    """Ask ONNX's evaluator which side is right.

    `own` is the same case with the user's values and sizes. It is asked about too, since shrinking can expose a bug of
    the evaluator's.
    """
    try:
        onnx.checker.check_model(case.model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        text = "ONNX's strict type and shape check refuses the repro, so it may be outside the specification."
        return Opinion("invalid", text)
    if any(runner and runner.side.engine is ONNX_REFERENCE for runner in (comparator.reference, comparator.target)):
        return Opinion("unknown", "")  # no engine is evidence for itself
    found = _ask_evaluator(case, trial, comparator.tolerance, specification)
    if found.agrees_with != "target":
        return found
    trials = [(case, trial)]
    if own is not None:
        trials.append((own, comparator.trial(own)))
        if _ask_evaluator(*trials[-1], comparator.tolerance, specification).agrees_with in ("reference", "neither"):
            return Opinion("unknown", "onnx.reference gives no clear answer, since it changes sides with the sizes.")
    if any(_contradicts_itself(*pair, comparator, specification) for pair in trials):
        text = "onnx.reference has the target's fault too: it gives the reference's results once a node is rewritten."
        return Opinion("unknown", text)
    return found


def _contradicts_itself(case: Case, trial: Trial, comparator: Comparator, specification: Specification) -> bool:
    """Return whether the evaluator sides with the reference once a node is rewritten. It may have the target's bug."""
    # ONNX's definitions are left out, since some lose digits that the operators keep.
    exact = [name for name, rewrite in REWRITES.items() if rewrite is not by_definition]
    for name, node in product(exact, case.nodes[:MOST_REWRITTEN]):
        try:
            _, rewritten = Change(rewritten=((key_of(node), name),)).apply(comparator, case)
        except CannotRewrite:
            continue
        if _ask_evaluator(rewritten, trial, comparator.tolerance, specification).agrees_with == "reference":
            return True
    return False


def by_original(right_side: str, evaluators: Opinion) -> Opinion:
    """Return the opinion of the user's original, which ONNX's evaluator never outvotes."""
    if evaluators.agrees_with in (right_side, "invalid"):
        return evaluators
    text = f"The model that this one was made from gives the {right_side}'s results."
    if evaluators.agrees_with in ("reference", "target"):
        text += " onnx.reference has the other side's fault too."
    return Opinion(right_side, text, is_originals=True)


def _ask_evaluator(case: Case, trial: Trial, tolerance: Tolerance, specification: Specification) -> Opinion:
    evaluated = specification.evaluate(case, known_to_end=trial.expected is not None)
    if evaluated is None:
        return Opinion("unknown", "onnx.reference was not asked, since it might take too long.")
    if evaluated.fault:
        return Opinion("unknown", "onnx.reference cannot run the repro.")
    agreeing = [role for role, outcome in trial.outcomes.items() if _agree(outcome, evaluated, tolerance)]
    if len(agreeing) == 2:
        return Opinion("both", TEXTS["both"])
    if agreeing:
        return Opinion(agreeing[0], TEXTS[agreeing[0]])
    return Opinion("neither", TEXTS["neither"] if trial.expected else "onnx.reference runs the repro without an error.")


def _agree(outcome: Outcome, evaluated: Outcome, tolerance: Tolerance) -> bool:
    """Return whether a side has run, and all its outputs are within the tolerance of the evaluator's."""
    if outcome.fault:
        return False
    for side_run, evaluated_run in zip(outcome.runs, evaluated.runs):
        if any(difference(given, other, tolerance).kind for given, other in zip(side_run, evaluated_run)):
            return False
    return True


def read_optimized_graph(case: Case, runner: Runner, timeout: float | None) -> list[str]:
    """Return a line for each node that ONNX Runtime's optimizers make of the case, or none if it is not saved."""
    path = Path(tempfile.mkdtemp(dir=runner.pool.folder), "optimized.onnx")
    if replace(runner, optimized_path=path).open(case, timeout, None).fault or not path.exists():
        return []
    nodes = onnx.load(path, load_external_data=False).graph.node
    known = {"", *case.producers, *(name for names in case.reads for name in names)}
    # The names that optimizers make up would be the user's too, if they had saved an optimized model.
    made_up = dict.fromkeys(name for node in nodes for name in (*node.input, *node.output) if name not in known)
    renamed = {name: f"a{number}" for number, name in enumerate(made_up)}
    return [_format_node(node, renamed) for node in nodes]


def _format_node(node: NodeProto, renamed: dict[str, str]) -> str:
    inputs, outputs = (", ".join(renamed.get(name, name) for name in names) for names in (node.input, node.output))
    operator = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    shown = sorted((one for one in node.attribute if one.type in SHOWN_TYPES), key=lambda one: one.name)
    attributes = f" <{', '.join(f'{one.name} = {_format_value(one)}' for one in shown)}>" if shown else ""
    return f"{outputs} = {operator}{attributes} ({inputs})"


def _format_value(attribute: AttributeProto) -> str:
    if attribute.type == AttributeProto.STRING:
        return f'"{attribute.s.decode(errors="replace")}"'
    if attribute.type == AttributeProto.FLOAT:
        return f"{attribute.f:.5g}"
    return str(helper.get_attribute_value(attribute))


class Variant(NamedTuple):
    """A variant is the repro with one change."""

    change: str  # in words
    case: Case


def find_twins(
    case: Case, failure: Failure, comparator: Comparator, specification: Specification, sessions: int
) -> list[Twin]:
    """Try variants of the repro, about `sessions` at most, and return whether each one passes."""
    kinds = (
        _vary_sizes(case, comparator, specification),
        _vary_runs(case),
        _vary_attributes(case),
        _vary_operands(case),
        _vary_types(case),
    )
    found: list[Twin] = []
    for variant in _started_ahead(_take_turns(kinds), comparator):
        trial = comparator.trial(variant.case)
        tells_something = trial.status is not Status.UNKNOWN and not _passes_with_nothing(trial)
        if tells_something and _ran_on(comparator.target.side.provider, trial):
            found.append(Twin(variant.change, trial.passed))
        if len(found) >= sessions or len([twin for twin in found if twin.passes]) >= MAX_TWINS:
            break
    if len(case.feeds) == 1 and failure.is_mismatch and _passes_on_second_run(case, comparator):
        found.append(Twin("on a session's second run", True))
    return found


def _started_ahead(variants: Iterator[Variant], comparator: Comparator) -> Iterator[Variant]:
    """Yield the variants, while free lanes run the ones that come next."""
    waiting: deque[Variant] = deque()
    while current := waiting.popleft() if waiting else next(variants, None):
        for later in itertools.islice(variants, comparator.free_lanes()):
            comparator.start_trial(later.case)
            waiting.append(later)
        yield current


def _take_turns(kinds: Iterable[Iterator[Variant]]) -> Iterator[Variant]:
    """Yield one variant of each kind in turn, so that each kind of change gets some of the sessions."""
    for one_of_each in itertools.zip_longest(*kinds):
        yield from (variant for variant in one_of_each if variant)


def _ran_on(provider: str, trial: Trial) -> bool:
    """Return whether the provider took any node. A twin that it leaves to the CPU says nothing about it."""
    return trial.actual is not None and (not trial.actual.providers or provider in trial.actual.providers)


def _passes_with_nothing(trial: Trial) -> bool:
    """Return whether a twin passes with only empty outputs, in which nothing could be wrong."""
    outputs = [array for run in (trial.actual.runs if trial.actual else ()) for array in run]
    return trial.passed and bool(outputs) and not any(array.size for array in outputs)


def _passes_on_second_run(case: Case, comparator: Comparator) -> bool:
    trial = comparator.trial(slots.run_twice(case))
    if not (trial.failure and trial.expected and trial.actual) or trial.actual.fault:
        return False
    second = comparator.compare(case.outputs, trial.expected.runs[1:], trial.actual.runs[1:])
    return not any(one.difference.kind for one in second)


def _vary_sizes(case: Case, comparator: Comparator, specification: Specification) -> Iterator[Variant]:
    """Yield variants in which a size that had to stay large is one smaller, which shows the boundary."""
    everything = list(sizes.sizes(case))
    large = [size for size in everything if size.place == "dimension" and size.value > SMALL]
    first_of_each_value = {size.value: size for size in reversed(large)}
    for pivot in first_of_each_value.values():
        for coupling in couplings(pivot, everything):
            smaller = sizes.resize(case, coupling(pivot.value - 1))
            if comparator.empty_outputs(smaller) is not None and not specification.shapes_clash(smaller):
                where = f"axis {pivot.position} of {pivot.key}"
                yield Variant(f"with size {pivot.value - 1} in place of {pivot.value} ({where})", smaller)
                break


def _vary_runs(case: Case) -> Iterator[Variant]:
    if len(case.feeds) > 1:
        yield Variant("with the last inputs alone in a new session", slots.only_runs(case, [len(case.feeds) - 1]))


def _vary_attributes(case: Case) -> Iterator[Variant]:
    """Yield variants with one attribute changed.

    The attributes that the repro sets come first, since the search has found that they matter.
    """
    for is_set in (True, False):
        for index, node in enumerate(case.nodes):
            for name, value in other_values(case, node):
                if (graph.attribute(node, name) is not None) == is_set:
                    yield with_attribute(case, index, name, value)


def with_attribute(case: Case, index: int, name: str, value: str | int | None) -> Variant:
    """Return the variant in which a node's attribute has this value. None removes the attribute."""
    model = graph.copy_of(case.model)
    node = model.graph.node[index]
    is_only_one = [other.op_type for other in case.nodes].count(node.op_type) == 1
    where = node.op_type if is_only_one else f"{node.op_type} {node.name}"
    graph.retain(node.attribute, [attribute.name != name for attribute in node.attribute])
    if value is None:
        return Variant(f"without {name} on {where}", case.edited(model))
    node.attribute.append(helper.make_attribute(name, value))
    return Variant(f"with {name}={value} on {where}", case.edited(model))


def other_values(case: Case, node: NodeProto) -> Iterator[tuple[str, str | int | None]]:
    """Yield the name of an attribute and another value to try for it. None stands for leaving it out."""
    opset = case.opsets.get(node.domain, 1)
    schema = next((v for v in onnx_versions(node.domain, node.op_type) if v.since_version <= opset), None)
    if schema is None:
        yield from ((attribute.name, None) for attribute in node.attribute)
        return
    for name, described in sorted(schema.attributes.items()):
        given = graph.attribute(node, name)
        current = given or described.default_value
        if current.type == AttributeProto.STRING:
            words = _alternatives(schema, name, current.s.decode(errors="replace"))
            yield from ((name, word) for word in words[:WORDS_TO_TRY])
        elif current.type == AttributeProto.INT and current.i in (0, 1) and "type" not in name and name != "to":
            yield name, 1 - current.i
        elif given and not described.required:
            yield name, None


def _alternatives(schema: defs.OpSchema, name: str, current: str) -> list[str]:
    """Guess the other choices for a string attribute.

    Schemas list the choices only in prose, quoted or in capitals. That prose also quotes other attributes and operands,
    which are left out here, since the reference refuses a wrong guess only if it reads the attribute.
    """
    quoted = re.findall(r"""["'`](\w+)["'`]|\b([A-Z]{3,}(?:_[A-Z]+)*)\b""", schema.attributes[name].description)
    own_default = schema.attributes[name].default_value.s.decode()
    defaults = {other.default_value.s.decode() for other in schema.attributes.values()} - {own_default}
    no_choices = {current, *defaults, *schema.attributes, *(operand.name for operand in schema.inputs)}
    return [word for word in dict.fromkeys(map("".join, quoted)) if word not in no_choices]


def _vary_operands(case: Case) -> Iterator[Variant]:
    """Yield variants with each input as a constant, and with each constant as an input."""
    top_level = {tensor.name for tensor in case.model.graph.initializer} | set(case.feeds[0])
    for slot in slots.slots(case):
        if slot.key not in top_level or not slot.uses:
            continue
        model = graph.copy_of(case.model)
        graph.retain(model.graph.input, [value.name != slot.key for value in model.graph.input])
        graph.retain(model.graph.initializer, [tensor.name != slot.key for tensor in model.graph.initializer])
        if not model.graph.input:
            continue  # the runtime would fold it all
        operand = f"{slot.uses[0].node.op_type}'s {slot.uses[0].operand} ({slot.key})"
        if slot.place != "input":
            in_each_run = Value(slot.element_type, [slot.arrays[0] for _ in case.feeds])
            yield Variant(f"with {operand} as an input", cut.with_operands(case, model, {slot.key: in_each_run}))
        elif (fed := Value(slot.element_type, slot.arrays)).steady:
            constant = cut.with_operands(case, model, {slot.key: fed}, constants=[slot.key])
            yield Variant(f"with {operand} as a constant", constant)


def _vary_types(case: Case) -> Iterator[Variant]:
    used = edits.element_types(case)
    if half := used.intersection(tensors.HALF_TYPES):
        yield Variant("in float32", edits.retype(case, half, TensorProto.FLOAT))
    elif TensorProto.FLOAT in used and TensorProto.DOUBLE not in used:
        yield Variant("in float64", edits.retype(case, [TensorProto.FLOAT], TensorProto.DOUBLE))
    elif TensorProto.DOUBLE in used and TensorProto.FLOAT not in used:
        yield Variant("in float32", edits.retype(case, [TensorProto.DOUBLE], TensorProto.FLOAT))


class Sparing(NamedTuple):
    """A sparing is a value of an attribute with which some failing nodes pass. None leaves the attribute out."""

    operator: str
    attribute: str
    value: str | int | None

    def is_set_in(self, node: NodeProto) -> bool:
        if node.op_type != self.operator:
            return False
        given = graph.attribute(node, self.attribute)
        if given is None and self.value is not None:
            defaults = (schema.attributes.get(self.attribute) for schema in onnx_versions(node.domain, node.op_type))
            given = next((described.default_value for described in defaults if described), None)
        value = helper.get_attribute_value(given) if given is not None and given.type else None
        return (value.decode(errors="replace") if isinstance(value, bytes) else value) == self.value


def find_what_spares(comparator: Comparator, case: Case) -> list[Sparing]:
    """Return the changes of one attribute with which a failing case passes. Attributes that it sets go first."""
    changes = [(node, *change) for node in case.nodes for change in other_values(case, node)]
    changes.sort(key=lambda change: graph.attribute(change[0], change[1]) is None)
    tried = (Sparing(node.op_type, name, value) for node, name, value in itertools.islice(changes, MOST_TRIED))
    return [sparing for sparing in tried if spares(comparator, case, sparing)]


def spares(comparator: Comparator, case: Case, sparing: Sparing) -> bool:
    """Return whether the case passes with this value of the attribute."""
    for index, node in enumerate(case.nodes):
        if node.op_type == sparing.operator:
            case = with_attribute(case, index, sparing.attribute, sparing.value).case
    return comparator.trial(case).passed


def is_spared_alike(first: Sequence[Sparing], comparator: Comparator, second: Case) -> bool:
    """Return whether something that spares a first bug spares this second case too, or nothing spares either."""
    if first:
        return any(spares(comparator, second, sparing) for sparing in first)
    return not find_what_spares(comparator, second)
