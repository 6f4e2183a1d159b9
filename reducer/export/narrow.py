"""Cut a module down to the steps whose export fails, and take all that is the user's out of those.

Whatever is replaced becomes the first entry of a fixed list with which the export still fails. So the result says
nothing of the user's own values beyond that.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..thresholds import FLOAT32_TOLERANCE, LARGE_ERRORS
from ..values import policy
from .program import Operand, Program, Read, Step, literal
from .trials import Exporter, Lab, NewExport

MOST_EXPORTS = 80  # for one stage
FEW_STEPS = 12
PLAIN_SIZES = (2, 3, 4, 5, 6, 7, 8, *(2**power for power in range(4, 31)))
PLAIN_FLOATS = (0.5, 2.0, 1.0, 0.25, 4.0, 8.0, 0.1, 10.0, 0.01, 100.0, 1e-5, 1e4)
SIZES_TRIED = 10  # for one number, among those with which PyTorch runs
PLAINEST_DRAWS = {"float": "torch.randn({shape})", "int": "torch.randint(0, 2, {shape})"}
PLAINEST_DRAWS["bool"] = "torch.rand({shape}) < 0.5"
NO_WORD = "text"


@dataclass
class Narrowing:
    """A narrowing holds the simplest program so far whose export fails as a module's has."""

    lab: Lab
    exporter: Exporter
    failure: NewExport  # the module's
    best: Program
    should_stop: Callable[[], bool]
    latest: NewExport | None = None  # of `best`, once that has been seen to fail
    _exports: int = 0

    def attempt(self, program: Program) -> bool:
        """Make a program the best one if it fails in the same way."""
        if self._exports >= MOST_EXPORTS or self.should_stop():
            return False
        export = self.lab.export_program(program, self.exporter)
        self._exports += export.status != "unknown"
        if not export.fails_like(self.failure) or not self._is_as_telling(export):
            return False
        self.best, self.latest = program, export
        return True

    def _is_as_telling(self, export: NewExport) -> bool:
        """Return whether a difference has neither shrunk to rounding nor come from a NaN of our own making."""
        if export.status != "wrong":
            return True
        is_large = export.relative_error > min(LARGE_ERRORS[-1], self.failure.relative_error / 4)
        if self.latest and is_wrong_in_a_script(self.latest) and not is_wrong_in_a_script(export):
            return False
        return is_large and (_is_finite(export.wanted) or not _is_finite((self.latest or export).wanted))

    def find_steps(self, likely: Sequence[str] = ()) -> bool:
        """Cut the program down to the fewest steps, and return whether any fail. `likely` functions are tried first."""
        steps = list(self.best.steps)
        hinted = [step for step in steps if step.name in likely]
        if hinted and self._keep(hinted):
            steps = hinted
        while len(steps) > 1 and (half := next(filter(self._keep, _halves(steps)), None)):
            steps = half
        if not steps or not (self.latest or self._keep(steps)):
            return False
        if len(steps) > 1:  # the steps that fail lie on both sides of the middle
            steps = self._trim(self._trim(steps, lambda some, count: some[count:]), lambda some, count: some[:-count])
        for step in steps[1:-1] if len(steps) <= FEW_STEPS else ():
            self._keep([other for other in self.best.steps if other is not step])
        return True

    def _keep(self, steps: Sequence[Step]) -> bool:
        return self.attempt(replace(self.best, steps=steps))

    def _trim(self, steps: list[Step], without: Callable[[list[Step], int], list[Step]]) -> list[Step]:
        count = len(steps) // 2
        while count:
            if count < len(steps) and self._keep(without(steps, count)):
                steps = without(steps, count)
            else:
                count //= 2
        return steps

    def make_plain(self, allows_ties: bool) -> None:
        """Replace the texts, the tensors, the sizes and the other numbers, as far as the export still fails.

        Without `allows_ties`, only the plainest values are drawn, among which no two floats are equal.
        """
        self._exports = 0
        self._replace_texts()
        drawn = self.best.with_operands(
            {one.position: _drawn(one.operand, _draws(one.operand)[0]) for one in self.best.inputs.values()}
        )
        if not self.attempt(drawn) and allows_ties:
            self._draw_one_by_one()
        if all(one.operand.draw for one in self.best.inputs.values()):
            self._shrink()
        self._replace_floats()

    def _replace_texts(self) -> None:
        """Respell an equation, and replace each text that PyTorch does not insist on. The others are its own words."""
        for text in dict.fromkeys(leaf for leaf in leaves(self.best) if isinstance(leaf, str)):
            other = _respelled(text) if self._is_equation(text) else NO_WORD
            changed = _with_leaf(self.best, text, other)
            if other != text and self.lab.run_program(changed):
                self.attempt(changed)

    def is_own_text(self, text: str) -> bool:
        """Return whether a text in the best program may be the user's own."""
        if self._is_equation(text) or text == NO_WORD:
            return text not in (_respelled(text), NO_WORD)
        return self.lab.run_program(_with_leaf(self.best, text, NO_WORD))

    def is_size(self, number: int) -> bool:
        """Return whether a whole number among the arguments is a size: PyTorch takes no number next to it."""
        others = (_resized(self.best, {abs(number): abs(number) + step}, in_shapes=False) for step in (-1, 1))
        return not any(map(self.lab.run_program, others))

    def _is_equation(self, text: str) -> bool:
        return any(step.name == "einsum" and text in step.leaves for step in self.best.steps)

    def _draw_one_by_one(self) -> None:
        for one in self.best.inputs.values():
            candidates = (
                self.best.with_operands({one.position: _drawn(one.operand, draw)}) for draw in _draws(one.operand)
            )
            next(filter(self.attempt, candidates), None)

    def _shrink(self) -> None:
        """Make each number above two plain, in all shapes and arguments together, and then in either alone."""
        numbers = large_numbers(self.best)
        ranked = dict(zip(sorted(numbers), PLAIN_SIZES))
        for sizes in (dict.fromkeys(numbers, 2), ranked):
            if numbers and sizes != {number: number for number in numbers} and self.attempt(_resized(self.best, sizes)):
                break
        for in_shapes, in_arguments in ((True, True), (True, False), (False, True), (True, True)):
            for number in large_numbers(self.best):
                # A number that is not on the list goes even for a larger one, since it may be the user's own.
                most = number - 1 if number in PLAIN_SIZES else 2 * number
                if number > policy.SMALL or (in_shapes and in_arguments):
                    sizes_to_try = itertools.takewhile(most.__ge__, PLAIN_SIZES)
                    candidates = (_resized(self.best, {number: size}, in_shapes, in_arguments) for size in sizes_to_try)
                    running = (
                        one for one in candidates if one.source() != self.best.source() and self.lab.run_program(one)
                    )
                    next(filter(self.attempt, itertools.islice(running, SIZES_TRIED)), None)

    def _replace_floats(self) -> None:
        floats = (leaf for leaf in leaves(self.best) if isinstance(leaf, float) and math.isfinite(leaf))
        for number in dict.fromkeys(number for number in floats if not policy.is_plain_number(number)):
            for plain in (math.copysign(size, number) for size in PLAIN_FLOATS):
                changed = _with_leaf(self.best, number, plain)
                if plain == number or self.attempt(changed):
                    break

    def write_out_real_values(self) -> None:
        """Write the small tensors that no draw could stand in for into the program, number by number."""
        real = [one for one in self.best.inputs.values() if not one.operand.draw and one.operand.values is not None]
        texts = {
            one.position: f"torch.tensor({literal(one.operand.values)}, dtype=torch.{one.operand.type})" for one in real
        }
        if real:
            self.attempt(
                self.best.with_operands({one.position: replace(one.operand, draw=texts[one.position]) for one in real})
            )


def is_wrong_in_a_script(export: NewExport) -> bool:
    """Return whether the plain comparison of repro.py sees the difference."""
    return any(
        want.shape != got.shape or not np.allclose(got, want, FLOAT32_TOLERANCE, FLOAT32_TOLERANCE, equal_nan=True)
        for want, got in zip(export.wanted, export.got)
    )


def leaves(program: Program) -> list[Any]:
    """Return the numbers, texts and other plain values in a program's arguments."""
    return [leaf for step in program.steps for leaf in step.leaves if not isinstance(leaf, Read)]


def large_numbers(program: Program) -> list[int]:
    """Return the sizes above two of the whole numbers in a program's shapes and arguments, the largest first."""
    sizes = {size for one in program.inputs.values() for size in one.operand.shape}
    sizes |= {abs(leaf) for leaf in leaves(program) if type(leaf) is int and not policy.is_open_end(leaf)}
    return sorted((size for size in sizes if size > 2), reverse=True)


def _with_leaf(program: Program, old: Any, new: Any) -> Program:
    return program.with_leaves(lambda leaf: new if type(leaf) is type(old) and leaf == old else leaf)


def _resized(program: Program, sizes: dict[int, int], in_shapes: bool = True, in_arguments: bool = True) -> Program:
    def resized(leaf: Any) -> Any:
        if type(leaf) is not int or abs(leaf) not in sizes:
            return leaf
        return sizes[leaf] if leaf > 0 else -sizes[-leaf]

    if in_shapes:
        inputs = program.inputs.values()
        program = program.with_operands(
            {one.position: replace(one.operand, shape=list(map(resized, one.operand.shape))) for one in inputs}
        )
    return program.with_leaves(resized) if in_arguments else program


def _drawn(operand: Operand, draw: str) -> Operand:
    if operand.type not in ("float32", "int64", "bool"):
        draw = f"({draw}).to(torch.{operand.type})"
    return replace(operand, draw=draw)


def _draws(operand: Operand) -> list[str]:
    """Return the ways to draw a tensor, the plainest first. Its own range only decides which are worth a try."""
    if operand.type == "bool":
        return [
            PLAINEST_DRAWS["bool"],
            "torch.zeros({shape}, dtype=torch.bool)",
            "torch.ones({shape}, dtype=torch.bool)",
        ]
    largest = max(abs(operand.least), abs(operand.most), 1)
    reach = 2 ** math.ceil(math.log2(largest))
    if "float" not in operand.type:
        ranges = [(1, 3), (0, 4), (1, 8), (0, 1)] + [(-1, 2), (-2, 0), (-8, 8), (-4, -2)] * (operand.least < 0)
        ranges += [(reach // 2, reach), (-reach, reach)] * (8 < reach < 2**62)
        draws = [f"torch.randint({least}, {most}, {{shape}})" for least, most in ranges]
        return [
            PLAINEST_DRAWS["int"],
            *draws,
            "torch.arange({size}).reshape({shape})",
            "torch.randperm({size}).reshape({shape})",
        ]
    normal = PLAINEST_DRAWS["float"]
    draws = [normal, "torch.rand({shape})", "torch.rand({shape}) + 1", "-torch.rand({shape})", f"{normal} * 8"]
    draws += ["torch.randint(-4, 5, {shape}) / 2", "torch.randint(0, 2, {shape}) * 1.0", "torch.zeros({shape})"]
    draws += [f"{normal} * 128", f"{normal} / 1024", *[f"{normal} * {reach}", f"{normal} + {reach}"] * (reach > 128)]
    for special in operand.specials:
        draws.append(f'{normal}.masked_fill({PLAINEST_DRAWS["bool"]}, float("{special}"))')
        draws.append(f'torch.full({{shape}}, float("{special}"))')
    return draws


def _halves(steps: list[Step]) -> Iterator[list[Step]]:
    yield steps[: len(steps) // 2]
    yield steps[len(steps) // 2 :]


def _respelled(equation: str) -> str:
    """Return an equation with the letters a, b, c and so on, in the same alphabetical order."""
    letters = sorted(set(re.findall(r"[A-Za-z]", equation)))
    return equation.replace(" ", "").translate({ord(old): chr(ord("a") + at) for at, old in enumerate(letters)})


def _is_finite(arrays: Sequence[np.ndarray]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)
