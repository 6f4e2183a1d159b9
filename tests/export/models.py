"""Small PyTorch models, their exports, and what a reduction says of them."""

import warnings

import pytest

import reducer
from tests.support import noise

torch = pytest.importorskip("torch")
nn = torch.nn
X = torch.from_numpy(noise(2, 4, 6, 6))


class Does(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.conv, self.norm, self.act, self.inner = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(True), inner
        self.norm.running_mean.normal_(0, 0.3), self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        return self.act(x + self.inner(self.act(self.norm(self.conv(x)))))


def network(*inner):
    torch.manual_seed(0)
    return nn.Sequential(*map(Block, [nn.Dropout(), *inner, nn.Tanh()])).eval()


def export(module, example=(X,), dynamo=False, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, example, "model.onnx", dynamo=dynamo, verbose=False, **options)


def reduce(module, inputs=None, **options):
    inputs = X.numpy() if inputs is None else inputs
    return reducer.reduce("model.onnx", original=module, inputs=inputs, **{"target": "cpu", **options})


def faults(module, inputs=None):
    result = reduce(module, inputs)
    found = result.findings["conversion"]
    assert result.verdict == ("conversion" if found["modules"] else "agree"), result.summary
    return {name: fault["reason"] for name, fault in zip(found["modules"], found["module_faults"])}, result


def as_arrays(feed):
    return {name: tensor.numpy() for name, tensor in feed.items()}
