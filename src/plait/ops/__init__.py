"""The ops. Each one's meaning is defined here and nowhere else.

They load when one is first used, since a start from the cache seldom needs any.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from plait.ir.faults import IndexOutOfRange
    from plait.ops import blocks, cost, host, selection
    from plait.ops.attention import Attention
    from plait.ops.builder import Builder, contents
    from plait.ops.composites import Activation, Composite, Gelu, LayerNorm, Sigmoid, Softmax
    from plait.ops.elementwise import (
        Abs,
        Add,
        And,
        Cast,
        Ceil,
        Cos,
        Div,
        Elementwise,
        Equal,
        Erf,
        Exp,
        Floor,
        IsNaN,
        Less,
        LessEqual,
        Log,
        Max,
        Min,
        Mul,
        Neg,
        Not,
        Or,
        Pow,
        Predicate,
        Sin,
        Sqrt,
        Sub,
        Tanh,
        Where,
    )
    from plait.ops.generators import Extents, Iota
    from plait.ops.indexing import Gather, GatherND
    from plait.ops.matmul import MatMul
    from plait.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose
    from plait.ops.primitive import Movement, Primitive
    from plait.ops.reduce import Reduce, ReduceMax, ReduceMean, ReduceMin, ReduceSum
    from plait.ops.window import AveragePool, Conv, MaxPool, Pool, Sweep, Windowed

__all__ = [
    "Abs", "Activation", "Add", "And", "Attention", "AveragePool", "Builder", "Cast", "Ceil",
    "Composite", "Concat", "Conv", "Cos", "Div", "Elementwise", "Equal", "Erf", "Exp", "Expand",
    "Extents", "Floor", "Gather", "GatherND", "Gelu", "IndexOutOfRange", "Iota", "IsNaN",
    "LayerNorm", "Less", "LessEqual", "Log", "MatMul", "Max", "MaxPool", "Min", "Movement", "Mul",
    "Neg", "Not", "Or", "Pad", "Pool", "Pow", "Predicate", "Primitive", "Reduce", "ReduceMax",
    "ReduceMean", "ReduceMin", "ReduceSum", "Reshape", "Sigmoid", "Sin", "Slice", "Softmax", "Sqrt",
    "Sub", "Sweep", "Tanh", "Transpose", "Where", "Windowed", "blocks", "contents", "cost", "host",
    "selection",
]  # fmt: skip

_MODULES = ("blocks", "cost", "host", "selection")
_HOMES = (
    "attention", "builder", "composites", "elementwise", "generators", "indexing", "matmul",
    "movement", "primitive", "reduce", "window",
)  # fmt: skip

if not TYPE_CHECKING:  # Or a misspelt name would pass.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name in _MODULES:
            return import_module(f"{__name__}.{name}")
        homes = (import_module(f"{__name__}.{home}") for home in _HOMES)
        globals()[name] = next(getattr(home, name) for home in homes if hasattr(home, name))
        return globals()[name]
