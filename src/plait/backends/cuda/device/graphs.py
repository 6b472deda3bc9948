"""CUDA graphs, which turn all the steps of a call into one launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TypeAlias

import torch
from torch import cuda

from plait.backends.cuda.device.gpu_device import Gpu, exactly

Tensors: TypeAlias = Sequence[torch.Tensor]
# Adds steps to the current stream, which read the first tensors and write the second.
Walk: TypeAlias = Callable[[Gpu, Tensors, Tensors], None]

HOT_AT = 3  # In calls.
# What the graphs of all the models on one GPU may amount to.
MOST_GRAPHS, MEMORY_SHARE = 64, 0.25

_clock = count()


@dataclass(frozen=True)
class _Captured:
    graph: cuda.CUDAGraph
    inputs: Tensors
    outputs: Tensors


class Replayer:
    """Runs one cluster at one set of sizes, on one GPU, whose turn its caller holds."""

    def __init__(self, is_hot: bool) -> None:
        self.captured: _Captured | None = None
        self._patience = HOT_AT
        self._calls_left, self.used_at = 1 if is_hot else HOT_AT, 0

    def run(self, gpu: Gpu, walk: Walk, inputs: Tensors, outputs: Tensors) -> None:
        self._calls_left, self.used_at = self._calls_left - 1, next(_clock)
        if not self.captured and self._calls_left <= 0:
            self.drop(gpu)  # If memory runs out now, the next attempt captures nothing.
            self.captured = _capture(gpu, walk, inputs, outputs)
            gpu.replayers.add(self)
        if not (captured := self.captured):
            with exactly():
                return walk(gpu, inputs, outputs)
        for place, tensor in zip(captured.inputs, inputs, strict=True):
            place.copy_(tensor)
        captured.graph.replay()
        for tensor, place in zip(outputs, captured.outputs, strict=True):
            tensor.copy_(place)
        return None

    def drop(self, gpu: Gpu) -> None:
        """It waits longer each time, or sizes that take turns would be captured without end."""
        if self.captured:
            self.captured.graph.reset()
        self.captured, self._patience = None, 2 * self._patience
        self._calls_left = self._patience
        gpu.replayers.discard(self)


def _make_room(gpu: Gpu) -> list[_Captured]:
    """Gives the graphs that stay. Their pool gives nothing back until the last of them has gone."""
    kept = sorted(gpu.replayers, key=lambda each: each.used_at, reverse=True)
    most = MOST_GRAPHS - 1 if gpu.graph_bytes < MEMORY_SHARE * gpu.memory else 0
    while len(kept) > most:
        kept.pop().drop(gpu)
    if gpu.graph_bytes and not kept:
        gpu.graph_bytes = 0
        cuda.empty_cache()
    return [each.captured for each in kept if each.captured]


@torch.inference_mode(False)  # Or only calls in that mode could write to its tensors.
def _capture(gpu: Gpu, walk: Walk, inputs: Tensors, outputs: Tensors) -> _Captured:
    """On a stream of its own, so that other threads' work and events stay out of the graph.

    Graphs from one stream share cuBLAS's workspace, which PyTorch frees with any of them. So they
    share a pool too, and only a capture may allocate that workspace, which then lies in the pool.
    """
    others, graph = _make_room(gpu), cuda.CUDAGraph()
    reads = [gpu.empty(tuple(x.shape), x.dtype).copy_(x) for x in inputs]
    writes = [gpu.empty(tuple(y.shape), y.dtype) for y in outputs]
    with exactly():
        walk(gpu, reads, writes)  # The libraries set themselves up for each thread, uncaptured.
    before = cuda.memory_reserved(gpu.number)
    gpu.aside.wait_stream(gpu.work)
    try:
        with cuda.stream(gpu.aside), exactly():  # Its lock also keeps to one capture at a time.
            graph.capture_begin(others[0].graph.pool() if others else None, "relaxed")
            try:
                walk(gpu, reads, writes)
            finally:
                graph.capture_end()
    except BaseException:
        graph.reset()  # Now, since the error's frames may outlive the next capture.
        raise
    finally:
        gpu.work.wait_stream(gpu.aside)
        gpu.graph_bytes += max(cuda.memory_reserved(gpu.number) - before, 0)
    gpu.graph_bytes += sum(x.nbytes for x in reads + writes)
    return _Captured(graph, reads, writes)
