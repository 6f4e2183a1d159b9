"""--fix writes an export that is right, and prints the lines that made it."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import reducer
from reducer.export import lines
from reducer.export.trials import Exporter
from tests.export.models import Does, X, export, network, nn, reduce, torch
from tests.support import noise

F = nn.functional
OPEN = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "rows", 3: "columns"}}}


def assert_right(module, *feeds, path="fixed.onnx"):
    session = onnxruntime.InferenceSession(path)
    for x in feeds:
        np.testing.assert_allclose(
            session.run(["y"], {"x": x})[0], module(torch.from_numpy(x)).detach(), rtol=1e-3, atol=1e-4
        )


class Gate(nn.Module):
    def forward(self, x):
        return x.sin() if x.std() > 0.05 else x.cos()


@pytest.mark.parametrize(
    ("module", "options", "words"),
    [
        (lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)), {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}, "tracing exporter, in eval mode"),
        (lambda: network(nn.Softplus(threshold=0.5)), {}, "by the dynamo exporter"),
        (lambda: nn.Sequential(nn.AvgPool2d(3, 1, 1, divisor_override=2)), {}, "avg_pool2d in other terms"),
        (lambda: nn.Sequential(nn.Tanh(), Gate()), {"example": (X / 100,)}, "with 1 scripted"),
    ],
)  # fmt: skip
def test_the_new_export_is_right_at_other_sizes_and_its_lines_make_it_again(module, options, words):
    export(module := module(), **OPEN, **options)
    result = reduce(module.eval(), fix="fixed.onnx")
    assert words in result.summary and result.findings["fix"]["right"], result.summary
    feeds = X.numpy(), noise(1, 4, 6, 9), noise(3, 4, 6, 5) / 100
    assert_right(module, *feeds)
    Path("fixed.onnx").unlink()
    exec("\n".join(result.findings["fix"]["export"]), {"torch": torch, "model": module, "x": X, "__name__": "__main__"})
    assert_right(module, *feeds)


def test_an_export_that_raises_is_cured():
    module = nn.Sequential(Does(lambda x: x.cummax(3).values)).eval()
    result = reducer.reduce(module, inputs={"x": X.numpy()}, exporter="trace", target="cpu", fix="fixed.onnx")
    assert result.exit_code == 0 and result.findings["fix"]["right"]
    assert reducer.compare("fixed.onnx", original=module, inputs=X.numpy() * 2, target="cpu").exit_code == 0


def test_a_branch_is_never_cured_by_tracing_the_other_one():
    module = nn.Sequential(Does(lambda x: x.sin() if x.std() > 0.05 else x.cos())).eval()  # a lambda cannot be scripted
    export(module, (X / 100,), **OPEN)
    result = reduce(module, fix="fixed.onnx")
    assert (
        result.findings["fix"] is None
        and not Path("fixed.onnx").exists()
        and "no new export was right" in result.summary
    )


def index_for(x):
    return (x[:, :, :4].abs() * 2).long().clamp(max=2)


IN_OTHER_TERMS = {
    "avg_pool2d": lambda x: [F.avg_pool2d(x, 3, 2, 1, ceil, True, divisor) for ceil in (False, True) for divisor in (None, 2)],
    "avg_pool3d": lambda x: [F.avg_pool3d(x[None], 2, divisor_override=3)],
    **{f"adaptive_{kind}_pool{rank}d": lambda x, name=f"adaptive_{kind}_pool{rank}d", rank=rank: [getattr(F, name)(x[0] if rank == 1 else x, 4)] for kind in ("avg", "max") for rank in (1, 2, 3)},
    "scatter_reduce": lambda x: [x.scatter_reduce(2, index_for(x), x.cos(), how, include_self=own) for how in ("sum", "mean", "amax", "amin", "prod") for own in (False, True)],
    "scatter_reduce_": lambda x: [x.clone().scatter_reduce_(2, index_for(x), x.cos(), "mean")],
    "softplus": lambda x: [F.softplus(x, 2, 0.5)],
    "roll": lambda x: [x.roll(19, 3), torch.roll(x, (-1, 2), (0, -1)), x.roll(5)],
    "floor_divide": lambda x: [torch.floor_divide(x, 0.5)],
    "__floordiv__": lambda x: [x // 0.5],
    "cummax": lambda x: [*x.round().cummax(-1), torch.cummax(x, 1).values],
    "cummin": lambda x: [*x.cummin(2)],
    "kthvalue": lambda x: [*x.kthvalue(2, 2), x.kthvalue(1, keepdim=True).values],
    "median": lambda x: [x.median(), *x.median(3), torch.median(x, dim=0, keepdim=True).values],
    "searchsorted": lambda x: [torch.searchsorted(torch.arange(4.0), x.round(), right=right) for right in (False, True)],
    "erfinv": lambda x: [x.tanh().erfinv(), x.round().erfinv()],
    "special_erfinv": lambda x: [torch.special.erfinv(x.tanh())],
    "lgamma": lambda x: [(x * 5).lgamma()],
    "special_gammaln": lambda x: [torch.special.gammaln(x.abs())],
}  # fmt: skip


def test_each_function_in_other_terms_has_a_case_here():
    assert set(IN_OTHER_TERMS) == {name for name in lines._definitions() if name.endswith("__") or name[0] != "_"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exporter", [Exporter("trace", 18), Exporter("dynamo")], ids=lambda one: one.name)
def test_other_terms_give_the_same_results_at_any_size(exporter):
    names = {"torch": torch}
    exec("\n".join(lines._other_terms(list(IN_OTHER_TERMS))), names)

    # Dynamo is slow, and these share their code with scatter_reduce_ and with the pools of a lower rank.
    spared = ("scatter_reduce", "adaptive_avg_pool3d", "adaptive_max_pool3d", "adaptive_max_pool2d", "avg_pool3d")
    steps = {name: step for name, step in IN_OTHER_TERMS.items() if not (exporter.is_dynamo and name in spared)}

    def all_results(x):
        return [(name, result) for name, step in steps.items() for result in step(x)]

    def in_other_terms(x):
        with names["InOtherTerms"]():
            return [result for _, result in all_results(x)]

    sizes = (
        {"dynamic_shapes": [{0: "rows", 3: "columns"}]}
        if exporter.is_dynamo
        else {"dynamic_axes": OPEN["dynamic_axes"]}
    )
    export(
        Does(in_other_terms).eval(), dynamo=exporter.is_dynamo, opset_version=exporter.opset, input_names=["x"], **sizes
    )
    session = onnxruntime.InferenceSession("model.onnx")
    for x in (X.numpy(), noise(3, 4, 6, 9)):
        for (name, wanted), got in zip(all_results(torch.from_numpy(x)), session.run(None, {"x": x}), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-4, err_msg=name)


def test_an_export_whose_nodes_make_no_graph_gets_its_module_named_and_is_cured():
    export(module := network(), **OPEN)
    model = onnx.load("model.onnx")
    first = next(node for node in model.graph.node if node.op_type == "Tanh")
    for node in model.graph.node:
        node.input[:] = ["y" if name == first.output[0] else name for name in node.input]
    first.output[0] = "y"
    onnx.save(model, "model.onnx")
    result = reduce(module, fix="fixed.onnx")
    assert (
        result.findings["conversion"]["modules"] == ["1.inner"] and "Choose another in output_names" in result.summary
    )
    assert_right(module, noise(1, 4, 6, 9))
