"""Pieces of an imported graph, for formats whose files hold no graph that could be cut.

A node here is all the ops that one of the model's layers or operators was imported as.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from plait.ir import BOX, Module, Node, Source, TensorType, Value, dims
from plait.ir.source import Wiring
from plait.ops import Builder
from plait.tools.verify.pieces import Cutter, Piece, Tensors


class GraphCutter(Cutter[Module]):
    def __init__(self, module: Module, feeds: Tensors) -> None:
        self._module, graph = module, module.graph
        state = graph.inputs[len(graph.inputs) - len(module.state) :]
        self._feeds = {**feeds, **{v.name: x for v, x in zip(state, module.state, strict=True)}}
        self._definers = {
            symbol: node for node in graph.nodes for symbol in getattr(node.op, "defines", ())
        }
        self._names = {value: value.name for value in graph.inputs}
        outputs = {
            name: self._name(value, name)
            for name, value in zip(module.output_names, graph.outputs, strict=False)
        }

        layers = _layers(module)
        sizing = [value for node in self._definers.values() for value in node.inputs]
        owners = {node: source for source, nodes in layers.items() for node in nodes}
        crossing = {*graph.outputs, *sizing} | {
            value
            for node, source in owners.items()
            for value in node.inputs
            if value.node and owners.get(value.node) != source
        }
        wiring = []
        for source, nodes in layers.items():
            results = (value for node in nodes for value in node.outputs if value in crossing)
            writes = tuple(self._name(value, source.name) for value in results)
            read = (x for node in nodes for x in node.inputs if x in self._names)
            reads = dict.fromkeys(self._names[x] for x in read if self._names[x] not in writes)
            wiring.append(Wiring(source, tuple(reads), writes))
        self._values = {name: value for value, name in self._names.items()}
        boxes = {name for name, value in self._values.items() if value.type == BOX}
        super().__init__([node for node in wiring if node.writes], outputs, boxes)

    def imported(self, piece: Piece[Module]) -> Module:
        return piece.model

    def _name(self, value: Value, stem: str) -> str:
        if value not in self._names:
            taken, name, count = set(self._names.values()), stem, 1
            while name in taken:
                name = f"{stem}:{(count := count + 1)}"
            self._names[value] = name
        return self._names[value]

    def _cut(
        self, nodes: Sequence[Wiring], outputs: Sequence[str], known: Tensors
    ) -> tuple[Module, Tensors]:
        """It takes the model's own inputs too, since their shapes give the symbols their values."""
        whole, b = self._module.graph, Builder()
        written = {name for node in nodes for name in node.writes}
        given = {
            value: known[name]
            for name, value in self._values.items()
            if name in known and name not in written and value.node
        }
        results = [self._values[name] for name in outputs]
        needed, read = self._needed(results, given)

        new = {value: value for value in whole.inputs}
        fed = {
            value: Value(TensorType(value.dtype, given[value].shape), name=self._names[value])
            for value in read
        }

        def operand(value: Value) -> Value:
            if value in fed and value not in new:
                new[value] = b.reshape(fed[value], value.shape)
            return new.get(value, value)

        for node in filter(needed.__contains__, whole.nodes):
            inputs = list(map(operand, node.inputs))
            b.sources = node.sources
            copies = b.node(node.op, inputs, [value.type for value in node.outputs]).outputs
            new.update(zip(node.outputs, copies, strict=True))
            b.definitions += copies[: bool(getattr(node.op, "defines", ()))]
        lacking = {symbol for symbol, node in self._definers.items() if node not in needed}
        for check in whole.checks:
            if lacking.isdisjoint(_symbols((check.excess, *check.shown))):
                b.checks.setdefault(check)
        graph = b.graph([*whole.inputs, *fed.values()], map(operand, results))
        feeds = self._feeds | {self._names[value]: given[value] for value in fed}
        return Module(graph, tuple(outputs), is_quantised=self._module.is_quantised), feeds

    def _needed(
        self, results: Sequence[Value], given: Mapping[Value, object]
    ) -> tuple[set[Node], list[Value]]:
        """The nodes between what is given and the results, and those that define their sizes."""
        nodes: set[Node] = set()
        read: dict[Value, None] = {}
        pending: list[Value | Node] = list(results)
        for each in pending:
            if isinstance(each, Value):
                symbols = _symbols(each.shape)
                if each in given:
                    read[each] = None
                elif each.node:
                    pending.append(each.node)
            elif each in nodes:
                continue
            else:
                nodes.add(each)
                pending += each.inputs
                symbols = each.op.symbols.union(*(region.symbols for region in each.op.regions))
            pending += [self._definers[name] for name in symbols if name in self._definers]
        return nodes, list(read)


def _layers(module: Module) -> dict[Source, list[Node]]:
    """In an order that can run. What only weights and shapes decide belongs to none of them.

    An op that layers share, or that comes late, goes to the first layer that can compute it.
    """
    sources = list(dict.fromkeys(module.sources)) or [Source("inputs", "input")]
    places = {source: place for place, source in enumerate(sources)}
    ranks = dict.fromkeys(module.graph.inputs, 0)
    layers: defaultdict[int, list[Node]] = defaultdict(list)
    for node in module.graph.nodes:
        if earlier := [ranks[value] for value in node.inputs if value in ranks]:
            own = min((places[each] for each in node.sources if each in places), default=0)
            layers[rank := max(own, *earlier)].append(node)
            ranks |= dict.fromkeys(node.outputs, rank)
    return {sources[rank]: layers[rank] for rank in sorted(layers)}


def _symbols(sizes: Iterable[dims.Dim]) -> set[str]:
    return set().union(*map(dims.symbols, sizes))
