"""With --observed: the change of input that gives what the user's program has saved."""

import numpy as np
import pytest

import reducer
from tests.support import noise, parse

MEAN, SPREAD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
WEIGHT = noise(60, 5)


def change_for(shape, mistake, finish="Identity"):
    sizes = ",".join(map(str, shape))
    model = parse(f"g (float[{sizes}] x) => (y) {{ f = Flatten (x) m = MatMul (f, w) y = {finish} (m) }}", w=WEIGHT)
    image = np.abs(noise(*shape))
    saved = mistake(image).reshape(1, -1) @ WEIGHT
    saved = saved if finish == "Identity" else saved.argmax(axis=1, keepdims=True)
    result = reducer.reduce(model, inputs=image, observed={"y": saved}, target="cpu")
    assert result.verdict == "your_program"
    return sorted(result.findings["input_change"]), result.summary


@pytest.mark.parametrize(
    ("shape", "mistake", "kinds"),
    [
        ((1, 3, 4, 5), lambda x: x[:, ::-1], ["channels_reversed"]),
        ((1, 4, 5, 3), lambda x: x[..., ::-1], ["channels_reversed"]),
        ((1, 60), lambda x: x / 255, ["scale"]),
        ((1, 3, 4, 5), lambda x: x * SPREAD[:, None, None] + MEAN[:, None, None], ["normalized"]),
        ((1, 4, 5, 3), lambda x: x.transpose(0, 3, 1, 2), ["layout"]),
        ((1, 3, 4, 5), lambda x: x.transpose(0, 1, 3, 2), ["transposed"]),
        ((1, 4, 5, 3), lambda x: (x / 255 - MEAN) / SPREAD, ["normalized", "scale"]),
        ((1, 4, 5, 3), lambda x: ((x - MEAN) / SPREAD)[..., ::-1], ["channels_reversed", "normalized"]),
        ((1, 3, 4, 5), lambda x: x[:, ::-1].transpose(0, 2, 3, 1), ["channels_reversed", "layout"]),
        ((1, 3, 4, 5), np.sqrt, []),
    ],
)
def test_the_usual_mistakes(shape, mistake, kinds):
    assert change_for(shape, mistake)[0] == kinds


def test_it_is_said_in_the_users_terms():
    assert "feeds 'x' as blue, green, red" in change_for((1, 3, 4, 5), lambda x: x[:, ::-1])[1]


def test_one_label_could_agree_by_chance():
    assert change_for((1, 3, 4, 5), np.negative, "ArgMax <axis = 1>")[0] == []
