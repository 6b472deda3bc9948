"""Which nodes the CPU backend has kernels for."""

from __future__ import annotations

from collections.abc import Iterable

from plait import ops
from plait.backends.cpu.kernels.elementwise import APPROXIMATED, LOWERINGS
from plait.backends.cpu.shapes import RULES
from plait.backends.cpu.shapes.rules import float32_only, native_types
from plait.ir import Needs, Node


def refusal(node: Node) -> str | None:
    """Why the node cannot run here, if it cannot."""
    op = node.op
    if isinstance(op, ops.Composite) and not runs_whole(node):
        body = op.body(Needs(node.sources, lambda check: None), *(x.type for x in node.inputs))
        return _first_refusal(body.nodes)
    if type(op) in LOWERINGS:
        return native_types(node) or (float32_only(node) if isinstance(op, APPROXIMATED) else None)
    if type(op) not in RULES:
        return f"no kernel for {op.name}"
    inner = (each for region in op.regions for each in region.nodes)
    return RULES[type(op)].refusal(node) or _first_refusal(inner)


def runs_whole(node: Node) -> bool:
    """Whether a composite has a kernel. The others are decomposed, and then fused again."""
    return type(node.op) in RULES and RULES[type(node.op)].refusal(node) is None


def _first_refusal(nodes: Iterable[Node]) -> str | None:
    return next(filter(None, map(refusal, nodes)), None)
