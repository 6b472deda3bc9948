"""What a decoder is, apart from its weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from plait.support.errors import ModelError


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # One for each pair of features that is turned.
    magnitude: float = 1.0


class DecoderLayer(NamedTuple):
    rope: Rope
    window: int | None = None  # How many tokens a token sees, itself included.


@dataclass(frozen=True)
class DecoderDesign:
    vocabulary: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    layers: tuple[DecoderLayer, ...]
    epsilon: float
    attention_scale: float
    context: int
    activation: str = "silu"
    embedding_scale: float = 1.0
    normalises_heads: bool = False  # Those of queries and keys.
    normalises_results: bool = False  # Those of attention and of the MLP, before the residual.
    interleaves: bool = False  # Whether the rotary embedding pairs neighbouring features.
    ties_embeddings: bool = True  # Whether they may stand in for a missing output layer.

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ModelError(f"{self.heads} heads cannot share {self.kv_heads} heads of keys")
        if not all(0 < 2 * len(x.rope.frequencies) <= self.head_size for x in self.layers):
            raise ModelError(f"the rotary embedding does not fit heads of {self.head_size}")
