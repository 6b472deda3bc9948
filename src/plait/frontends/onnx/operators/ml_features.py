"""The operators of `ai.onnx.ml` that select, fill and scale numeric features."""

from __future__ import annotations

import math
from collections.abc import Sequence

from plait import ops
from plait.frontends.common.movement import flat
from plait.frontends.onnx.operators.operands import one_of
from plait.frontends.onnx.operators.registry import lowers
from plait.ir import F32, F64, I64, DType, Value, dims
from plait.ops import Builder


def as_rows(b: Builder, x: Value) -> Value:
    """A matrix of numbers. A vector is one row."""
    b.need.kind("iuf", x.type)
    b.need.that(x.rank in (1, 2), f"expected a vector or a matrix, found {x.type}")
    return b.unsqueeze(x, 0) if x.rank == 1 else x


def as_floats(b: Builder, x: Value) -> Value:
    b.need.kind("iuf", x.type)
    return x if x.dtype == F64 else b.cast(x, F32)


def _per_feature(b: Builder, name: str, x: Value, numbers: Sequence[float], dtype: DType) -> Value:
    if len(numbers) == 1:
        return b.cast(b.constant(numbers[0]), dtype)
    features = x.shape[-1] if x.rank else 1
    b.need.equal(len(numbers), features, f"{name} has {{}} numbers, for {{}} features")
    return b.cast(b.constant(numbers), dtype)


@lowers("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(b: Builder, x: Value, indices: Value) -> Value:
    """A vector gives one row. A negative index counts from the end, where ONNX Runtime fails."""
    b.need.that(x.rank > 0, f"expected at least one axis, found {x.type}")
    y = b.apply(ops.Gather(x.rank - 1), x, flat(b, indices))
    return b.unsqueeze(y, 0) if x.rank == 1 else y


@lowers("ai.onnx.ml.Binarizer")
def binarizer(b: Builder, x: Value, *, threshold: float = 0.0) -> Value:
    """NaN gives 0, where ONNX Runtime fails."""
    return b.cast(threshold < as_floats(b, x), x.dtype)


@lowers("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(b: Builder, *inputs: Value, inputdimensions: Sequence[int] = ()) -> Value:
    """As in ONNX Runtime, each input is cut or padded with zeros to its `inputdimensions`."""
    b.need.equal(len(inputs), len(inputdimensions), "it has {} inputs, and {} inputdimensions")
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        b.need.at_most(0, width, "expected a size of at least {}, found {}")
        x = b.reshape(x, (x.shape[0], dims.product(x.shape[1:]))) if x.rank > 2 else x
        x = b.cast(as_rows(b, x), F32)
        kept = dims.minimum(x.shape[1], width)
        padding = ops.Pad((0, 0), (0, dims.maximum(width - x.shape[1], 0)))
        x = b.apply(padding, b.apply(ops.Slice(1, 0, kept), x), b.constant(0, F32))
        parts.append(b.reshape(x, (x.shape[0], width)))
    return b.apply(ops.Concat(1), *parts)


@lowers("ai.onnx.ml.Imputer")
def imputer(
    b: Builder,
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    b.need.kind("if", x.type)
    if x.dtype.kind == "i":
        name, numbers = "imputed_value_int64s", list[float](imputed_value_int64s)
        missing = b.elementwise(ops.Equal(), b.cast(x, I64), replaced_value_int64)
    else:
        name, numbers = "imputed_value_floats", list(imputed_value_floats)
        if math.isnan(replaced_value_float):
            missing = b.apply(ops.IsNaN(), x)
        else:
            missing = b.elementwise(ops.Equal(), x, replaced_value_float)
    b.need.that(len(numbers) > 0, f"it has no {name} for an input of {x.dtype}")
    return b.where(missing, _per_feature(b, name, x, numbers, x.dtype), x)


@lowers("ai.onnx.ml.Normalizer")
def normalizer(b: Builder, x: Value, *, norm: str = "MAX") -> Value:
    """`MAX` divides by the greatest number of a row, and not by the greatest magnitude."""
    rows = as_floats(b, as_rows(b, x))
    match one_of(b, "norm", norm, ("MAX", "L1", "L2")):
        case "MAX":
            numbers = b.where(b.apply(ops.IsNaN(), rows), -math.inf, rows)
            size = b.apply(ops.ReduceMax((1,)), numbers)
        case "L1":
            size = b.apply(ops.ReduceSum((1,)), b.apply(ops.Abs(), rows))
        case _:
            size = b.sqrt(b.apply(ops.ReduceSum((1,)), rows * rows))
    y = rows / b.where(b.elementwise(ops.Equal(), size, 0), 1, size)
    return b.reshape(b.cast(y, F32), x.shape)


@lowers("ai.onnx.ml.Scaler")
def scaler(
    b: Builder, x: Value, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)
) -> Value:
    x = as_floats(b, x)
    centred = x - _per_feature(b, "offset", x, offset, x.dtype)
    return b.cast(centred * _per_feature(b, "scale", x, scale, x.dtype), F32)
