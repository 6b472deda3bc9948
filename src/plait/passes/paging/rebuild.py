"""Rebuilds an exported decoder around a `DecoderStep`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, cast

from plait import ops
from plait.ir import F32, DType, Graph, Module, Node, Sizes, Value, dims, elements
from plait.ops import Builder
from plait.ops.conversion import Widen
from plait.ops.decoder_step import TOKENS, WANTED, DecoderStep
from plait.ops.host import HostOp
from plait.passes.batch.search import infer_batching
from plait.passes.paging.positions import is_lifted, lifted, position_in
from plait.passes.paging.probes import Prober, refusal

_PER_TOKEN = dims.symbols(TOKENS)


class _Layer(NamedTuple):
    """What one attention reads. Its new keys and values are [tokens, heads, 1, features]."""

    number: int
    k: Value
    v: Value
    window: int | None


# From an attention's node, its layer, and the rebuilt q, k and v, to the result.
_Attend = Callable[[Node, _Layer, Value, Value, Value], Value]


def paged(module: Module, context: int, cache_type: DType) -> Module:
    """For a module from `import_decoder`, in which attention has been recognised."""
    graph, context = module.graph, min(context, module.context or context)
    for node in graph.nodes:
        if isinstance(node.op, HostOp) or node.op.regions:
            raise refusal("it has control flow, or sizes that depend on data", node)
    (tokens, positions, *pasts), (logits, *presents) = graph.inputs, graph.outputs
    news = {
        present: _appended(past, present) for past, present in zip(pasts, presents, strict=True)
    }
    shapes = {new.shape for new in news.values()}
    if len(shapes) > 1 or not all(isinstance(size, int) for size in min(shapes)[1:]):
        raise refusal("its layers' keys and values do not all have one shape")
    heads, _, features = dims.known(shapes.pop()[1:])
    layers = _layers(Prober(graph, heads, features, context), news)
    if logits.rank != 3 or logits.shape[:2] != (TOKENS, 1):
        raise refusal(f"expected logits of [batch, positions, vocabulary], found {logits.type}")
    _prove_rows_independent(graph, layers)

    b = Builder(check for check in graph.checks if dims.symbols(check.excess) <= _PER_TOKEN)
    step, written = DecoderStep(b, len(pasts) // 2, heads, features, cache_type), set()

    def attend(node: Node, layer: _Layer, q: Value, k: Value, v: Value) -> Value:
        assert isinstance(node.op, ops.Attention)
        if layer.number not in written:
            written.add(layer.number)
            step.write(layer.number, *(b.reshape(x, (TOKENS, heads, features)) for x in (k, v)))
        grouped = b.reshape(
            q, (TOKENS, heads, q.type.size // (TOKENS * heads * features), features)
        )
        return b.reshape(step.attend(layer.number, grouped, node.op.scale, layer.window), q.shape)

    with b.active():
        values = {tokens: step.tokens, positions: step.positions}
        _rebuild(b, graph, values, layers, attend)
        chosen = _for_wanted(b, values[logits], values[[*layers][-1].output], step.wanted)
        result = step.module(b.reshape(chosen, (WANTED, logits.shape[2])), module.sources)
    return replace(result, context=context)


def _appended(past: Value, present: Value) -> Value:
    """What the present has after the past."""
    if present.node and present.op == ops.Concat(2) and len(present.node.inputs) == 2:
        old, new = present.node.inputs
        while old.node and _keeps_past(old):
            (old,) = old.node.inputs
        if old is past:
            return new
    raise refusal(f"it does not simply append to {past.name!r}", present.node)


def _keeps_past(x: Value) -> bool:
    """A float16 model may keep its inputs in float32, and round again what it rounded before."""
    return isinstance(x.op, ops.Reshape | ops.Cast | Widen) and (
        x.dtype == F32 or elements.is_half(x.dtype)
    )


def _layers(prober: Prober, news: Mapping[Value, Value]) -> dict[Node, _Layer]:
    presents, layers = list(news), {}
    windows: dict[object, int | None] = {}
    for node in (node for node in prober.graph.nodes if isinstance(node.op, ops.Attention)):
        k, v = (prober.cache_behind(node, part, news) for part in node.inputs[1:3])
        number, is_value = divmod(presents.index(k), 2)
        if is_value or presents[2 * number + 1] is not v:
            raise refusal("its keys and values are not those of one layer", node)
        if (limits := (node.op, *node.inputs[3:])) not in windows:
            windows[limits] = prober.window(node)
        layers[node] = _Layer(number, news[k], news[v], windows[limits])
    if not layers:
        raise refusal("its attention is not softmax(q @ k.T) @ v, perhaps for a soft cap")
    return layers


def _rebuild(
    b: Builder,
    graph: Graph,
    values: dict[Value, Value],
    layers: Mapping[Node, _Layer],
    attend: _Attend,
) -> None:
    """Adds to `values` all that the logits need, with each attention replaced."""
    needed = {graph.outputs[0]}
    reads = {
        n: (n.inputs[0], layers[n].k, layers[n].v) if n in layers else n.inputs for n in graph.nodes
    }
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(reads[node])
    for node in (node for node in graph.nodes if not needed.isdisjoint(node.outputs)):
        b.sources = node.sources
        pairs = [(x, values.get(x, x)) for x in reads[node]]
        inputs = [after for _, after in pairs]
        if any(is_lifted(*pair) for pair in pairs):
            result = lifted(b, node, inputs)
        elif node.op.symbols.union(*map(dims.symbols, node.output.shape)) - _PER_TOKEN:
            result = position_in(b, node, values[graph.inputs[1]])
        elif node in layers:
            result = attend(node, layers[node], *inputs)
        else:
            result = b.node(node.op, inputs, [node.output.type]).output
        if not result or any(x.data is None and x not in values for x in reads[node]):
            raise refusal("it looks at the past, and is not attention", node)
        values[node.output] = result


def _prove_rows_independent(graph: Graph, layers: Mapping[Node, _Layer]) -> None:
    """Or else one request would change another's reply. A sum stands in for each attention."""
    b, inputs = Builder(), graph.inputs[:2]

    def mix(node: Node, layer: _Layer, q: Value, k: Value, v: Value) -> Value:
        rows = b.reshape(q, (TOKENS, 1, 1, q.type.size // TOKENS))
        return b.reshape(rows + b.apply(ops.ReduceSum((1, 3)), k + v), q.shape)

    with b.active():
        _rebuild(b, graph, values := {x: x for x in inputs}, layers, mix)
    stand_in = Module(b.graph(inputs, [values[graph.outputs[0]]]), ("logits",))
    if isinstance(reason := infer_batching(stand_in), str):
        raise refusal(
            f"a token's result may depend on others in its batch, since {reason}. "
            "If it was quantised dynamically, give the float model and a precision"
        )


def _for_wanted(b: Builder, logits: Value, attended: Value, wanted: Value) -> Value:
    """What follows the last attention is computed only for the wanted tokens."""
    fewer = cast(Sizes, dims.substitution(dict.fromkeys(_PER_TOKEN, WANTED)))
    values = {attended: _rows(b, attended, wanted)}
    for node in Graph((), (logits,)).nodes:
        if any(x in values for x in node.inputs):
            b.sources = node.sources
            inputs = (values.get(x) or _rows(b, x, wanted) for x in node.inputs)
            values[node.output] = b.apply(node.op.specialise(fewer), *inputs)
    return values[logits]


def _rows(b: Builder, x: Value, wanted: Value) -> Value:
    axes = [axis for axis, size in enumerate(x.shape) if dims.symbols(size)]
    if any(x.shape[axis] != TOKENS for axis in axes):
        raise refusal("its last layer merges the batch with another axis", x.node)
    return b.apply(ops.Gather(axes[0]), x, wanted) if axes else x
