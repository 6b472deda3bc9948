"""From a cluster to the ops that the vendor's libraries and the generated kernels run."""

from __future__ import annotations

from plait import ops, passes
from plait.backends.cuda.rewrites import float16, layers, lowering
from plait.ir import Graph, show
from plait.ir.printer import dump, dumping
from plait.passes import simplify, widen
from plait.passes.decompose import decompose
from plait.passes.rewrite import rewrite

# The other general rules would widen again what has been narrowed, and pad what has been unpadded.
_TIDYING = (
    simplify.fold_constants,
    simplify.drop_idle_op,
    simplify.drop_whole_slice,
    simplify.merge_reshapes,
    simplify.merge_transposes,
    widen.drop_round_trip,
    *float16.ACROSS_VIEWS,
)


def rewritten(cluster: Graph, precision: str) -> Graph:
    graph = decompose(cluster, keep=lambda x: not isinstance(x.op, ops.Attention) or x.op.is_plain)
    graph = passes.with_norms_absorbed(graph)
    graph = rewrite(graph, (float16.hiding_rows(precision), *_TIDYING))
    # Before composites are decomposed, since the products inside them must stay float32.
    graph = rewrite(graph, (*float16.rules(precision), *_TIDYING))
    graph = rewrite(graph, (*layers.RULES, *_TIDYING))
    graph = rewrite(graph, (layers.merging_siblings(graph), *_TIDYING))
    if precision != "f32":
        graph = rewrite(graph, (float16.skip_in_halves,))
    graph = rewrite(decompose(graph), (*lowering.RULES, *_TIDYING))
    if dumping():
        dump("cuda.txt", show(graph))
    return graph
