"""An ATen graph with one call node for each piece, which is all that a captured graph needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from plait.support.options import Options
from plait.torch.cluster import ClusterModule
from plait.torch.piece import Piece
from plait.torch.report import GraphReport, recorded
from plait.torch.spec import Spec, Unusual, from_spec, spec_of


@dataclass(frozen=True)
class Spliced:
    graph: fx.Graph
    attributes: Mapping[str, Any]  # The constants and the regions that the graph reads.
    pieces: Mapping[str, Piece]
    report: GraphReport
    updated: tuple[int, ...] = ()  # The inputs whose new values precede the graph's results.

    def function(self, options: Options) -> Callable[..., Any]:
        clusters = {name: ClusterModule(piece, options) for name, piece in self.pieces.items()}
        module = fx.GraphModule({**self.attributes, **clusters}, self.graph)
        return partial(recorded, self.report, partial(_run, module.forward, self.updated))

    def recipe(self) -> Sequence[object]:
        """For the cache. Raises `Unusual` if the graph holds what no spec describes."""
        if self.attributes:
            raise Unusual("PyTorch's part of it holds a constant")
        numbers = {node: number for number, node in enumerate(self.graph.nodes)}
        specs = [spec_of((x.op, x.target, x.args, x.kwargs), numbers.__getitem__) for x in numbers]
        return _from_specs, specs, self.pieces, self.report, self.updated


def _from_specs(specs: Sequence[Spec], *rest: Any) -> Spliced:
    graph, nodes = fx.Graph(), list[fx.Node]()
    for spec in specs:
        nodes.append(graph.create_node(*from_spec(spec, nodes.__getitem__)))
    return Spliced(graph, {}, *rest)


def _run(forward: Callable[..., Any], updated: Sequence[int], *inputs: Any) -> Any:
    # The graph has autocast's casts in it already.
    with torch.no_grad(), torch._C._DisableAutocast():
        results = forward(*inputs)
        for position, value in zip(updated, results, strict=False):
            inputs[position].copy_(value)
    return results[len(updated) :]
