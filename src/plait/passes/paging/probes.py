"""Learns what an exported attention does, by running the ops that lead to it.

Exporters spell masks and repeated heads in too many ways for patterns, but what they compute is
easy to check.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from plait.ir import BOOL, Array, Graph, Node, Sizes, Value, describe, dims
from plait.ops import Attention, Primitive
from plait.ops.decoder_step import FEATURES, HEADS, PAST, TOKENS
from plait.support.errors import UnsupportedError

# A score that is lowered by this much has no weight in float32.
_HIDDEN = -1e4


def refusal(reason: str, node: Node | None = None) -> UnsupportedError:
    place = f"{describe(node.sources)}: " if node else ""
    return UnsupportedError(f"this decoder cannot generate: {place}{reason}")


class Prober(NamedTuple):
    graph: Graph
    heads: int
    features: int
    context: int

    def cache_behind(self, attention: Node, part: Value, presents: Collection[Value]) -> Value:
        """The present that is its keys or values, each head shared by neighbouring queries."""
        found: Value | None = part
        while found and found not in presents:
            found = next((x for x in found.node.inputs if x.node), None) if found.node else None
        if found:
            sizes = self._sizes(tokens=2, past=2)
            shape = sizes.shape(found.shape)
            present = np.arange(np.prod(shape), dtype=found.dtype).reshape(shape)
            seen = _evaluated(part, {found: present}, sizes)
            spread = (*sizes.shape(attention.inputs[0].shape[:-2]), *shape[2:])
            if seen is not None and seen.shape[-2:] == shape[2:]:
                by_head = np.broadcast_to(seen, spread).reshape(2, self.heads, -1, *shape[2:])
                if (by_head == present[:, :, None]).all():
                    return found
        raise refusal("it attends to something other than its KV cache", attention)

    def window(self, attention: Node) -> int | None:
        """How many of the latest positions a token sees, or None for all of them."""
        last = self.context - 1
        width = int(self._visible(attention, last).reshape(-1, last + 1)[0].sum())
        for past in {0, 1, width - 1, width, width + 1, 2 * width, last // 2, last}:
            expected = np.arange(past + 1) > past - width
            if 0 <= past <= last and (self._visible(attention, past) != expected).any():
                raise refusal("its mask is neither causal nor a sliding window", attention)
        return width if width <= last else None

    def _visible(self, attention: Node, past: int) -> Array:
        op, sizes, (_, positions, *_) = attention.op, self._sizes(1, past), self.graph.inputs
        assert isinstance(op, Attention)
        for failure in filter(None, (check.failure(sizes) for check in self.graph.checks)):
            raise refusal(f"after {past:,} tokens, {failure}")
        known, keys = {positions: np.array([past])}, np.arange(past + 1)
        limits = [_evaluated(each, known, sizes) for each in attention.inputs[3:]]
        masks: Sequence[Array] = [each for each in limits if each is not None]
        if len(masks) < len(limits):
            raise refusal("its mask depends on more than the position", attention)
        if op.bounded:
            masks = [(masks[0] <= keys) & (keys < masks[1]), *masks[2:]]
        visible = np.ones(past + 1, bool)
        for mask in masks:
            bias = np.where(mask, 0, op.fill) if mask.dtype == BOOL else mask
            if not ((bias == 0) | (bias <= _HIDDEN)).all():
                raise refusal("it adds a bias to its scores, as ALiBi does", attention)
            visible = visible & (bias == 0)
        return visible

    def _sizes(self, tokens: int, past: int) -> Sizes:
        values = {TOKENS: tokens, PAST: past, HEADS: self.heads, FEATURES: self.features}
        return Sizes({str(dims.symbol_name(symbol)): value for symbol, value in values.items()})


def _evaluated(value: Value, known: dict[Value, Array], sizes: Sizes) -> Array | None:
    """None if it depends on anything but what is `known`."""
    if value.data is not None or value in known:
        return known.get(value, value.data)
    if not value.node or not isinstance(op := value.node.op, Primitive):
        return None
    operands = []
    for each in value.node.inputs:
        if (operand := _evaluated(each, known, sizes)) is None:
            return None
        operands.append(operand)
    known[value] = op.specialise(sizes).run(value.type, *operands)
    return known[value]
