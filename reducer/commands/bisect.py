"""The `bisect` command finds the release of ONNX Runtime that brought a failure, and the one that fixed it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from onnx import TensorProto

from ..control import Control
from ..diagnose.cost import measure_whole
from ..errors import SideCannotStart, UsageError, last_words
from ..explain import evidence, first_release
from ..job import Job
from ..model import edits, graph
from ..model import load as model_file
from ..model.case import Case
from ..options import NO_REFERENCE, Options
from ..oracle.comparator import Comparator
from ..oracle.cost import Subject
from ..oracle.failure import MEMORY, SLOW, Failure, Status
from ..oracle.prepare import load_user_model
from ..oracle.validity import Specification
from ..privacy.text import public_side
from ..report import script, summary
from ..result import Result, Verdict, result_of
from ..runtime import defaults, releases, sides
from ..runtime.pool import Pool
from ..runtime.providers import PROGRAM, WEB
from ..runtime.sides import Side
from ..standalone.archive import read_feeds
from ..standalone.compare import Tolerance, alike
from ..standalone.draws import draw_input


class Reported(NamedTuple):
    """A Reported holds the failure to look for, and a release that has it."""

    category: str
    message: str
    release: str

    def matches(self, found: Failure) -> bool:
        return found.category == self.category and (self.category != "error" or alike(found.text, self.message))


def command(options: Options, pool: Pool, control: Control) -> Result:
    """Try a repro on many releases, and report the first that fails and the first that has the fix."""
    beside = options.model.with_suffix(".py")
    settings = script.read_settings(beside) if beside.exists() and options.target is None else {}
    if options.target is None and (not settings.get("target") or settings["target"]["provider"] == PROGRAM):
        raise UsageError(f"there is no {beside.name} with a target beside {options.model}; name one with --target")
    options = _with_stored_settings(options, settings, pool)
    plan = defaults.plan(options)
    side = plan.targets[0]
    if not side.engine.optimizes:
        raise UsageError(f"'{side}' is no side of ONNX Runtime, so it has no releases to try; name another --target")
    control.show("load")
    user_model = load_user_model(options, plan, pool)
    case = user_model.case
    comparator = Job.of(options, plan, pool, control).make_comparator(user_model, side)
    comparator = replace(comparator, timeout=options.timeout or side.facts.patience.seconds)
    if settings:
        comparator = replace(comparator, tolerance=Tolerance(**settings["tolerance"]), repeat=settings["sessions"])
    note = ""
    if options.ratio:
        return _bisect_cost(options, comparator, case, settings, control)
    if swapped := _swap_if_reference_is_wrong(case, comparator, pool):
        note = f"The reference, {plan.reference}, is the wrong side by onnx.reference, so its releases were tried."
        comparator = swapped
        reported = Reported("mismatch", "", comparator.target.about()["version"])
    elif settings:
        reported = Reported(settings["failure"], settings["message"], settings["target"]["seen_with"])
    elif found := comparator.trial(case).failure:
        reported = Reported(found.category, found.text, comparator.target.about()["version"])
    else:
        raise UsageError(
            f"the model does not fail on '{side}'; give a --target that fails, with ort=VERSION if need be"
        )

    return _search(comparator, reported.release, lambda on: _fails(case, on, reported), control, note)


def _bisect_cost(
    options: Options, comparator: Comparator, case: Case, settings: Mapping[str, Any], control: Control
) -> Result:
    """Find the releases that are beyond the ratio against the reference, which stays the same."""
    assert comparator.reference
    reference = Subject(comparator.reference, case)

    def is_beyond(on_release: Comparator) -> bool | str:
        try:
            costs = measure_whole(
                options, reference, Subject(on_release.target, case), None, settings.get("is_resident", False)
            )
        except UsageError as error:
            return str(error)
        return "the noise leaves it open" if costs.whole.is_open else costs.fails

    known_bad = settings["target"]["seen_with"] if settings else comparator.target.about()["version"]
    return _search(comparator, known_bad, is_beyond, control, "")


def _search(
    comparator: Comparator, known_bad: str, fails: Callable[[Comparator], bool | str], control: Control, note: str
) -> Result:
    """Try the releases of the comparator's target, and return the result with their history."""
    side = comparator.target.side

    def fails_in(release: str) -> bool | str:
        control.show(release)
        try:
            return fails(comparator.on(replace(side, python="", release=release)))
        finally:
            comparator.target.pool.stop_workers(keep_role="reference")

    history = first_release.search(releases.available(side.facts.distribution), known_bad, fails_in)
    verdict = Verdict.BISECTED if history.first_bad else Verdict.AGREE
    return result_of(verdict, summary.history(history, note), findings=asdict(history))


def _swap_if_reference_is_wrong(case: Case, comparator: Comparator, pool: Pool) -> Comparator | None:
    """Return the comparator with its sides swapped if onnx.reference shows that the reference is wrong, or None.

    Against a wrong reference, each release that is right would seem to fail.
    """
    if comparator.reference is None or not comparator.reference.side.engine.optimizes:
        return None
    trial = comparator.trial(case)
    if not (trial.failure and trial.failure.is_mismatch):
        return None
    if evidence.ask_third_opinion(comparator, case, trial, Specification(pool)).agrees_with != "target":
        return None
    return replace(
        comparator,
        reference=comparator.reference.on(comparator.target.side),
        target=comparator.target.on(comparator.reference.side),
    )


def _fails(case: Case, comparator: Comparator, reported: Reported) -> bool | str:
    """Return whether this release has the reported failure, or a text that says why it cannot tell."""
    try:
        trial = comparator.trial(case)
    except SideCannotStart as reason:
        return str(reason)
    if trial.actual is None:
        raise UsageError("the reference cannot run the model; name another with --reference")
    if trial.status is Status.UNKNOWN:
        return "ran out of memory"
    if trial.failure is None or reported.matches(trial.failure):
        return not trial.passed
    if trial.failure.is_mismatch:
        return "gives other results"
    return f"fails in another way: {last_words(trial.failure.text)}"


def _with_stored_settings(options: Options, settings: Mapping[str, Any], pool: Pool) -> Options:
    """Return the options with the sides from the repro's script, and the inputs from the file beside it."""
    inputs = options.model.with_suffix(".npz")
    if not options.inputs and inputs.exists():
        options = replace(options, inputs=[inputs])
    if not settings:
        return options
    if settings["failure"] in (SLOW, MEMORY):
        options = _with_stored_cost(options, settings)
    reference = options.reference or _stored_reference(settings, pool)
    outputs = graph.output_names(model_file.load(options.model).as_written.graph)
    stored_state = settings.get("state", {})  # the first release of ortreduce wrote no such key
    state = [
        f"{outputs[position]}={name}" for name, position in stored_state.items() if position in range(len(outputs))
    ]
    target = _side(settings["target"])
    if target.provider == WEB:  # no release of onnxruntime-web is installed with ortreduce
        target = replace(target, release=settings["target"]["seen_with"])
    return replace(options, reference=reference, target=str(target), state=state)


def _with_stored_cost(options: Options, settings: Mapping[str, Any]) -> Options:
    """Return the options with the ratio of a repro about time or memory, and with the inputs that its script draws."""
    if not options.ratio:
        ratio = float(settings["ratio"])
        options = replace(options, slower=ratio) if settings["failure"] == SLOW else replace(options, memory=ratio)
    stored = options.model.with_suffix(".npz")
    if list(options.inputs) != [stored]:
        return options
    feeds = read_feeds(stored)
    for name, how in settings["drawn"].items():
        edits.refuse_if_huge(name, TensorProto.DOUBLE, [max(math.prod(how["shape"]), how["count"])])
        feeds[0][name] = draw_input(how)
    return replace(options, inputs=feeds)


def _stored_reference(settings: Mapping[str, Any], pool: Pool) -> str:
    """Return the repro's reference, as a text for --reference.

    It names its release if the repro compared two releases and that one is not the installed one.
    """
    if not settings["reference"]:
        return NO_REFERENCE
    side, release = _side(settings["reference"]), settings["reference"]["seen_with"]
    if side.provider == WEB:
        return str(replace(side, release=release))
    installed = pool.process("reference", Side(side.provider)).about["version"]
    if side.engine.optimizes and release not in (installed, settings["target"]["seen_with"]):
        side = replace(side, release=release)
    return str(side)


def _side(stored: Mapping[str, Any]) -> Side:
    """Return a side that repro.py stores, with only the settings that we would have written.

    A repro from a stranger must not name a library or a path.
    """
    return public_side(sides.from_session(stored)).side
