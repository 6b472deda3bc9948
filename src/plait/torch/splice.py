"""Rebuilds an ATen graph with one call node for each group that Plait has taken."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Iterator

from torch import fx

from plait.frontends.torch.scope import is_number
from plait.support.options import Options
from plait.torch.ancestry import ancestry
from plait.torch.cluster import ClusterModule
from plait.torch.partition import Division
from plait.torch.piece import Piece


def spliced(division: Division, weights: Collection[fx.Node], options: Options) -> fx.GraphModule:
    old, new = division.module.graph, fx.Graph()
    copies = {node: new.node_copy(node) for node in old.find_nodes(op="placeholder")}
    homes = {node: i for i, group in enumerate(division.groups) for node in group.nodes}

    def home(node: fx.Node) -> int | None:
        """The group that computes a tensor. What each side makes for itself has none."""
        is_pick = node.target is operator.getitem
        return homes.get(node.all_input_nodes[0] if is_pick else node)

    def reads(nodes: Iterable[fx.Node], in_plait: bool) -> Iterator[fx.Node]:
        pending = [read for node in nodes for read in node.all_input_nodes]
        seen = set()
        for node in pending:
            if node in seen or (in_plait and is_number(node)):
                continue
            seen.add(node)
            if node.op == "placeholder" or home(node) is not None:
                yield node
            else:
                pending += node.all_input_nodes

    def outside(node: fx.Node) -> fx.Node:
        for each in ancestry([node], copies.__contains__):
            copies[each] = new.node_copy(each, copies.__getitem__)
        return copies[node]

    inputs = [
        [node for node in reads(group.nodes, group.is_taken) if home(node) != number]
        for number, group in enumerate(division.groups)
    ]
    crossing = sorted({*reads([old.output_node()], False)}.union(*inputs))
    sizes = [
        copies[node] if axis is None else new.call_method("size", (copies[node], axis))
        for node, axis in division.definers.values()
    ]
    for number, (group, read) in enumerate(zip(division.groups, inputs, strict=True)):
        if not group.is_taken:
            for node in group.nodes:
                outside(node)
            continue
        written = [node for node in crossing if home(node) == number]
        piece = Piece(group.nodes, read, written, division.symbols)
        cluster = ClusterModule(piece, [node in weights for node in read], options)
        division.module.add_module(name := f"plait_{number}", cluster)
        call = new.call_module(name, (list(map(outside, read)), sizes))
        for position, node in enumerate(written):
            copies[node] = new.call_function(operator.getitem, (call, position))
    new.output(fx.node.map_arg(old.output_node().args[0], outside))
    return fx.GraphModule(division.module, new)
