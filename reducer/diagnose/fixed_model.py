"""Write a fixed model, as one file or as parts, and keep it only once a new process has run it."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..cure import parts
from ..cure.change import Change, value_types
from ..cure.rewrites import CannotRewrite
from ..explain.findings import Fix, FixedPart, Measured
from ..job import FIXED_ROLE
from ..model import edits, graph
from ..model.case import Case
from ..model.graph import key_of
from ..model.load import inline_attributes
from ..oracle.failure import Trial
from ..oracle.prepare import UserModel
from ..repair.flaws import Repair
from ..report import fixed_file, flaws
from ..runtime import side_settings
from ..runtime.runner import Outcome
from ..runtime.runners import runner_for
from ..runtime.sides import Side
from .conversion import Converted
from .experiment import Experiment
from .notes import checked_on
from .whole_model import WholeModel, seconds_of_a_run


@dataclass(frozen=True)
class Goal:
    """A goal holds what a written file has to give."""

    whole: WholeModel  # the changes use this model's neutral names
    user_model: UserModel  # the model to change
    experiment: Experiment  # judges the written file
    before: Measured
    left: dict[str, float]  # for each output, the error that is allowed since no bug causes it
    converted: Converted | None = None
    repairs: Sequence[Repair] = ()  # those that the model has already had

    def write(self, change: Change, path: Path, most_seconds: float = math.inf) -> Fix | None:
        """Write the file, and keep it if it is right and one run takes no longer than this."""
        fixed, side = self._apply(change)
        if fixed is None:
            return None
        with fixed_file.drafting(path) as draft:
            fixed_file.write(fixed.model, fixed.folder, draft)
            outcome = self._run_file(fixed, side, draft)
            trial = self.experiment.judge(outcome)
            if not (trial.passed or self._has_only_rounding_left(trial)) or outcome.last_run_seconds > most_seconds:
                return None
            return self._describe(change, side, trial, fixed_file.publish(draft, path))

    def write_uncured(self, change: Change, uncured: Sequence[str], path: Path) -> Fix | None:
        """Write a file in which these nodes still fail. Keep it if it is still the user's model on the reference."""
        (fixed, side), reference = self._apply(change), self.experiment.comparator.reference
        if fixed is None or reference is None:
            return None
        with fixed_file.drafting(path) as draft:
            fixed_file.write(fixed.model, fixed.folder, draft)
            if not self.experiment.judge(self._run_file(fixed, reference.side, draft)).passed:
                return None
            trial = self.experiment.judge(self._run_file(fixed, side, draft))
            return replace(self._describe(change, side, trial, fixed_file.publish(draft, path)), uncured=uncured)

    def write_parts(self, change: Change, apart: Sequence[str], elsewhere: Side, path: Path) -> Fix | None:
        """Write parts in which the nodes `apart` run `elsewhere`, and keep them if they are right together."""
        fixed, side = self._apply(change)
        if fixed is None:
            return None
        keys = set(map(self.whole.user_model.names.restore, apart))
        failing = [index for index, node in enumerate(fixed.nodes) if key_of(node) in keys]
        found = parts.split(fixed, failing, self.whole.comparator.fetch)
        if len(found) < 2:
            return None
        places = fixed_file.part_paths(path, len(found))
        sides = [elsewhere if part.has_failing_nodes else side for part in found]
        with contextlib.ExitStack() as stack:
            drafts = [stack.enter_context(fixed_file.drafting(place)) for place in places]
            for part, draft in zip(found, drafts):
                fixed_file.write(part.model, fixed.folder, draft)
            trial = self.experiment.judge(self._run_parts(fixed, found, sides, drafts))
            if not trial.passed and not self._has_only_rounding_left(trial):
                return None
            files = [file for draft, place in zip(drafts, places) for file in fixed_file.publish(draft, place)]
        described = [
            FixedPart(place, on.own_settings(), [port.name for port in main.input], graph.output_names(main))
            for place, on, main in zip(places, sides, (part.model.graph for part in found))
        ]
        fix = self._describe(change, side, trial, files)
        return replace(
            fix, parts=described, nodes={**fix.nodes, f"set apart, on {elsewhere}": self._users_names(apart)}
        )

    def _apply(self, change: Change) -> tuple[Case | None, Side]:
        """Return the user's model with this change, under their names, and its side. It is None if that fails."""
        file, restore = self.user_model.file, self.whole.user_model.names.restore
        as_written = graph.copy_of(file.as_written)
        inline_attributes(as_written, file.folder)
        edits.sort_nodes(as_written.graph)
        types = value_types(self.whole.comparator, self.whole.case) if change.in_float32 else {}
        try:
            model, settings = change.with_names(restore).on_model(
                as_written, file.folder, {restore(name): kind for name, kind in types.items()}
            )
        except CannotRewrite:
            return None, self.whole.side
        fixed = Case(model, tuple(self.user_model.feeds), file.folder, state=file.state)
        return fixed, settings.on_side(self.whole.side)

    def _describe(self, change: Change, side: Side, trial: Trial, files: Sequence[Path]) -> Fix:
        has_run = trial.actual is not None and not trial.actual.fault
        after = Measured(
            trial.relative_error,
            trial.actual.last_run_seconds if trial.actual and has_run else None,
            sum(file.stat().st_size for file in files),
            self.experiment.comparator.measure(self.user_model.case, trial),
        )
        unseen = ""
        if self.converted and self.converted.unseen:
            unseen = f", {self.converted.unseen} of which the search never saw"
        return Fix(
            files,
            side.own_settings(),
            self.before,
            after,
            trial.passed,
            checked_on(self.whole) + unseen,
            self._nodes(change),
            self._users_names(change.in_float32),
            len(self.converted.in_8_bits) if self.converted else 0,
            opset=change.opset[-1] if change.opset else None,
        )

    def _run_file(self, fixed: Case, side: Side, draft: Path) -> Outcome:
        """Run a written file in a new process. What the side only builds gets its outputs from the reference."""
        comparator = self.experiment.comparator
        comparator.target.release()
        # The user's engine cache would take the fixed model for the old one, whose names it has.
        runner = replace(comparator.target, role=FIXED_ROLE, side=side_settings.for_any_model(side))
        if side.engine is not comparator.target.side.engine:
            runner = runner_for(side, FIXED_ROLE, runner.pool)
        outcome = runner.run(fixed, comparator.timeout, draft)
        if side.build_only and comparator.reference and not outcome.fault:
            outcome = comparator.reference.run(fixed, comparator.timeout, draft)
            comparator.reference.release()
        elif not outcome.fault:
            seconds = seconds_of_a_run(runner, outcome, fixed.feeds, comparator.timeout)
            outcome = replace(outcome, last_run_seconds=seconds)
        runner.pool.stop_workers(only_role=FIXED_ROLE)
        return outcome

    def _run_parts(
        self, fixed: Case, found: Sequence[parts.Part], sides: Sequence[Side], drafts: Sequence[Path]
    ) -> Outcome:
        """Run all samples through one part after the other, and return the model's outputs."""
        values, seconds = [dict(feed) for feed in fixed.feeds], 0.0
        for part, side, draft in zip(found, sides, drafts):
            case = fixed.edited(part.model, values)
            outcome = self._run_file(case, side, draft)
            if outcome.fault:
                return outcome
            for known, outputs in zip(values, outcome.runs):
                known.update(zip(case.outputs, outputs))
            seconds += outcome.last_run_seconds
        return Outcome([[known[name] for name in fixed.outputs] for known in values], last_run_seconds=seconds)

    def _has_only_rounding_left(self, trial: Trial) -> bool:
        if not (self.left and trial.mismatch and trial.expected and trial.actual):
            return False
        outputs = self.user_model.case.outputs
        compared = self.experiment.comparator.compare(outputs, trial.expected.runs, trial.actual.runs)
        return all(one.difference.share <= 2 * self.left.get(one.output, 0) for one in compared if one.difference.kind)

    def _nodes(self, change: Change) -> dict[str, Sequence[str]]:
        """Return the user's names of the changed nodes, by what was done to them."""
        found: dict[str, Sequence[str]] = {
            "replaced by the original's": self.converted.restored_nodes if self.converted else []
        }
        for repair in self.repairs:
            done = flaws.in_words(repair).repair
            found[done] = [*found.get(done, ()), *repair.nodes]
        for rewrite in dict.fromkeys(name for _, name in change.rewritten):
            found[rewrite] = self._users_names([key for key, name in change.rewritten if name == rewrite])
        wide = "in float32, and the others in 16 bits by the model's own types" if change.others_in else "in float32"
        found |= {wide: self._users_names(change.in_float32), "on the CPU": self._users_names(change.on_cpu)}
        return {what: nodes for what, nodes in found.items() if nodes}

    def _users_names(self, keys: Sequence[str]) -> list[str]:
        user_model = self.whole.user_model
        return [
            user_model.names.restore(node.name)
            for node in graph.all_nodes(user_model.case.model)
            if graph.key_of(node) in keys
        ]
