"""The one test that can clear the target: is each subgraph of the model right when it is given identical inputs?

In A -> B -> C, each of the three is fed what the reference fed it, and its result becomes an output, so one session
tries them all and no error is handed on. The model is cut in three ways. Two overlap, so that no fusion slips between
them. The third has each node alone, so that none hides behind a neighbour that damps or amplifies its error.
"""

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from onnx import ValueInfoProto

from .. import thresholds
from ..model import cut, graph, tensors
from ..model.case import Case
from ..model.cut import Edge, Style
from ..oracle.comparator import Comparator, Comparison
from ..oracle.recording import as_outcome
from ..runtime.runner import Outcome
from ..standalone.compare import Difference, Tolerance, difference
from ..values import slots
from . import step_functions

SUBGRAPHS = 48
LEAST_NODES = 12  # with two offsets, any six consecutive nodes lie together in one subgraph
SMALL_MODEL = 200  # nodes; in a larger one, only nodes of subgraphs with an unusual error are tried alone
BUILDS_UP = 100  # a whole model's error may be this many times that of its worst subgraph
SESSION_BYTES = 384 << 20  # of recorded values
MOST_SESSIONS = 4  # for one way of cutting; a model with larger values is searched as a whole
SUSPECTS_ACROSS_QUANTIZERS = 3
MOST_BODIES = 8
SUSPECTS = 16  # the most suspects from one session
SUSPECTS_ALIKE = 2  # the most suspects from one session that have the same operators


class SubgraphTest:
    """A subgraph test finds the subgraphs that are off, and remembers what its sessions have shown."""

    def __init__(self, comparator: Comparator, random: Collection[str]) -> None:
        """Start a test. `random` names the nodes that draw random numbers."""
        self._random = set(random)
        self._comparator = comparator
        self._wrong: dict[bytes, list[str] | None] = {}
        self.errors: dict[str, float] = {}  # by value, from the first way of cutting that shows a wrong one
        self._has_shown_a_wrong_one = False
        self.flipped: list[str] = []  # the step functions whose results differ
        self.slow_and_right: set[str] = set()  # the nodes with bodies that need not run on their recorded values again
        self.suspected: list[frozenset[str]] = []  # the nodes' names, for each subgraph that is off
        self.were_tried = False  # whether any way of cutting has run to its end
        self.were_too_many = False  # whether some subgraphs that are off were left unexamined
        self.has_overflow = False  # set by the caller, once a suspect has turned out to overflow

    def find_suspects(
        self, case: Case, outputs: Sequence[str], relative_error: float, is_thorough: bool
    ) -> Iterator[Case]:
        """Yield the subgraphs behind these outputs that are off, the worst first. No session runs before it is needed.

        `relative_error` is that of the whole model. Unless the test `is_thorough`, as it is for a model that fails, one
        way of cutting is enough where its subgraphs account for that error.
        """
        if is_thorough:
            yield from self._bodies(case, outputs)
            case, outputs = self._without_slow_bodies(case, outputs)
        first, second = self._overlapping_edges(case, outputs)
        yield from self._find_off(case, outputs, first)
        errors = dict(self.errors)
        is_accounted_for = relative_error < BUILDS_UP * max(errors.values(), default=0)
        if second != first and (is_thorough or not is_accounted_for):
            yield from self._find_off(case, outputs, second)

        single_nodes, ends = self._edges(case, outputs, 1), outputs
        # The faintest error can flip a label, so after a flip all nodes are tried alone, even in a large model.
        is_partial = len(case.nodes) > SMALL_MODEL and math.isfinite(relative_error)
        if is_partial:
            ends = self._unusual_ends(errors)
            inside = {index for end in ends for index in _subgraph_behind(case, end, first)}
            single_nodes = {edge for edge in single_nodes if edge.reader in inside}
        # After an overflow the whole model is built in float32, which shows any bug that is left.
        is_affordable = (is_thorough and not self.has_overflow) or not self._comparator.target.side.facts.builds
        if single_nodes not in (first, second) and ends and is_affordable:
            yield from self._find_off(case, ends, single_nodes, is_partial)
        has_quantizers = any(node.op_type == "QuantizeLinear" for node in case.nodes)
        if is_thorough and self._comparator.excuses and has_quantizers:
            yield from self._across_quantizers(case, outputs)

    def _unusual_ends(self, errors: Mapping[str, float]) -> list[str]:
        """Return the results of the few subgraphs whose errors are largest, and more than their types' rounding."""
        tolerance = self._comparator.tolerance.share
        least = thresholds.FLOAT32_ROUNDING if tolerance < thresholds.FLOAT16_TOLERANCE else tolerance / 5
        unusual = [end for end, error in errors.items() if least < error < math.inf]
        return sorted(unusual, key=errors.__getitem__)[-SUSPECTS:]

    def _bodies(self, case: Case, outputs: Sequence[str]) -> Iterator[Case]:
        """Yield each If, Loop and Scan that may be off when it runs alone, twice, in a session of its own.

        An engine plans a body's memory apart from the main graph's. A body that reads stale memory may do no harm in a
        session whose many outputs keep every buffer alive, or in a session's first run.
        """
        if self._comparator.target.side.facts.builds or len(case.nodes) <= LEAST_NODES:
            return
        causes = (index for index in sorted(case.ancestors(outputs)) if case.nodes[index].name not in self._random)
        for index in itertools.islice((index for index in causes if graph.has_bodies(case.nodes[index])), MOST_BODIES):
            alone = cut.keep(case, [index], self._comparator.fetch, Style())
            twice = slots.run_twice(alone) if len(alone.feeds) == 1 else alone
            first_run = self._comparator.trial_unless_exact(alone, twice)
            if first_run is None:
                # With a constant as its condition, an engine may merge the body into the nodes around it.
                stays_apart = case.nodes[index].input[0] in alone.feeds[0]
                if stays_apart and self._comparator.recorder.slow_outcome(alone):
                    self.slow_and_right.add(case.nodes[index].name)
                continue
            if first_run.mismatch and twice is not alone:
                yield alone  # its values are recorded, which spares the reference its runs
            yield twice

    def _without_slow_bodies(self, case: Case, outputs: Sequence[str]) -> tuple[Case, Sequence[str]]:
        """Pin the slow nodes that are right. Return the rest, and the outputs together with what those nodes read."""
        rest = cut.without(case, self.slow_and_right, self._comparator.fetch) if self.slow_and_right else None
        if rest is None:
            return case, outputs
        pinned = (index for index in case.ancestors(outputs) if case.nodes[index].name in self.slow_and_right)
        wanted = {*outputs, *(name for index in pinned for name in case.reads[index])}
        ends = [name for name in rest.producers if name in wanted]
        return (rest, ends) if ends else (case, outputs)

    def _across_quantizers(self, case: Case, outputs: Sequence[str]) -> Iterator[Case]:
        """Yield subgraphs that hold whole quantizers, and are off by more than the steps that those may flip.

        An integer kernel needs the quantizers on both its sides, and an optimizer may merge two that follow each other.
        """
        steps = replace(
            self._comparator,
            tolerance=Tolerance(share=thresholds.TOLERANCE_ACROSS_QUANTIZERS),
            float32_tolerance=None,
            excuses=_is_few_steps,
        )
        across = SubgraphTest(steps, self._random)
        for offset in (0, LEAST_NODES // 2):
            edges = self._edges(case, outputs, LEAST_NODES, offset)
            yield from itertools.islice(across._find_off(case, outputs, edges), SUSPECTS_ACROSS_QUANTIZERS)

    def find_shorter(self, case: Case, output: str) -> Iterator[Case]:
        """Return the suspects in a case that is itself a subgraph, for a search to try."""
        if len(case.nodes) > 2 * LEAST_NODES:
            cuttings = self._overlapping_edges(case, [output])
            return (subgraph for edges in cuttings for subgraph in self._find_off(case, [output], edges))
        return itertools.islice(self._find_off(case, [output], self._edges(case, [output], 1)), 1)

    def _overlapping_edges(self, case: Case, outputs: Sequence[str]) -> tuple[set[Edge], set[Edge]]:
        """Return two sets of edges that cut the case into subgraphs which overlap.

        No step function lies inside a subgraph, since it could turn the rounding before it into any difference.
        """
        count = len(case.nodes)
        size = max(LEAST_NODES, count // SUBGRAPHS) if count > 2 * LEAST_NODES else 2 * count + 2
        first, second = (self._edges(case, outputs, size, offset) for offset in (0, size // 2))
        every = self._edges(case, outputs, 1)
        near_steps = {name for index, name in every if step_functions.holds_step(case.nodes[index])}
        wanted = sorted(near_steps | {name for _, name in first}, key=case.producers.__getitem__)
        for batch in self._batches(case, wanted)[:1]:  # in one go, since each recording opens much of the model
            self._comparator.fetch(case, batch)
        before_steps: set[Edge] = set()
        if self._comparator.excuses:
            before_steps = every & set(step_functions.step_edges(case, self._comparator.fetch))
        steps = {index for index, _ in before_steps}
        return first | {edge for edge in every if case.producers[edge.value] in steps}, second | before_steps

    def _edges(self, case: Case, outputs: Sequence[str], size: int, offset: int = 0) -> set[Edge]:
        """Return the edges between subgraphs of `size` nodes. What comes from weights alone stays with its reader."""
        causes, random = case.ancestors(outputs), self._random_values(case)
        cuttable = (case.varying & case.producers.keys()) | random
        in_order = [
            index for index in case.order if index in causes and not cuttable.isdisjoint(case.nodes[index].output)
        ]
        subgraph = {index: (position + offset) // size for position, index in enumerate(in_order)}
        return {
            Edge(index, name)
            for index in causes
            for name in case.reads[index]
            if name in random or (name in cuttable and subgraph[case.producers[name]] != subgraph[index])
        }

    def _random_values(self, case: Case) -> set[str]:
        """Return the names of the random values, which are fed like inputs and are not compared."""
        return {name for node in case.nodes if node.name in self._random for name in node.output if name}

    def _find_off(
        self, case: Case, outputs: Sequence[str], edges: set[Edge], is_partial: bool = False
    ) -> Iterator[Case]:
        """Cut the case at these edges, and yield the subgraphs that are off.

        With `is_partial`, the edges lie only in some subgraphs, and what these read from elsewhere is not judged.
        """
        if not edges and not any(map(step_functions.holds_step, case.nodes)):
            self.were_tried = True
            yield case
            return
        readers = {index for index, _ in edges}
        results = {name for _, name in edges if not is_partial or case.producers[name] in readers}
        results |= set(outputs) & case.producers.keys()
        ends = sorted(results - self._random_values(case), key=case.producers.__getitem__)
        batches, errors = self._batches(case, ends), dict[str, float]()
        ran = bool(batches)
        for batch in batches:
            wrong = self._find_wrong_ends(case, batch, edges, errors)
            if not self.errors or (wrong and not self._has_shown_a_wrong_one):
                self.errors, self._has_shown_a_wrong_one = errors, bool(wrong)
            ran = ran and wrong is not None
            alike: Counter[tuple[str, ...]] = Counter()
            off = dict.fromkeys(_subgraph_behind(case, end, edges) for end in wrong or ())
            self.suspected += [frozenset(case.nodes[index].name for index in nodes) for nodes in off]
            for nodes in off:
                operators = tuple(case.nodes[index].op_type for index in nodes)
                if alike.total() == SUSPECTS:
                    self.were_too_many = True
                elif alike[operators] < SUSPECTS_ALIKE:
                    alike[operators] += 1
                    yield cut.keep(case, nodes, self._comparator.fetch, Style())
        self.were_tried = self.were_tried or ran

    def _batches(self, case: Case, ends: Sequence[str]) -> list[Sequence[str]]:
        """Split the values into batches that each fit one session, or return no batch if that takes too many.

        The size of all values is estimated from the first few.
        """
        sample = self._comparator.fetch(case, ends[:4]).values()
        mean_bytes = sum(array.nbytes for value in sample for array in value.arrays) / max(len(sample), 1)
        size = max(int(SESSION_BYTES / max(mean_bytes, 1)), 1)
        batches = [ends[start : start + size] for start in range(0, len(ends), size)]
        return batches if len(batches) <= MOST_SESSIONS else []

    def _find_wrong_ends(
        self, case: Case, ends: Sequence[str], edges: set[Edge], errors: dict[str, float]
    ) -> list[str] | None:
        """Run the subgraphs behind `ends` in one session, and return the ends that are off.

        Their errors are added to `errors`. None means that the target does not run the subgraphs.
        """
        readers = {index for end in ends for index in _subgraph_behind(case, end, edges)}
        pinned = sorted(edge for edge in edges if edge.reader in readers)
        values = self._comparator.fetch(case, [*(name for _, name in pinned), *ends])
        ends = [end for end in ends if end in values]
        together = _with_outputs(cut.pin(case, [edge for edge in pinned if edge.value in values], values), ends)
        key = hashlib.sha256(together.serialized).digest()
        if key not in self._wrong:
            compared = self._run_and_compare(together, as_outcome(values, ends)) if ends else None
            self._wrong[key] = None if compared is None else self._beyond_tolerance(case, together, compared, edges)
            self._note_errors(case, compared or [], errors)
        return self._wrong[key]

    def _beyond_tolerance(
        self, case: Case, together: Case, compared: Sequence[Comparison], edges: set[Edge]
    ) -> list[str]:
        """Return the ends of the subgraphs that are off by more than their own types allow, the worst first."""
        comparator = self._comparator
        counted = []
        after_rounding: set[int] = set()
        if comparator.excuses:
            after_rounding = {index for index, _ in set(step_functions.step_edges(case, comparator.fetch)) - edges}
        types = self._types(case) if comparator.float32_tolerance else {}
        for one in compared:
            index = case.producers[one.output]
            # One tie can change all that is selected, and how much. But on identical operands there is no such excuse.
            if index in after_rounding and step_functions.selects(case.nodes[index]):
                continue
            nodes = _subgraph_behind(case, one.output, edges) if comparator.float32_tolerance else ()
            if comparator.float32_tolerance and not _computes_in_half(case, nodes, types):
                one = one._replace(difference=difference(one.expected, one.actual, comparator.float32_tolerance))
            counted.append(one)
        return [one.output for one in comparator.wrong(together, counted)]

    def _types(self, case: Case) -> dict[str, int]:
        """Return the element types of the values that are fed or computed."""
        fed = {value.name: value.type.tensor_type.elem_type for value in case.model.graph.input}
        return fed | self._comparator.recorder.types(case)

    def _run_and_compare(self, together: Case, recorded: Outcome) -> list[Comparison] | None:
        """Run the joined subgraphs and compare each output, or return None if the target does not run them."""
        comparator = self._comparator
        is_recorded = comparator.reference is None or comparator.recorder.records_as(comparator.reference.side)
        if is_recorded and comparator.repeat == 1:  # a trial would compare all these large outputs a second time
            once = comparator.outcome(comparator.target, together)
            comparator.shortages.extend([once.fault] if once.fault and once.fault.out_of_resources else [])
            return None if once.fault else list(comparator.compare(together.outputs, recorded.runs, once.runs))
        actual = (comparator.run_against(together, recorded) if is_recorded else comparator.trial(together)).outcomes
        if "target" not in actual or actual["target"].fault:
            return None
        return list(comparator.compare(together.outputs, actual["reference"].runs, actual["target"].runs))

    def _note_errors(self, case: Case, compared: Sequence[Comparison], errors: dict[str, float]) -> None:
        """Add each output's relative error to `errors`, and remember the step functions that have flipped."""
        for one in compared:
            errors[one.output] = max(errors.get(one.output, 0), one.difference.share)
            node = case.nodes[case.producers[one.output]]
            if one.difference.gap and step_functions.holds_step(node) and node.name not in self.flipped:
                self.flipped.append(node.name)


def _subgraph_behind(case: Case, end: str, edges: set[Edge]) -> tuple[int, ...]:
    """Return the nodes that compute this value from the nearest cuts."""
    found, waiting = set(), [case.producers[end]]
    while waiting:
        index = waiting.pop()
        if index not in found:
            found.add(index)
            uncut = (name for name in case.reads[index] if Edge(index, name) not in edges)
            waiting += [case.producers[name] for name in uncut if name in case.producers]
    return tuple(sorted(found))


def _computes_in_half(case: Case, nodes: Sequence[int], types: Mapping[str, int]) -> bool:
    values = (name for index in nodes for name in (*case.reads[index], *case.nodes[index].output))
    has_bodies = any(graph.has_bodies(case.nodes[index]) for index in nodes)  # their types are not known
    return has_bodies or any(types.get(name) in tensors.HALF_TYPES for name in values)


def _is_few_steps(case: Case, output: str, found: Difference) -> bool:
    """Return whether whole numbers differ by no more than a few flipped quantizers would make them."""
    return found.kind == "values" and math.isinf(found.share) and found.gap <= thresholds.MOST_QUANTIZER_STEPS


def _with_outputs(case: Case, names: Sequence[str]) -> Case:
    """Return the case with only these outputs. A state is fed as it was recorded."""
    model, declared = graph.copy_of(case.model), {value.name: value for value in case.model.graph.output}
    graph.assign(model.graph.output, [declared.get(name) or ValueInfoProto(name=name) for name in names])
    graph.prune(model)
    return replace(case.edited(model, same_values=True), state={})
