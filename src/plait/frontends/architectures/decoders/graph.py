"""The one transformer decoder, of which Llama and its relatives are configurations."""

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
from plait.ir import F32, Array, DType, Module, Source, Value, dims
from plait.ops import Builder
from plait.ops.attention import Rotary
from plait.ops.decoder_step import DecoderStep


def decoder_module(
    design: DecoderDesign, weights: DecoderWeights, cache_type: DType, pins: Mapping[str, str]
) -> Module:
    b = Builder()
    with b.active():
        decoder = _Decoder(b, design, weights, cache_type, pins)
        return decoder.step.module(decoder.logits(), tuple(decoder.sources))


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
        self.sources: list[Source] = []
        self._ropes: dict[Rope, Value] = {}
        self.step = DecoderStep(
            b, len(design.layers), design.kv_heads, design.head_size, cache_type
        )

    def logits(self) -> Value:
        b, design = self.b, self.design
        self._enter("token_embd", "Embedding")
        table = self.weights.matrix("token_embd", design.vocabulary, design.width)
        x = (
            table.look_up(b, unwrapped(b, self.step.tokens, design.vocabulary))
            * design.embedding_scale
        )
        for number in range(len(design.layers)):
            at = f"blk.{number}."
            attended = self._attention(number, at, self._norm(f"{at}attn_norm", x))
            if number == len(design.layers) - 1:
                x, attended = (
                    b.apply(ops.Gather(0), each, self.step.wanted) for each in (x, attended)
                )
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
        self.step.write(number, k, v)
        q = b.reshape(q, (tokens, groups, design.heads // groups, size))
        y = self.step.attend(number, q, design.attention_scale, layer.window)
        return b.reshape(y, (tokens, design.heads * size))

    def _rotated(self, x: Value, rope: Rope) -> Value:
        b, turned = self.b, 2 * len(rope.frequencies)
        positions = b.unsqueeze(b.cast(self.step.positions, F32), 1, 2)
        angles = positions * self._frequencies(rope)
        cos, sin = (b.apply(op, angles) * rope.magnitude for op in (ops.Cos(), ops.Sin()))
        leading, rest = pieces(b, x, [turned, x.shape[2] - turned])
        if self.design.interleaves:
            # Queries and keys both stay in the new order, which changes no score.
            pairs = b.reshape(leading, (*x.shape[:2], turned // 2, 2))
            leading = b.reshape(b.transpose_matrices(pairs), leading.shape)
        y = b.apply(Rotary(), leading, cos, sin)
        return y if rest.shape[2] == 0 else b.apply(ops.Concat(2), y, rest)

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
            y = matrices[names[0]].apply(b, x, *(matrices[name] for name in names[1:]))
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

    def _enter(self, name: str, kind: str) -> None:
        source = Source(name, kind)
        self.b.sources = (source._replace(pin=source.choice_among(self._pins) or ""),)
        self.sources += self.b.sources
