"""A leak planted in each kind of file is caught, and an honest repro is not."""

import io
import socket
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reducer
from reducer.model import save
from reducer.privacy.audit import Allowed, Secrets, audit
from reducer.report import own_words
from reducer.values import candidates, recipes
from tests import support
from tests.support import noise, parse

WEIGHT, FEED, ACTIVATION = noise(300, 40, seed=1), noise(5, 6, seed=2), noise(6, 6, seed=3)
TOKENS, CODES = (
    np.array([[101, 7592, 2088, 15743, 999, 102]]),
    (noise(90, 90, seed=4) * 40).clip(-127, 127).astype(np.int8),
)
ORIGINAL = parse(
    "g (float[5,6] input) => (float[5,6] output) { [Conv] output = Mul (input, gain) }",
    gain=np.float32(0.7312345),
    kernel=WEIGHT,
    codes=CODES,
)
ORIGINAL.graph.node.add(
    name="/zorblax_head/Gemm_7", output=["zorblax.logits", "名前の秘密"], doc_string="trained on\nzorblax customers"
)
SECRETS = Secrets(ORIGINAL, Path(), [{"input": FEED, "ids": TOKENS}], [ACTIVATION], ["hunter-two"], ["Kestrel"])


def model_with(array=None, **changes):
    model = parse(
        "g0 (float[2] x0) => (float[2] y0) { [n0] y0 = Mul (x0, w0) }",
        w0=np.float32([3, 1]) if array is None else array,
    )
    for name, value in changes.items():
        setattr(model.graph.node[0], name, value)
    return model.SerializeToString()


def npz(array, name="x0"):
    return save.npz_bytes([{name: np.asarray(array)}])


def hits(name, content):
    return audit({name: content}, SECRETS, Allowed())


def test_honest_files_pass():
    files = {
        "repro.onnx": model_with(),
        "repro.npz": npz([1.0, 4.0]),
        "repro.md": b"Conv input output kernel gain 1.32.0",
    }
    assert audit({**files, "repro.zip": save.zip_bytes(files)}, SECRETS, Allowed()) == []


@pytest.mark.parametrize("name", ["repro.md", "repro.py"])
@pytest.mark.parametrize(
    "text",
    [
        *(
            "'/zorblax_head/Gemm_7'",
            "zorblax_head",
            "zorblax.logits",
            "zorblax customers",
            "名前の秘密",
            ascii("名前の秘密"),
        ),
        *("hunter-two", "the KESTRELS", "x = 0.731234", np.array2string(FEED[2]), str(ACTIVATION[1].tolist())),
    ],
)
def test_a_leak_in_a_text(name, text):
    found = hits(name, f"before {text} after".encode())
    assert found and name in found[0]


def test_this_machine_in_a_text(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "quillon-7.example")
    monkeypatch.setattr("getpass.getuser", lambda: "jvoskuijlen")
    for text in ("on quillon-7,", "by jvoskuijlen", f"{Path.cwd()}/model"):
        assert audit({"repro.md": text.encode()}, Secrets(ORIGINAL, Path()), Allowed())


LEAKY_ARRAYS = {
    "an input": FEED,
    "a scalar": np.float32(0.7312345),
    "an activation's corner": ACTIVATION[:2, :2],
    "the middle of a weight": WEIGHT[171, 13:22],
    "token ids": TOKENS,
    "int8 weights": CODES[41, 7:60],
    "rounded": FEED.round(1),
    "in float16": WEIGHT[:4, :8].astype(np.float16),
    "rescaled": FEED * 3.7 + 1,
    "noised": WEIGHT + noise(300, 40, seed=9) / 5,
    "shuffled": np.random.default_rng(0).permutation(FEED.ravel()),
}


@pytest.mark.parametrize("leak", LEAKY_ARRAYS)
def test_values_in_a_model_an_archive_and_an_archive_inside_one(leak):
    array = LEAKY_ARRAYS[leak]
    assert hits("repro.onnx", model_with(array))
    assert hits("repro.npz", npz(array))
    assert "repro.zip/repro.npz/x0.npy" in hits("repro.zip", save.zip_bytes({"repro.npz": npz(array)}))[0]


def test_a_number_passes_only_at_the_place_where_the_receipt_lists_it():
    gain = np.float32([0.7312345])
    assert audit({"repro.onnx": model_with(gain)}, SECRETS, Allowed({"w0": gain})) == []
    assert audit({"repro.onnx": model_with(gain)}, SECRETS, Allowed({"w1": gain}))
    assert audit({"repro.onnx": model_with(FEED)}, SECRETS, Allowed({"w0": gain}))
    assert audit({"repro.npz": npz(np.append(FEED.ravel()[:-1] * 3, gain))}, SECRETS, Allowed({"x0": gain}))


def test_small_whole_numbers_and_attributes_are_no_exception():
    text = "g0 (float[4] x0) => (float[4] y0) { [n0] y0 = LRN <size = 37> (x0) }"
    model = parse(text, w0=np.array([7, 3, 8, 5]))
    files, secrets = {"repro.onnx": model.SerializeToString()}, Secrets(model, Path())
    listed = {"w0": np.array([7, 3, 8, 5]), "n0.size": np.array([37])}
    assert audit(files, secrets, Allowed(listed)) == []
    for place in listed:
        assert audit(files, secrets, Allowed({**listed, place: np.empty(0)}))


def test_a_short_name_in_the_bytes_of_numbers_is_chance_and_a_long_one_is_not():
    secrets = Secrets(parse("g (float[1] fc1) => (float[1] zorblax) { zorblax = Neg (fc1) }"), Path())
    for spelled, is_hit in ((b"#$ fc1 !", False), (b"zorblax!", True)):
        assert bool(audit({"repro.onnx": model_with(np.frombuffer(spelled, np.float32))}, secrets, Allowed())) == is_hit


def test_only_words_that_a_report_prints_are_exempt():
    def is_hit(word, file):
        model = parse(f"g (float[1] {word}) => (float[1] y) {{ y = Neg ({word}) }}")
        return bool(audit({file: word.encode()}, Secrets(model, Path()), Allowed(wording=own_words.by_suffix())))

    assert not is_hit("Urgency", "repro.md")
    assert is_hit("Urgency", "repro.py")
    assert is_hit("PRINTED_VALUES", "repro.md")  # in the writer's source, but never printed


def test_names_unknown_fields_and_metadata_in_binary_files():
    assert hits("repro.onnx", model_with(name="zorblax.logits"))
    assert hits("repro.onnx", model_with(doc_string="nobodys_name_but_not_neutral"))
    assert "unknown protobuf field" in hits("repro.onnx", model_with() + b"\xfa\xe0\x03\x01z")[0]
    assert hits("repro.npz", npz([1], "zorblax.logits"))
    assert hits("repro.npz", npz(["zorblax customers"]))
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("repro.md", "fine")
    assert "time stamp" in hits("repro.zip", buffer.getvalue())[0]


@settings(max_examples=60)
@given(
    st.sampled_from([FEED, WEIGHT[:9], TOKENS, CODES, FEED + 3000, np.sort(FEED)]),
    st.integers(0, 40),
    st.integers(0, 99),
    st.booleans(),
)
def test_no_recipe_raises_an_alarm(array, rung, seed, avoid_ties):
    element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    choices = candidates.recipes_for(array, element_type, set(array.shape), avoid_ties)
    drawn = recipes.draw(choices[rung % len(choices)], element_type, array.shape, str(seed))
    secrets = Secrets(ORIGINAL, Path(), [{"input": array}])
    by_chance = drawn.ravel()[secrets.holds(drawn)] if drawn.size <= 64 else np.empty(0)
    assert audit({"repro.npz": npz(drawn)}, secrets, Allowed({"x0": by_chance})) == []


def test_a_leak_through_a_broken_rebuild_is_never_published(monkeypatch):
    """With the flag, the receipt calls the copies real. Without it, they are refused although each carries a recipe."""
    monkeypatch.setattr("reducer.values.slots.Slot.drawn", lambda slot, *_: list(slot.arrays))
    monkeypatch.setattr("reducer.search.passes.shrink._pivots", lambda *_: [])
    result = reducer.reduce(**support.real_bug())
    assert (result.exit_code, support.files("repro*")) == (3, [])
    assert "The audit found values of an original" in result.summary
    assert reducer.reduce(**support.real_bug(), allow_real_values=True).findings["disclosure"]["real_values"] > 0
