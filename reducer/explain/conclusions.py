"""The kinds of conclusion that a finding can have. They hold nodes and figures, and `report/verdicts.py` words them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..oracle.cost import Cost
from ..oracle.failure import SLOW
from ..oracle.metric import Measures
from ..oracle.validity import Complaint
from ..repair.flaws import Flaw, Repair
from ..result import Verdict
from ..rounding.causes import Cause, Rounding
from ..runtime.providers import INT8, Setting
from ..runtime.sides import Side
from ..standalone.compare import Tolerance
from .conversions import Conversion, Reason, WrongModule
from .costs import Costs
from .observed import InputChange, Match


class UsersNode(NamedTuple):
    """A user's node is a node of their model, under their own name for it."""

    name: str
    operator: str  # with its PyTorch module, where the exporter has noted that


class Conclusion:
    """A conclusion is what a finding says about the user's model."""

    @property
    def verdict(self) -> Verdict:
        """This gives the name in JSON and the exit status. A conclusion that is no agreement overrides it."""
        return Verdict.AGREE

    @property
    def nodes(self) -> Sequence[str]:
        """The user's names of the nodes that the conclusion is about, other than those of a repro."""
        return ()


@dataclass(frozen=True)
class NodesFail(Conclusion):
    """Some nodes fail on their own, and the finding has their repro."""

    kind: Verdict
    invalid: Complaint | None = None  # what ONNX's checker has against the user's model

    @property
    def verdict(self) -> Verdict:
        return self.kind


@dataclass(frozen=True)
class Unshared(Conclusion):
    """There is a failure, but no repro that may be shared."""

    reason: str
    resume: str = ""  # the command that goes on from the smallest failing model

    @property
    def verdict(self) -> Verdict:
        return Verdict.NOT_SHAREABLE


@dataclass(frozen=True)
class Stopped(Conclusion):
    """The command was stopped before it could tell rounding from a bug."""

    passes: bool
    is_random: bool
    resume: str = ""

    @property
    def verdict(self) -> Verdict:
        return Verdict.AGREE if self.passes else Verdict.UNEXPLAINED


@dataclass(frozen=True)
class EndsWell(Conclusion):
    """A side that gives no outputs has not failed."""

    side: Side


@dataclass(frozen=True)
class Agreement(Conclusion):
    """The difference is normal, and has no cause with a name."""

    relative_error: float
    tolerance: Tolerance
    in_doubt: bool = False  # not every subgraph of the model could be tried alone


@dataclass(frozen=True)
class MeetsMetric(Conclusion):
    """The model is right by the user's metric."""

    is_text: bool = False  # the metric is that of --generate


@dataclass(frozen=True)
class MissesMetric(Conclusion):
    """No node is wrong, but the model misses the user's metric."""

    cause: Conclusion
    relative_error: float
    is_text: bool = False

    @property
    def verdict(self) -> Verdict:
        return Verdict.AMPLIFIED if self.cause.verdict is Verdict.AGREE else self.cause.verdict

    @property
    def nodes(self) -> Sequence[str]:
        return self.cause.nodes


@dataclass(frozen=True)
class Rounded(Conclusion):
    """The difference is rounding of this kind."""

    rounding: Rounding
    relative_error: float
    tolerance: Tolerance
    side: Side
    exact_side: Side  # `side` without the coarser types that it chooses by itself
    lowered: str  # the coarser type in which a side computes float32 tensors
    is_low_precision: bool
    at: Sequence[UsersNode] = ()
    in_doubt: bool = False

    @property
    def verdict(self) -> Verdict:
        return {
            Cause.TF32: Verdict.TF32,
            Cause.JITTER: Verdict.JITTER,
            Cause.HALF_PRECISION: Verdict.FP16_ROUNDING,
            Cause.LOWERED: Verdict.AMPLIFIED if self.lowered == INT8 else Verdict.FP16_ROUNDING,
            Cause.FLIP: Verdict.FLIP,
            Cause.AMPLIFIED: Verdict.FP16_ROUNDING if self.is_low_precision else Verdict.AMPLIFIED,
            Cause.QUANTIZED: Verdict.AMPLIFIED,
            Cause.OVERFLOW: Verdict.FP16_OVERFLOW,
        }[self.rounding.cause]

    @property
    def nodes(self) -> Sequence[str]:
        return [node.name for node in self.at]


@dataclass(frozen=True)
class JustBeyondTolerance(Conclusion):
    """Normal rounding makes most of the error, and nodes that are slightly wrong take it beyond the tolerance."""

    relative_error: float
    without_them: float
    tolerance: Tolerance
    is_low_precision: bool

    @property
    def verdict(self) -> Verdict:
        return Verdict.FP16_ROUNDING if self.is_low_precision else Verdict.AMPLIFIED


@dataclass(frozen=True)
class RandomNumbers(Conclusion):
    """The sides agree once these random nodes give both the same numbers."""

    at: Sequence[UsersNode]

    @property
    def nodes(self) -> Sequence[str]:
        return [node.name for node in self.at]


@dataclass(frozen=True)
class StaleCache(Conclusion):
    """The side's cache is stale, and the setting `cache_off` avoids it."""

    side: Side
    cache_off: Setting

    @property
    def verdict(self) -> Verdict:
        return Verdict.STALE_CACHE


@dataclass(frozen=True)
class Unexplained(Conclusion):
    """The sides differ, and neither a bug nor rounding was shown to be the cause."""

    relative_error: float

    @property
    def verdict(self) -> Verdict:
        return Verdict.UNEXPLAINED


@dataclass(frozen=True)
class BadModel(Conclusion):
    """The model itself is at fault, as these repairs have shown."""

    repairs: Sequence[Repair]
    relative_error: float  # infinite if it does not run
    error_text: str

    @property
    def verdict(self) -> Verdict:
        is_converters_doing = self.repairs[0].flaw is Flaw.DANGLING_INPUT
        return Verdict.CONVERSION if is_converters_doing else Verdict.MODEL

    @property
    def nodes(self) -> Sequence[str]:
        return list(dict.fromkeys(node for repair in self.repairs for node in repair.nodes))


class AboutConversion(Conclusion):
    """The model is not as right as its original."""

    @property
    def verdict(self) -> Verdict:
        return Verdict.CONVERSION


@dataclass(frozen=True)
class BadConversion(AboutConversion):
    """The conversion has broken the model."""

    found: Conversion
    error_text: str

    @property
    def nodes(self) -> Sequence[str]:
        return self.found.converted_nodes


@dataclass(frozen=True)
class BadExport(AboutConversion):
    """The exported model does not give the outputs of its PyTorch original."""

    found: Conversion
    error_text: str
    is_lossy: bool
    modules: Sequence[WrongModule] = ()  # those that no other finding is about

    @property
    def may_be_runtime(self) -> bool:
        """Whether no module was shown to be wrong apart from the runtime that ran it."""
        return bool(self.modules) and all(one.reason in (Reason.REFERENCE, Reason.UNCONFIRMED) for one in self.modules)

    @property
    def verdict(self) -> Verdict:
        return Verdict.UNEXPLAINED if self.may_be_runtime else Verdict.CONVERSION

    @property
    def nodes(self) -> Sequence[str]:
        return [] if self.may_be_runtime else [node for module in self.modules for node in module.nodes]


@dataclass(frozen=True)
class ExporterFault(AboutConversion):
    """An exporter fails on some of PyTorch's functions alone, and the finding has their repro."""

    exporter: str
    functions: Sequence[str]
    modules: Sequence[WrongModule]
    symptom: str  # "wrong", "refused" or "raises"
    evidence: str  # the second engine that has confirmed it, or the exporter's error

    @property
    def verdict(self) -> Verdict:
        return Verdict.EXPORTER

    @property
    def nodes(self) -> Sequence[str]:
        return [node for module in self.modules for node in module.nodes]


@dataclass(frozen=True)
class ExportRaises(AboutConversion):
    """The exporter raises an error on the user's model, and no few functions were found that raise it alone."""

    exporter: str
    error_text: str


@dataclass(frozen=True)
class Misnamed(AboutConversion):
    """The export is right once some of its inputs, or of its outputs, are taken for each other."""

    kind: str  # "input" or "output"
    really: Mapping[str, str]  # for each misnamed one, the name that it should have


@dataclass(frozen=True)
class ExportRounds(Conclusion):
    """Noise of the size of rounding moves PyTorch's own results as far as the export differs."""

    relative_error: float
    modules: Sequence[str]

    @property
    def verdict(self) -> Verdict:
        return Verdict.AMPLIFIED


@dataclass(frozen=True)
class InvalidConversion(AboutConversion):
    """The converted model does not load."""

    complaint: Complaint
    by_checker: bool  # False if only the runtime refuses the model
    is_export: bool = False

    @property
    def nodes(self) -> Sequence[str]:
        return self.complaint.nodes


@dataclass(frozen=True)
class ErrorsAddUp(AboutConversion):
    """The conversion and the target are each within the tolerance, but not together."""

    relative_error: float  # of the target against the original
    of_target: float  # the target's relative error against the reference


@dataclass(frozen=True)
class OpenConversion(Conclusion):
    """Whether the conversion is right depends on a metric that the user has not given."""

    measures: Measures

    @property
    def verdict(self) -> Verdict:
        return Verdict.UNDECIDED


@dataclass(frozen=True)
class Observed(Conclusion):
    """This conclusion explains the outputs that the user's program has saved."""

    between_sides: Conclusion
    match: Match
    inputs: Sequence[str] = ()  # the inputs to which the program must have made the changes
    changes: Sequence[InputChange] = ()
    evaluator_agrees_with: str = ""  # "observed" or "sides", if either

    @property
    def verdict(self) -> Verdict:
        if self.match.roles:
            return self.between_sides.verdict
        return Verdict.UNEXPLAINED if self.evaluator_agrees_with == "observed" else Verdict.YOUR_PROGRAM

    @property
    def nodes(self) -> Sequence[str]:
        return self.between_sides.nodes if self.match.roles else ()


@dataclass(frozen=True)
class CostlyNodes(Conclusion):
    """Some nodes hold a share of the gap in time or memory, show it on their own, and the finding has their repro."""

    costs: Costs
    share: float
    alone: float  # their own ratio, with the user's values
    shares: Mapping[str, float]  # of each place, by the name of its last node

    @property
    def verdict(self) -> Verdict:
        return Verdict.SLOW if self.costs.gauge.kind == SLOW else Verdict.MEMORY


@dataclass(frozen=True)
class CostlyAsAWhole(Conclusion):
    """The model is beyond the ratio, and no few nodes hold the gap."""

    costs: Costs
    is_feeding: bool = False  # it is within the ratio once its inputs and outputs stay on the GPU
    was_stopped: bool = False

    @property
    def verdict(self) -> Verdict:
        return Verdict.SLOW_AS_A_WHOLE if self.costs.gauge.kind == SLOW else Verdict.MEMORY_AS_A_WHOLE


@dataclass(frozen=True)
class CostlyConversion(AboutConversion):
    """The converted model is beyond the ratio against its original."""

    costs: Costs
    found: Conversion
    restored: Cost | None  # with the regions restored

    @property
    def nodes(self) -> Sequence[str]:
        return self.found.converted_nodes


@dataclass(frozen=True)
class WithinRatio(Conclusion):
    """The target is within the ratio, or the noise leaves that open."""

    costs: Costs

    @property
    def verdict(self) -> Verdict:
        return Verdict.UNDECIDED if self.costs.whole.is_open else Verdict.AGREE
