"""The tree ensembles of `ai.onnx.ml`. All three operators lower to the one `TreeEnsemble` op."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from plait import ops
from plait.frontends.onnx.operators.ml_forests import (
    Forest,
    floats_of,
    forest_by_ids,
    forest_by_positions,
)
from plait.frontends.onnx.operators.ml_scores import (
    TRANSFORMS,
    binary_label,
    both_classes,
    class_labels,
    top_label,
    transformed,
)
from plait.frontends.onnx.operators.operands import one_of
from plait.frontends.onnx.operators.registry import lowers
from plait.ir import F32, Array, Value
from plait.ops import Builder
from plait.ops.trees import Aggregate

# In the order of the numbers that TreeEnsemble gives them.
_AGGREGATES: dict[str, Aggregate] = {"AVERAGE": "sum", "SUM": "sum", "MIN": "min", "MAX": "max"}


@lowers("ai.onnx.ml.TreeEnsemble")
def tree_ensemble(
    b: Builder,
    x: Value,
    *,
    aggregate_function: int = 1,
    n_targets: int | None = None,
    post_transform: int = 0,
    **tables: Any,
) -> Value:
    b.need.kind("f", x.type)
    b.need.that(0 <= aggregate_function < len(_AGGREGATES), "its aggregate_function is unknown")
    b.need.that(0 <= post_transform < len(TRANSFORMS), "its post_transform is unknown")
    forest = forest_by_positions(b, tables)
    scores = _aggregated(b, forest, x, n_targets, list(_AGGREGATES)[aggregate_function])
    return b.cast(transformed(b, scores, TRANSFORMS[post_transform]), x.dtype)


@lowers("ai.onnx.ml.TreeEnsembleRegressor")
def tree_ensemble_regressor(
    b: Builder,
    x: Value,
    *,
    aggregate_function: str = "SUM",
    n_targets: int | None = None,
    post_transform: str = "NONE",
    **tables: Any,
) -> Value:
    forest = forest_by_ids(b, tables, "target")
    if n_targets == 1:
        # ONNX Runtime counts one vote of each leaf, and skl2onnx's decision paths repeat theirs.
        voters, firsts = np.unique(forest.voters, return_index=True)
        targets, weights = forest.targets[firsts], forest.weights[firsts]
        forest = replace(forest, voters=voters, targets=targets, weights=weights)
    scores = _aggregated(b, forest, x, n_targets, aggregate_function)
    scores = _plus(b, scores, floats_of(b, tables, "base_values"))
    return b.cast(transformed(b, scores, post_transform), F32)


@lowers("ai.onnx.ml.TreeEnsembleClassifier")
def tree_ensemble_classifier(
    b: Builder,
    x: Value,
    *,
    classlabels_int64s: list[int] | None = None,
    classlabels_strings: list[str] | None = None,
    post_transform: str = "NONE",
    **tables: Any,
) -> list[Value]:
    labels = class_labels(b, classlabels_int64s, classlabels_strings)
    forest, base = forest_by_ids(b, tables, "class"), floats_of(b, tables, "base_values")
    voted = np.unique(forest.targets).tolist()
    if len(labels) == 2 and voted in ([0], [1]):
        label, scores = _binary(b, forest, x, labels, base, post_transform)
        return [label, b.cast(scores, F32)]
    if 0 < len(base) < len(labels):
        base = np.pad(base, (0, len(labels) - len(base)))
    scores = eligible = _plus(b, forest.scores(b, x, len(labels)), base)
    if not base.size and _may_lose_to_no_vote(forest, tables, len(labels)):
        eligible = b.where(forest.vote_counts(b, x, len(labels)) > 0, scores, -math.inf)
    return [top_label(b, labels, eligible), b.cast(transformed(b, scores, post_transform), F32)]


def _aggregated(b: Builder, forest: Forest, x: Value, targets: int | None, function: str) -> Value:
    aggregate = _AGGREGATES[one_of(b, "aggregate_function", function, _AGGREGATES)]
    count = int(forest.targets.max(initial=0)) + 1 if targets is None else targets
    scores = forest.scores(b, x, count, aggregate)
    return scores / len(forest.roots) if function == "AVERAGE" else scores


def _plus(b: Builder, scores: Value, base: Array) -> Value:
    if not base.size:
        return scores
    b.need.equal(scores.shape[1], len(base), "expected {} base_values, found {}")
    return scores + b.constant(base, scores.dtype)


def _binary(
    b: Builder, forest: Forest, x: Value, labels: Array, base: Array, transform: str
) -> tuple[Value, Value]:
    """All votes go to one class, and whichever that is, exporters mean the second.

    A forest's score is a probability, and a boosted one's is a margin. Nothing says which but
    the transform and the signs of the weights.
    """
    b.need.at_most(len(base), 2, "it has {} base_values for {} classes")
    column = int(forest.targets[0])
    score = replace(forest, targets=np.zeros_like(forest.targets)).scores(b, x, 1)
    score = _plus(b, score, base[-1:] if column else base[:1])
    is_probability = transform != "LOGISTIC" and bool((forest.weights >= 0).all())
    label = binary_label(b, labels, score, 0.5 if is_probability else 0.0)
    if not column:
        return label, both_classes(b, score, transform, is_probability)
    first = b.constant(base[0] if len(base) == 2 else 0, score.dtype)
    return label, transformed(b, b.apply(ops.Pad((0, 1), (0, 0)), score, first), transform)


def _may_lose_to_no_vote(forest: Forest, tables: dict[str, Any], classes: int) -> bool:
    """As in ONNX Runtime, a class without a vote is never chosen, though its zero be the most."""
    if (forest.weights > 0).all():
        return False
    # No class lacks a vote if it has a tree whose leaves all vote for it.
    is_leaf = np.array(tables["nodes_modes"]) == "LEAF"
    _, tree_of = np.unique(np.array(tables["nodes_treeids"])[is_leaf], return_inverse=True)
    leaves, targets = np.divmod(np.unique(forest.voters * classes + forest.targets), classes)
    pairs, counts = np.unique(tree_of[leaves] * classes + targets, return_counts=True)
    trees, targets = np.divmod(pairs, classes)
    return len(np.unique(targets[counts == np.bincount(tree_of)[trees]])) < classes
