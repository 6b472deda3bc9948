"""What PyTorch expects of a tensor's memory, read from the examples that it traced with.

Asking a symbolic size a question would add a guard, so its value in the example is used instead.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from plait.frontends.torch.sizes import expression_of


def example_size(size: Any) -> int:
    """A symbol that data decides counts as two, the least size that shows in strides."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    if size.node.hint is not None:
        return int(size.node.hint)
    hints = size.node.shape_env.backed_var_to_val
    return int(size.node.expr.subs({x: hints.get(x, 2) for x in size.node.expr.free_symbols}))


def examples(node: fx.Node) -> Iterator[torch.Tensor]:
    return (x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))


def stride_order(example: torch.Tensor) -> list[int]:
    """All its axes, from the least stride to the greatest."""
    facts = [tuple(map(example_size, x)) for x in zip(example.stride(), example.shape, strict=True)]
    return sorted(range(example.ndim), key=lambda axis: (facts[axis], -axis))


def dense_order(example: torch.Tensor) -> tuple[int, ...] | None:
    """Its axes from the outermost in memory to the innermost, unless it has gaps or repeats."""
    sizes, order = list(map(expression_of, example.shape)), list(range(example.ndim))
    if 0 in sizes:
        return tuple(order)
    # Axes of size one stay where they are, so that a row-major tensor needs no transpose. A formula
    # that is one in the example may be more in another call.
    axes = [axis for axis in stride_order(example) if sizes[axis] != 1]
    step = 1
    for place, axis in zip(sorted(axes, reverse=True), axes, strict=True):
        if example_size(example.stride(axis)) != step:
            return None
        order[place], step = axis, step * max(example_size(example.shape[axis]), 1)
    return tuple(order)


def restrided(dense: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """Sets the strides that address nothing, from which PyTorch still infers memory formats."""
    shape, strides, step = dense.shape, list(dense.stride()), 1
    for axis in order:
        if shape[axis] == 1 or 0 in shape:
            strides[axis] = step
        step *= shape[axis] or 1
    return dense if tuple(strides) == dense.stride() else dense.as_strided_(shape, strides)
