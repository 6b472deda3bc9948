"""Lowers tree ensembles, and lays their nodes out for the kernel."""

from __future__ import annotations

from functools import partial

import numpy as np

from plait.backends.cpu.kernels import trees
from plait.backends.cpu.kernels.trees import MOST_WALKS, POSITIONS_PER_NODE, Grouping
from plait.backends.cpu.lowering.rules import lowers, native_types
from plait.backends.cpu.lowering.schedule import Schedule
from plait.backends.cpu.lowering.shape_fixer import Site
from plait.backends.protocol import THREADS
from plait.backends.tensor import Tensor
from plait.ir import F64, I32, Array, Node, Value, dims
from plait.ops.trees import IDENTITIES, TreeEnsemble, typical_depth

# A grove is worth handing to another thread, even for one row.
_LEAST_GROVE_STEPS = 2048
_MOST_GROVES = 64


def unfit_tables(node: Node) -> str | None:
    is_constant = all(table.data is not None for table in node.inputs[1:])
    return native_types(node) if is_constant else "its trees are not constant"


@lowers(TreeEnsemble, refusal=unfit_tables, packs_from=1)
def tree_ensemble(site: Site, op: TreeEnsemble, x: Tensor, *tables: Value) -> Tensor:
    s, result = site.s, site.new()
    roots, features, bounds, children, weights, *ballots = (np.asarray(t.data) for t in tables)
    grouping = _grouping(len(roots), len(features))
    # The last group is filled up with a further leaf, whose votes change nothing.
    spare = grouping.groups * grouping.walks - len(roots)
    roots = np.pad(roots, (0, spare), constant_values=~len(weights))
    read, columns = np.unique(features, return_inverse=True)
    # A leaf reads the first key too, so there must be one.
    features_read = read.astype(I32) if read.size else np.zeros(1, I32)
    x = x if read.size else s.constant(np.zeros(1, x.dtype)).broadcast((x.shape[0], 1))
    walk = partial(s.add, trees.tree_ensemble, grouping=grouping, aggregate=op.aggregate)
    operands = (
        x,
        _stored(s, features_read),
        _stored(s, _nodes(roots, columns, bounds, children).reshape(-1)),
        _with_spare_leaf(s, weights, IDENTITIES[op.aggregate]),
        *(_with_spare_leaf(s, table, 0) for table in ballots),
    )
    if grouping.groves == 1:
        walk(result.broadcast((1, *result.shape)), *operands)
        return result
    count = dims.call(_part_count, result.shape[0], grouping.groves, dims.symbol(THREADS))
    walk(parts := s.new(F64, (count, *result.shape)), *operands)
    size = dims.product(result.shape)
    flat = s.reshaped(result, (size,)), s.reshaped(parts, (count, size))
    s.add(trees.combine_groves, *flat, aggregate=op.aggregate)
    return result


def _grouping(count: int, splits: int) -> Grouping:
    """It depends on the model alone, since it decides the order of sums."""
    groups, depth = max(-(-count // MOST_WALKS), 1), typical_depth(count, splits)
    groves = min(max(count * depth // _LEAST_GROVE_STEPS, 1), _MOST_GROVES)
    return Grouping(max(-(-count // groups), 1), groups, -(-groups // groves), depth)


def _part_count(rows: int, groves: int, threads: int) -> int:
    """Threads divide the groves only if there are too few rows to go round."""
    return groves if threads > 1 and rows < 4 * threads else 1


def _nodes(roots: Array, columns: Array, bounds: Array, children: Array) -> Array:
    """[nodes, fields]: the roots, and then each split's two children.

    Every link has a node of its own, so a split with several parents is copied, but not what lies
    below it.
    """
    size = bounds.dtype.itemsize
    low, high = bounds.T
    # A split that nothing passes would look like a leaf. It gets any interval, and one way on.
    is_empty = ~(low <= high)
    children = np.where(is_empty[:, None], children[:, :1], children)
    # Both zeros are in an interval that ends at either.
    low, high = (
        np.where(is_empty | (low == 0), -0.0, low),
        np.where(is_empty | (high == 0), 0, high),
    )
    first, last = (trees.ordered(end.view(f"i{size}")).view(f"u{size}") for end in (low, high))

    # An even count keeps each pair of children within a cache line.
    roots = np.pad(roots, (0, len(roots) % 2), "edge")
    links = np.concatenate([roots, children.ravel()])
    nodes = np.zeros((len(links), len(trees.Node)), first.dtype)
    (leaves,), (inner,) = np.nonzero(links < 0), np.nonzero(links >= 0)
    splits = links[inner].astype(np.intp)
    nodes[leaves, trees.Node.LOW] = ~links[leaves]
    nodes[leaves, trees.Node.FALSE_CHILD] = leaves * POSITIONS_PER_NODE
    nodes[inner, trees.Node.LOW] = first[splits]
    nodes[inner, trees.Node.SPAN] = (last - first + 1)[splits]
    nodes[inner, trees.Node.COLUMN] = columns[splits]
    nodes[inner, trees.Node.FALSE_CHILD] = (len(roots) + 2 * splits) * POSITIONS_PER_NODE
    return nodes


def _with_spare_leaf(s: Schedule, table: Array, fill: float) -> Tensor:
    """And with room to read a whole vector from any of its elements on."""
    leaves, width = table.shape
    padded = np.pad(table, [(0, 1 + -(-s.target.lanes // width)), (0, 0)], constant_values=fill)
    return _stored(s, padded).sliced(0, 0, leaves + 1)


def _stored(s: Schedule, table: Array) -> Tensor:
    """Among the weights, which lie on huge pages."""
    return s.copied(s.constant(table))
