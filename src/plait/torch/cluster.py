"""The node that stands for a piece in PyTorch's graph. It keeps packed weights up to date.

PyTorch passes weights as arguments of every call, and shares one graph among all the instances of
a module's class. So there is a program for each set of weights that is still alive.
"""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from plait.support.options import Options
from plait.torch.piece import CompiledPiece, Piece
from plait.torch.weights import Watched, are_still

# A weight that has changed so often after a single call is an ordinary input from then on.
_FICKLE = 2


@dataclass
class _Packed:
    run: CompiledPiece
    weights: dict[int, Watched]  # By their positions among the reads.
    calls: int = 0


class ClusterModule(torch.nn.Module):
    def __init__(self, piece: Piece, options: Options) -> None:
        super().__init__()
        self._piece, self._options = piece, options
        self._positions = list(piece.weights)
        self._packed: dict[tuple[int, ...], _Packed] = {}
        self._changes: Counter[int] = Counter()
        self._packing = threading.RLock()

    def forward(self, reads: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
        if not (packed := self._current(reads)):
            with self._packing:
                packed = self._current(reads) or self._pack(reads)
        packed.calls += 1
        return packed.run(reads, sizes)

    def _key(self, reads: Sequence[torch.Tensor]) -> tuple[int, ...]:
        return tuple([id(reads[i]) for i in self._positions])

    def _current(self, reads: Sequence[torch.Tensor]) -> _Packed | None:
        packed = self._packed.get(self._key(reads))
        is_current = packed and are_still(packed.weights, reads, self._options.threads)
        return packed if is_current else None

    def _pack(self, reads: Sequence[torch.Tensor]) -> _Packed:
        for key in list(self._packed):
            self._drop_if_stale(key)
        steady = [i for i in self._positions if self._changes[i] < _FICKLE]
        if steady != self._positions:
            self._positions = steady
            self._packed.clear()
        watched = {i: Watched(reads[i], self._options.freezing) for i in steady}
        key = self._key(reads)
        run = self._piece.compiled({i: reads[i] for i in steady}, self._options)
        packed = self._packed[key] = _Packed(run, watched)

        # The packed copies go when the model does, though PyTorch keeps its graphs for ever.
        drop = weakref.WeakMethod(self._drop_if_stale)
        for i, weight in watched.items():
            weight.alive = weakref.ref(reads[i], lambda _: (method := drop()) and method(key))
        return packed

    def _drop_if_stale(self, key: tuple[int, ...]) -> None:
        if not (packed := self._packed.get(key)):
            return
        if stale := [i for i, w in packed.weights.items() if not w.is_still(w.alive())]:
            self._packed.pop(key, None)
            if packed.calls == 1:
                self._changes.update(stale)
            else:
                self._changes.clear()
