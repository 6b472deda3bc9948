"""The ops. Each one's meaning is defined here and nowhere else."""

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
from plait.ops.indexing import Gather, GatherND, IndexOutOfRange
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
    "Sub", "Sweep", "Tanh", "Transpose", "Where", "Windowed", "contents",
]  # fmt: skip
