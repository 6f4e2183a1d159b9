"""A repro obeys every judge that the user's nodes obeyed with their own values."""

from collections.abc import Callable
from functools import cached_property

import onnx

from ..model.case import Case
from ..runtime.runner import Runner

SECONDS = 60


class Validity:
    """`newest` is the installed runtime, where the reference is another. A new one checks more of its operands."""

    def __init__(self, original: Case, newest: Runner | None) -> None:
        self._original = original
        self._newest = newest

    def holds(self, case: Case) -> bool:
        return all(judge(case) for judge in self._judges)

    @cached_property
    def _judges(self) -> list[Callable[[Case], bool]]:
        judges = [infers_strictly, self._runs_on_newest] if self._newest else [infers_strictly]
        return [judge for judge in judges if judge(self._original)]

    def _runs_on_newest(self, case: Case) -> bool:
        assert self._newest
        return not self._newest.run(case, SECONDS).fault


def infers_strictly(case: Case) -> bool:
    try:
        onnx.shape_inference.infer_shapes(case.serialized, check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return False
    return True
