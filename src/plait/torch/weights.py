"""Which of a graph's inputs are packed as constants, and whether one has changed since."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import xxhash
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from plait.backends.watch import UNWATCHED
from plait.formats.torch.tensors import array_of
from plait.runtime.crew import Crew, Independent

# Hashing so many bytes takes far longer than handing them to another thread.
_TASK_BYTES = 8 << 20


def weights_of(module: fx.GraphModule, freezing: bool) -> set[fx.Node]:
    """The parameters and buffers, but for those that the graph itself updates.

    An embedding table gains nothing by packing, so it is read in place and needs no check.
    """
    facts = torch._guards.TracingContext.get().fw_metadata
    assert facts
    positions = set(facts.static_input_indices).difference(facts.mutated_inp_runtime_indices)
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
        self._elements = None if freezing else array_of(tensor)
        self._digest, self.hashed_bytes = self._hashed(), 0 if freezing else tensor.nbytes

    def is_still(self, tensor: torch.Tensor | None) -> bool:
        # The address comes before the elements, which are gone if the memory has moved.
        return (
            tensor is not None
            and tensor is self.alive()
            and tensor.data_ptr() == self._address
            and (not self._counts or tensor._version == self._version)
            and self._hashed() == self._digest
        )

    def _hashed(self) -> int | None:
        if self._elements is None:
            return None
        return xxhash.xxh3_64_intdigest(self._elements.ravel("K").view(np.uint8).data)


def are_still(weights: Mapping[int, Watched], reads: Sequence[torch.Tensor], threads: int) -> bool:
    """Whether each is still the read at its position. One core cannot hash at memory's speed."""
    positions = list(weights)
    count = max(sum(weight.hashed_bytes for weight in weights.values()) // _TASK_BYTES, 1)
    verdicts = [False] * count

    def check(task: int, _: object = None) -> None:
        verdicts[task] = all(weights[i].is_still(reads[i]) for i in positions[task::count])

    if count == 1:
        check(0)
    else:
        Crew(Independent(range(count)), threads - 1, UNWATCHED).lead(check)
    return all(verdicts)
