"""With --original: settle whether the conversion is at fault, and if so, which regions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..conversion import bar, blame, match, ports
from ..conversion.blame import Restorations
from ..conversion.pair import Pair, pair_of
from ..conversion.restore import Regions
from ..cure.edits import key_of
from ..errors import UsageError, last_words
from ..explain import locate, verdict
from ..explain.findings import Conversion, Findings, Fix, Point, Region
from ..model.case import Case
from ..model.io import load as model_file
from ..model.io.load import Original
from ..oracle import checker
from ..oracle.recording import Recorder
from ..oracle.refusals import reference_timeout
from ..oracle.run import Oracle
from ..oracle.subject import Subject
from ..oracle.trial import Trial
from ..rounding.number_types import has_half_types, largest_share
from ..runtime.outcome import Outcome
from . import fix

ERRORS_MEASURED = 12  # after so many regions, only the error with all of them is
NEAR = 5  # tensors are matched within so many times the normal error
LEAST_NEAR = 0.01
MOST_NEAR = 0.3


@dataclass(frozen=True)
class Judged:
    """The converted model against its original."""

    pair: Pair
    truth: Outcome
    trial: Trial
    judging: Oracle  # its target is the side that ran the converted model: the reference, if that can
    on_target: Oracle

    @property
    def share(self) -> float | None:
        actual = self.trial.actual
        return largest_share(self.truth.runs, actual.runs) if actual and not actual.fault else None


def judge(subject: Subject, original: Original, oracle: Oracle) -> Judged:
    assert oracle.reference
    pair = pair_of(original, subject.original, ports.link(original, subject.original), subject.feeds)
    on_target = replace(bar.for_conversion(oracle, pair.converted), timeout=reference_timeout(oracle.timeout))
    truth = oracle.reference.run(pair.original, on_target.timeout)
    if truth.fault:
        said = last_words(truth.fault.text.replace(pair.suffix, ""))
        raise UsageError(f"the reference cannot run {original.path} ({said}); choose another --reference")
    on_reference = replace(on_target, target=oracle.reference, repeat=1)
    trial = on_reference.against(pair.converted, truth)
    if trial.actual and trial.actual.fault and oracle.target.side.gives_outputs:  # it may be made for the target alone
        other = on_target.against(pair.converted, truth)
        if other.actual and not other.actual.fault:
            return Judged(pair, truth, other, on_target, on_target)
    if trial.failure is None and not trial.passed:
        raise UsageError("the reference ran out of memory or disk; free some, or use smaller inputs")
    return Judged(pair, truth, trial, on_reference, on_target)


def invalid(path: Path, said: str, reference: str | None, target: str) -> Findings:
    """For a converted model that cannot be loaded. `said` is why not."""
    model = model_file.parse(path)
    found = checker.complaint(model)
    conclusion = verdict.invalid_conversion(found or checker.naming_nodes(said, model), by_checker=found is not None)
    return Findings(conclusion, reference, target, len(model.graph.node))


def blamed(
    judged: Judged, subject: Subject, recorder: Recorder, fix_path: Path | None, should_stop: Callable[[], bool]
) -> Findings:
    failure, oracle = judged.trial.failure, judged.judging
    assert failure and oracle.reference
    sides = str(oracle.reference.side.own_settings()), str(judged.on_target.target.side.own_settings())
    if not failure.is_mismatch and failure.stage != "run":
        return invalid(subject.original.path, failure.text, *sides)
    near = min(max(NEAR * bar.normal_share(judged.pair.converted), LEAST_NEAR), MOST_NEAR)
    matches = match.match(judged.pair.on_sample(failure.run), recorder.fetch, near)
    regions = Regions(judged.pair, matches)
    trials = Restorations(regions, judged.truth, oracle, should_stop)
    chosen, fixed, notes = blame.fewest(trials), None, []
    if chosen and fix_path:
        fixed = _fixed(chosen, regions, judged, subject, fix_path)
        if fixed is None and oracle is not judged.on_target:  # the target rounds more, or fuses
            on_target = Restorations(regions, judged.truth, judged.on_target, should_stop)
            if more := blame.fewest(on_target, chosen):
                trials, chosen, fixed = on_target, more, _fixed(more, regions, judged, subject, fix_path)
    if fix_path and fixed is None:
        notes.append("No fixed model was written: none with regions of the original was right on the target.")
    if trials.was_cut_short and chosen:
        notes.append("The search was cut short, so fewer regions may do.")
    if len(subject.sample_names) > 1:
        notes.append(f"Of your {len(subject.sample_names)} samples, the worst is {subject.sample_names[failure.run]}.")
    found = _described(chosen, trials, judged)
    return Findings(
        verdict.broken_conversion(found, failure.text),
        *sides,
        subject.case.node_count,
        conversion=found,
        notes=notes,
        target_sessions=oracle.target.sessions
        + (judged.on_target.target.sessions if oracle is not judged.on_target else 0),
        fix=fixed,
    )


def _fixed(chosen: Sequence[str], regions: Regions, judged: Judged, subject: Subject, path: Path) -> Fix | None:
    nodes = [
        name for region in chosen for name in _names(regions.pair.converted, regions.in_converted.get(region, set()))
    ]
    return fix.with_restored(
        regions.restored(chosen), list(dict.fromkeys(nodes)), judged.truth, judged.on_target, subject, path
    )


def _described(chosen: Sequence[str], trials: Restorations, judged: Judged) -> Conversion:
    regions, pair = trials.regions, judged.pair
    described = []
    for count, name in enumerate(chosen, 1):
        is_measured = count <= ERRORS_MEASURED or count == len(chosen)
        described.append(
            Region(
                _names(pair.converted, regions.in_converted.get(name, set())),
                [pair.users_name(node) for node in _names(pair.original, regions.in_original[name])],
                trials.error(chosen[:count]) if is_measured else None,
            )
        )

    def points(errors: Mapping[str, float]) -> list[Point]:
        places = sorted((pair.original.producers[name], name) for name in errors)
        return [Point(locate.way(pair.original, index), pair.users_name(name), errors[name]) for index, name in places]

    option = "node_block_list" if has_half_types(pair.converted) and not has_half_types(pair.original) else ""
    if bar.is_quantized(pair.converted) and not bar.is_quantized(pair.original):
        option = "nodes_to_exclude"
    return Conversion(
        judged.share,
        judged.judging.tolerance,
        described,
        option,
        points(regions.matches.errors),
        points(regions.matches.local_errors),
        [locate.way(pair.original, pair.original.producers[name]) for name in chosen],
    )


def _names(case: Case, indices: set[int]) -> list[str]:
    """Without the nodes that only prepare weights. One without a name goes by its first output."""
    nodes = [case.nodes[index] for index in sorted(indices)]
    return [node.name or key_of(node) for node in nodes if not case.varying.isdisjoint(node.output)]
