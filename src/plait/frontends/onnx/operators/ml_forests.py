"""Reads both of ONNX's encodings of trees into the tables of the `TreeEnsemble` op."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from plait import ops
from plait.frontends.onnx.operators.ml_categories import one_table
from plait.frontends.onnx.operators.ml_features import as_floats, as_rows
from plait.frontends.onnx.operators.ml_splits import Outcome, Splits, as_intervals, with_searches
from plait.ir import F32, F64, I32, I64, Array, Value
from plait.ops import Builder
from plait.ops.trees import IDENTITIES, Aggregate, TreeEnsemble
from plait.support.limits import require_memory

# In the order of the numbers that TreeEnsemble gives them. The next is BRANCH_MEMBER.
_TESTS = {
    "BRANCH_LEQ": Outcome.LESS | Outcome.EQUAL,
    "BRANCH_LT": Outcome.LESS,
    "BRANCH_GTE": Outcome.GREATER | Outcome.EQUAL,
    "BRANCH_GT": Outcome.GREATER,
    "BRANCH_EQ": Outcome.EQUAL,
    "BRANCH_NEQ": Outcome.LESS | Outcome.GREATER,
}
_MEMBER = len(_TESTS)
# Leaves get a weight for every target, if that makes at most so many times as many.
_DENSE_WASTE = 4


@dataclass(frozen=True)
class Forest:
    """Links are as the op takes them. Each vote is a leaf, a target and a weight."""

    roots: Array
    splits: Splits
    leaf_count: int
    voters: Array
    targets: Array
    weights: Array

    def scores(self, b: Builder, x: Value, count: int, aggregate: Aggregate = "sum") -> Value:
        """[rows, count]: in float64 if the input or the weights are, and otherwise in float32.

        A target without a vote gets zero.
        """
        x = as_floats(b, as_rows(b, x))
        self._check(b, x, count)
        features, bounds, children = as_intervals(self.splits, x.dtype)
        weights, *ballots = self._by_leaf(count, identity := IDENTITIES[aggregate])
        weights = weights.astype(F64 if F64 in (x.dtype, weights.dtype) else F32)
        tables = self.roots.astype(I32), features.astype(I32), bounds, children.astype(I32)
        constants = map(b.constant, (*tables, weights, *ballots))
        scores = b.apply(TreeEnsemble(count, aggregate), x, *constants)
        if aggregate == "sum":
            return scores
        if identity in self.weights:
            return b.where(self.vote_counts(b, x, count) > 0, scores, 0)
        return b.where(b.elementwise(ops.Equal(), scores, identity), 0, scores)

    def vote_counts(self, b: Builder, x: Value, count: int) -> Value:
        return replace(self, weights=np.ones_like(self.weights)).scores(b, x, count)

    def _check(self, b: Builder, x: Value, count: int) -> None:
        """With the readers' checks of the links, this is all that native code relies on."""
        features = self.splits.features
        b.need.at_most(1, count, "expected at least {} target, found {}")
        b.need.that(count < 2**31, f"{count} targets are too many")
        b.need.that(_within(self.targets, count), f"a leaf votes for none of its {count} targets")
        b.need.that(_within(features, 2**31), "the number of a feature is out of range")
        needed = int(features.max(initial=-1)) + 1
        b.need.at_most(needed, x.shape[1], "its trees read {} features, and the input has {}")
        b.need.that(not _has_cycle(self.splits.children), "the nodes of a tree form a cycle")

    def _by_leaf(self, count: int, padding: float) -> list[Array]:
        """The op's weights, and its ballots unless a column for each target wastes little."""
        order = np.lexsort((self.targets, self.voters))
        voters, targets = self.voters[order], self.targets[order]
        slots = np.arange(len(voters)) - np.searchsorted(voters, voters)
        width = int(slots.max(initial=0)) + 1
        repeats = (np.diff(voters) == 0) & (np.diff(targets) == 0)
        is_dense = count <= _DENSE_WASTE * width and not repeats.any()
        shape = (self.leaf_count, count if is_dense else width)
        require_memory(shape[0] * shape[1] * (I32.itemsize + F64.itemsize), "its leaves")
        weights = np.full(shape, padding, self.weights.dtype)
        weights[voters, targets if is_dense else slots] = self.weights[order]
        if is_dense:
            return [weights]
        ballots = np.zeros(shape, I32)
        ballots[voters, slots] = targets
        return [weights, ballots]


def _has_cycle(children: Array) -> bool:
    """Peels off the splits that nothing links to. Those on a cycle remain."""
    parents = np.bincount(children[children >= 0], minlength=len(children))
    free = np.flatnonzero(parents == 0)
    while free.size:
        links = children[free]
        linked, counts = np.unique(links[links >= 0], return_counts=True)
        parents[linked] -= counts
        free = linked[parents[linked] == 0]
    return bool(parents.any())


def _within(numbers: Array, limit: int) -> bool:
    return bool(((numbers >= 0) & (numbers < limit)).all())


def floats_of(b: Builder, attributes: Mapping[str, Any], name: str) -> Array:
    """An attribute that is a list, or a tensor which may hold doubles."""
    forms = (attributes.get(name, ()), F32), (attributes.get(f"{name}_as_tensor"), None)
    table = one_table(b, name, *forms)
    b.need.that(table.dtype in (F32, F64), f"expected floats in {name}, found {table.dtype}")
    return table


def _columns(b: Builder, attributes: Mapping[str, Any], count: int, *names: str) -> list[Array]:
    """Attributes that each hold `count` integers."""
    columns = [np.array(attributes.get(name, ()), I64) for name in names]
    for name, column in zip(names, columns, strict=True):
        b.need.equal(count, len(column), f"expected {{}} numbers in {name}, found {{}}")
    return columns


def _with_missing(b: Builder, attributes: Mapping[str, Any], tests: Array) -> Array:
    if not attributes.get(name := "nodes_missing_value_tracks_true"):
        return tests
    (tracks,) = _columns(b, attributes, len(tests), name)
    return np.where(tracks != 0, tests | int(Outcome.MISSING), tests)


def forest_by_ids(b: Builder, attributes: Mapping[str, Any], role: str) -> Forest:
    """The older encoding, which names nodes by ids. `role` starts the votes' attributes."""
    modes, thresholds = attributes.get("nodes_modes", ()), floats_of(b, attributes, "nodes_values")
    if unknown := set(modes) - {*_TESTS, "LEAF"}:
        b.need.that(False, f"{min(unknown)!r} is not a mode of a node")
    b.need.equal(len(modes), len(thresholds), "expected {} numbers in nodes_values, found {}")
    names = (f"nodes_{name}ids" for name in ("tree", "node", "feature", "falsenode", "truenode"))
    trees, nodes, features, *children = _columns(b, attributes, len(modes), *names)
    weights = floats_of(b, attributes, f"{role}_weights")
    names = (f"{role}_{name}ids" for name in ("tree", "node", ""))
    vote_trees, vote_nodes, targets = _columns(b, attributes, len(weights), *names)

    codes = {"LEAF": 0} | {mode: int(test) for mode, test in _TESTS.items()}
    tests = np.array([codes[mode] for mode in modes], I64)
    is_split = tests != 0
    links = np.where(is_split, np.cumsum(is_split) - 1, -np.cumsum(~is_split))
    index = _NodeIndex(b, trees, nodes)
    pairs = np.stack([index.find(b, trees[is_split], ids[is_split]) for ids in children], 1)
    voters = links[index.find(b, vote_trees, vote_nodes)]
    counted = voters < 0  # Old exporters gave weights to splits too.
    tests = _with_missing(b, attributes, tests)
    return Forest(
        roots=links[_roots(trees, pairs)],
        splits=Splits(features[is_split], thresholds[is_split], tests[is_split], links[pairs]),
        leaf_count=int(np.count_nonzero(~is_split)),
        voters=~voters[counted],
        targets=targets[counted],
        weights=weights[counted],
    )


def _roots(trees: Array, children: Array) -> Array:
    """The first node of each tree that is no child. A tree with none has a cycle."""
    is_child = np.zeros(len(trees), bool)
    is_child[children] = True
    order = np.argsort(is_child, kind="stable")
    return np.asarray(order[np.unique(trees[order], return_index=True)[1]])


class _NodeIndex:
    """Finds nodes' positions from their ids, which may be any numbers in any order."""

    def __init__(self, b: Builder, trees: Array, nodes: Array) -> None:
        b.need.that(len(nodes) > 0, "it has no nodes")
        self._trees, self._nodes = trees, nodes
        self._distinct = np.unique(trees), np.unique(nodes)
        self._keys, self._positions = np.unique(self._key(trees, nodes), return_index=True)
        b.need.that(len(self._keys) == len(nodes), "two nodes of a tree share an id")

    def find(self, b: Builder, trees: Array, nodes: Array) -> Array:
        found = self._positions.take(self._keys.searchsorted(self._key(trees, nodes)), mode="clip")
        for at in np.flatnonzero((self._trees[found] != trees) | (self._nodes[found] != nodes)):
            b.need.that(False, f"tree {trees[at]} has no node {nodes[at]}")
        return np.asarray(found)

    def _key(self, trees: Array, nodes: Array) -> Array:
        all_trees, all_nodes = self._distinct
        return all_trees.searchsorted(trees) * len(all_nodes) + all_nodes.searchsorted(nodes)


def forest_by_positions(b: Builder, attributes: Mapping[str, Any]) -> Forest:
    """The encoding of TreeEnsemble, which lists splits and leaves apart."""
    modes, thresholds, weights = (
        attributes[name].ravel() for name in ("nodes_modes", "nodes_splits", "leaf_weights")
    )
    members = attributes.get("membership_values", thresholds[:0]).ravel()
    are_floats = {thresholds.dtype.kind, weights.dtype.kind, members.dtype.kind} == {"f"}
    b.need.that(are_floats, "its splits, weights and members must be floats")
    b.need.that(modes.dtype.kind in "iu" and _within(modes, _MEMBER + 1), "a mode is unknown")
    b.need.equal(len(modes), len(thresholds), "expected {} numbers in nodes_splits, found {}")
    (features,) = _columns(b, attributes, len(modes), "nodes_featureids")
    (targets,) = _columns(b, attributes, len(weights), "leaf_targetids")
    roots, children = np.array(attributes["tree_roots"], I64), []
    b.need.that(_within(roots, len(modes)), "a root is out of range")
    for side in ("nodes_false", "nodes_true"):
        ids, ends = _columns(b, attributes, len(modes), f"{side}nodeids", f"{side}leafs")
        fits = _within(ids[ends != 0], len(weights)) and _within(ids[ends == 0], len(modes))
        b.need.that(fits, f"one of {side}nodeids is out of range")
        children.append(np.where(ends != 0, ~ids, ids))
    tests = _with_missing(b, attributes, np.array([*_TESTS.values(), 0], I64)[modes])
    splits = Splits(features, thresholds, tests, np.stack(children, 1))

    sets = [
        np.unique(s[~np.isnan(s)]) for s in np.split(members, np.flatnonzero(np.isnan(members)))
    ]
    sets = sets[:-1] if not members.size or np.isnan(members[-1]) else sets
    askers = np.flatnonzero(modes == _MEMBER).tolist()
    b.need.equal(len(askers), len(sets), "{} nodes test membership, of {} sets")
    splits = with_searches(splits, askers, sets) if askers else splits
    return Forest(roots, splits, len(weights), np.arange(len(weights)), targets, weights)
