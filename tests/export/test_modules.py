"""A PyTorch model as the truth, against both real exporters."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest

import reducer
from tests import support
from tests.support import noise, standin

torch = pytest.importorskip("torch")
nn = torch.nn
X = torch.from_numpy(noise(2, 4, 6, 6))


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


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.conv, self.norm, self.act, self.inner = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(True), inner
        self.norm.running_mean.normal_(0, 0.3), self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        return self.act(x + self.inner(self.act(self.norm(self.conv(x)))))


class Smooth(nn.Module):
    def forward(self, x):
        return nn.functional.avg_pool2d(x[None], (1, 3), 1, (0, 1), divisor_override=1)[0]


class WithKeywords(nn.Module):
    def __init__(self, inner, names):
        super().__init__()
        self.inner, self.names = inner, names

    def forward(self, *given):
        return self.inner(**dict(zip(self.names, given))).to_tuple()


def network(*inner):
    torch.manual_seed(0)
    return nn.Sequential(*map(Block, [nn.Dropout(), *inner, nn.Tanh()])).eval()


def export(module, example=(X,), dynamo=False, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, example, "model.onnx", dynamo=dynamo, verbose=False, **options)


def faults(module, inputs=None):
    result = reducer.reduce("model.onnx", original=module, inputs=X.numpy() if inputs is None else inputs, target="cpu")
    found = result.findings["conversion"]
    assert result.verdict == ("conversion" if found["modules"] else "agree"), result.summary
    return {name: fault["reason"] for name, fault in zip(found["modules"], found["module_faults"])}, result


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_operator_that_the_exporter_gets_wrong_in_two_places(dynamo):
    pools = [nn.AvgPool2d(3, 1, 1, divisor_override=divisor) for divisor in (2, None, 3)]
    export(module := network(*pools), dynamo=dynamo)
    found, result = faults(module)
    assert found == {"1.inner": "operator", "3.inner": "operator"}
    assert "divisor_override=2" in result.summary and "pytorch/pytorch/issues" in result.summary
    assert "Both: The exporter gets them wrong" in result.summary
    assert "1.inner (AvgPool2d)" in Path("private-repro.html").read_text()


class Scattered(nn.Module):
    def forward(self, x):
        return x.scatter_add(3, (x > 0).long(), x)


def test_an_operator_that_is_wrong_only_at_an_old_opset_is_not_called_frozen():
    export(module := network(Scattered()), opset_version=11)
    found, result = faults(module)
    assert found == {"1.inner": "opset"} and "opset_version" in result.findings["cure"]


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
    found, _ = faults(module, {name: tensor.numpy() for name, tensor in feed.items()})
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
