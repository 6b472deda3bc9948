"""The interface of one step of a language model, over any tokens of any sequences.

tokens, positions  [tokens], packed end to end
sequences          [tokens]: each token's row of `tables`
slots              [tokens]: where in the cache each token goes
tables             [sequences, most_pages]: each sequence's pages of the cache, in order
wanted             [wanted]: the tokens whose `logits` are computed
cache              as in `kv_cache.py`. The output `next_cache` is the same memory.
"""

from __future__ import annotations

from plait.ir import I64, Dim, DType, Module, Sources, TensorType, Value, dims
from plait.ops.builder import Builder
from plait.ops.kv_cache import PAGE, PagedAttention, WriteKv
from plait.ops.movement import Expand

TOKENS, WANTED = dims.symbol("tokens"), dims.symbol("wanted")
# A step as exporters write it has its past keys and values as [TOKENS, HEADS, PAST, FEATURES].
HEADS, PAST, FEATURES = map(dims.symbol, ("kv_heads", "past", "head_size"))


class DecoderStep:
    def __init__(self, b: Builder, layers: int, heads: int, features: int, dtype: DType) -> None:
        self._b = b
        self.tokens, self.positions, self._sequences, self._slots = (
            named_input(name, I64, TOKENS) for name in ("tokens", "positions", "sequences", "slots")
        )
        self._tables = named_input("tables", I64, *map(dims.symbol, ("sequences", "most_pages")))
        self.wanted = named_input("wanted", I64, WANTED)
        page = layers, 2, heads, PAGE * features
        self._cache = self._first_cache = named_input("cache", dtype, dims.symbol("pages"), *page)

    def write(self, layer: int, k: Value, v: Value) -> None:
        """They are [tokens, heads, features]."""
        self._cache = self._b.apply(WriteKv(layer), self._cache, k, v, self._slots)

    def attend(self, layer: int, q: Value, scale: float, window: int | None) -> Value:
        """Causal attention of [tokens, heads, share, features], to what has been written."""
        b, end = self._b, self.positions + 1
        first = end - window if window else b.apply(Expand((TOKENS,)), b.constant(0))
        op = PagedAttention(layer, scale)
        return b.apply(op, q, self._cache, self._tables, self._sequences, first, end)

    def module(self, logits: Value, sources: Sources) -> Module:
        per_token = self.tokens, self.positions, self._sequences, self._slots
        inputs = *per_token, self._tables, self.wanted, self._first_cache
        graph = self._b.graph(inputs, [logits, self._cache])
        return Module(
            graph, ("logits", "next_cache"), sources=sources, aliases={1: len(inputs) - 1}
        )


def named_input(name: str, dtype: DType, *shape: Dim) -> Value:
    return Value(TensorType(dtype, shape), name=name)
