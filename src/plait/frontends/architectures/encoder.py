"""The one transformer encoder, of which BERT and its relatives are configurations."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from plait import ops
from plait.frontends.architectures.decoders import rope
from plait.frontends.architectures.families import Architecture, Layer
from plait.frontends.architectures.packing import Packing
from plait.frontends.architectures.parameters import Linear, Parameters
from plait.frontends.common.attention import rotate
from plait.frontends.common.movement import pieces
from plait.ir import F32, I64, Array, Value
from plait.ops import Builder
from plait.ops.cumulative import Cumulative

ACTIVATE: dict[str, Callable[[Builder, Value], Value]] = {
    "gelu": lambda b, x: b.apply(ops.Gelu(), x),
    "tanh_gelu": lambda b, x: b.apply(ops.Gelu(tanh=True), x),
    "relu": lambda b, x: b.maximum(x, 0),
    "silu": lambda b, x: x * b.apply(ops.Sigmoid(), x),
    "tanh": lambda b, x: b.apply(ops.Tanh(), x),
}
# Tokens that are further apart share the last bucket of relative positions.
_FARTHEST = 128


class Encoder:
    """Its states are [tokens, width]. Only attention sees them as rows of a batch."""

    def __init__(
        self, b: Builder, design: Architecture, parameters: Parameters, packing: Packing
    ) -> None:
        self.b, self.design, self.parameters, self.packing = b, design, parameters, packing

    def encode(self, ids: Value, token_types: Value | None, *, first_only: bool) -> Value:
        """With `first_only`, the last layer computes only each row's first token."""
        design = self.design
        x = self._embed(ids, token_types)
        for number in range(len(design.layers)):
            x = self._layer(number, x, first_only and number == len(design.layers) - 1)
        return self.norm("final_norm", x) if design.is_pre_norm else x

    def norm(self, name: str, x: Value) -> Value:
        return self.parameters.norm(name, x, self.design.epsilon, self.design.norm_bias)

    def _embed(self, ids: Value, token_types: Value | None) -> Value:
        b, design, packed = self.b, self.design, self.packing.packed

        def look_up(name: str, numbers: Value, rows: int) -> Value:
            return self.parameters.look_up(name, numbers, rows, design.width)

        x = look_up(design.names.words, packed(ids), design.vocabulary)
        if design.token_types:
            types = packed(token_types) if token_types else b.constant([0], I64)
            x += look_up("embeddings.token_type_embeddings", types, design.token_types)
        if design.positions:
            positions = packed(self._positions(ids))
            x += look_up("embeddings.position_embeddings", positions, design.positions)
        return self.norm(design.names.embedding_norm, x)

    def _positions(self, ids: Value) -> Value:
        b, padding = self.b, self.design.padding_id
        most = self.design.positions - (0 if padding is None else padding + 1)
        b.need.at_most(ids.shape[1], most, "found {} tokens in a row, but it has {} positions")
        if padding is None:
            return b.apply(ops.Expand(ids.shape), self.packing.columns)
        counts = b.cast(~b.elementwise(ops.Equal(), ids, padding), I64)
        return b.apply(Cumulative(1, ops.Add()), counts) * counts + padding

    def _layer(self, number: int, x: Value, first_only: bool) -> Value:
        names, at = self.design.names, self.design.names.layer.format(number)
        layer = self.design.layers[number]
        residual = self.packing.first_tokens(x) if first_only else x
        if self.design.is_pre_norm:
            # The embeddings' own norm serves the first layer.
            normed = self.norm(at + names.attention_norm, x) if number else x
            x = residual + self._attention(at, layer, normed, first_only)
            return x + self._mlp(at, self.norm(at + names.mlp_norm, x))
        x = residual + self._attention(at, layer, x, first_only)
        x = self.norm(at + names.attention_norm, x)
        return self.norm(at + names.mlp_norm, x + self._mlp(at, x))

    def _mlp(self, at: str, x: Value) -> Value:
        b, design, inner = self.b, self.design, self.design.mlp_width
        outputs = inner * (2 if design.is_gated else 1)
        up = self.parameters.linear(
            [at + design.names.mlp_in], design.width, outputs, design.mlp_bias
        )
        y = ACTIVATE[design.activation](b, up.part(0, inner)(b, x))
        if design.is_gated:
            y *= up.part(inner, outputs)(b, x)
        return self.parameters.project(at + design.names.mlp_out, y, design.width, design.mlp_bias)

    def _attention(self, at: str, layer: Layer, x: Value, first_only: bool) -> Value:
        b, design, packing, width = self.b, self.design, self.packing, self.design.width
        names = [at + name for name in design.names.qkv]
        qkv = self.parameters.linear(names, width, 3 * width, design.attention_bias)
        q, k, v = map(self._by_head, self._projections(qkv, x, first_only))

        self.parameters.enter(f"{at}attention", "Attention")
        if layer.rope_theta is not None:
            q, k = (self._rotated(each, layer.rope_theta) for each in (q, k))
        limits = [*packing.bounds(layer.window), b.unsqueeze(packing.is_token, 1, 2)]
        limits += [self._relative_bias] if design.relative_buckets else []
        if first_only:
            limits = [b.apply(ops.Slice(2, 0, 1), limit) for limit in limits]
        op = ops.Attention((width // design.heads) ** -0.5, zero_blind=True, bounded=True)
        y = b.transpose(b.apply(op, q, k, v, *limits), (0, 2, 1, 3))
        y = b.reshape(y, (*y.shape[:2], width))
        y = b.squeeze(y, 1) if first_only else packing.packed(y)
        name = at + design.names.attention_out
        return self.parameters.project(name, y, width, design.attention_bias)

    def _projections(self, qkv: Linear, x: Value, first_only: bool) -> list[Value]:
        """Queries, keys and values, as [batch, positions, width]."""
        b, packing, width = self.b, self.packing, self.design.width
        if not first_only:
            return pieces(b, packing.padded(qkv(b, x)), [width] * 3)
        q = qkv.part(0, width)(b, packing.first_tokens(x))
        kv = packing.padded(qkv.part(width, 3 * width)(b, x))
        return [b.unsqueeze(q, 1), *pieces(b, kv, [width] * 2)]

    def _by_head(self, x: Value) -> Value:
        shape = (*x.shape[:2], self.design.heads, self.design.width // self.design.heads)
        return self.b.transpose(self.b.reshape(x, shape), (0, 2, 1, 3))

    def _rotated(self, x: Value, theta: float) -> Value:
        b, size = self.b, self.design.width // self.design.heads
        positions = b.cast(b.apply(ops.Iota(x.shape[2])), F32)
        angles = b.unsqueeze(positions, 0, 2) * b.constant(rope.plain(theta, size).frequencies, F32)
        return rotate(b, x, b.apply(ops.Cos(), angles), b.apply(ops.Sin(), angles), False)

    @cached_property
    def _relative_bias(self) -> Value:
        """[1, heads, length, length], which every layer adds to its scores."""
        b, design, columns = self.b, self.design, self.packing.columns
        name = "encoder.relative_attention_bias.weight"
        table = self.parameters.floats(name, design.relative_buckets, design.heads)
        by_distance = b.constant(table[_distance_buckets(design.relative_buckets)].T)
        ahead = b.minimum(b.maximum(columns - b.unsqueeze(columns, 1), -_FARTHEST), _FARTHEST)
        return b.unsqueeze(b.apply(ops.Gather(1), by_distance, ahead + _FARTHEST), 0)


def _distance_buckets(count: int) -> Array:
    """T5's buckets, by how far a key lies ahead: one for each near distance, then logarithmic."""
    side, exact = count // 2, count // 4

    def bucket(ahead: int) -> int:
        distance = abs(ahead)
        if distance >= exact:
            share = math.log2(distance / exact) / math.log2(_FARTHEST / exact)
            distance = min(exact + int(share * (side - exact)), side - 1)
        return distance + side * (ahead > 0)

    return np.array([bucket(ahead) for ahead in range(-_FARTHEST, _FARTHEST + 1)])
