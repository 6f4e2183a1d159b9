"""Pipelines from scikit-learn still tell their rows apart once they are anonymized."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import reducer
from tests import support

skl2onnx = pytest.importorskip("skl2onnx", reason="needs skl2onnx")
from skl2onnx.common.data_types import FloatTensorType, StringTensorType  # noqa: E402
from sklearn import compose, ensemble, linear_model, naive_bayes, neural_network, pipeline, preprocessing, svm  # noqa: E402

ROWS = 48
CLASSIFIERS = {
    "linear": linear_model.LogisticRegression(),
    "forest": ensemble.RandomForestClassifier(8, max_depth=4, random_state=0),
    "boosted": ensemble.GradientBoostingClassifier(n_estimators=8, random_state=0),
    "network": neural_network.MLPClassifier((8,), max_iter=30, random_state=0),
    "kernel": svm.SVC(probability=True, random_state=0),
}
ENCODERS = {"one-hot": preprocessing.OneHotEncoder(sparse_output=False), "ordinal": preprocessing.OrdinalEncoder()}


def table(kind):
    """Two columns of categories, as words or as numbers, and three of very different sizes."""
    random = np.random.default_rng(41)
    codes = np.stack([random.choice([1041, 2885, 4712], 300), random.choice([11, 23, 37, 59, 71], 300)], 1)
    amounts = (random.normal(size=(300, 3)) * [12, 21000, 0.08] + [44, 58000, 0.3]).astype(np.float32)
    labels = ((codes[:, 0] == 2885) + (amounts[:, 1] - 58000) / 21000 + random.normal(size=300) > 0.3).astype(int)
    if kind == "numbers":
        return {"row": np.hstack([codes, amounts]).astype(np.float32)}, labels
    return {"kinds": np.char.add("larch", codes.astype(str)), "amounts": amounts}, labels


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "encoder", "classifier"),
    [
        *(("words", "one-hot", classifier) for classifier in CLASSIFIERS),
        *(("numbers", "one-hot", "linear"), ("words", "ordinal", "forest"), ("numbers", "ordinal", "linear")),
    ],
)
def test_inputs_are_among_the_new_categories_and_probabilities_vary(kind, encoder, classifier):
    columns, labels = table(kind)
    parts = [("kinds", ENCODERS[encoder], [0, 1]), ("amounts", preprocessing.StandardScaler(), [2, 3, 4])]
    steps = pipeline.make_pipeline(compose.ColumnTransformer(parts), CLASSIFIERS[classifier])
    steps.fit(np.hstack([array.astype(object) for array in columns.values()]), labels)
    types = [
        (name, (StringTensorType if a.dtype.kind == "U" else FloatTensorType)([None, a.shape[1]]))
        for name, a in columns.items()
    ]
    model = skl2onnx.convert_sklearn(steps, initial_types=types, options={"zipmap": False}, target_opset=17)

    result = reducer.anonymize(
        **support.write(model, {name: a[:ROWS] for name, a in columns.items()}), out="public.onnx"
    )
    assert result.exit_code == 0, result.summary
    assert not support.holds_text("larch", "public.onnx", "public.npz") and 2885 not in support.numbers("public")
    feed = dict(np.load("public.npz"))
    labels, probabilities = onnxruntime.InferenceSession("public.onnx", providers=["CPUExecutionProvider"]).run(
        None, feed
    )
    assert len(set(labels)) > 1
    assert ((probabilities > 1e-4) & (probabilities < 1 - 1e-4)).mean() > 0.7 and np.ptp(probabilities[:, 0]) > 1e-3
    attributes = [a for node in onnx.load("public.onnx").graph.node for a in node.attribute]
    lists = [np.array(helper.get_attribute_value(a)) for a in attributes if a.name.startswith(("cats_", "keys_"))]
    assert len(lists) == 2 and all(np.isin(feed["x0"], known.astype(feed["x0"].dtype.kind)).all() for known in lists)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rows", [1, ROWS])
@pytest.mark.parametrize(
    "classifier",
    [CLASSIFIERS["forest"], naive_bayes.GaussianNB(), ensemble.AdaBoostClassifier(n_estimators=6, random_state=0)],
    ids=["forest", "bayes", "adaboost"],
)
def test_a_classifier_gives_more_than_one_label_even_if_it_was_given_one_row(classifier, rows):
    columns, labels = table("words")
    model = skl2onnx.to_onnx(classifier.fit(columns["amounts"], labels), columns["amounts"][:1], target_opset=17)
    assert reducer.anonymize(**support.write(model, {"X": columns["amounts"][:rows]}), out="public.onnx").exit_code == 0
    shared = np.load("public.npz")["x0"]
    others = support.noise(200, 3) * shared.std() + shared.mean()
    session = onnxruntime.InferenceSession("public.onnx", providers=["CPUExecutionProvider"])
    assert len(set(session.run(None, {"x0": shared if rows > 1 else others})[0])) == 2
