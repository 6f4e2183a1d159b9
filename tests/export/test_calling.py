"""A right export is never blamed for the way in which we call its module."""

import threading
from dataclasses import dataclass

import numpy as np
import pytest

import reducer
from tests.export.models import Does, X, as_arrays, export, faults, nn, reduce, torch
from tests.support import noise

A, B, C = (torch.from_numpy(row) for row in noise(3, 2, 8))


def module_of(forward):
    torch.manual_seed(0)
    module = type("Net", (nn.Module,), {"forward": forward})()
    module.layer = nn.Linear(8, 8)
    return module.eval()


@dataclass
class Heads:
    other: object
    main: object


@torch.inference_mode()
def in_inference_mode(self, x):
    return self.layer(x.sin())


# Each has the module's forward, the call that was exported, and the names of the export's inputs.
CALLS = {
    "dropped": (lambda self, x, mask=None, bias=None: self.layer(x) + (0 if bias is None else bias), lambda m, a, c: m(a, B, c), ["p", "q"]),
    "dropped and required": (lambda self, x, like, bias: self.layer(x) + bias * like.ndim, lambda m, a, c: m(a, B, c), ["x", "bias"]),
    "in another order": (lambda self, x, y: self.layer(x) - y, lambda m, a, b: m(b, a), ["p", "q"]),
    "swallowed by **kwargs": (lambda self, x, y=0, **kwargs: self.layer(x) - y, lambda m, a, b: m(a, b), ["x", "other"]),
    "only **kwargs": (lambda self, **kwargs: self.layer(kwargs["x"]) - kwargs["a.b"], lambda m, a, b: m(x=a, **{"a.b": b}), ["x", "a.b"]),
    "a list": (lambda self, pair: self.layer(pair[0]) - pair[1], lambda m, a, b: m([a, b]), ["p", "q"]),
    "a dict": (lambda self, batch: self.layer(batch["u"]) - batch["v"], lambda m, a, b: m({"u": a, "v": b}), ["batch_u", "batch_v"]),
    "a cache": (lambda self, x, mask=None, past=None: self.layer(x) * past[0][0] - past[0][1], lambda m, a, b, c: m(a, past=[(b, c)]), ["x", "past.0.key", "past.0.value"]),
    "a flag": (lambda self, x, squash=False: self.layer(x).tanh() if squash else self.layer(x), lambda m, a: m(a, True), ["x"]),
    "a group and a tensor": (lambda self, state, x, gain=1.0: self.layer(x) * state[0] - state[1], lambda m, a, b, c: m((a, b), c), ["h", "c", "y"]),
    "a list and a flag": (lambda self, pair, deploy=False: self.layer(pair[0]) - pair[1] * int(deploy), lambda m, a, b: m([a, b], True), ["p", "q"]),
    "a dict with other keys": (lambda self, batch: self.layer(batch["item"]) - batch["user"] * batch["z"], lambda m, a, b, c: m({"user": a, "z": b, "item": c}), ["user_feats", "p", "q"]),
    "an object": (lambda self, x: Heads(x + 1, self.layer(x)), lambda m, a: m(a).main, ["x"]),
    "inference mode": (in_inference_mode, lambda m, a: m(a), ["x"]),
}  # fmt: skip


@pytest.mark.parametrize("name", CALLS)
def test_the_owners_call_is_found(name):
    forward, call, names = CALLS[name]
    module, feed = module_of(forward), dict(zip(names, (A, C, B)))
    wrapper = module_of(lambda self, *given: call(self.layer, *given))
    wrapper.layer = module
    export(wrapper, tuple(feed.values()), input_names=names)
    assert faults(module, as_arrays(feed))[0] == {}
    module.layer.weight.data *= -1  # no other way of calling it may clear a wrong export
    assert reduce(module, as_arrays(feed)).verdict == "conversion"


def test_an_input_that_tracing_has_dropped_may_be_given():
    module = module_of(lambda self, x, gain: self.layer(x) * gain.item())
    export(module, (A, torch.tensor(2.0)), input_names=["x", "gain"])
    assert faults(module, {"x": A.numpy(), "gain": np.float32(2)})[0] == {}
    found, result = faults(module, {"x": A.numpy(), "gain": np.float32(3)})
    assert list(found) == [""] and "has no input 'gain'" in result.summary


def test_inputs_keep_their_own_types():
    module = module_of(lambda self, x, stamps: self.layer(x) + (stamps - stamps[:, :1]).float())
    feed = {"x": A, "stamps": B.double() + 1.7e9}
    export(module, tuple(feed.values()), input_names=list(feed))
    assert faults(module, as_arrays(feed))[0] == {}


def test_a_float16_export_of_a_float32_module():
    export(module_of(lambda self, x: self.layer(x)).half(), (A.half(),))
    assert reduce(module_of(lambda self, x: self.layer(x)), A.half().numpy()).findings["passes"]


def test_complex_outputs():
    export(module := Does(lambda x: torch.fft.rfft(x)).eval(), dynamo=True)
    assert faults(module)[0] == {}


def test_equal_keys_are_paired_by_value():
    module = module_of(lambda self, x: {"extra": {"logits": x.sin()}, "main": {"logits": self.layer(x)}})
    export(module, (A,), output_names=["extra_logits", "logits"])
    assert faults(module, A.numpy())[0] == {}


class Prepared(nn.Module):
    cached = 0

    def train(self, mode=True):
        self.cached = 0 if mode else 5
        return super().train(mode)

    def forward(self, x):
        return x + self.cached


@pytest.mark.parametrize("can_be_copied", [True, False])
def test_a_modules_own_train_is_called_and_the_callers_module_is_left_as_it_was(can_be_copied):
    export(Prepared().eval())
    module = Prepared()
    module.lock = None if can_be_copied else threading.Lock()
    found, result = faults(module)
    assert found == {} and module.training and module.cached == 0
    assert ("in your own process" in result.summary) != can_be_copied


@pytest.mark.parametrize(
    "prepare",
    [torch.jit.script, nn.utils.parametrizations.weight_norm, lambda module: torch.export.export(module, (X,))],
)
def test_modules_that_refuse_to_be_pickled_are_copied_too(prepare):
    export(module := nn.Conv2d(4, 4, 1).eval())
    found, result = faults(prepare(module))
    assert found == {} and "in your own process" not in result.summary


def test_a_stock_encoder_with_a_padding_mask():
    module = module_of(lambda self, x, padding: self.layer(x, src_key_padding_mask=padding))
    module.layer = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    feed = {"x": torch.from_numpy(noise(2, 5, 8)), "padding": torch.arange(5) >= torch.tensor([[5], [3]])}
    export(module, tuple(feed.values()), input_names=list(feed))
    found, result = faults(module, as_arrays(feed))
    assert found == {} and "zeros at padded positions" in result.summary


@pytest.mark.parametrize("kind", ["input", "output"])
def test_swapped_names_are_named_and_cured(kind):
    module = module_of(lambda self, left, right: {"sum": self.layer(left) + right, "gap": left - right})
    names = {"input_names": ["left", "right"], "output_names": ["sum", "gap"]}
    names[f"{kind}_names"].reverse()
    export(module, (A, B), **names)
    feed = as_arrays({"left": A, "right": B})
    result = reduce(module, feed, fix="fixed.onnx")
    first, second = names[f"{kind}_names"]
    assert result.verdict == "conversion" and not result.findings["conversion"]["modules"]
    assert f"{kind}_names are swapped: '{first}' is really '{second}'" in result.summary
    assert reducer.compare("fixed.onnx", original=module, inputs=feed, target="cpu").exit_code == 0
