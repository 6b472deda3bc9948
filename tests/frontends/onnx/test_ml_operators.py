"""`ai.onnx.ml`: random graphs against ONNX Runtime, and by hand where that is no oracle."""

from statistics import NormalDist

import numpy as np
import pytest

import plait
from plait.compiler import pipeline
from plait.frontends import import_model
from plait.passes.batch.search import infer_batching
from tests.differential.comparison import compare_seed
from tests.models import assert_agree, model, noise, run_onnxruntime

pytestmark = [
    pytest.mark.usefixtures("each_text_compiled_once"),
]

STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [0, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.5, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}
COLUMN = np.float32([[0], [1]])


def spelt(attributes):
    return ", ".join(f"{name}={value!r}" for name, value in attributes.items())


def votes(role, *rows):
    """Each is a leaf of the stump, a target and a weight."""
    nodes, targets, weights = map(list, zip(*rows, strict=True))
    columns = {"treeids": [0] * len(rows), "nodeids": nodes, "ids": targets, "weights": weights}
    return {f"{role}_{name}": column for name, column in columns.items()}


def regressor(version=3, **changes):
    attributes = STUMP | votes("target", (1, 0, 0.25), (2, 0, 0.75)) | {"n_targets": 1} | changes
    return f"y = ml{version}.TreeEnsembleRegressor(x, {spelt(attributes)})"


def classifier(labels, *rows, **changes):
    attributes = STUMP | votes("class", *rows) | {"classlabels_int64s": labels} | changes
    return f"y, y1 = ml3.TreeEnsembleClassifier(x, {spelt(attributes)})"


def membership(dtype, members, true_leaf=1):
    return (
        "y = ml5.TreeEnsemble(x, n_targets=1, tree_roots=[0], nodes_featureids=[0], "
        "nodes_trueleafs=[1], "
        f"nodes_modes=array([6], 'uint8'), nodes_splits=array([0], '{dtype}'), "
        f"nodes_truenodeids=[{true_leaf}], nodes_falseleafs=[1], nodes_falsenodeids=[0], "
        f"leaf_targetids=[0, 0], leaf_weights=array([0, 1], '{dtype}'), "
        f"nodes_missing_value_tracks_true=[1], membership_values=array({members}, '{dtype}'))"
    )


def built(text, x):
    return model(text, x=f"{x.dtype}[{', '.join(['n', *map(str, x.shape[1:])])}]")


def sigmoid(x):
    return 1 / (1 + np.exp(-np.float32(x)))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(16))
def test_random_graphs(seed):
    assert compare_seed(seed, "classical") is None


BY_HAND = {
    "a transform of one target": (
        regressor(post_transform="LOGISTIC"),
        COLUMN,
        [sigmoid([[0.25], [0.75]])],
    ),
    "NaN is not unequal": (
        regressor(nodes_modes=["BRANCH_NEQ", "LEAF", "LEAF"]),
        np.float32([[np.nan], [0]]),
        [np.float32([[0.75], [0.25]])],
    ),
    "a base value without a vote": (
        regressor(n_targets=2, base_values=[1.0, 2.0]),
        COLUMN,
        [np.float32([[1.25, 2], [1.75, 2]])],
    ),
    "a root that is not first, and ids with gaps": (
        regressor(
            nodes_nodeids=[2, 90, 1],
            nodes_modes=["LEAF", "BRANCH_GT", "LEAF"],
            nodes_truenodeids=[0, 1, 0],
            nodes_falsenodeids=[0, 2, 0],
        ),
        COLUMN,
        [np.float32([[0.75], [0.25]])],
    ),
    "doubles are compared as doubles": (
        regressor(),
        np.float64([[0.5], [0.5 + 1e-12]]),
        [np.float32([[0.25], [0.75]])],
    ),
    "votes for both of two classes": (
        classifier([5, 7], (1, 0, 0.25), (1, 1, 0.75), (2, 0, 0.75), (2, 1, 0.25)),
        COLUMN,
        [np.int64([7, 5]), np.float32([[0.25, 0.75], [0.75, 0.25]])],
    ),
    "one class": (
        classifier([5], (1, 0, 1.0), (2, 0, 1.0)),
        COLUMN,
        [np.int64([5, 5]), np.float32([[1], [1]])],
    ),
    **{
        f"members in {dtype}": (
            membership(dtype, "[40, -1, 0.5, 7, 2, nan]"),
            np.array([-2, -1, 0, 0.5, 2, 2.5, 7, 40, 41, np.nan], dtype)[:, None],
            [np.array([0, 1, 0, 1, 1, 0, 1, 1, 0, 1], dtype)[:, None]],
        )
        for dtype in ("float16", "float64")
    },
    **{
        f"transform {number}": (
            membership("float32", "[1, nan]").replace("=1,", f"=2, post_transform={number},"),
            COLUMN,
            [sigmoid([[0, 0], [1, second]])],
        )
        for number, second in [(1, -1), (2, 0)]
    },
    "a linear SVM of two classes": (
        "y, y1 = ml3.SVMClassifier(x, classlabels_ints=[5, 7], coefficients=[2.0, 1.0], rho=[0.5])",
        np.float32([[1], [-1]]),
        [np.int64([5, 7]), np.float32([[2.5, 1.5], [-1.5, -0.5]])],
    ),
    "a NaN key": (
        "y = ml2.LabelEncoder(x, keys_floats=[nan, 0.0, 0.0], values_int64s=[3, 4, 5])",
        np.float32([np.nan, -0.0, 1]),
        [np.int64([3, 4, -1])],
    ),
    "the last key wins": (
        "y = ml4.LabelEncoder(x, keys_tensor=array([1, 1], 'int16'), values_strings=['a', 'b'])",
        np.int16([1, 2]),
        [np.array(["b", "_Unused"], object)],
    ),
    "features along the last axis": (
        "y = ml1.Scaler(x, offset=[1.0, 2.0], scale=[1.0, 0.5])",
        np.int32([[[1, 4], [3, 8], [0, 0]]]),
        [np.float32([[[0, 1], [2, 3], [-1, -1]]])],
    ),
    "doubles beyond float32": (
        "y = ml1.Normalizer(x, norm='L2'); y1 = ml1.Binarizer(x)",
        np.float64([[3e100, -4e100], [0, 0]]),
        [np.float32([[0.6, -0.8], [0, 0]]), np.float64([[1, 0], [0, 0]])],
    ),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_by_hand(name):
    text, x, expected = BY_HAND[name]
    loaded = plait.load(built(text, x))
    assert_agree(loaded.run({"x": x}).values(), expected)
    assert_agree(loaded.run({"x": x[:0]}).values(), [y[:0] for y in expected])


@pytest.mark.parametrize("shape", [(3,), (0, 3), (1, 3), (40, 3)])
def test_each_row_gets_a_dict_of_its_own(shape):
    x = noise(*shape)
    source = built("y = ml1.ZipMap(x, classlabels_strings=['b', 'a', 'é'])", x)
    rows = plait.load(source)(x)
    assert rows == [{"b": b, "a": a, "é": e} for b, a, e in x.reshape(-1, 3).tolist()]
    assert len(set(map(id, rows))) == len(rows)


def test_labels_are_the_caller_s_own():
    text = regressor().replace("y =", "s =") + "; i = Cast(Round(s), to=7); "
    text += "y = ml4.LabelEncoder(i, keys_int64s=[0, 1], values_strings=['a', 'b'])"
    loaded = plait.load(built(text, COLUMN))
    loaded(COLUMN)[:] = "spoilt"
    assert loaded(COLUMN).tolist() == [["a"], ["b"]]


def test_probit_is_near_the_true_quantile():
    p = np.float32([0.001, 0.02, 0.3, 0.4999, 0.5, 0.50001, 0.9, 0.999, 0, 1])[:, None]
    text = "y = ml1.LinearRegressor(x, coefficients=[1.0], post_transform='PROBIT')"
    expected = [*map(NormalDist().inv_cdf, p[:-2, 0].tolist()), -np.inf, np.inf]
    np.testing.assert_allclose(plait.load(built(text, p))(p).ravel(), expected, 2e-3)


SVC = (
    "y, y1 = ml1.SVMClassifier(ml1.Scaler(x, offset=[0.5], scale=[2.0]), kernel_type='RBF', "
    "classlabels_ints=[4, 5, 6], kernel_params=[0.5, 0.0, 3.0], vectors_per_class=[1, 1, 1], "
    "support_vectors=[0.0, 1.0, 2.0], coefficients=[1.0, -1.0, -2.0, 2.0, 1.5, -1.0], "
    "rho=[0.1, 0.2, -0.3], prob_a=[-2.0, -1.0, -3.0], prob_b=[0.0, 0.1, 0.2])"
)
FOREST = classifier([4, 5, 6], (1, 2, -0.5), (2, 0, 0.25), (2, 1, 0.5), post_transform="SOFTMAX")


@pytest.mark.parametrize("text", [SVC, FOREST])
def test_the_batch_is_proved_and_the_program_is_cached(text, monkeypatch):
    source = built(text, x := noise(70_000, 1))
    assert infer_batching(import_model(source)).outputs == (0, 0)
    expected = run_onnxruntime(source, {"x": x})
    for _ in ("compiled", "from the cache"):
        # Few rows lie so near the solver's tolerance that it takes one more sweep.
        labels, scores = plait.load(source, strict=True)(x)
        assert np.mean(labels == expected[0]) > 0.9999
        assert np.mean(abs(scores - expected[1]) < 1e-5) > 0.999
        monkeypatch.setattr(pipeline, "Compiler", None)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (regressor(nodes_truenodeids=[0, 0, 0]), "form a cycle"),
        (regressor(nodes_truenodeids=[5, 0, 0]), "tree 0 has no node 5"),
        (regressor(nodes_nodeids=[0, 1, 1]), "share an id"),
        (regressor(nodes_featureids=[1, 0, 0]), "read 2 features, and the input has 1"),
        (regressor(nodes_featureids=[-1, 0, 0]), "a feature is out of range"),
        (regressor(nodes_values=[0.5]), "expected 3 numbers in nodes_values"),
        (regressor(nodes_modes=["BRANCH", "LEAF", "LEAF"]), "'BRANCH' is not a mode"),
        (regressor(target_ids=[0, 1]), "none of its 1 targets"),
        (regressor(post_transform="EXP"), "post_transform must be one of"),
        (membership("float32", "[1, nan]", true_leaf=2), "nodes_truenodeids is out of range"),
        (membership("float32", "[1, nan, 2, nan]"), "1 nodes test membership, of 2 sets"),
        (SVC.replace("0.2, -0.3", "0.2"), "expected 3 numbers in rho"),
        ("y = ml1.LinearRegressor(x, coefficients=[1.0, 2.0])", "expected 2 features, found 1"),
        ("y = ml1.Imputer(x, imputed_value_int64s=[1])", "no imputed_value_floats"),
        ("y = ml2.LabelEncoder(x, keys_strings=['a'], values_int64s=[1])", "keys are string"),
    ],
)
def test_malformed_nodes(text, complaint):
    with pytest.raises(plait.ModelError, match=complaint):
        plait.load(built(text, COLUMN))


@pytest.mark.parametrize(
    ("categories", "x", "complaint"),
    [
        ("cats_strings=['a']", np.array(["a", "b"], object), "'b' is not one of its categories"),
        ("cats_int64s=[0]", np.float32([0, np.nan]), "OneHotEncoder.* out of range"),
    ],
)
def test_an_unknown_category_can_be_an_error(categories, x, complaint):
    loaded = plait.load(built(f"y = ml1.OneHotEncoder(x, zeros=0, {categories})", x))
    assert loaded(x[:1]).tolist() == [[1]]
    with pytest.raises(plait.InputError, match=complaint):
        loaded(x)
