"""The linear models of `ai.onnx.ml`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from plait.frontends.onnx.operators.ml_features import as_rows
from plait.frontends.onnx.operators.ml_scores import (
    binary_label,
    both_classes,
    class_labels,
    top_label,
    transformed,
)
from plait.frontends.onnx.operators.registry import lowers
from plait.ir import F32, Array, Value
from plait.ops import Builder


def matrix_for(b: Builder, name: str, x: Value, numbers: Sequence[float], rows: int) -> Array:
    """An attribute as so many rows, each as long as those of x."""
    fits = rows > 0 and len(numbers) % rows == 0
    b.need.that(fits, f"its {len(numbers)} {name} do not make {rows} rows")
    b.need.equal(len(numbers) // rows, x.shape[1], "expected {} features, found {}")
    return np.array(numbers, F32).reshape(rows, -1)


def dot_products(b: Builder, x: Value, matrix: Array) -> Value:
    """Of each row of x with each of the matrix."""
    return x @ b.constant(np.ascontiguousarray(matrix.T))


def _scores(
    b: Builder, x: Value, coefficients: Sequence[float], intercepts: Sequence[float], count: int
) -> Value:
    x = b.cast(as_rows(b, x), F32)
    scores = dot_products(b, x, matrix_for(b, "coefficients", x, coefficients, count))
    if not intercepts:
        return scores
    b.need.equal(count, len(intercepts), "expected {} intercepts, found {}")
    return scores + b.constant(intercepts, F32)


@lowers("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    b: Builder,
    x: Value,
    *,
    coefficients: Sequence[float],
    classlabels_ints: Sequence[int] | None = None,
    classlabels_strings: Sequence[str] | None = None,
    intercepts: Sequence[float] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Value]:
    """As in ONNX Runtime, `multi_class` has no effect."""
    labels = class_labels(b, classlabels_ints, classlabels_strings)
    is_one_row = len(labels) == 2 and x.shape[-1:] == (len(coefficients),)
    count = len(intercepts) or (1 if is_one_row else len(labels))
    scores = _scores(b, x, coefficients, intercepts, count)
    if (count, len(labels)) == (1, 2):
        both = both_classes(b, scores, post_transform, is_probability=True)
        return [binary_label(b, labels, scores), both]
    b.need.equal(len(labels), count, "it has {} class labels and {} intercepts")
    return [top_label(b, labels, scores), transformed(b, scores, post_transform)]


@lowers("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    b: Builder,
    x: Value,
    *,
    coefficients: Sequence[float] = (),
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Value:
    return transformed(b, _scores(b, x, coefficients, intercepts, targets), post_transform)
