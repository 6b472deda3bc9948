"""What PyTorch expects of a tensor's memory, read from the examples that it traced with.

Asking a symbolic size a question would add a guard, so its value in the example is used instead.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves


def example_size(size: Any) -> int:
    """One for a size that data decides."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return 1 if hint is None else int(hint)


def examples(node: fx.Node) -> Iterator[torch.Tensor]:
    return (x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))


def dense_order(example: torch.Tensor) -> tuple[int, ...] | None:
    """Its axes from the outermost in memory to the innermost, unless it has gaps or repeats."""
    sizes, strides = (list(map(example_size, each)) for each in (example.shape, example.stride()))
    order = list(range(len(sizes)))
    if 0 in sizes:
        return tuple(order)
    # Axes of size one stay where they are, so that a row-major tensor needs no transpose.
    places = [axis for axis in order if sizes[axis] > 1]
    step = 1
    for place, axis in zip(places[::-1], sorted(places, key=strides.__getitem__), strict=True):
        if strides[axis] != step:
            return None
        order[place], step = axis, step * sizes[axis]
    return tuple(order)
