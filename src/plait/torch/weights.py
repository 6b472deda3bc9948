"""Which of a graph's inputs are packed as constants, and whether one has changed since."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from ctypes import CFUNCTYPE, c_uint, c_void_p
from functools import partial

import numpy as np
import torch
import xxhash
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from plait.backends.cpu.thread_pool import openmp_entry
from plait.frontends.torch.tensors import array_of

_CHUNK_BYTES = 4 << 20
_MEMBER = CFUNCTYPE(None)
_START_TEAM = CFUNCTYPE(None, _MEMBER, c_void_p, c_uint, c_uint)


def weights_of(module: fx.GraphModule, positions: Collection[int], freezing: bool) -> set[fx.Node]:
    """Among the parameters and buffers that the graph does not update, which are at `positions`.

    An embedding table gains nothing by packing, so it is read in place and needs no check.
    """
    inputs = enumerate(module.graph.find_nodes(op="placeholder"))
    fixed = (x for i, x in inputs if i in positions and _has_fixed_shape(x.meta["val"]))
    return {x for x in fixed if freezing or not _is_embedding_table(x)}


def _has_fixed_shape(example: object) -> bool:
    return isinstance(example, torch.Tensor) and not has_free_symbols(example.shape)


def _is_embedding_table(node: fx.Node) -> bool:
    lookup = torch.ops.aten.embedding.default
    return all(user.target is lookup and user.args[0] is node for user in node.users)


class Watched:
    """A weight as it was when it was packed.

    PyTorch counts no write through `.data` or NumPy, nor any in inference mode. So all its bytes
    are hashed, unless `freezing` promises that there is no such write.
    """

    def __init__(self, tensor: torch.Tensor, freezing: bool) -> None:
        self.alive = weakref.ref(tensor)
        self._address, self._counts = tensor.data_ptr(), not tensor.is_inference()
        self._version = tensor._version if self._counts else 0
        self.chunks = [] if freezing else _chunks(tensor)
        self.digests = _digests(self.chunks, threads=1)

    def seems_still(self, tensor: torch.Tensor | None) -> bool:
        """Only then may its chunks be read, which are gone if the memory has moved."""
        return (
            tensor is not None
            and tensor is self.alive()
            and tensor.data_ptr() == self._address
            and (not self._counts or tensor._version == self._version)
        )

    def is_still(self, tensor: torch.Tensor | None) -> bool:
        return self.seems_still(tensor) and _digests(self.chunks, threads=1) == self.digests


def are_still(weights: Mapping[int, Watched], reads: Sequence[torch.Tensor], threads: int) -> bool:
    """Whether each is still the read at its position."""
    if not all(weight.seems_still(reads[i]) for i, weight in weights.items()):
        return False
    found = _digests([chunk for weight in weights.values() for chunk in weight.chunks], threads)
    return all(weight.digests <= found for weight in weights.values())


def _chunks(tensor: torch.Tensor) -> list[memoryview]:
    """The bytes from its first element to its last."""
    if not tensor.numel():
        return []
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    content = array_of(tensor.detach().as_strided([span], [1])).view(np.uint8).data
    return [content[start : start + _CHUNK_BYTES] for start in range(0, len(content), _CHUNK_BYTES)]


def _digests(chunks: Sequence[memoryview], threads: int) -> set[int]:
    """One core cannot hash at memory's speed, and other threads would compete with OpenMP's."""
    found: deque[int] = deque()
    # Seeds tell equal chunks apart. No Python code runs, in which ctypes would swallow a Ctrl-C.
    drain = partial(found.extend, map(xxhash.xxh3_64_intdigest, chunks, map(id, chunks)))
    if threads > 1 and sum(map(len, chunks)) > _CHUNK_BYTES and (entry := openmp_entry()):
        _START_TEAM(entry)(_MEMBER(drain), None, threads, 0)
    drain()
    return set(found)
