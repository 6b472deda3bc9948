"""CUDA graphs, which turn all the steps of a call into one launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TypeAlias

import torch
from torch import cuda

from plait.backends.cuda.device.card import Card, exactly

Tensors: TypeAlias = Sequence[torch.Tensor]
# Adds steps to the current stream, which read the first tensors and write the second.
Walk: TypeAlias = Callable[[Card, Tensors, Tensors], None]

HOT_AT = 3  # In calls.
# What the graphs of all the models on one card may amount to.
MOST_GRAPHS, MEMORY_SHARE = 64, 0.25

_clock = count()


@dataclass(frozen=True)
class _Captured:
    graph: cuda.CUDAGraph
    inputs: Tensors
    outputs: Tensors
    bytes: int


class Replayer:
    """Runs one cluster at one set of sizes, on one card, whose turn its caller holds."""

    def __init__(self, is_hot: bool) -> None:
        self._captured: _Captured | None = None
        self._patience = HOT_AT
        self._calls_left, self._used_at = 1 if is_hot else HOT_AT, 0

    def run(self, card: Card, walk: Walk, inputs: Tensors, outputs: Tensors) -> None:
        self._calls_left, self._used_at = self._calls_left - 1, next(_clock)
        if not self._captured and self._calls_left <= 0:
            self.drop(card)  # If memory runs out now, the next attempt captures nothing.
            self._captured = _capture(card, walk, inputs, outputs)
            self._make_room(card)
            card.replayers.add(self)
        if not (captured := self._captured):
            with exactly():
                return walk(card, inputs, outputs)
        for place, tensor in zip(captured.inputs, inputs, strict=True):
            place.copy_(tensor)
        captured.graph.replay()
        for tensor, place in zip(outputs, captured.outputs, strict=True):
            tensor.copy_(place)
        return None

    def drop(self, card: Card) -> None:
        """It waits longer each time, or sizes that take turns would be captured without end."""
        self._captured, self._patience = None, 2 * self._patience
        self._calls_left = self._patience
        card.replayers.discard(self)

    @property
    def _bytes(self) -> int:
        return self._captured.bytes if self._captured else 0

    def _make_room(self, card: Card) -> None:
        kept = sorted(card.replayers, key=lambda each: each._used_at, reverse=True)
        spare, before = MEMORY_SHARE * card.memory - self._bytes, len(kept)
        while kept and (len(kept) >= MOST_GRAPHS or sum(each._bytes for each in kept) > spare):
            kept.pop().drop(card)
        if len(kept) < before:
            cuda.empty_cache()


def _capture(card: Card, walk: Walk, inputs: Tensors, outputs: Tensors) -> _Captured:
    """On a stream of its own, so that other threads' work and events stay out of the graph."""
    reads = [card.empty(tuple(x.shape), x.dtype).copy_(x) for x in inputs]
    writes = [card.empty(tuple(y.shape), y.dtype) for y in outputs]
    graph = cuda.CUDAGraph()
    card.aside.wait_stream(card.work)
    try:
        with cuda.stream(card.aside), exactly():
            # The libraries set themselves up for each thread and stream, which cannot be captured.
            walk(card, reads, writes)
            before = cuda.memory_reserved(card.number)
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                walk(card, reads, writes)
            finally:
                graph.capture_end()
    finally:
        card.work.wait_stream(card.aside)
    pool = max(cuda.memory_reserved(card.number) - before, 0)
    return _Captured(graph, reads, writes, pool + sum(x.nbytes for x in reads + writes))
