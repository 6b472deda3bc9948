"""Exports of scikit-learn, XGBoost and LightGBM give what those libraries themselves predict."""

import lightgbm
import numpy as np
import onnxmltools
import pandas as pd
import pytest
import xgboost
from onnxmltools.convert.common import data_types as boosting_types
from skl2onnx import to_onnx
from skl2onnx.common import data_types
from sklearn import ensemble, linear_model, neighbors, preprocessing, svm, tree
from sklearn.base import is_classifier
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction import DictVectorizer, FeatureHasher
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

import plait

pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
    pytest.mark.usefixtures("each_text_compiled_once"),
]

RNG = np.random.default_rng(0)
FLOATS = (RNG.standard_normal((260, 4)) * 5).astype(np.float32)
INPUTS = {
    "floats": FLOATS,
    "integers": FLOATS.astype(np.int64),
    "far": FLOATS + 5000,
    "holes": np.where(RNG.random(FLOATS.shape) < 0.15, np.nan, FLOATS),
}
SIGNAL = FLOATS @ [0.2, -0.2, 0.1, 0] + RNG.standard_normal(len(FLOATS)) / 3
TARGETS = {
    "two": np.where(SIGNAL > 0, 7, 3),
    "four": np.array(["ant", "bee", "cat", "é"])[np.digitize(SIGNAL, [-1, 0, 1])],
    "real": SIGNAL,
    "reals": np.stack([SIGNAL, SIGNAL**2], 1),
}
SEEN = 200  # The rows that are trained on. All are predicted.


def check(estimator, source, x, feeds=None):
    loaded = plait.load(source, strict=True)
    first, *rest = loaded.run(feeds or {loaded.inputs[0].name: x}).values()
    if not is_classifier(estimator):
        expected = estimator.predict(x)
        np.testing.assert_allclose(first.reshape(expected.shape), expected, 1e-4, 1e-4)
        return
    assert first.tolist() == estimator.predict(x).tolist()
    if hasattr(estimator, "predict_proba"):
        found = [[row[label] for label in estimator.classes_.tolist()] for row in rest[0]]
        np.testing.assert_allclose(found, estimator.predict_proba(x), atol=1e-4)


@pytest.mark.parametrize(
    "estimator",
    [
        linear_model.LinearRegression(),
        ensemble.RandomForestRegressor(3),
        ensemble.AdaBoostRegressor(n_estimators=3),
        ensemble.VotingRegressor([("a", linear_model.Ridge()), ("b", tree.ExtraTreeRegressor())]),
    ],
)
def test_regressors_that_were_exported_for_doubles(estimator):
    x = FLOATS.astype(np.float64)
    check(estimator.fit(x[:SEEN], SIGNAL[:SEEN]), to_onnx(estimator, x[:1]), x)


def test_a_linear_classifier_that_was_exported_for_doubles():
    x = FLOATS.astype(np.float64)
    estimator = linear_model.LogisticRegression().fit(x[:SEEN], TARGETS["four"][:SEEN])
    check(estimator, to_onnx(estimator, x[:1]), x)


def scaled(estimator):
    return make_pipeline(preprocessing.RobustScaler(), preprocessing.Normalizer(), estimator)


@pytest.mark.parametrize(
    ("estimator", "inputs", "targets"),
    [
        (scaled(linear_model.LogisticRegression()), "integers", "two"),
        (make_pipeline(SimpleImputer(), linear_model.LogisticRegression()), "holes", "four"),
        (linear_model.Ridge(), "integers", "reals"),
        (svm.LinearSVC(), "floats", "four"),
        (svm.SVC(probability=True), "far", "four"),
        (svm.SVC(kernel="poly", coef0=1, probability=True), "integers", "two"),
        (svm.NuSVC(kernel="sigmoid"), "floats", "four"),
        (svm.SVC(kernel="linear"), "floats", "two"),
        (svm.SVR(), "integers", "real"),
        (svm.OneClassSVM(), "floats", "real"),
        (tree.DecisionTreeClassifier(), "integers", "two"),
        (ensemble.RandomForestClassifier(10), "floats", "two"),
        (ensemble.ExtraTreesClassifier(10), "integers", "four"),
        (ensemble.RandomForestRegressor(5), "floats", "reals"),
        (ensemble.GradientBoostingClassifier(n_estimators=5), "floats", "two"),
        (ensemble.GradientBoostingClassifier(n_estimators=5, init="zero"), "floats", "two"),
        (ensemble.GradientBoostingClassifier(n_estimators=5), "integers", "four"),
        (ensemble.HistGradientBoostingClassifier(max_iter=5), "holes", "two"),
        (ensemble.HistGradientBoostingRegressor(max_iter=5), "holes", "real"),
        (neighbors.RadiusNeighborsRegressor(12), "floats", "real"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_scikit_learn(estimator, inputs, targets):
    x = INPUTS[inputs]
    np.random.seed(0)
    estimator.fit(x[:SEEN], TARGETS[targets][:SEEN])
    check(estimator, to_onnx(estimator, x[:1]), x)


@pytest.mark.parametrize("inputs", ["holes", "integers"])
@pytest.mark.parametrize("targets", ["two", "four", "real"])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosted_trees(library, targets, inputs):
    x, y, regresses = INPUTS[inputs], TARGETS[targets], targets == "real"
    declared = boosting_types.Int64TensorType if inputs == "integers" else None
    types = [("x", (declared or boosting_types.FloatTensorType)([None, 4]))]
    if library == "xgboost":
        kind = xgboost.XGBRegressor if regresses else xgboost.XGBClassifier
        y = y if regresses else np.unique(y, return_inverse=True)[1]
        estimator = kind(n_estimators=5, n_jobs=1).fit(x[:SEEN], y[:SEEN])
        source = onnxmltools.convert_xgboost(estimator, initial_types=types)
    else:
        kind = lightgbm.LGBMRegressor if regresses else lightgbm.LGBMClassifier
        estimator = kind(n_estimators=5, n_jobs=1, verbose=-1, min_data_per_group=3, cat_smooth=1)
        x, categorical = (abs(x), [0]) if declared else (x, [])
        estimator.fit(x[:SEEN], y[:SEEN], categorical_feature=categorical)
        source = onnxmltools.convert_lightgbm(estimator, initial_types=types)
    check(estimator, source, x)


def test_boosted_trees_whose_leaves_are_all_positive():
    """ONNX Runtime takes their margin for a probability when it chooses the label."""
    x, y = FLOATS, (SIGNAL > -2.5).astype(int)
    options = {"n_estimators": 1, "max_depth": 1, "learning_rate": 0.1, "base_score": 0.5}
    estimator = xgboost.XGBClassifier(n_jobs=1, **options).fit(x, y)
    types = [("x", boosting_types.FloatTensorType([None, 4]))]
    assert estimator.predict(x, output_margin=True).min() > 0
    check(estimator, onnxmltools.convert_xgboost(estimator, initial_types=types), x)


def test_a_table_of_mixed_columns():
    colours = RNG.choice(np.array(["red", "green", "", np.nan], object), len(FLOATS))
    colours[-1] = "unseen"
    table = pd.DataFrame(
        {
            "colour": pd.Series(colours, dtype=object),
            "kind": pd.Series(RNG.choice(["a", "b", "é"], len(FLOATS)), dtype=object),
            "floor": RNG.integers(-1, 3, len(FLOATS)),
            "age": INPUTS["integers"][:, 0],
            "weight": INPUTS["holes"][:, 1],
        }
    )
    columns = make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["colour", "kind"]),
        (preprocessing.OrdinalEncoder(), ["kind"]),
        (preprocessing.OneHotEncoder(drop="first"), ["floor"]),
        (preprocessing.StandardScaler(), ["age"]),
        (SimpleImputer(strategy="median"), ["weight"]),
    )
    pipeline = make_pipeline(columns, linear_model.LogisticRegression())
    pipeline.fit(table[:SEEN], TARGETS["four"][:SEEN])
    feeds = {name: table[[name]].to_numpy() for name in table}
    check(pipeline, to_onnx(pipeline, table[:1]), table, feeds)


@pytest.mark.parametrize(
    "vectoriser",
    [
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=False),
        CountVectorizer(binary=True, lowercase=False),
        CountVectorizer(analyzer="char", ngram_range=(1, 3)),
    ],
)
@pytest.mark.filterwarnings("ignore:The conversion of CountVectorizer")
def test_text(vectoriser):
    words = ["Red", "red", "fox", "owl,", "runs.", "SLEEPS", "the"]
    texts = np.array([" ".join(RNG.choice(words, n % 9)) for n in range(60)], object)
    pipeline = make_pipeline(vectoriser, linear_model.LogisticRegression())
    pipeline.fit(texts[:40], TARGETS["four"][:40])
    source = to_onnx(pipeline, initial_types=[("x", data_types.StringTensorType([None, 1]))])
    for part in (texts, texts[:1]):
        check(pipeline, source, part, {"x": part[:, None]})


def test_the_leaves_that_rows_reach():
    forest = ensemble.RandomForestClassifier(3, random_state=0).fit(FLOATS, TARGETS["four"])
    source = to_onnx(forest, FLOATS[:1], options={"zipmap": False, "decision_leaf": True})
    np.testing.assert_array_equal(plait.load(source)(FLOATS)[2], forest.apply(FLOATS))


def test_hashed_features():
    x, hasher = TARGETS["four"].astype(object)[:, None], FeatureHasher(8, input_type="string")
    source = to_onnx(hasher.fit(x), initial_types=[("x", data_types.StringTensorType([None, 1]))])
    np.testing.assert_array_equal(plait.load(source)(x), hasher.transform(x).toarray())


def test_dictionaries():
    rows = [
        dict(zip("abcd", row[: 1 + n % 4], strict=False)) for n, row in enumerate(FLOATS.tolist())
    ]
    pipeline = make_pipeline(DictVectorizer(sparse=False), linear_model.Ridge()).fit(rows, SIGNAL)
    keys, values = data_types.StringTensorType([1]), data_types.FloatTensorType([1])
    source = to_onnx(pipeline, initial_types=[("x", data_types.DictionaryType(keys, values))])
    check(pipeline, source, rows[1:2], {"x": rows[1]})
