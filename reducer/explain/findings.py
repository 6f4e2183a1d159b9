"""What the experiments found, as plain data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..cure.change import Change
from ..export.lines import Way
from ..export.trials import Exporter
from ..model.case import Case
from ..oracle.comparator import Comparator
from ..oracle.failure import Failure
from ..oracle.metric import Measures, Score
from ..privacy.receipt import Disclosure, Item
from ..result import Verdict
from ..runtime.machine import Machine
from ..runtime.providers import WEB_RUNTIME
from ..runtime.releases import version_key
from ..runtime.runner import Fault
from ..runtime.sides import Side
from ..search.state import FailingCase
from ..standalone.compare import Tolerance
from .conclusions import Conclusion, UsersNode
from .conversions import Conversion
from .costs import Costs, ReproCost
from .locate import Diagram, Point
from .texts import Parting, Texts


@dataclass(frozen=True)
class Twin:
    """A twin is the repro with one small change. This holds the change in words, and whether it then passes."""

    change: str
    passes: bool


@dataclass(frozen=True)
class Opinion:
    """An opinion says which side onnx.reference, or the user's original, agrees with on the repro."""

    agrees_with: str  # "reference", "target", "both", "neither", "invalid", or "unknown" if it cannot run the repro
    text: str
    is_originals: bool = False  # it is the user's --original that has decided, and not onnx.reference


class Rate(NamedTuple):
    """A rate says in how many sessions the repro has failed."""

    failed: int
    sessions: int


class Behind(NamedTuple):
    """This says how the repro does on the provider that takes the nodes which the target leaves."""

    label: str
    fails: bool


@dataclass(frozen=True)
class Explanation:
    """An explanation holds what the experiments on a repro have shown."""

    workaround: Change | None = None
    cures_model: bool = False  # the user's whole model is right with that workaround alone
    twins: Sequence[Twin] = ()
    opinion: Opinion | None = None
    rate: Rate | None = None
    behind: Behind | None = None
    needs: Mapping[str, bool] = field(default_factory=dict)  # for each way of feeding, whether the failure needs it
    optimized: Sequence[str] = ()  # for an optimizer's bug, the nodes that it makes


@dataclass(frozen=True)
class PublicSetup:
    """A public setup is a side and its release, as shared files may name them."""

    side: Side
    release: str
    needs: Sequence[str] = ()  # a placeholder for each private setting that the failure needs


@dataclass(frozen=True)
class Repro:
    """A repro holds all that the writers of shared files may know. Nothing in it comes from the user's model."""

    case: Case
    failure: Failure  # its text is cleaned
    providers: Sequence[str]  # the providers that ran its nodes, where the release tells
    reference: PublicSetup | None
    target: PublicSetup | None  # None for the user's own command
    tolerance: Tolerance
    timeout: float
    sessions: int
    disclosure: Disclosure
    machine: Machine
    explanation: Explanation = Explanation()
    # The failing output on each side, as repro.py saw it.
    expected: np.ndarray | None = None
    actual: np.ndarray | None = None
    is_plainly_wrong: bool = False  # wrong by its relative error, which a short script can check
    snippet: str = ""  # a short script that has shown the failure
    model_is_invalid: bool = False  # ONNX's checker refuses both the repro and the user's model
    cost: ReproCost | None = None  # where the failure is about time or memory

    @property
    def operators(self) -> list[str]:
        """The names of the repro's operators, each listed once."""
        return [name.partition(" ")[0] for name in self.disclosure.operators]

    @property
    def setups(self) -> dict[str, PublicSetup]:
        """The sides that repro.py runs, by role."""
        both = {"reference": self.reference, "target": self.target}
        return {role: setup for role, setup in both.items() if setup}

    @property
    def is_in_browser(self) -> bool:
        return self.target is not None and self.target.side.engine is WEB_RUNTIME

    @property
    def reference_is_wrong(self) -> bool:
        opinion = self.explanation.opinion
        return self.failure.is_mismatch and opinion is not None and opinion.agrees_with == "target"

    @property
    def wrong_side(self) -> PublicSetup | None:
        return self.reference if self.reference_is_wrong else self.target

    @property
    def right_side(self) -> PublicSetup | None:
        return self.target if self.reference_is_wrong else self.reference

    @property
    def wrong_result(self) -> np.ndarray | None:
        return self.expected if self.reference_is_wrong else self.actual

    @property
    def right_result(self) -> np.ndarray | None:
        return self.actual if self.reference_is_wrong else self.expected

    @property
    def saturates(self) -> bool:
        """Whether the cause is 8-bit sums that saturate, as the engine documents for some processors."""
        workaround, setting = self.explanation.workaround, self.target and self.target.side.facts.no_saturation
        return workaround is not None and setting in workaround.added

    @property
    def fixed_in(self) -> str:
        """The release of the side that is right, if it is a later one and the sides differ in nothing else."""
        wrong, right = self.wrong_side, self.right_side
        if wrong and right and wrong.side == right.side and version_key(right.release) > version_key(wrong.release):
            return right.release
        return ""


@dataclass(frozen=True)
class TorchRepro:
    """A torch repro holds all that the writers of a report for PyTorch may know. Nothing in it is the user's."""

    source: str  # defines `model` and `inputs`
    exporter: Exporter
    functions: Sequence[str]
    kernels: Sequence[str]
    symptom: str  # "wrong", "refused" or "raises"
    error_kind: str  # the class of the exporter's error
    second_engine: str
    disclosure: Disclosure
    is_known_limit: bool = False  # the steps hand a tensor's values to Python, which no exporter claims to follow
    # What the script has printed in a new process.
    result: str = ""
    versions: Mapping[str, str] = field(default_factory=dict)


class Measured(NamedTuple):
    """This holds the error, speed and size of a model on the target, over all the user's samples."""

    relative_error: float | None  # the worst error; None without a reference, or if it does not run
    seconds: float | None  # of one run; None if it does not run
    size: int  # in bytes, with its weights
    measures: Measures | None = None


class FixedPart(NamedTuple):
    """A fixed part is one of several files that run one after another. Tensors pass between them by name."""

    file: Path
    side: Side
    inputs: Sequence[str]
    outputs: Sequence[str]


@dataclass(frozen=True)
class Fix:
    """A fix describes the fixed model that was written, and how it compares with the user's."""

    files: Sequence[Path]
    side: Side  # what to run it on
    before: Measured
    after: Measured
    is_right: bool  # if False, `uncured` nodes, or else rounding or random numbers, leave it beyond the tolerance
    checked_on: str  # which inputs, in words
    nodes: Mapping[str, Sequence[str]]  # the user's names of nodes, by what was done to them
    in_float32: Sequence[str] = ()
    weights_in_8_bits: int = 0  # how many of the restored nodes' weights are stored in 8 bits
    opset: int | None = None  # to which the whole model was converted
    parts: Sequence[FixedPart] = ()  # where no single file can be right
    uncured: Sequence[str] | None = None  # the nodes that still fail, if the file holds only some cures
    original: Measured | None = None  # the --original, on the same side
    is_about_cost: bool = False  # `is_right` then says whether it is within the ratio of --slower or --memory
    way: Way | None = None  # for a new export
    export_lines: Sequence[str] = ()  # the Python that made it


class Bug(NamedTuple):
    """A bug is some nodes that fail on their own, with the user's values, by more than rounding explains."""

    failing: FailingCase
    comparator: Comparator  # the nodes fail on its sides
    profile: Sequence[Point] = ()  # the error along the user's model
    suspected: Sequence[frozenset[str]] = ()  # the names of the nodes in each subgraph that was seen to be off
    simplest: Case | None = None  # the smallest case that the search has reached with synthetic values

    @property
    def case(self) -> Case:
        return self.failing.case

    @property
    def failure(self) -> Failure:
        return self.failing.failure


@dataclass(frozen=True)
class Finding:
    """A finding is one cause with its nodes, its change and its repro, in the user's own names."""

    conclusion: Conclusion
    failure: Failure | None = None  # of the model, once the causes that were found before it are cured
    error: float = 0.0  # the relative error that it adds to the outputs; infinite where that has no size
    change: Change = field(default_factory=Change)  # takes the cause away, so that the next cause shows
    nodes: Sequence[UsersNode] = ()  # the nodes that still fail
    same_pattern: Sequence[str] = ()
    profile: Sequence[Point] = ()
    fault_ways: Sequence[float] = ()
    neighbourhood: Diagram = field(default_factory=Diagram)  # of the nodes that are blamed
    notes: Sequence[str] = ()
    bug: Bug | None = None
    repro: Repro | None = None
    torch_repro: TorchRepro | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)  # the repro's files, by suffix
    receipt: Sequence[Item] = ()
    unshared: Case | None = None  # the best case so far, where no repro was reached
    sessions: int = 0  # how many of the target's sessions it took to find and reduce

    @property
    def disclosure(self) -> Disclosure | None:
        """What the finding's shared files tell, if it has any."""
        repro = self.repro or self.torch_repro
        return repro.disclosure if repro else None

    @property
    def node_names(self) -> list[str]:
        return [node.name for node in self.nodes] or list(self.conclusion.nodes)

    @property
    def blames_target(self) -> bool:
        return self.bug is not None and not (self.repro and self.repro.reference_is_wrong)


@dataclass(frozen=True)
class Workaround:
    """A workaround holds the settings of all causes together."""

    change: Change
    side: Side  # the user's side, with that change
    cures_model: bool | None  # None if no run could tell
    error_left: float | None  # the error of the user's model with it


@dataclass(frozen=True)
class Report:
    """A report holds all that a reduction has found."""

    findings: Sequence[Finding]  # the most severe first
    reference: str | None
    target: str
    nodes_before: int
    notes: Sequence[str] = ()
    workaround: Workaround | None = None
    conversion: Conversion | None = None
    fix: Fix | None = None
    measures: Measures | None = None  # of the target against the reference, by the user's metric
    output_errors: Mapping[str, float] = field(default_factory=dict)  # the worst over all samples
    tried: Sequence[str] = ()  # what was tried, where there was nothing to reduce
    target_sessions: int = 0  # before the explanation
    passes: bool = False  # whether the user's model, as it is, passes on the target
    given_flags: frozenset[str] = frozenset()
    texts: Texts | None = None  # with --generate
    costs: Costs | None = None  # with --slower or --memory

    @property
    def most_severe(self) -> Finding:
        return self.findings[0]

    @property
    def causes(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.conclusion.verdict is not Verdict.AGREE]

    def portion_of(self, finding: Finding) -> float | None:
        """Return a finding's fraction of the errors of all causes together.

        Among several causes, that is None for one whose error has no size: a crash, a NaN or another label.
        """
        if self.costs:  # a cause's error is then its share of the gap
            return finding.error or None
        total = sum(cause.error for cause in self.causes if math.isfinite(cause.error))
        if len(self.causes) == 1:
            return 1.0
        return finding.error / total if math.isfinite(finding.error) and total else None


@dataclass(frozen=True)
class SampleResult:
    """A sample result says how one sample did in `compare`."""

    name: str
    ok: bool
    errors: Mapping[str, float]  # the relative error of each output
    fault: Fault | None  # of the target
    is_whole_file: bool
    score: Score = field(default_factory=Score)
    all_nan: Sequence[str] = ()  # the outputs in which there was no number to compare
    partings: Sequence[Parting] = ()  # with --generate, the texts of each row
    seconds: tuple[float, float] | None = None  # of its run on the truth and on the target

    @property
    def severity(self) -> tuple[bool, bool, float]:
        return not self.ok, self.fault is not None, max(self.errors.values(), default=0)


@dataclass(frozen=True)
class Compared:
    """This holds all that `compare` has found."""

    reference: str
    target: str
    measures: Measures
    samples: Sequence[SampleResult]
    command: str  # the command that reduces the worst sample
    notes: Sequence[str]
    texts: Texts | None = None  # with --generate
    costs: Costs | None = None  # with --slower or --memory

    @property
    def is_open(self) -> bool:
        return self.measures.ruling.is_open and not any(sample.fault for sample in self.samples)

    @property
    def seconds(self) -> tuple[float, float] | None:
        """The time of the fastest sample on the truth and on the target, which ran at the same time."""
        pairs = [sample.seconds for sample in self.samples if sample.seconds and all(sample.seconds)]
        return (min(pair[0] for pair in pairs), min(pair[1] for pair in pairs)) if pairs else None


@dataclass(frozen=True)
class ChangedOutput:
    """A changed output is one whose shape is different after anonymizing."""

    name: str
    shape_before: list[int]
    shape_after: list[int]


@dataclass(frozen=True)
class Work:
    """This compares one run of the user's model with one of the anonymized model, each on its own inputs."""

    seconds_before: float
    seconds_after: float
    changed_outputs: Sequence[ChangedOutput]


@dataclass(frozen=True)
class Anonymized:
    """This holds all that `anonymize` has to report."""

    disclosure: Disclosure
    receipt: Sequence[Item]
    work: Work
    has_target: bool
    failure_survived: bool | None  # None if there was no failure to keep
