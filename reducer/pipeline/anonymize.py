"""Replace every learned value and name in a whole model, check that it still runs, audit it, and publish."""

import json
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from ..control import Control
from ..errors import NotShareable, UsageError
from ..model import cut, graph, save
from ..model.case import Case
from ..options import Options
from ..oracle import steps
from ..oracle.failure import Failure
from ..oracle.recording import Recorder
from ..privacy import anonymize, disclosure, rebuild
from ..report import summary
from ..report.files import ANONYMIZED_SUFFIXES, OutputSet
from ..result import NOT_SHAREABLE, WRITTEN, Result
from ..runtime.defaults import Plan
from ..runtime.pool import Pool
from ..values import candidates
from . import leaks
from .job import Job, make_oracle, prepare

GAINS = (1, 1, 0.5, 0.25, 0.125)
INPUT_RUNGS = (candidates.ALIKE, candidates.NOISE, candidates.PLAIN)
ARCHITECTURE = "The architecture remains visible: every operator, connection, attribute and shape."
SURVIVAL = {
    True: "survived: the anonymized model fails on these sides as the original does",
    False: "was lost: the original fails on these sides, but the anonymized model does not; reduce it instead",
    None: "none to keep: the original does not fail on these sides",
}
SECONDS_FOR_A_RUN = 600


def run(options: Options, plan: Plan, pool: Pool, control: Control) -> Result:
    outputs = OutputSet(options.out)
    outputs.check(ANONYMIZED_SUFFIXES, [".json"], options.files_read)
    job = prepare(options, plan, pool, control, outputs)
    try:
        return _anonymize(job)
    except NotShareable as reason:
        return Result(NOT_SHAREABLE, "not_shareable", summary.table([("Verdict", f"Nothing was written: {reason}.")]))


def _anonymize(job: Job) -> Result:
    options, outputs = job.options, job.outputs
    job.control.show("replace")
    recorder = Recorder([job.plain], job.pool.folder, SECONDS_FOR_A_RUN)
    case, health = _with_synthetic_values(job)
    rebuilt = rebuild.rebuild(cut.declare_edges(case, recorder.fetch), False, options.allow_custom_ops)
    survived = _survives(job, rebuilt.case, recorder) if options.target else None
    job.control.show("audit")
    with outputs.staging() as staged:
        save.write_model(rebuilt.case.model, rebuilt.case.folder, staged / outputs.out.name)
        if options.inputs:
            (staged / outputs.public(".npz").name).write_bytes(save.npz_bytes(rebuilt.case.feeds))
        files = {path.name: path.read_bytes() for path in staged.iterdir() if path.suffix != ".data"}
        leaks.refuse_leaks(job, files, leaks.secrets(job), rebuilt.case, folder=staged)
        known = job.original.names
        names = {
            new: known.restore(old.removeprefix("dimension ")) for new, old in rebuilt.sources.items() if new[0] != "g"
        }
        mapping = json.dumps({"format": save.MARKER, "names": names}, indent=1)
        (staged / outputs.private(".json").name).write_text(mapping + "\n", "utf-8")
        written = outputs.publish(staged)
    private = outputs.private(".json")
    shareable, told = tuple(path for path in written if path != private), disclosure.disclose(rebuilt.case)
    rows = [("Warning", ARCHITECTURE), ("Replaced", "every learned value and name; all metadata is gone")]
    rows += [
        ("Checked", health),
        ("Failure", SURVIVAL[survived] if options.target else ""),
        ("Share", ", ".join(map(str, shareable))),
    ]
    rows += [("Keep", f"{private} (private: it maps the new names to yours)")]
    text = f"{summary.table(rows)}\n\n{summary.disclosure(told)}"
    return Result(
        WRITTEN, "anonymized", text, shareable, (private,), {"failure_survived": survived, "disclosure": asdict(told)}
    )


def _with_synthetic_values(job: Job) -> tuple[Case, str]:
    """The first draw whose outputs are as healthy as the original's, on the original's inputs."""
    before = job.plain.run(job.case, SECONDS_FOR_A_RUN)
    if before.fault:
        said = job.original.names.quote(before.fault.text)
        raise UsageError(
            f"the model does not run on {job.plain.side} ({said}); name a side that runs it with --reference"
        )
    for attempt, gain in enumerate(GAINS):
        case = anonymize.replace_weights(job.case, job.options.seed + 100 * attempt, gain)
        after = _run(job, case)
        if after and all(_as_healthy(*pair) for runs in zip(before.runs, after) for pair in zip(*runs)):
            for rung in INPUT_RUNGS:
                fed = anonymize.replace_inputs(case, job.options.seed, rung)
                if not job.options.inputs or _run(job, fed):
                    whose = "generated" if job.generated else "your"
                    return (
                        fed,
                        f"it loads, and on {whose} inputs its outputs are finite and vary wherever the original's do",
                    )
    raise NotShareable("no synthetic weights and inputs were found on which the model runs and gives finite outputs")


def _run(job: Job, case: Case) -> list[list[np.ndarray]] | None:
    outcome = job.plain.run(_loadable(job, case), SECONDS_FOR_A_RUN)
    return None if outcome.fault else outcome.runs


def _loadable(job: Job, case: Case) -> Case:
    """Large weights reach a worker as a file, as the original's did."""
    folder = Path(tempfile.mkdtemp(dir=job.pool.folder))
    model = graph.copy_of(case.model)
    save.move_weights_out(model, case.folder, folder / "weights")
    return replace(case.edited(model), folder=folder)


def _as_healthy(before: np.ndarray, after: np.ndarray) -> bool:
    if before.dtype.kind != "f" or not np.isfinite(before).all() or not after.size:
        return True
    return bool(np.isfinite(after).all() and (np.ptp(after) > 0 or not before.size or np.ptp(before) == 0))


def _survives(job: Job, public: Case, recorder: Recorder) -> bool | None:
    """None if the original does not fail."""
    oracle = replace(make_oracle(job, job.plan.targets[0]), timeout=SECONDS_FOR_A_RUN)

    def failure(case: Case) -> Failure | None:
        found = oracle.check(case)
        return oracle.check(steps.steadied(case, recorder.fetch)) if found and found.is_mismatch else found

    if (before := failure(job.case)) is None:
        return None
    after = failure(_loadable(job, public))
    return after is not None and after.same_as(before, upstream=True)
