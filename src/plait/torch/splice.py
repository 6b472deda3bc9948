"""Divides an ATen graph, and rebuilds it with one call node for each group that Plait has taken."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily

from plait.frontends.torch.scope import is_number, source_of
from plait.ir.source import listed
from plait.support.errors import UnsupportedError
from plait.support.options import Options
from plait.torch.ancestry import ancestry
from plait.torch.partition import Division
from plait.torch.piece_importer import import_piece
from plait.torch.report import GraphReport
from plait.torch.spliced import Spliced
from plait.torch.weights import weights_of


def splice(module: fx.GraphModule, steady: Collection[int], options: Options) -> Spliced:
    """`steady` has the positions of the parameters and buffers that the graph does not update."""
    with unset_fake_temporarily():  # The graph's constants are real.
        division = Division(module, options)
        if options.strict and division.refusals:
            raise UnsupportedError(f"strict is set, and these stay in PyTorch:{_listing(division)}")
        return _spliced(division, weights_of(module, steady, options.freezing), options)


def _listing(division: Division) -> str:
    refused = defaultdict(list)
    for node, reason in division.refusals.items():
        refused[reason].append(source_of(node))
    return "".join(f"\n  {listed(tuple(sources))}: {why}" for why, sources in refused.items())


def _spliced(division: Division, weights: Collection[fx.Node], options: Options) -> Spliced:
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
    pieces = {}
    for number, (group, read) in enumerate(zip(division.groups, inputs, strict=True)):
        if not group.is_taken:
            for node in group.nodes:
                outside(node)
            continue
        written = [node for node in crossing if home(node) == number]
        piece = import_piece(group.nodes, read, written, weights, division.symbols, options.pin)
        pieces[name := f"plait_{number}"] = piece
        call = new.call_module(name, (list(map(outside, read)), sizes))
        for position, node in enumerate(written):
            copies[node] = new.call_function(operator.getitem, (call, position))
    new.output(fx.node.map_arg(old.output_node().args[0], outside))
    names = (str(node.target) for node in new.find_nodes(op="get_attr"))
    attributes = {name: operator.attrgetter(name)(division.module) for name in names}
    return Spliced(new, attributes, pieces, GraphReport.of(division))
