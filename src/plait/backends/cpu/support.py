"""Which nodes the CPU backend has kernels for."""

from __future__ import annotations

from plait import ops
from plait.backends.cpu.kernels.elementwise import APPROXIMATED, LOWERINGS
from plait.ir import F32, Node

_ANY_TYPE = (ops.Movement, ops.Gather, ops.GatherND, ops.Extents, ops.Iota)
_FLOAT32_ONLY = (ops.MatMul, ops.Windowed, ops.Composite, *APPROXIMATED)


def supports(node: Node) -> bool | str:
    op = node.op
    if isinstance(op, _ANY_TYPE):
        return True
    if type(op) not in LOWERINGS and not isinstance(op, (ops.Reduce, *_FLOAT32_ONLY)):
        return f"no kernel for {op.name}"
    if any(value.dtype == "float16" for value in node.inputs + node.outputs):
        return f"no kernel for {op.name} on float16"
    if isinstance(op, _FLOAT32_ONLY) and node.output.dtype != F32:
        return f"no kernel for {op.name} on {node.output.dtype}"
    if isinstance(op, ops.Pool) and len(op.window) > 2:
        return f"no kernel for {op.name} over {len(op.window)} axes"
    return True


def runs_whole(node: Node) -> bool:
    """Whether a composite has a kernel. The others are decomposed, and then fused again."""
    return isinstance(node.op, ops.Softmax | ops.LayerNorm | ops.Attention)
