"""Tree ensembles between guard pages, against a walk of ONNX's own attributes in plain Python."""

import math
import operator
import random
import re
from dataclasses import dataclass

import numpy as np
import pytest
from onnx import helper, numpy_helper

import plait
from plait.backends.cpu import CpuBackend
from plait.backends.cpu.target import TARGETS
from plait.frontends.onnx import import_model
from plait.support.options import Options
from tests.backends.cpu.guards import load_guarded, run_guarded
from tests.backends.cpu.inspection import assembly, kernels
from tests.frontends.onnx.test_ml_operators import STUMP, classifier, regressor, votes

# In the order of TreeEnsemble's numbers.
MODES = {
    "BRANCH_LEQ": operator.le,
    "BRANCH_LT": operator.lt,
    "BRANCH_GTE": operator.ge,
    "BRANCH_GT": operator.gt,
    "BRANCH_EQ": operator.eq,
    "BRANCH_NEQ": operator.ne,
    "BRANCH_MEMBER": lambda value, members: value in members,
}
AGGREGATES = {"SUM": math.fsum, "MIN": min, "MAX": max}
# 0.1 and the extremes are no float32, and 2**-149 is its least.
NUMBERS = [0.0, 1.0, 0.1, float(np.float32(0.1)), 2.0**-149, 1e-300, 1e300, math.inf, math.nan]
NUMBERS += [-number for number in NUMBERS]


@dataclass
class Split:
    feature: int
    mode: str
    threshold: float | list[float]
    if_missing: bool
    children: list  # If false, and if true. A leaf is a list of targets with weights.


def votes_for(row, node):
    while isinstance(node, Split):
        value = row[node.feature]
        is_true = node.if_missing if value != value else MODES[node.mode](value, node.threshold)
        # Nothing is unequal to a threshold that is NaN either.
        node = node.children[is_true and (value != value or node.threshold == node.threshold)]
    return node


def predicted(trees, x, targets, aggregate="SUM"):
    scores = np.zeros((len(x), targets))
    for row, totals in zip(x.tolist(), scores, strict=True):
        cast = [vote for tree in trees for vote in votes_for(row, tree)]
        for target in {target for target, _ in cast}:
            totals[target] = AGGREGATES[aggregate](w for t, w in cast if t == target)
    return scores


def grown(chance, depth, leaf):
    if not depth or chance.random() < 0.15:
        return leaf()
    test = chance.choice(list(MODES)[:-1]), chance.choice(NUMBERS), chance.random() < 0.5
    children = [grown(chance, depth - 1, leaf) for _ in range(2)]
    return Split(chance.randrange(5), *test, children)


def tensor(numbers, dtype):
    with np.errstate(over="ignore"):
        return numpy_helper.from_array(np.array(numbers, dtype))


def model_of(op, version, dtype, features, **attributes):
    node = helper.make_node(op, ["x"], ["y"], domain="ai.onnx.ml", **attributes)
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x = helper.make_tensor_value_info("x", code, ["n", features])
    graph = helper.make_graph([node], "trees", [x], [helper.make_empty_tensor_value_info("y")])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", version)]
    return helper.make_model(graph, opset_imports=opsets)


def by_ids(trees, targets, dtype="float32", aggregate="SUM", features=5):
    """A TreeEnsembleRegressor, with thresholds in float64."""
    nodes, cast = [], []

    def add(tree, node):
        nodes.append(entry := [tree, own := len(nodes), 0, "LEAF", 0, 0, 0, 0.0])
        if isinstance(node, Split):
            children = [add(tree, child) for child in node.children]
            entry[2:] = node.feature, node.mode, int(node.if_missing), *children, node.threshold
        else:
            cast.extend((tree, own, *vote) for vote in node)
        return own

    for number, tree in enumerate(trees):
        add(number, tree)
    *nodes, thresholds = zip(*nodes, strict=True)
    names = "treeids nodeids featureids modes missing_value_tracks_true falsenodeids truenodeids"
    names = [f"nodes_{name}" for name in names.split()]
    names += [f"target_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    tables = dict(zip(names, [*nodes, *zip(*cast, strict=True)], strict=True))
    tables |= {"nodes_values_as_tensor": tensor(thresholds, "float64"), "n_targets": targets}
    tables["aggregate_function"] = aggregate
    return model_of("TreeEnsembleRegressor", 3, dtype, features, **tables)


def stumps_by_positions(stumps, dtype):
    """A TreeEnsemble of splits that each vote for a target of their own, if true."""
    count, sets = len(stumps), [s.threshold for s in stumps if s.mode == "BRANCH_MEMBER"]
    tables = {
        "nodes_modes": tensor([list(MODES).index(s.mode) for s in stumps], "uint8"),
        "nodes_splits": tensor([0 if s.threshold in sets else s.threshold for s in stumps], dtype),
        "membership_values": tensor([n for members in sets for n in [*members, math.nan]], dtype),
        "nodes_missing_value_tracks_true": [int(s.if_missing) for s in stumps],
        "leaf_weights": tensor([1] * count + [0], dtype),
        "leaf_targetids": [*range(count), 0],
        "nodes_featureids": [0] * count,
        "nodes_falsenodeids": [count] * count,
        **dict.fromkeys(["nodes_trueleafs", "nodes_falseleafs"], (1,) * count),
        **dict.fromkeys(["tree_roots", "nodes_truenodeids"], range(count)),
    }
    return model_of("TreeEnsemble", 5, dtype, 1, n_targets=count, **tables)


def stumps(tests):
    tests = [(*test, if_missing) for test in tests for if_missing in (False, True)]
    return [Split(0, *test, [[], [(number, 1.0)]]) for number, test in enumerate(tests)]


def edges(dtype):
    """All the numbers, and their neighbours."""
    with np.errstate(all="ignore"):
        x = np.array(NUMBERS, dtype)
        return np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])


def rows_of(count, dtype="float32", features=5):
    return np.random.default_rng(count).choice(edges(dtype), (count, features))


def check(source, x, expected, counts=None):
    compiled = load_guarded(source)
    for count in counts or [len(x)]:
        for at_end in (True, False):
            found = run_guarded(compiled, {"x": x[:count]}, at_end)["y"]
            np.testing.assert_array_equal(found, expected[:count])
    np.testing.assert_array_equal(plait.load(source, backends=["reference"])(x), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_comparison_at_every_edge(dtype):
    trees = stumps((mode, number) for mode in list(MODES)[:-1] for number in NUMBERS)
    x = edges(dtype)[:, None]
    check(by_ids(trees, len(trees), dtype, features=1), x, predicted(trees, x, len(trees)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_membership_at_every_edge(dtype):
    x = edges(dtype)[:, None]
    numbers = x[~np.isnan(x)].tolist()
    sets = [[], [-0.0], [math.inf, -math.inf], numbers[::2], numbers[1::3], numbers]
    trees = stumps([("BRANCH_LT", 1.0), *(("BRANCH_MEMBER", members) for members in sets)])
    check(stumps_by_positions(trees, dtype), x, predicted(trees, x, len(trees)))


def forest(count, targets, ballot, depth=4, weights=None):
    chance = random.Random(count)
    weights = weights or [n / 64 for n in range(-64, 65)]  # Their sums are exact.

    def leaf():
        return [(target, chance.choice(weights)) for target in ballot(chance, range(targets))]

    return [grown(chance, depth, leaf) for _ in range(count)]


BALLOTS = {
    "all": lambda chance, targets: targets,
    "one": lambda chance, targets: [chance.choice(targets)],
    "repeats": lambda chance, targets: chance.choices(targets, k=chance.randint(0, 3)),
}


@pytest.mark.parametrize(
    ("count", "targets", "ballot", "aggregate"),
    [(1, 1, "all", "SUM"), (17, 19, "all", "SUM"), (9, 3, "one", "MIN"), (23, 7, "repeats", "SUM")],
)
def test_each_target(target, count, targets, ballot, aggregate):
    trees, x = forest(count, targets, BALLOTS[ballot]), rows_of(67)
    expected = predicted(trees, x, targets, aggregate)
    check(by_ids(trees, targets, aggregate=aggregate), x, expected, counts=(0, 1, 2, 67))


@pytest.mark.parametrize("aggregate", ["MIN", "MAX"])
def test_an_infinite_vote_is_not_a_missing_one(aggregate):
    trees = forest(3, 6, BALLOTS["repeats"], weights=[-math.inf, math.inf, 0.5])
    expected = predicted(trees, x := rows_of(40), 6, aggregate)
    assert set(expected.flat) == {0, 0.5, math.inf, -math.inf}
    check(by_ids(trees, 6, aggregate=aggregate), x, expected)


def test_trees_that_are_all_one_leaf():
    x = np.zeros((3, 0), np.float32)
    check(by_ids([[(0, 0.5)], [(0, 2.0)]], 1, features=0), x, np.full((3, 1), 2.5))


def test_a_wide_input_of_which_few_features_are_read():
    trees = [Split(feature, "BRANCH_GT", 0.0, False, [[], [(0, 1.0)]]) for feature in (70_000, 3)]
    x = np.random.default_rng(0).standard_normal((9, 70_001), np.float32)
    check(by_ids(trees, 1, features=70_001), x, (x[:, [3, -1]] > 0).sum(1, keepdims=True))


@pytest.mark.parametrize(("targets", "aggregate"), [(1, "SUM"), (3, "MAX")])
def test_threads_that_divide_the_trees(targets, aggregate):
    trees, x = forest(1201, targets, BALLOTS["one"], depth=2), rows_of(13)
    source = by_ids(trees, targets, aggregate=aggregate)
    check(source, x, predicted(trees, x, targets, aggregate), counts=(0, 1, 5, 13))
    steps = CpuBackend(Options()).prepare(import_model(source).graph).steps
    assert "combine_groves" in [step.routine.kernel.__name__ for step in steps]


def test_a_row_depends_on_neither_its_batch_nor_the_threads():
    """Huge votes cancel, so the order of the sum shows in the result."""
    weights = [1.1**power for power in range(400)]
    trees = forest(1201, 1, BALLOTS["all"], depth=2, weights=weights)
    source, x = by_ids([*trees, *map(mirrored, trees)], 1), rows_of(1500)
    alone, shared = (plait.load(source, strict=True, threads=threads) for threads in (1, 3))
    expected = alone(x)
    assert np.count_nonzero(expected) > len(x) // 2  # The exact sums are all zero.
    for rows in (slice(1), slice(7, 12), slice(None)):
        np.testing.assert_array_equal(shared(x[rows]), expected[rows])


def mirrored(node):
    if not isinstance(node, Split):
        return [(target, -weight) for target, weight in node]
    return Split(**vars(node) | {"children": list(map(mirrored, node.children))})


def test_splits_that_share_their_children_are_not_unfolded():
    """As a tree, this would have 2**200 leaves."""
    count = 200
    tables = {
        "nodes_modes": tensor([0] * count, "uint8"),
        "nodes_splits": tensor(range(count), "float32"),
        "nodes_featureids": [0] * count,
        "nodes_truenodeids": [*range(1, count), 0],
        "nodes_falsenodeids": [*range(1, count), 1],
        **dict.fromkeys(["nodes_trueleafs", "nodes_falseleafs"], [0] * (count - 1) + [1]),
        "leaf_weights": tensor([3, 4], "float32"),
    }
    source = model_of(
        "TreeEnsemble", 5, "float32", 1, tree_roots=[0], leaf_targetids=[0, 0], **tables
    )
    check(source, np.float32([[199], [200]]), [[3], [4]])


@pytest.mark.parametrize(
    ("name", "numbers", "complaint"),
    [
        ("nodes_trueleafs", [0, 0], "form a cycle"),
        ("nodes_falseleafs", [0, 1], "nodes_falsenodeids is out of range"),
        ("nodes_truenodeids", [0, -1], "nodes_truenodeids is out of range"),
        ("nodes_truenodeids", [0, 2**32], "nodes_truenodeids is out of range"),
        ("tree_roots", [0, 2], "a root is out of range"),
        ("nodes_featureids", [0, 1], "read 2 features, and the input has 1"),
        ("nodes_featureids", [0, 2**32], "a feature is out of range"),
        ("leaf_targetids", [0, 1, 2], "none of its 2 targets"),
        ("leaf_targetids", [0, -1, 0], "none of its 2 targets"),
    ],
)
def test_no_malformed_tree_reaches_the_kernel(name, numbers, complaint):
    source = stumps_by_positions(stumps([("BRANCH_MEMBER", [1.0])]), "float32")
    next(each for each in source.graph.node[0].attribute if each.name == name).ints[:] = numbers
    with pytest.raises(plait.ModelError, match=complaint):
        plait.load(source)


def test_rows_that_lack_a_feature_are_refused_at_the_call():
    trees = [Split(2, "BRANCH_GT", 0.0, False, [[], [(0, 1.0)]])]
    loaded = plait.load(by_ids(trees, 1, features="width"), strict=True)
    assert loaded(np.float32([[0, 0, 1, 0]])) == 1
    with pytest.raises(plait.InputError, match="read 3 features, and the input has 2"):
        loaded(np.float32([[0, 0]]))


def test_a_classifier_walks_its_trees_once():
    text = classifier([4, 5, 6], (1, 2, 0.5), (2, 0, 0.25), post_transform="SOFTMAX")
    assert kernels(text, x="float32[n, 1]").count("tree_ensemble") == 1


@pytest.mark.parametrize("name", TARGETS)
def test_a_step_has_no_branch(monkeypatch, name):
    eight = {key: items * 8 for key, items in STUMP.items()}
    eight |= votes("target", *[(1, 0, 0.25), (2, 0, 0.75)] * 8)
    eight |= {
        f"{role}_treeids": sorted([*range(8)] * n) for role, n in [("nodes", 3), ("target", 2)]
    }
    text = assembly(monkeypatch, name, regressor(**eight), x="float32[n, 1]")
    answer = r"\b(?:setb|seta|cset|csel|cinc)\b"
    blocks = re.split(r"\n\.LBB\w+:|\n\s+(?:j\w+|b\.\w+|cbn?z)\s", text)
    (steps,) = [block for block in blocks if len(re.findall(answer, block)) == 8]
    assert not re.search(r"%rsp|\[sp", steps)
