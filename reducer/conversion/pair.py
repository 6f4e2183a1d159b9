"""The original and the converted model, in a form in which nodes of one can be put into the other.

Nothing made of them is ever shared, so they keep the user's names. The original's get a suffix.
"""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx import ModelProto, version_converter

from ..errors import UsageError
from ..model import graph, tensors
from ..model.case import Case, Feed
from ..model.edit import normalize
from ..model.io.load import Original, inline_attributes
from ..model.names import rename_all
from .ports import Link


@dataclass(frozen=True)
class Pair:
    original: Case  # with its outputs in the order of the converted model's
    converted: Case
    inputs: dict[str, str]  # the converted model's, by the original's
    suffix: str

    def for_matching(self, run: int) -> "Pair":
        """On one sample, whose zeros are stirred: a product would pass for its sum with a state of zeros."""
        random, feed = np.random.default_rng(0), dict(self.converted.feeds[run])
        for name, array in feed.items():
            if array.dtype.kind == "f" and not array.any():
                feed[name] = random.uniform(0.25, 0.75, array.shape).astype(np.float16).astype(array.dtype)
        return self.fed_like(run, [feed])

    def fed_like(self, run: int, feeds: Sequence[Feed]) -> "Pair":
        """With other values for the inputs that this sample gives."""
        original, converted = self.original, self.converted
        types = {name: array.dtype for name, array in original.feeds[run].items()}
        theirs = [{name: feed[self.inputs[name]].astype(types[name]) for name in types} for feed in feeds]
        return replace(
            self, original=original.edited(original.model, theirs), converted=converted.edited(converted.model, feeds)
        )

    def users_name(self, name: str) -> str:
        return name.removesuffix(self.suffix)


def pair_of(original: Original, converted: Original, link: Link, feeds: Sequence[Feed]) -> Pair:
    folder = _common_folder(original, converted)
    ours, theirs = _plain(converted, folder), _plain(original, folder)
    theirs = _in_opset_of(ours, theirs)
    graph.assign(theirs.graph.output, link.in_converted_order(list(theirs.graph.output)))
    suffix = "_original"
    while any(name.endswith(suffix) for node in graph.all_nodes(ours) for name in (*node.input, *node.output)):
        suffix += "_"  # the model is an earlier --fix
    rename_all(theirs.graph, lambda name: name + suffix if name else name)
    _rename_functions(theirs, suffix)
    their_feeds = tuple({name + suffix: array for name, array in link.feed(feed).items()} for feed in feeds)
    state = {name + suffix: output + suffix for name, output in link.state_of_original(converted.state).items()}
    return Pair(
        Case(theirs, their_feeds, folder, state=state),
        Case(ours, tuple(feeds), folder, state=converted.state),
        {port.name + suffix: name for name, port in link.inputs.items()},
        suffix,
    )


def _rename_functions(model: ModelProto, suffix: str) -> None:
    """The conversion may have changed their bodies."""
    defined = {(function.domain, function.name) for function in model.functions}
    for node in graph.all_nodes(model):
        if (node.domain, node.op_type) in defined:
            node.op_type += suffix
    for function in model.functions:
        function.name += suffix


def _common_folder(original: Original, converted: Original) -> Path:
    """A session finds all its weights below one folder."""
    folders = [model.folder for model in (original, converted) if model.weight_paths]
    try:
        return Path(os.path.commonpath(folders or [converted.folder]))
    except ValueError:
        raise UsageError("the model and its --original lie on different drives; put them on one") from None


def _plain(source: Original, folder: Path) -> ModelProto:
    model = graph.copy_of(source.as_written)
    normalize.gather_constants(model)
    inline_attributes(model, source.folder)
    normalize.drop_weight_inputs(model)
    for scope in graph.scopes(model):
        normalize.sort_nodes(scope)
    for tensor in filter(tensors.is_external, graph.initializers(model)):
        location, offset, length = tensors.extent(tensor)
        tensors.point_at(tensor, (source.folder / location).relative_to(folder).as_posix(), offset, length)
    return model


def _in_opset_of(converted: ModelProto, original: ModelProto) -> ModelProto:
    """Converters often raise the opset. Where ONNX cannot follow, most nodes still mean the same."""
    wanted, own = (Case(model, ()).opsets.get("") for model in (converted, original))
    if wanted and wanted != own and not original.functions:
        with contextlib.suppress(RuntimeError, version_converter.ConvertError):
            raised = version_converter.convert_version(original, wanted)
            normalize.gather_constants(raised)
            return raised
    return original
