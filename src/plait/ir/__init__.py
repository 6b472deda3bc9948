"""Plait's typed SSA intermediate representation. Provisional: it may change between releases."""

from plait.ir.checks import Check, Needs
from plait.ir.dims import Dim, Poly, Shape, Sizes
from plait.ir.graph import Graph, Node, Op, Value
from plait.ir.module import Batching, Module
from plait.ir.printer import show
from plait.ir.source import Source, Sources, describe
from plait.ir.types import BOOL, BOX, F32, F64, I32, I64, Array, Declared, DType, TensorType
from plait.ir.verify import verify

__all__ = [
    "BOOL", "BOX", "F32", "F64", "I32", "I64", "Array", "Batching", "Check", "DType", "Declared",
    "Dim", "Graph", "Module", "Needs", "Node", "Op", "Poly", "Shape", "Sizes", "Source", "Sources",
    "TensorType", "Value", "describe", "show", "verify",
]  # fmt: skip
