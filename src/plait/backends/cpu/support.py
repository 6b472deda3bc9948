"""Which nodes the CPU backend has kernels for."""

from __future__ import annotations

from collections.abc import Iterable

from plait import ops
from plait.backends.cpu.kernels.elementwise import LOWERINGS
from plait.backends.cpu.low_precision import int8
from plait.backends.cpu.lowering import RULES
from plait.backends.cpu.lowering.rules import native_types
from plait.ir import F32, Node, elements
from plait.ops.conversion import BitCast, Widen
from plait.ops.quantise import Quantise


def refusal(node: Node) -> str | None:
    """Why the node cannot run here, if it cannot."""
    op = node.op
    if any(value.dtype.hasobject for value in node.inputs + node.outputs) and not op.regions:
        return f"no kernel for {op.name} on Python's objects"
    if int8.has_kernel(node):
        return None
    if isinstance(op, ops.Composite) and not runs_whole(node):
        return _first_refusal(op.body_of(node).nodes)
    if type(op) in LOWERINGS:
        return None if _takes_narrow_types(node) else native_types(node)
    if type(op) not in RULES:
        return f"no kernel for {op.name}"
    inner = (each for region in op.regions for each in region.nodes)
    return RULES[type(op)].refusal(node) or _first_refusal(inner)


def runs_whole(node: Node) -> bool:
    """Whether a composite has a kernel. The others are decomposed, and then fused again."""
    if isinstance(node.op, Quantise):
        to_integers = node.output.dtype.char in "bBhH"
        return to_integers and all(x.dtype == node.op.precision == F32 for x in node.inputs[:2])
    if isinstance(node.op, ops.Sigmoid):
        return node.output.dtype == F32
    if type(node.op) in LOWERINGS:
        return True
    return type(node.op) in RULES and RULES[type(node.op)].refusal(node) is None


def _takes_narrow_types(node: Node) -> bool:
    """Whether an element-wise op converts or selects the bits that a narrow type is held as."""
    dtype = node.output.dtype
    if isinstance(node.op, ops.Cast):
        source = node.inputs[0].dtype
        encodes = elements.is_narrow(dtype) and not elements.is_power_of_two(dtype)
        return encodes and not elements.is_narrow(source)
    return isinstance(node.op, BitCast | Widen | ops.Where)


def _first_refusal(nodes: Iterable[Node]) -> str | None:
    return next(filter(None, map(refusal, nodes)), None)
