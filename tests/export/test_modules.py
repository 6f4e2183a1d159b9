"""A PyTorch model as the truth, against both real exporters."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import reducer
from tests import support
from tests.export.models import Does, X, as_arrays, export, faults, network, nn, reduce, torch
from tests.support import noise, standin


class Gate(nn.Module):
    def forward(self, x):
        return x.sin() if x.std() > 0.05 else x.cos()


class InPlace(nn.Module):
    def forward(self, x):
        y = x.clone()
        y.data.mul_(2)
        return y


class Rows(nn.Module):
    def forward(self, x):
        return x.reshape(int(x.shape[0]), 4, 36).cumsum(2).reshape(x.shape)


class Smooth(nn.Module):
    def forward(self, x):
        return nn.functional.avg_pool2d(x[None], (1, 3), 1, (0, 1), divisor_override=1)[0]


class WithKeywords(nn.Module):
    def __init__(self, inner, names):
        super().__init__()
        self.inner, self.names = inner, names

    def forward(self, *given):
        return self.inner(**dict(zip(self.names, given))).to_tuple()


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_operator_that_the_exporter_gets_wrong_in_two_places(dynamo):
    pools = [nn.AvgPool2d(3, 1, 1, divisor_override=divisor) for divisor in (2, None, 3)]
    export(module := network(*pools), dynamo=dynamo)
    found, result = faults(module)
    assert found == {"1.inner": "operator", "3.inner": "operator"}
    assert "divisor_override=2" in result.summary and "pytorch/pytorch/issues" in result.summary
    assert result.exit_code == 0 and "Both: The exporter gets this wrong" in result.summary
    assert "1.inner (AvgPool2d)" in Path("private-repro.html").read_text()


class Scattered(nn.Module):
    def forward(self, x):
        return x.scatter_add(3, (x > 0).long(), x)


def test_an_operator_that_is_wrong_only_at_an_old_opset_is_not_called_frozen():
    export(module := network(Scattered()), opset_version=11)
    found, result = faults(module)
    assert found == {"1.inner": "opset"} and "Without opset_version" in result.summary
    assert "opset_version=11" in Path("repro.py").read_text()


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_healthy_export_with_folded_norms_and_a_bug_in_the_target(dynamo):
    export(module := network(nn.Softsign()), dynamo=dynamo)
    assert faults(module)[0] == {}
    assert reducer.compare("model.onnx", original=module, inputs=X.numpy(), target="cpu").exit_code == 0
    result = reducer.reduce("model.onnx", original=module, inputs=X.numpy(), target=standin(op="Tanh"))
    support.assert_clean_repro(result, ["Tanh"])
    assert ("(Tanh in 2.inner)" in result.summary) == dynamo
    assert not support.holds_text("test_pytorch", *support.SHARED_FILES)


def test_a_frozen_branch():
    module = nn.Sequential(nn.Tanh(), Gate(), network()).eval()
    export(module, (X / 100,))
    assert faults(module)[0] == {"1": "frozen"}


def test_a_frozen_size():
    export(module := network(Rows()), input_names=["x"], dynamic_axes={"x": {0: "batch"}})
    assert faults(module, noise(3, 4, 6, 6))[0] == {"1.inner": "size"}


@pytest.mark.parametrize(
    ("inner", "name"), [(InPlace(), "1.inner"), (nn.Sequential(nn.Sigmoid(), InPlace()), "1.inner.1")]
)
def test_what_the_export_has_dropped(inner, name):
    export(module := network(inner))
    assert list(faults(module)[0]) == [name]


def test_training_mode():
    module = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Tanh(), nn.Dropout(), nn.Conv2d(4, 4, 1))
    export(module, training=torch.onnx.TrainingMode.TRAINING, do_constant_folding=False)
    found, result = faults(module.train())
    assert found == {"1": "training", "3": "training"}
    assert module.training and "was in training mode" in result.summary


def test_generated_inputs_are_also_tried_at_another_batch_and_length():
    for step, axis in ((lambda x: x.view(len(x), 4, -1), 0), (lambda x: x[..., : int(x.shape[2])], 2)):
        module = nn.Sequential(nn.Conv1d(4, 4, 1), Does(step), Does(lambda x: x.cumsum(2)), nn.Tanh()).eval()
        export(module, (torch.zeros(1, 4, 32),), input_names=["x"], dynamic_axes={"x": {axis: "open"}})
        found, result = faults(module, ())
        assert found == {"1": "size"} and "and wrong on x[" in result.summary
        assert reducer.compare("model.onnx", original=module, target="cpu").exit_code == 1


class Attending(nn.Module):
    def forward(self, x, mask):
        return (x @ x.transpose(1, 2) + mask).softmax(-1) @ x


class Masked(nn.Module):
    def __init__(self, make_mask):
        super().__init__()
        self.make_mask, self.layers = make_mask, nn.ModuleList(Attending() for _ in range(3))

    def forward(self, x):
        mask = self.make_mask(x)
        for layer in self.layers:
            x = x + layer(x, mask)
        return x


@pytest.mark.parametrize(
    ("make_mask", "length"),
    [
        (lambda x: torch.ones(x.shape[1], x.shape[1]).triu(int(x.shape[1]) - 2) * -9, 7),
        (lambda x: torch.from_numpy(np.triu(np.ones((int(x.shape[1]),) * 2, np.float32), 1)) * -9, 7),
        (lambda x: torch.from_numpy(x.detach().numpy()[0, :, :5] * 9), 5),
    ],
    ids=["wrong values", "wrong shape", "a constant"],
)
def test_a_mask_that_the_root_has_frozen_blames_no_module_that_is_given_it(make_mask, length):
    export(module := Masked(make_mask).eval(), (torch.zeros(1, 5, 8),), input_names=["x"], dynamic_axes={"x": {1: "n"}})
    assert list(faults(module, noise(1, length, 8) / 3)[0]) == [""]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = -1

    def forward(self, x):
        self.calls += 1
        return x + self.calls


def test_a_state_that_the_export_has_frozen():
    export(network(Counting()))
    assert faults(network(Counting()))[0] == {}
    assert faults(network(Counting()), [X.numpy(), X.numpy()])[0] == {"1.inner": "state"}


def test_a_tie_is_not_the_exports_fault():
    module = nn.Sequential(nn.Identity(), Does(lambda x: x.topk(20).indices)).eval()
    x = torch.from_numpy(noise(4, 64)).mul(2).round() / 3 + 0.1
    export(module, (x,))
    result = reduce(module, x.numpy())
    assert (result.verdict, result.findings["conversion"]["modules"]) == ("amplified", [])


def test_an_export_whose_nodes_have_lost_their_names_still_names_the_module():
    export(module := network(nn.AvgPool2d(3, 1, 1, divisor_override=2)))
    model = onnx.load("model.onnx")
    for node in model.graph.node:
        node.name = ""
    onnx.save(model, "model.onnx")
    assert faults(module)[0] == {"1.inner": "operator"}


def test_an_invalid_export_names_its_module():
    export(module := network(nn.Linear(6, 6)))
    model = onnx.load("model.onnx")
    weight = next(one for one in model.graph.initializer if one.dims == [6, 6])
    weight.CopyFrom(onnx.numpy_helper.from_array(noise(5, 6), weight.name))
    onnx.save(model, "model.onnx")
    found, result = faults(module)
    assert found == {"1.inner": "example"} and "The export is invalid" in result.summary


def test_a_file_from_an_earlier_dynamo_exporter_is_not_blamed_on_this_one():
    export(module := nn.Sequential(nn.Tanh(), nn.LeakyReLU(0.5)).eval(), dynamo=True)
    model = onnx.load("model.onnx")
    next(node for node in model.graph.node if node.op_type == "LeakyRelu").attribute[0].f = 0.1
    onnx.save(model, "model.onnx")
    assert faults(module)[0] == {"1": "example"}


def test_a_runtime_that_gets_a_right_export_wrong_is_found_out_by_the_second_engine():
    export(module := network(nn.Sigmoid()))
    result = reduce(module, reference=standin(op="Sigmoid"), target=standin(op="Sigmoid"))
    assert [fault["reason"] for fault in result.findings["conversion"]["module_faults"]] == ["reference"], (
        result.summary
    )
    assert result.verdict == "unexplained" and not result.shareable


def test_without_a_second_engine_the_exporter_is_not_blamed(monkeypatch):
    monkeypatch.setattr("reducer.export.trials.Lab._run_elsewhere", lambda *_: ())
    export(module := network(nn.AvgPool2d(3, 1, 1, divisor_override=2)))
    result = reduce(module)
    assert [fault["reason"] for fault in result.findings["conversion"]["module_faults"]] == ["unconfirmed"]
    assert result.verdict == "unexplained" and not result.shareable


def test_a_quantizer_that_breaks_a_module_of_a_dynamo_export():
    from onnxruntime.quantization import QuantType, quantize_dynamic

    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Linear(6, 6, bias=False), Does(lambda x: x + torch.eye(6)[0] * 900), nn.Linear(6, 6), nn.Tanh()
    ).eval()
    module[2].weight.data[:, 0] = 0
    export(module, dynamo=True, external_data=False)
    onnx.save(onnx.shape_inference.infer_shapes(onnx.load("model.onnx")), "full.onnx")
    quantize_dynamic("full.onnx", "model.onnx", weight_type=QuantType.QUInt8)  # signed ones saturate without VNNI
    result = reducer.reduce("model.onnx", original="full.onnx", inputs=X.numpy(), target="cpu")
    assert [region["modules"] for region in result.findings["conversion"]["regions"]] == [["2"]]
    assert faults(module)[0] == {"2": "converted"}


def test_a_file_from_other_weights_is_not_blamed_on_the_exporter():
    export(module := network(nn.Conv2d(4, 4, 1)))
    module[1].inner.weight.data *= -1
    assert faults(module)[0] == {"1.inner": "example"}


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_transformer_with_keyword_inputs_and_nested_outputs(dynamo):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=50, initializer_range=0.3, output_hidden_states=True, use_cache=False, **sizes
    )
    module = transformers.BertModel(config).eval()
    module.encoder.layer[1].intermediate.intermediate_act_fn = Smooth()
    feed = {"attention_mask": torch.tensor([[1, 1, 1, 1, 0]]), "input_ids": torch.tensor([[3, 9, 4, 7, 0]])}
    if dynamo:
        export(module, (), dynamo, kwargs=feed, input_names=list(feed))
    else:  # tracing takes no keywords here, so users wrap the model, and its names get a prefix
        export(WithKeywords(module, list(feed)).eval(), tuple(feed.values()), input_names=list(feed))
    found, _ = faults(module, as_arrays(feed))
    assert list(found) == ["encoder.layer.1.intermediate.intermediate_act_fn"]


@pytest.mark.processes
class TestInAWorker:
    SOURCE = "import torch\nprint('hello')\ndef build():\n    return torch.nn.Sequential(torch.nn.AvgPool2d(2, divisor_override=1)).eval()\n"

    @pytest.mark.parametrize("original", ["net.py:build", "net.pt2"])
    def test_a_function_and_an_archive(self, original):
        Path("net.py").write_text(self.SOURCE)
        module = nn.Sequential(nn.AvgPool2d(2, divisor_override=1)).eval()
        torch.export.save(torch.export.export(module, (X,)), "net.pt2")
        export(module)
        found = json.loads(support.cli("model.onnx", "--original", original, "--target", "cpu", "--json").stdout)
        assert found["conversion"]["modules"] == ["0"] and "0 (AvgPool2d)" in found["summary"]

    def test_a_module_that_crashes_leaves_the_caller_alive(self):
        with pytest.raises(reducer.UsageError, match="has ended with"):
            reducer.reduce(support.SOFTSIGN, original=Does(lambda x: __import__("os").abort()), target="cpu")

    def test_an_interpreter_without_pytorch(self, tmp_path):
        Path("net.py").write_text(self.SOURCE)
        python = support.interpreter_of(standin())
        next(Path(python).parents[1].rglob("standin.pth")).with_name("torch.py").write_text("raise ImportError('none')")
        with pytest.raises(reducer.UsageError, match="pip install torch"):
            reducer.reduce(support.SOFTSIGN, original="net.py:build", torch_python=python, target="cpu")

    def test_an_error_in_the_users_file(self):
        Path("net.py").write_text("import sys; sys.exit('no checkpoint')")
        with pytest.raises(reducer.UsageError, match=r"cannot load net\.py:build .*no checkpoint"):
            reducer.reduce(support.SOFTSIGN, original="net.py:build", target="cpu")


@pytest.mark.parametrize("name", ["net.py", "weights.pt"])
def test_a_file_that_gives_no_module(name):
    with pytest.raises(reducer.UsageError, match=r"FILE\.py:FUNCTION"):
        reducer.reduce(support.SOFTSIGN, original=name, target="cpu")


def test_inputs_that_do_not_fit():
    with pytest.raises(reducer.UsageError, match="PyTorch cannot run"):
        reducer.reduce(support.SOFTSIGN, original=nn.Linear(5, 5), inputs=np.ones((4, 6)), target="cpu")
