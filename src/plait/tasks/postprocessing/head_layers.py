"""The modules of sentence-transformers that follow the pooling. Each takes `[batch, size]`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from plait.ir import Array
from plait.tasks.postprocessing.pooling import normalized

_LAYER_NORM_EPSILON = 1e-5


def _sigmoid(x: Array) -> Array:
    return np.asarray((1 + np.tanh(x / 2)) / 2)


def _gelu(x: Array) -> Array:
    return np.asarray(x * (1 + np.vectorize(math.erf, [float])(x / math.sqrt(2))) / 2)


def _gemv(matrix: Array, rows: Array) -> Array:
    """Row by row, since a GEMM of BLAS rounds differently with the number of rows."""
    return np.asarray((matrix @ rows[:, :, None])[:, :, 0])


# By the names of their classes in `torch.nn`.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": _gelu,
    "Sigmoid": _sigmoid,
    "SiLU": lambda x: x * _sigmoid(x),
}


@dataclass(frozen=True, eq=False)
class Dense:
    """Matrices are `[outputs, inputs]`. A residual of another size goes through `projection`."""

    weight: Array
    bias: Array | None
    activation: str
    has_residual: bool
    projection: Array | None

    def __call__(self, x: Array) -> Array:
        x = x.astype(np.float32)
        bias = 0 if self.bias is None else self.bias
        y = ACTIVATIONS[self.activation](_gemv(self.weight, x) + bias)
        if not self.has_residual:
            return y
        return np.asarray(y + (x if self.projection is None else _gemv(self.projection, x)))


@dataclass(frozen=True, eq=False)
class LayerNorm:
    weight: Array
    bias: Array

    def __call__(self, x: Array) -> Array:
        centred = x - x.mean(axis=-1, keepdims=True)
        deviation = np.sqrt(x.var(axis=-1, keepdims=True) + _LAYER_NORM_EPSILON)
        return np.asarray(centred / deviation * self.weight + self.bias)


@dataclass(frozen=True)
class Normalize:
    def __call__(self, x: Array) -> Array:
        return normalized(x)


@dataclass(frozen=True)
class Truncate:
    """Matryoshka embeddings keep their meaning in their first elements."""

    size: int

    def __call__(self, x: Array) -> Array:
        return x[:, : self.size]


Layer = Dense | LayerNorm | Normalize | Truncate


def input_size(layer: Layer) -> int | None:
    """The one size that it takes, if it has weights."""
    return layer.weight.shape[-1] if isinstance(layer, Dense | LayerNorm) else None
