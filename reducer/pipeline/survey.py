"""What the private page shows of a model that has nothing to reduce."""

from dataclasses import replace

from ..explain import diagram, locate
from ..explain.findings import Findings
from ..model import graph
from ..oracle.refusals import Triaged
from ..oracle.subject import Subject
from ..report import wording
from ..rounding.judge import RoundingJudge
from ..values import slots


def surveyed(
    found: Findings, subject: Subject, triaged: Triaged, judge: RoundingJudge, named: list[int], has_time: bool
) -> Findings:
    """`named` are the nodes in the verdict. The error along the model takes one more session, if there is an error."""
    whole, by_sample = triaged.case, _errors_by_sample(subject, triaged)
    errors = {name: max(sample[name] for sample in by_sample) for name in by_sample[0]} if by_sample else {}
    found = replace(
        found,
        output_errors=errors,
        tried=_tried(subject, triaged),
        fault_ways=[locate.way(whole, index) for index in named[:1]],
        neighbourhood=diagram.among_neighbours(whole, named, subject.names.restore),
    )
    if not (has_time and any(errors.values())):
        return found
    worst = max(range(len(by_sample)), key=lambda run: max(by_sample[run].values()))
    case = whole if len(whole.feeds) == 1 or whole.state else slots.only_runs(whole, [worst])
    along = locate.local_errors(case, named[:1], judge.oracle, judge.recorder.fetch)
    return replace(found, profile=locate.profile(whole, along, subject.names))


def _errors_by_sample(subject: Subject, triaged: Triaged) -> list[dict[str, float]]:
    """Each output's error, under the user's name for it."""
    expected, actual = triaged.trial.expected, triaged.trial.actual
    if expected is None or actual is None:
        return []
    names = graph.output_names(subject.original.as_written.graph)
    samples = zip(expected.runs[: len(triaged.case.feeds)], actual.runs)
    return [
        {one.output: one.difference.share for one in triaged.oracle.compare(names, [wanted], [got])}
        for wanted, got in samples
    ]


def _tried(subject: Subject, triaged: Triaged) -> list[str]:
    count, actual = len(triaged.case.feeds), triaged.trial.actual
    if not triaged.side.gives_outputs or actual is None:
        return []
    inputs = "generated inputs" if subject.generated else f"your {wording.count(count, 'sample')}"
    lines = [f"Your file ran on {inputs}, in one session. {wording.bar(triaged.oracle.tolerance)}"]
    if more := max(len(actual.runs) - count, 0):
        lines.append(f"That session went on for {wording.count(more, 'run')}, in case a failure needs an earlier one.")
    if experiments := triaged.oracle.target.sessions - 1:
        lines.append(f"The experiments behind the verdict took {wording.count(experiments, 'more session')}.")
    return lines
