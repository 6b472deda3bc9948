"""Random numbers. The host draws them, in tensors whose types are known at load."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from plait import ops
from plait.frontends.onnx.files import element_type
from plait.frontends.onnx.operators.operands import sole
from plait.frontends.onnx.operators.registry import known, lowers, passes_on
from plait.ir import F32, F64, I64, Array, DType, Shape, TensorType, Value
from plait.ops import Builder
from plait.ops.conversion import widened
from plait.ops.cumulative import Cumulative
from plait.ops.host import HostCall
from plait.support.limits import require_memory


class _Stream:
    """A seed fixes it, and it goes on from call to call. `draw` is a method of NumPy's."""

    def __init__(self, draw: str, dtype: DType, seed: float | None) -> None:
        self._settings = draw, dtype, seed
        generator = np.random.default_rng(
            None if seed is None else np.float32(seed).view(np.uint32)
        )
        self._draw = partial(getattr(generator, draw), dtype=dtype)
        self._allowed: tuple[int, ...] = ()

    def __call__(self, sizes: Array) -> list[Array]:
        if (shape := tuple(sizes.tolist())) != self._allowed:
            require_memory(math.prod(shape) * self._settings[1].itemsize, "random numbers")
            self._allowed = shape
        return [self._draw(shape)]

    def recipe(self) -> Sequence[object]:
        return _Stream, *self._settings


class _MersenneStream(_Stream):
    """Uniform doubles from the generator whose draws ONNX's own cases expect of a seed."""

    def __init__(self, seed: int | None) -> None:
        super().__init__("random", F64, None)
        self._seed = seed
        self._draw = partial(np.random.RandomState(seed and seed % 2**32).random_sample)

    def recipe(self) -> Sequence[object]:
        return _MersenneStream, self._seed


def _drawn(b: Builder, shape: Shape, dtype: DType, seed: float | None, draw: str) -> Value:
    # Expand checks the sizes.
    type_ = b.apply(ops.Expand(shape), b.constant(0, dtype)).type
    b.need.kind("f", type_)
    work = F64 if dtype == F64 else F32
    op = HostCall((TensorType(work, type_.shape),), label=draw, function=_Stream(draw, work, seed))
    return b.host(op, b.extents(shape))[0]


def _normal(
    b: Builder,
    shape: Shape,
    dtype: DType,
    *,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return b.cast(_drawn(b, shape, dtype, seed, "standard_normal") * scale + mean, dtype)


def _uniform(
    b: Builder,
    shape: Shape,
    dtype: DType,
    *,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    return b.cast(_drawn(b, shape, dtype, seed, "random") * (high - low) + low, dtype)


@lowers("RandomNormal")
@passes_on(_normal)
def normal(b: Builder, *, shape: Sequence[int], dtype: int = 1, **attributes: Any) -> Value:
    """Drawn by NumPy on the host, like all random numbers. `strict` allows that."""
    return _normal(b, tuple(shape), element_type(dtype), **attributes)


@lowers("RandomNormalLike")
@passes_on(_normal)
def normal_like(b: Builder, x: Value, *, dtype: int = 0, **attributes: Any) -> Value:
    return _normal(b, x.shape, element_type(dtype) if dtype else x.dtype, **attributes)


@lowers("RandomUniform")
@passes_on(_uniform)
def uniform(b: Builder, *, shape: Sequence[int], dtype: int = 1, **attributes: Any) -> Value:
    return _uniform(b, tuple(shape), element_type(dtype), **attributes)


@lowers("RandomUniformLike")
@passes_on(_uniform)
def uniform_like(b: Builder, x: Value, *, dtype: int = 0, **attributes: Any) -> Value:
    return _uniform(b, x.shape, element_type(dtype) if dtype else x.dtype, **attributes)


@lowers("Multinomial")
def multinomial(
    b: Builder, logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Value:
    b.need.kind("f", logits.type)
    b.need.that(logits.rank == 2, f"expected a matrix, found {logits.type}")
    batch, classes = logits.shape
    b.need.at_most(1, classes, "expected at least {} class, found {}")
    # A sample's class is the number of running totals that its draw reaches.
    totals = b.apply(Cumulative(1, ops.Add()), b.apply(ops.Softmax(1), b.cast(logits, F32)))
    whole = b.apply(ops.Slice(1, classes - 1, 1), totals)
    draws = _drawn(b, (batch, sample_size), F32, seed, "random") * whole
    reached = b.reshape(totals, (batch, 1, classes)) <= b.reshape(draws, (*draws.shape, 1))
    counts = b.apply(ops.ReduceSum((2,)), b.cast(reached, I64))
    return b.cast(b.reshape(counts, draws.shape), element_type(dtype))


@lowers("Dropout")
def float_mask_dropout(b: Builder, x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    """Before opset 10, the mask has the type of the data."""
    _, mask = dropout(b, x)
    return x, b.cast(mask, x.dtype)


@lowers("Dropout", since=10)
def dropout(
    b: Builder,
    x: Value,
    ratio: Value | float | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
) -> tuple[Value, Value]:
    """In training mode, each call draws a new mask."""
    if not (training_mode and known(training_mode).any()):
        return x, b.apply(ops.Expand(x.shape), b.constant(True))
    share = b.cast(sole(b, ratio, "ratio"), F64) if isinstance(ratio, Value) else b.constant(0.5)
    op = HostCall((TensorType(F64, x.shape),), label="random", function=_MersenneStream(seed))
    mask = share <= b.host(op, b.extents(x.shape))[0]
    work = widened(b, x)
    scale = b.cast(1 / (1 - share), work.dtype)
    return b.cast(work * scale * b.cast(mask, work.dtype), x.dtype), mask
