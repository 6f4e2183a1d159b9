"""Write repro.html, one page that runs the repro in the maintainer's browser with no click."""

import json
from collections.abc import Sequence
from html import escape
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from onnx import TensorProto

from ..explain.findings import Repro
from ..model import edits
from ..model.save import MARKER
from ..privacy.text import GAP
from ..standalone.compare import Tolerance, gist, scales
from ..standalone.engines import web
from . import issue

TEMPLATE = Path(__file__).with_suffix(".html")
RELEASE_ON_THE_WEB = "https://cdn.jsdelivr.net/npm/onnxruntime-web@{}/dist/"


def page(repro: Repro, expected: Sequence[np.ndarray]) -> str:
    """Return the text of repro.html. `expected` has the right outputs of all runs, one after the other."""
    assert repro.target
    case, side, folder = repro.case, repro.target.side, RELEASE_ON_THE_WEB.format(repro.target.release)
    failure = {
        "kind": repro.failure.category,
        "words": [word for word in gist(repro.failure.text).split() if word != GAP.strip("<>")],
        "sessions": repro.sessions,
        "state": case.state_positions,
        "float16": TensorProto.FLOAT16 in edits.element_types(case),
    }
    return Template(TEMPLATE.read_text("utf-8")).substitute(
        marker=MARKER,
        title=escape(issue.title(repro)),
        release=escape(repro.target.release),
        backend=escape(web.backend_of(side.for_session())),
        model_text=escape(issue.readable_model(case.model)),
        script=escape(folder + web.SCRIPTS[side.option("build")]),
        folder=folder,
        options=_json(web.session_options(side.for_session())),
        failure=_json(failure),
        model=case.serialized.hex(),
        feeds=_listed([{name: _tensor(array) for name, array in feed.items()} for feed in case.feeds]),
        expected=_listed(
            [{**_tensor(array), "limit": _allowed_difference(array, repro.tolerance)} for array in expected]
        ),
    )


def _tensor(array: np.ndarray) -> dict[str, Any]:
    if array.dtype.kind == "U":
        return {**web.for_page(array), "texts": array.ravel().tolist()}
    return {**web.for_page(array), "data": f"hex:{array.tobytes().hex()}"}


def _allowed_difference(array: np.ndarray, tolerance: Tolerance) -> float | dict[str, Any]:
    """Return how far each value of an expected output may be off: one number for all, or a tensor of numbers."""
    if array.dtype.kind not in "fiu" or not array.size or (array.dtype.kind != "f" and tolerance.share):
        return 0
    sizes = np.abs(np.nan_to_num(array.astype(float), posinf=0, neginf=0))
    allowed = np.asarray(tolerance.share * scales(sizes) + tolerance.atol + tolerance.rtol * sizes)
    return float(f"{allowed.max():.2g}") if allowed.min() == allowed.max() else _tensor(allowed)


def _listed(entries: Sequence[Any]) -> str:
    return "".join(["[\n", *(f"  {_json(entry)},\n" for entry in entries), "]"])


def _json(value: Any) -> str:
    return json.dumps(value).replace("<", "\\u003c")  # otherwise a "</script>" in a text would end the script
