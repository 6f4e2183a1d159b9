"""Bug or rounding? All the layers above ask this class, which runs the experiments in the files beside it."""

from dataclasses import dataclass, field, replace

from ..errors import OutOfTime
from ..model.case import Case
from ..model.edit.cut import PINNED
from ..oracle.failure import Failure
from ..oracle.recording import Recorder
from ..oracle.run import Oracle
from ..oracle.trial import Trial
from ..runtime import precision
from ..runtime.outcome import Runs
from ..runtime.runner import Runner
from ..runtime.sides import Side
from . import noise, number_types, overflow, step_functions, tf32
from .causes import Cause, Rounding

FLOAT32_NOISE = 1e-5  # below this share of an output's scale there is nothing to explain


@dataclass(frozen=True)
class RoundingJudge:
    oracle: Oracle
    recorder: Recorder
    lowered: str  # the coarser type in which a side computes float32 tensors, if any
    _in_float32: dict[bytes, Trial] = field(default_factory=dict, init=False)  # by fingerprint, without the outputs

    def aimed_at(self, side: Side) -> "RoundingJudge":
        return RoundingJudge(self.oracle.aimed_at(side), self.recorder, self.lowered)

    def in_low_precision(self, case: Case) -> bool:
        return bool(self.lowered) or number_types.has_half_types(case)

    def test(self, case: Case) -> Trial:
        """For a case with the user's values. The search for a cause comes after the cuts."""
        return tf32.excusing(self.oracle, case, self.oracle.observe(case))

    def test_other_values(self, case: Case) -> Trial:
        """Values of our own could make a difference that is only rounding, and so not the user's failure."""
        trial = self.test(case)
        return trial.excused("rounding") if self.cause(case, trial) else trial

    def test_steadied(self, case: Case) -> Trial:
        """For a whole model, with nothing left in it that would turn rounding into a large difference."""
        return self.test(step_functions.steadied(case, self.recorder.fetch))

    def test_in_float32(self, case: Case) -> Trial:
        """With the coarser types taken away, from the model and from the target's settings."""
        if case.fingerprint not in self._in_float32:
            wide = replace(self.aimed_at(precision.in_float32(self.oracle.target.side)), lowered="")
            trial = wide.test_other_values(number_types.widened(case))
            self._in_float32[case.fingerprint] = replace(trial, expected=None, actual=None)
        return self._in_float32[case.fingerprint]

    def cause_of_small(self, case: Case, trial: Trial) -> Rounding | None:
        """Of a difference within the tolerance. The trial's first run after the case's feeds repeats the last."""
        assert trial.expected and trial.actual
        count = len(case.feeds)
        expected, actual = trial.expected.runs[:count], trial.actual.runs[:count]
        share = number_types.largest_share(expected, actual)
        if share > FLOAT32_NOISE and (found := tf32.as_cause(trial, tf32.exact_trial(self.oracle, case, trial))):
            return found
        jitter = number_types.largest_share(actual[-1:], trial.actual.runs[count : count + 1])
        if jitter and jitter >= share / 4:
            return Rounding(Cause.JITTER, left=jitter)
        if share <= FLOAT32_NOISE or not self.in_low_precision(case):
            return None
        if self.lowered and not number_types.has_half_types(case):
            return self._lowering(case, expected, share)
        precise = self.recorder.run(number_types.widened(case)).runs
        errors = (number_types.largest_share(precise, expected), number_types.largest_share(precise, actual))
        return Rounding(Cause.HALF_PRECISION, against_float32=errors if precise else None)

    def _lowering(self, case: Case, expected: Runs, share: float) -> Rounding | None:
        """If the difference falls by far once the sides are told to compute in float32."""

        def in_float32(runner: Runner) -> Runs:
            return runner.on(precision.in_float32(runner.side)).run(case, self.oracle.timeout).runs

        reference = self.oracle.reference
        wanted = in_float32(reference) if reference and reference.lowered else expected
        got = in_float32(self.oracle.target)
        left = number_types.largest_share(wanted, got)
        return Rounding(Cause.LOWERED, left=left) if wanted and got and left < share / tf32.LEAST_FALL else None

    def test_without_tf32(self, case: Case, trial: Trial) -> Trial | None:
        """For a difference beyond the tolerance in the whole model."""
        return tf32.exact_trial(self.oracle, case, trial) if trial.failure and trial.failure.is_mismatch else None

    def for_search(self, failure: Failure, exact: Trial | None) -> "RoundingJudge":
        """`exact` is what `test_without_tf32` gave."""
        side = self.oracle.target.side
        if side.tf32_off and tf32.has_no_part(failure, exact):
            return self.aimed_at(side.with_settings([side.tf32_off]))
        return self

    def cause_of_part(self, part: Case, whole: Case) -> Rounding | None:
        """Of the difference in a part that was cut from the user's model."""
        if self.oracle.user_set_bar:
            return None
        if self.in_low_precision(part) and overflow.out_of_range(part, self.recorder, self.lowered):
            beyond = overflow.overflowing(whole, self.recorder, self.lowered)
            overflows = any(name.removesuffix(PINNED) in beyond for name in (*part.producers, *part.feeds[0]))
            if overflows and not self.test_in_float32(part).failure:
                return Rounding(Cause.OVERFLOW, tuple(dict.fromkeys(beyond.values())))
        return self.cause(part, self.oracle.observe(part))

    def cause_of_build_up(self, part: Case, whole: Case) -> Rounding | None:
        """Of a difference in a part of which no stretch is wrong on its own."""
        # This run comes first, since it alone tells rounding from a bug. The others only say more precisely which.
        right_in_float32 = (
            self.in_low_precision(part) and not self.oracle.user_set_bar and self.test_in_float32(part).passed
        )
        try:
            found = self.cause_of_part(part, whole)
        except OutOfTime:
            if not right_in_float32:
                raise
            found = None
        if found:
            return replace(found, nodes=()) if found.cause is Cause.AMPLIFIED else found  # no single node does it
        if right_in_float32:
            return Rounding(Cause.HALF_PRECISION)
        # With its steps pinned, a detector may not run under noise, or differ in one box of no area. Ask the whole.
        found = self.cause(whole, self.oracle.observe(whole))
        return replace(found, shown_on_whole=True) if found and found.cause is Cause.FLIP else None

    def cause(self, case: Case, trial: Trial) -> Rounding | None:
        """The rounding that explains the trial's mismatch, or None for a bug."""
        failure = trial.failure
        if not failure or not failure.is_mismatch or self.oracle.user_set_bar:
            return None
        moves = noise.moves_as_far(case, trial, self.oracle.tolerance, self.recorder, self.lowered)
        if not moves and not tf32.explains(self.oracle, case, trial):
            return None
        if self.lowered and self.test_in_float32(case).failure:
            return None  # such coarse noise would excuse much, and the difference has just shown without it
        behind = [case.nodes[index] for index in sorted(case.ancestors([failure.output]))]
        if steps := [node for node in behind if step_functions.holds_step(node)]:
            return Rounding(Cause.FLIP, (steps[-1].name,))
        if quantizing := [node for node in behind if step_functions.may_quantize_operand(case, node)]:
            return Rounding(Cause.QUANTIZED, (quantizing[-1].name,))
        return Rounding(Cause.AMPLIFIED, tuple(node.name for node in behind[-1:]))
