"""An imported program, whose outputs can be chosen afterwards and without torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from plait.ir import Module
from plait.support.errors import ModelError, closest


@dataclass(frozen=True)
class Imported:
    """A module that gives every tensor of the outermost graph, and the names of its own outputs."""

    whole: Module
    own: tuple[str, ...]

    def giving(self, outputs: Sequence[str]) -> Module:
        graph, names = self.whole.graph, self.whole.output_names
        known, wanted = dict(zip(names, graph.outputs, strict=False)), tuple(outputs or self.own)
        for name in wanted:
            if name not in known:
                raise ModelError(f"nothing defines the output {name!r}{closest(name, known)}")
        results = (*(known[name] for name in wanted), *graph.outputs[len(names) :])
        graph = replace(graph, outputs=results)
        live = {source.name for node in graph.nodes for source in node.sources}
        needed, wiring = set(wanted), []
        for node in reversed(self.whole.wiring):
            if node.source.name in live or needed.intersection(node.writes):
                needed.update(node.reads)
                wiring.append(node)
        return replace(self.whole, graph=graph, output_names=wanted, wiring=tuple(wiring[::-1]))
