"""Feeds a text to distilgpt2 a few tokens at a time, carrying its key-value cache along."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from plait.runtime import lru
from plait.tools.bench.engines import PLAIT, Tensors

LAYERS, HEADS, HEAD_SIZE = 6, 12, 64
ENTRIES = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]


@dataclass(frozen=True)
class Decoding:
    """`steps` says how many tokens each call takes.

    The tokens are the text's, and not the model's choice: at a near tie two engines could choose
    differently, and then do different work. The last call's results depend on all the others.
    """

    steps: tuple[int, ...]
    cold: bool = False

    def set_up(self, engine: str) -> None:
        # A user's first generation finds no plan for any step. With room for fewer plans than
        # there are steps, each is dropped before its turn comes again, so every repeat is alike.
        if self.cold and engine == PLAIT:
            lru.SIGNATURES = len(self.steps) // 2

    def play(self, run: Callable[[Tensors], Tensors], feeds: Tensors) -> Tensors:
        ids = feeds["input_ids"]
        empty = np.zeros((len(ids), HEADS, 0, HEAD_SIZE), np.float32)
        results: Tensors = {f"present.{entry}": empty for entry in ENTRIES}
        done = 0
        for count in self.steps:
            past = {f"past.{entry}": results[f"present.{entry}"] for entry in ENTRIES}
            results = run({"input_ids": ids[:, done : done + count], **past})
            done += count
        return results
