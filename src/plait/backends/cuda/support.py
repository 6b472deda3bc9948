"""Which nodes the CUDA backend runs."""

from __future__ import annotations

from collections.abc import Callable

from plait import ops
from plait.backends.cuda.kernels.op_table import SPELLINGS
from plait.backends.cuda.kernels.readers import READERS
from plait.backends.cuda.vendor import CALLS
from plait.backends.cuda.views import VIEWS
from plait.ir import DType, Node, elements
from plait.ops.cumulative import Cumulative
from plait.ops.host import HostOp
from plait.ops.integer import IntegerProduct
from plait.ops.resize import Resample
from plait.ops.selection import ArgSort
from plait.ops.window import Filtering

_REWRITTEN = ops.Pool, Resample
_KNOWN = {*SPELLINGS, *READERS, *VIEWS, *CALLS}


def refusal(node: Node, holds: Callable[[DType], bool]) -> str | None:
    """Why the node cannot run here, if it cannot."""
    op = node.op
    if isinstance(op, HostOp):
        return "left to the host"
    for value in node.inputs + node.outputs:
        if not holds(value.dtype):
            return f"the device has no {value.dtype}"
    kind = elements.kind(node.inputs[0].dtype) if node.inputs else ""
    if isinstance(op, IntegerProduct) or (isinstance(op, ops.MatMul) and kind != "f"):
        return "no kernel for products of integers"
    if isinstance(op, ops.Composite):
        body = op.body_of(node)
        return next(filter(None, (refusal(inner, holds) for inner in body.nodes)), None)
    if isinstance(op, Filtering) and not 1 <= len(op.window) <= 3:
        return "cuDNN convolves over one to three axes"
    if isinstance(op, ArgSort | Cumulative) and kind == "u" and node.inputs[0].dtype.itemsize > 1:
        return f"PyTorch has no {op.name} on {node.inputs[0].dtype}"
    return None if type(op) in _KNOWN or isinstance(op, _REWRITTEN) else f"no kernel for {op.name}"
