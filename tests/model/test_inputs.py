import base64
import io
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto

import reducer
from reducer.errors import UsageError
from reducer.model.inputs import Port, read_samples
from tests import support
from tests.support import noise, parse

PORTS = {"speech": Port("speech", TensorProto.FLOAT, [1, "T", 4]), "length": Port("length", TensorProto.INT32, [1])}
SPEECH, LENGTH = noise(1, 5, 4), np.int32([5])


def polygraphy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return {"array": base64.b64encode(buffer.getvalue()).decode(), "polygraphy_class": "ndarray"}


@pytest.fixture(autouse=True)
def files(in_empty_folder):
    np.savez("named.npz", speech=SPEECH.astype(np.float64), length=LENGTH.astype(np.int64))
    np.savez("unnamed.npz", SPEECH, LENGTH)
    np.save("speech.npy", np.asfortranarray(SPEECH.astype(">f4")))
    Path("SPEECH.BIN").write_bytes(SPEECH.tobytes())
    Path("data/test_data_set_0").mkdir(parents=True)
    for index, array in enumerate((SPEECH, LENGTH)):
        onnx.save_tensor(onnx.numpy_helper.from_array(array), f"data/test_data_set_0/input_{index}.pb")
    plain = json.dumps({"speech": SPEECH.tolist(), "length": [5]}, indent=1)
    Path("plain.json").write_text(plain)
    Path("notepad.JSON").write_bytes(("\ufeff " + plain.replace("\n", " \r\n") + "\r\n").encode())
    Path("powershell.json").write_bytes(plain.encode("utf-16"))
    Path("polygraphy.json").write_text(json.dumps([{"speech": polygraphy(SPEECH), "length": polygraphy(LENGTH)}]))


@pytest.mark.parametrize(
    "specs",
    [
        *([name] for name in ("named.npz", "unnamed.npz", "data", "data/test_data_set_0", "polygraphy.json")),
        *([name] for name in ("plain.json", "notepad.JSON", "powershell.json")),
        ["speech=speech.npy", "length=[5]"],
        [" speech = SPEECH.BIN ", "length= 5\r"],
        ["speech=SPEECH.BIN:1X5x4", "length=data/test_data_set_0/input_1.pb"],
        ["speech=SPEECH.BIN:1x?x4", {"length": 5.0}],
    ],
    ids=str,
)
def test_every_form_reads_the_same(specs):
    (sample,) = read_samples(specs, PORTS)
    np.testing.assert_array_equal(sample["speech"], SPEECH, strict=True)
    np.testing.assert_array_equal(sample["length"], LENGTH, strict=True)


def test_a_name_that_comes_again_starts_the_next_sample():
    samples = read_samples(["named.npz", "length=3", "length=2"], PORTS)
    assert [sample["length"].item() for sample in samples] == [5, 3, 2]
    assert all(sample["speech"] is samples[0]["speech"] for sample in samples)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("length=[5.5]", "cannot hold"),
        ("length=[3000000000]", "cannot hold"),
        ("speech=[[[1e300,1,1,1]]]", "cannot hold"),
        ("speech=SPEECH.BIN:1x7x4", "do not make"),
        ("speech=SPEECH.BIN:?x?x4", "does not give its shape"),
        ("speech=photo.jpg", "neither numbers"),
        ("speech.npy", "names no input"),
        ('length=["5"]', "holds text"),
    ],
)
def test_what_would_be_misread_is_refused(spec, cause):
    with pytest.raises(UsageError, match=cause):
        read_samples([spec], PORTS)


@given(st.sampled_from(["", "speech=", "length=", "speech=SPEECH.BIN:", "length=["]), st.text())
def test_any_specification_is_read_or_refused(start, text):
    try:
        samples = read_samples([start + text], PORTS)
    except UsageError:
        return
    assert all(PORTS[name].accepts(array.shape) for sample in samples for name, array in sample.items())


@given(st.sampled_from(["named.npz", "speech.npy", "polygraphy.json", "data/test_data_set_0/input_0.pb"]), st.data())
def test_any_damaged_file_is_read_or_refused(name, data):
    content = bytearray(Path(name).read_bytes())
    at = data.draw(st.integers(0, len(content) - 1))
    content[at : at + data.draw(st.integers(0, 40))] = data.draw(st.binary(max_size=8))
    damaged = Path("damaged").with_suffix(Path(name).suffix)
    damaged.write_bytes(content)
    try:
        samples = read_samples([str(damaged) if damaged.suffix in (".npz", ".json") else f"speech={damaged}"], PORTS)
    except UsageError:
        return
    assert all(PORTS[name].accepts(array.shape) for sample in samples for name, array in sample.items())


@pytest.mark.parametrize(
    "model",
    [
        parse(
            "g (int64[B,T] ids, int64[B,T] attention_mask) => (float[B,T,4] y) { i = Mul (ids, attention_mask) y = Gather (t, i) }",
            t=noise(30, 4),
        ),
        parse("g (float[T,B,3] x, int64[B] lengths) => (float[T,B,3] y) { y = ReverseSequence (x, lengths) }"),
        parse(
            "g (float[B,3,H,W] x) => (float[B,2] y) { f = Flatten (x) y = MatMul (f, w) }", w=noise(3 * 224 * 224, 2)
        ),
        parse("g (float[B,8] x) => (float[B,8] y) { y = Log (x) }"),
    ],
    ids=["token ids", "lengths", "image size", "positive"],
)
def test_generated_inputs_are_accepted(model):
    result = reducer.reduce(**support.write(model), target="cpu")
    assert result.verdict == "agree"
    assert "inputs were generated" in result.summary
