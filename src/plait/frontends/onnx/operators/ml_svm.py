"""The support vector machines of `ai.onnx.ml`, whose attributes are those of LIBSVM's models."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from plait import ops
from plait.frontends.common.movement import pieces, zeros
from plait.frontends.common.positions import positions
from plait.frontends.onnx.operators.ml_features import as_rows
from plait.frontends.onnx.operators.ml_linear import dot_products, matrix_for
from plait.frontends.onnx.operators.ml_scores import (
    both_classes,
    class_labels,
    top_label,
    transformed,
)
from plait.frontends.onnx.operators.operands import one_of
from plait.frontends.onnx.operators.registry import lowers
from plait.ir import F32, Array, Value
from plait.ops import Builder
from plait.ops.control import Iteration, loop

# LIBSVM's: the least pairwise probability, and the error at which its solver stops.
_LEAST, _TOLERANCE = 1e-7, 0.005
# LIBSVM allows 100 sweeps. Of a million random problems with up to 26 classes, none took over 7.
_SWEEPS = 20


@lowers("ai.onnx.ml.SVMRegressor")
def svm_regressor(
    b: Builder,
    x: Value,
    *,
    coefficients: Sequence[float] = (),
    kernel_params: Sequence[float] = (0.0, 0.0, 0.0),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
) -> Value:
    x = b.cast(as_rows(b, x), F32)
    if n_supports:
        vectors = matrix_for(b, "support_vectors", x, support_vectors, n_supports)
        x = _kernel(b, x, vectors, kernel_type, kernel_params)
    y = _linear(b, x, coefficients, rho, 1)
    if one_class:
        y = b.where(y > 0, b.constant(1, F32), -1)
    return transformed(b, y, post_transform)


@lowers("ai.onnx.ml.SVMClassifier")
def svm_classifier(
    b: Builder,
    x: Value,
    *,
    classlabels_ints: Sequence[int] | None = None,
    classlabels_strings: Sequence[str] | None = None,
    coefficients: Sequence[float] = (),
    kernel_params: Sequence[float] = (0.0, 0.0, 0.0),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> list[Value]:
    """As in LIBSVM, pairs of classes vote for the label, which need not be the most probable.
    Without `prob_a`, more than two classes give a score for each pair.
    """
    x, labels = b.cast(as_rows(b, x), F32), class_labels(b, classlabels_ints, classlabels_strings)
    classes = len(labels)
    if not any(vectors_per_class):
        scores = _linear(b, x, coefficients, rho, classes)
        return [top_label(b, labels, scores), transformed(b, scores, post_transform)]
    b.need.equal(classes, len(vectors_per_class), "it has {} labels, and vectors for {} classes")
    b.need.at_most(0, min(vectors_per_class), "expected at least {} vectors of a class, found {}")
    vectors = matrix_for(b, "support_vectors", x, support_vectors, sum(vectors_per_class))
    kernel = _kernel(b, x, vectors, kernel_type, kernel_params)
    duals = matrix_for(b, "coefficients", kernel, coefficients, classes - 1)
    biases = _per_pair(b, "rho", rho, classes)
    margins = _margins(b, kernel, duals, vectors_per_class) + biases

    wins = _contests(b, b.cast(margins > 0, F32), classes)
    label = top_label(b, labels, _sum(b, wins, 2))
    if prob_a or prob_b:
        slope = _per_pair(b, "prob_a", prob_a, classes)
        shift = _per_pair(b, "prob_b", prob_b, classes)
        odds = b.apply(ops.Sigmoid(), -(margins * slope + shift))
        pairwise = _contests(b, b.minimum(b.maximum(odds, _LEAST), 1 - _LEAST), classes)
        return [label, transformed(b, _coupled(b, pairwise, classes), post_transform)]
    if classes == 2:
        return [label, both_classes(b, margins, post_transform, post_transform != "NONE")]
    return [label, transformed(b, margins, post_transform)]


def _linear(
    b: Builder, x: Value, coefficients: Sequence[float], rho: Sequence[float], count: int
) -> Value:
    b.need.that(len(rho) > 0, "its attribute 'rho' is missing")
    return dot_products(b, x, matrix_for(b, "coefficients", x, coefficients, count)) + rho[0]


def _kernel(b: Builder, x: Value, vectors: Array, kind: str, parameters: Sequence[float]) -> Value:
    """[rows, vectors]."""
    b.need.equal(3, len(parameters), "expected {} kernel_params, found {}")
    gamma, constant, degree = parameters
    if one_of(b, "kernel_type", kind, ("LINEAR", "POLY", "RBF", "SIGMOID")) == "RBF":
        return b.exp(_squared_distances(b, x, vectors) * -gamma)
    products = dot_products(b, x, vectors)
    if kind == "LINEAR":
        return products
    inner = products * gamma + constant
    return b.elementwise(ops.Pow(), inner, degree) if kind == "POLY" else b.apply(ops.Tanh(), inner)


def _squared_distances(b: Builder, x: Value, vectors: Array) -> Value:
    """Summed over the features. A GEMM's |x|² - 2xv + |v|² would cancel far from the origin."""
    columns = b.constant(np.ascontiguousarray(vectors.T))

    def add_feature(b: Builder, feature: Value, total: Value) -> Iteration:
        gap = _column(b, x, feature) - b.apply(ops.Gather(0), columns, feature)
        return Iteration([total + gap * gap])

    return loop(b, vectors.shape[1], [zeros(b, x, x.shape[0], len(vectors))], add_feature)[0][0]


def _per_pair(b: Builder, name: str, numbers: Sequence[float], classes: int) -> Value:
    pairs = classes * (classes - 1) // 2
    b.need.equal(pairs, len(numbers), f"expected {{}} numbers in {name}, found {{}}")
    return b.constant(numbers, F32)


def _margins(b: Builder, kernel: Value, duals: Array, counts: Sequence[int]) -> Value:
    """[rows, pairs]. The vectors of a class have a row of `duals` for each other class."""
    blocks = np.split(duals, list(accumulate(counts))[:-1], axis=1)
    parts = zip(pieces(b, kernel, counts), blocks, strict=True)
    sides = b.apply(ops.Concat(1), *(dot_products(b, *part) for part in parts))
    others, (i, j) = len(counts) - 1, np.triu_indices(len(counts), 1)
    first, second = (b.constant(each) for each in (i * others + j - 1, j * others + i))
    return b.apply(ops.Gather(1), sides, first) + b.apply(ops.Gather(1), sides, second)


def _contests(b: Builder, first_wins: Value, classes: int) -> Value:
    """[rows, i, j]: how far class i beats class j, from that of each pair. The diagonal is 0."""
    pair, (i, j) = np.zeros((classes, classes), np.int64), np.triu_indices(classes, 1)
    pair[i, j] = pair[j, i] = np.arange(len(i))
    spread = b.apply(ops.Gather(1), first_wins, b.constant(pair))
    above = np.triu(np.ones_like(pair, bool), 1)
    below = b.where(b.constant(above.T.copy()), 1 - spread, 0)
    return b.where(b.constant(above), spread, below)


def _coupled(b: Builder, r: Value, classes: int) -> Value:
    """The classes' probabilities from pairwise ones, by Wu, Lin and Weng's second method (2004).

    It minimises pQp by coordinate descent. A row stops where LIBSVM does, well short of the
    minimum, so as to give the same numbers. The loop runs on, so that no row depends on another.
    """
    r_t, place = b.transpose_matrices(r), positions(b, classes)
    diagonal = _sum(b, r_t * r_t, 2)
    is_diagonal = b.apply(ops.Equal(), b.unsqueeze(place, 1), place)
    q = b.where(is_diagonal, b.unsqueeze(diagonal, 2), -(r * r_t))

    def sweep(b: Builder, _: Value, p: Value) -> Iteration:
        qp = _sum(b, q * b.unsqueeze(p, 1), 2)
        pqp = b.apply(ops.ReduceSum((1,)), p * qp)
        error = b.apply(ops.ReduceMax((1,)), b.apply(ops.Abs(), qp - pqp))
        is_moving = _TOLERANCE / classes <= error

        def descend(b: Builder, t: Value, p: Value, qp: Value, pqp: Value) -> Iteration:
            q_tt, qp_t = _column(b, diagonal, t), _column(b, qp, t)
            step = b.where(is_moving, (pqp - qp_t) / q_tt, 0)
            total = step + 1
            p = p + b.where(b.apply(ops.Equal(), place, t), step, 0)
            qp = qp + step * b.apply(ops.Gather(1), q, t)
            pqp = pqp + step * (step * q_tt + qp_t * 2)
            return Iteration([p / total, qp / total, pqp / (total * total)])

        return Iteration(loop(b, classes, [p, qp, pqp], descend)[0][:1])

    even = b.apply(ops.Expand(diagonal.shape), b.constant(1 / classes, F32))
    return loop(b, _SWEEPS, [even], sweep)[0][0]


def _column(b: Builder, x: Value, index: Value) -> Value:
    return b.apply(ops.Gather(1), x, b.reshape(index, (1,)))


def _sum(b: Builder, x: Value, axis: int) -> Value:
    return b.squeeze(b.apply(ops.ReduceSum((axis,)), x), axis)
