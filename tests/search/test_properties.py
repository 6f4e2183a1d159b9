"""Random graphs with branches, bodies and functions, a planted fault, and an injected oracle."""

import random
from pathlib import Path

import numpy as np
import onnx
import pytest

from reducer.model import cut, graph
from reducer.oracle.comparator import Comparator
from reducer.oracle.failure import Failure, Status, Trial
from reducer.oracle.recording import Recorder
from reducer.privacy import rebuild
from reducer.runtime.pool import Pool
from reducer.runtime.runners import runner_for
from reducer.runtime.sides import Side
from reducer.search import table
from reducer.search.state import FailingCase, Oracle, Search
from reducer.standalone.compare import Tolerance
from reducer.values import slots
from tests import support

SHAPE = "float[5,7]"
PATTERNS = [["Erf"], ["Erf", "Softsign"], ["Atan", "Erf", "Softsign"]]


class Graph:
    def __init__(self, seed):
        self.random, self.count, self.functions, self.weights = random.Random(seed), 0, [], {}
        self.pattern = self.random.choice(PATTERNS)

    def name(self):
        self.count += 1
        return f"private_{self.count}"

    def scope(self, values, length, depth, planted, may_have_weights=True):
        """Text for some nodes, and the name of their result. Each node reads the one before, so none is dead."""
        lines, values = [], list(values)
        plant_at = self.random.randrange(length) if planted else -1
        for position in range(length):
            last, other, out, here = values[-1], self.random.choice(values), self.name(), position == plant_at
            kind = self.random.choice(
                ["If", "Loop", "call", "plain", "plain"] if depth and (here or position % 4 == 0) else ["plain"]
            )
            if kind == "If":
                (a, p), (b, q) = (self.scope(values, 3, depth - 1, flag, may_have_weights) for flag in (here, False))
                go = self.name()
                lines.append(f"{go} = Constant <value = bool {{1}}> ()")
                lines.append(
                    f"{out} = If ({go}) <then_branch = a () => ({SHAPE} {p}) {{ {a} }}, else_branch = b () => ({SHAPE} {q}) {{ {b} }}>"
                )
            elif kind == "Loop":
                trips, i, c, more, state = (self.name() for _ in range(5))
                body, result = self.scope([*values, state], 3, depth - 1, here, may_have_weights)
                lines.append(f"{trips} = Constant <value = int64 {{3}}> ()")
                head = f"(int64 {i}, bool {c}, {SHAPE} {state}) => (bool {more}, {SHAPE} {result})"
                lines.append(
                    f'{out} = Loop ({trips}, "", {last}) <body = b {head} {{ {more} = Identity ({c}) {body} }}>'
                )
            elif kind == "call":
                body, result = self.scope(["given"], 3, depth - 1, here, False)
                self.functions.append(
                    f'<domain: "private", opset_import: ["" : 17, "private" : 1]> F{out} (given) => ({result}) {{ {body} }}'
                )
                lines.append(f"{out} = private.F{out} ({last})")
            elif here:
                for op_type in self.pattern:
                    out = self.name()
                    lines.append(f"{out} = {op_type} ({last})")
                    last = out
            elif may_have_weights and self.random.random() < 0.3:
                self.weights[f"{out}_w"] = support.noise(7, seed=self.count)
                lines.append(f"{out} = Mul ({last}, {out}_w)")
            else:
                lines.append(
                    self.random.choice(
                        [f"{out} = Add ({last}, {other})", f"{out} = Tanh ({last})", f"{out} = Cos ({last})"]
                    )
                )
            values.append(out)
        return "\n".join(lines), values[-1]

    def model(self):
        body, result = self.scope(["private_x"], self.random.randint(4, 60), 2, True)
        text = f"g ({SHAPE} private_x) => ({SHAPE} {result}) {{ {body} }}\n" + "\n".join(self.functions)
        return support.parse(text, domains={"private": 1}, **self.weights)


def has_chain(case, pattern):
    producers = {name: node for node in graph.all_nodes(case.model) for name in node.output}

    def ends(node, rest):
        return (
            bool(node)
            and node.op_type == rest[-1]
            and (len(rest) == 1 or ends(producers.get(node.input[0]), rest[:-1]))
        )

    return any(ends(node, pattern) for node in producers.values())


@pytest.fixture
def runner(workers_in_this_process):
    with Pool() as pool:
        yield runner_for(Side("cpu", "none"), "reference", pool)


def reduced(case, pattern, runner):
    recorder = Recorder([runner], Path(), 60)
    comparator = Comparator(runner, runner, recorder, Tolerance(), 60)

    def test(candidate):
        fails = has_chain(candidate, pattern) and comparator.empty_outputs(candidate) is not None
        return Trial(Status.FAILED, Failure("crash")) if fails else Trial(Status.PASSED)

    search = Search(
        FailingCase(case, Failure("crash"), confirmed=False), Oracle(test, recorder.fetch, comparator.empty_outputs)
    )
    search.run(table.CUT)
    search.run(table.REWRITE)
    return rebuild.rebuild(cut.declare_edges(search.best, recorder.fetch), False, False).case


@pytest.mark.parametrize("seed", range(40))
def test_the_result_is_valid_minimal_synthetic_and_repeatable(seed, runner):
    planted, feed = Graph(seed), {"private_x": support.noise(5, 7)}
    case, _ = support.as_case(planted.model(), feed)
    result = reduced(case, planted.pattern, runner)

    onnx.checker.check_model(result.model, full_check=True)
    assert [node.op_type for node in graph.all_nodes(result.model)] == planted.pattern
    originals = np.concatenate([array.ravel() for array in (*feed.values(), *planted.weights.values())])
    assert not any(np.isin(array, originals).any() for slot in slots.slots(result) for array in slot.arrays)
    assert b"private" not in result.serialized
    assert reduced(case, planted.pattern, runner).serialized == result.serialized
    again, _ = support.as_case(result.model, *result.feeds)
    assert reduced(again, planted.pattern, runner).serialized == result.serialized
