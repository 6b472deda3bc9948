"""skl2onnx takes a regressor on doubles to give doubles, though the specification says float32.

So in a model that uses `ai.onnx.ml`, float32 is widened where it would otherwise be an error.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from plait.ir import F32, F64, DType, Value
from plait.ops import Builder

_OF_ONE_TYPE = {"Add", "Sub", "Mul", "Div", "Sum", "Concat", "MatMul", "Less", "Greater"}


def as_wanted(b: Builder, domains: Collection[str], x: Value, wanted: DType | None) -> Value:
    is_widened = "ai.onnx.ml" in domains and x.dtype == F32 and wanted is not None and wanted == F64
    return b.cast(x, F64) if is_widened else x


def operands(
    b: Builder, domains: Collection[str], op_type: str, inputs: Sequence[Value | None]
) -> list[Value | None]:
    has_doubles = op_type in _OF_ONE_TYPE and any(x and x.dtype == F64 for x in inputs)
    return [x and as_wanted(b, domains, x, F64 if has_doubles else None) for x in inputs]
