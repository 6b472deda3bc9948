"""Which tensors of a graph share their memory in eager mode, and so see each other's writes."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_arg

from plait.torch.captured import example_of
from plait.torch.spec import Unusual


def is_view(node: fx.Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


class Bindings:
    """What each captured node stands for: a node of the ATen graph, a constant, or a tuple of them.

    A write in place binds the tensor's names to a new node. That is right only if no other view of
    its memory is read afterwards.
    """

    def __init__(self) -> None:
        self.values: dict[fx.Node, Any] = {}
        self._bases: dict[fx.Node, fx.Node] = {}  # Of the ATen graph's views.
        self._holders: dict[fx.Node, list[fx.Node]] = defaultdict(list)  # Of each base's memory.

    def bind(self, captured: fx.Node, value: Any) -> None:
        self.values[captured] = value
        for node in self._nodes_of(captured):
            self._holders[self.base(node)].append(captured)

    def note(self, node: fx.Node) -> None:
        """Of each new node of the ATen graph."""
        reads = node.all_input_nodes
        if is_view(node) or (node.target is operator.getitem and is_view(reads[0])):
            self._bases[node] = self.base(reads[0])

    def base(self, node: fx.Node) -> fx.Node:
        return self._bases.get(node, node)

    def is_held(self, node: fx.Node) -> bool:
        return self.base(node) in self._holders

    def overwrite(self, old: fx.Node, new: fx.Node, writer: fx.Node) -> None:
        """The captured `writer` has changed the tensor `old` into `new`, which nothing holds."""
        base, written = self.base(old), _storages(writer.all_input_nodes)
        self._bases.pop(new, None)
        for holder in dict.fromkeys(self._holders.pop(base, ())):
            # The caller reads the inputs.
            if holder.op != "placeholder" and not any(user > writer for user in holder.users):
                continue
            aliases = {node for node in self._nodes_of(holder) if self.base(node) is base}
            # A decomposition may give its input back, where eager mode makes a copy.
            if aliases != {old} or written.isdisjoint(_storages([holder])):
                raise Unusual("it writes to a tensor that is also read through a view")
            self.bind(holder, map_arg(self.values[holder], lambda x: new if x is old else x))

    def _nodes_of(self, captured: fx.Node) -> list[fx.Node]:
        found: list[Any] = []
        map_arg(self.values[captured], found.append)
        return found


def _storages(captured: Iterable[fx.Node]) -> set[int]:
    leaves: list[Any] = []
    fx.node.map_aggregate([example_of(node) for node in captured], leaves.append)
    return {x.untyped_storage()._cdata for x in leaves if isinstance(x, torch.Tensor)}
