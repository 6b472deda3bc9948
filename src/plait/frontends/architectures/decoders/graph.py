"""The one transformer decoder, of which Llama and its relatives are configurations.

A call is one step over any tokens of any sequences, packed end to end:

    tokens, positions  [tokens]
    sequences          [tokens]: each token's row of `tables`
    tables             [sequences, most_pages]: each sequence's pages of the cache, in order
    slots              [tokens]: where in the cache each token goes
    wanted             [wanted]: the tokens whose `logits` are computed
    cache              as in `ops/kv_cache.py`. The output `next_cache` is the same memory.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np

from plait import ops
from plait.frontends.architectures.decoders.design import DecoderDesign, Rope
from plait.frontends.architectures.decoders.weights import DecoderWeights
from plait.frontends.architectures.encoder import ACTIVATE
from plait.frontends.common.movement import pieces
from plait.frontends.common.positions import unwrapped
from plait.frontends.weights.matrices import joined
from plait.ir import F32, I64, Array, Dim, DType, Module, Source, TensorType, Value, dims
from plait.ops import Builder
from plait.ops.attention import Rotary
from plait.ops.kv_cache import PAGE, PagedAttention, WriteKv


def decoder_module(
    design: DecoderDesign, weights: DecoderWeights, cache_type: DType, pins: Mapping[str, str]
) -> Module:
    b = Builder()
    with b.active():
        decoder = _Decoder(b, design, weights, cache_type, pins)
        graph = b.graph(decoder.inputs, [decoder.logits(), decoder.cache])
    aliases = {1: len(decoder.inputs) - 1}
    return Module(graph, ("logits", "next_cache"), sources=tuple(decoder.sources), aliases=aliases)


class _Decoder:
    def __init__(
        self,
        b: Builder,
        design: DecoderDesign,
        weights: DecoderWeights,
        cache_type: DType,
        pins: Mapping[str, str],
    ) -> None:
        self.b, self.design, self.weights, self._pins = b, design, weights, pins
        self.inputs: list[Value] = []
        self.sources: list[Source] = []
        self._ropes: dict[Rope, Value] = {}
        self._tokens, self._positions, self._sequences, self._slots = (
            self._input(name, I64, "tokens")
            for name in ("tokens", "positions", "sequences", "slots")
        )
        self._tables = self._input("tables", I64, "sequences", "most_pages")
        self._wanted = self._input("wanted", I64, "wanted")
        page = len(design.layers), 2, design.kv_heads, PAGE * design.head_size
        self.cache = self._input("cache", cache_type, "pages", *page)

    def logits(self) -> Value:
        b, design = self.b, self.design
        self._enter("token_embd", "Embedding")
        table = self.weights.matrix("token_embd", design.vocabulary, design.width)
        x = table.look_up(b, unwrapped(b, self._tokens, design.vocabulary)) * design.embedding_scale
        for number in range(len(design.layers)):
            at = f"blk.{number}."
            attended = self._attention(number, at, self._norm(f"{at}attn_norm", x))
            if number == len(design.layers) - 1:
                x, attended = (b.apply(ops.Gather(0), each, self._wanted) for each in (x, attended))
            x += self._result(f"{at}attn_output", f"{at}post_attention_norm", attended)
            normed = self._norm(f"{at}ffn_norm", x)
            gate = self._project(normed, {f"{at}ffn_gate": design.mlp_width})
            up = self._project(normed, {f"{at}ffn_up": design.mlp_width})
            gated = ACTIVATE[design.activation](b, gate) * up
            x += self._result(f"{at}ffn_down", f"{at}post_ffw_norm", gated)
        return self._project(self._norm("output_norm", x), {"output": design.vocabulary})

    def _attention(self, number: int, at: str, x: Value) -> Value:
        b, design, layer = self.b, self.design, self.design.layers[number]
        tokens, size, groups = x.shape[0], design.head_size, design.kv_heads
        counts = {"q": design.heads, "k": groups, "v": groups}
        qkv = self._project(x, {f"{at}attn_{part}": count * size for part, count in counts.items()})
        by_head = b.reshape(qkv, (tokens, sum(counts.values()), size))
        qk, v = pieces(b, by_head, [design.heads + groups, groups], 1)

        self._enter(f"{at}attention", "Attention")
        if design.normalises_heads:
            factors = (self.weights.norm(f"{at}attn_{part}_norm", size) for part in "qk")
            qk = self._normalised(qk, np.repeat([*factors], [design.heads, groups], axis=0))
        q, k = pieces(b, self._rotated(qk, layer.rope), [design.heads, groups], 1)
        self.cache = b.apply(WriteKv(number), self.cache, k, v, self._slots)
        end = self._positions + 1
        first = (
            end - layer.window if layer.window else b.apply(ops.Expand((tokens,)), b.constant(0))
        )
        q = b.reshape(q, (tokens, groups, design.heads // groups, size))
        op = PagedAttention(number, design.attention_scale)
        y = b.apply(op, q, self.cache, self._tables, self._sequences, first, end)
        return b.reshape(y, (tokens, design.heads * size))

    def _rotated(self, x: Value, rope: Rope) -> Value:
        b, turned = self.b, 2 * len(rope.frequencies)
        positions = b.unsqueeze(b.cast(self._positions, F32), 1, 2)
        angles = positions * self._frequencies(rope)
        cos, sin = (b.apply(op, angles) * rope.magnitude for op in (ops.Cos(), ops.Sin()))
        if turned == x.shape[2]:
            return b.apply(Rotary(), x, cos, sin)
        leading, rest = pieces(b, x, [turned, x.shape[2] - turned])
        return b.apply(ops.Concat(2), b.apply(Rotary(), leading, cos, sin), rest)

    def _frequencies(self, rope: Rope) -> Value:
        """One value for all the layers that share them, so that their angles are computed once."""
        if rope not in self._ropes:
            self._ropes[rope] = self.b.constant(rope.frequencies, F32)
        return self._ropes[rope]

    def _result(self, projection: str, norm: str, x: Value) -> Value:
        y = self._project(x, {projection: self.design.width})
        return self._norm(norm, y) if self.design.normalises_results else y

    def _project(self, x: Value, outputs: Mapping[str, int]) -> Value:
        """Their results side by side. Neighbours that are stored alike make one GEMM."""
        b, (depth,) = self.b, dims.known(x.shape[1:])
        matrices = {name: self.weights.matrix(name, rows, depth) for name, rows in outputs.items()}
        results = []
        for _, alike in groupby(matrices, lambda name: matrices[name].kind):
            names = list(alike)
            self._enter(names[0], "Linear")
            y = joined([matrices[name] for name in names]).apply(b, x)
            results.append(self._biased(y, names, outputs))
        return b.apply(ops.Concat(1), *results) if len(results) > 1 else results[0]

    def _biased(self, y: Value, names: Sequence[str], sizes: Mapping[str, int]) -> Value:
        found = {name: self.weights.bias(name, sizes[name]) for name in names}
        if all(bias is None for bias in found.values()):
            return y
        parts = [np.zeros(sizes[name]) if x is None else x for name, x in found.items()]
        return y + self.b.constant(np.concatenate(parts), F32)

    def _norm(self, name: str, x: Value) -> Value:
        self._enter(name, "RMSNorm")
        return self._normalised(x, self.weights.norm(name, self.design.width))

    def _normalised(self, x: Value, factor: Array) -> Value:
        op = ops.LayerNorm((x.rank - 1,), self.design.epsilon, centred=False)
        return self.b.apply(op, x) * self.b.constant(factor)

    def _input(self, name: str, dtype: DType, *shape: str | int) -> Value:
        sizes: list[Dim] = [dims.symbol(size) if isinstance(size, str) else size for size in shape]
        self.inputs.append(Value(TensorType(dtype, tuple(sizes)), name=name))
        return self.inputs[-1]

    def _enter(self, name: str, kind: str) -> None:
        source = Source(name, kind)
        self.b.sources = (source._replace(pin=source.choice_among(self._pins) or ""),)
        self.sources += self.b.sources
