"""The language that kernels are written in: ordinary Python, traced into LLVM IR."""

from plait.backends.cpu.dsl.atomic import Atomic
from plait.backends.cpu.dsl.emitter import Code, TraceError, module_text
from plait.backends.cpu.dsl.expr import Expr, Index, Operand
from plait.backends.cpu.dsl.function import Function
from plait.backends.cpu.dsl.kernel import LINE, Kernel, Layout, Outcome, Tile, Traced
from plait.backends.cpu.dsl.view import Count, View

__all__ = [
    "LINE", "Atomic", "Code", "Count", "Expr", "Function", "Index", "Kernel", "Layout", "Operand",
    "Outcome", "Tile", "TraceError", "Traced", "View", "module_text",
]  # fmt: skip
