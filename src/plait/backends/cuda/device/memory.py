"""Tensors on GPUs, and their ways to and from the host and the caller."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from torch import cuda
from torch.utils.dlpack import from_dlpack

from plait.backends.accelerator import REPLICA, Accelerator, Resident
from plait.backends.cuda.device import card as cards
from plait.backends.cuda.device.card import Card
from plait.errors import BackendError, InputError, UnsupportedError
from plait.formats.torch.tensors import array_of, dtype_of, has_type, tensor_of, torch_dtype
from plait.ir import Array, DType

_DLPACK_CUDA = 2


@dataclass(eq=False)
class GpuTensor(Resident):
    device: Gpus
    replica: int
    data: torch.Tensor
    ready: cuda.Event | None = None  # After its last write.
    is_guest: bool = False  # Whether it comes from another stream than the working one.

    def __post_init__(self) -> None:
        self.shape, self.dtype = tuple(self.data.shape), dtype_of(self.data.dtype)

    @property
    def card(self) -> Card:
        return self.device.cards[self.replica]

    def readable(self) -> torch.Tensor:
        """For what is added to the working stream from now on."""
        if self.is_guest and self.ready:
            self.card.work.wait_event(self.ready)
            self.data.record_stream(self.card.work)
        return self.data

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        return replace(self, data=self.data[index])

    def __setitem__(self, index: Any, source: GpuTensor) -> None:
        # The caller's thread may have allocated it in that mode, which this thread lacks.
        with self.card.turn, self.card.current(), torch.inference_mode():
            self.data[index].copy_(source.readable())

    def beside(self, shape: tuple[int, ...]) -> Self:
        card, dtype = self.card, self.data.dtype
        with card.current():
            return type(self)(
                self.device, self.replica, card.with_room(lambda: card.empty(shape, dtype))
            )


class Gpus(Accelerator):
    def __init__(self, number: int | None) -> None:
        count = cards.count_cards()
        if number is not None and number >= count:
            known = ", ".join(f"'cuda:{each}'" for each in range(count))
            raise BackendError(f"there is no GPU 'cuda:{number}': this process sees {known}")
        self.cards = list(map(cards.card_of, range(count) if number is None else [number]))
        self.name = "cuda" if number is None else f"cuda:{number}"
        self.replicas, self._number = len(self.cards), number

    def recipe(self) -> Sequence[object]:
        return gpus, self._number

    def holds(self, dtype: DType) -> bool:
        is_bfloat = dtype.name == "bfloat16"
        return all(card.has_bfloat for card in self.cards) if is_bfloat else has_type(dtype)

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> GpuTensor:
        card = self.cards[replica := self._replica]
        with card.current():
            return GpuTensor(
                self, replica, card.with_room(lambda: card.empty(shape, torch_dtype(dtype)))
            )

    def upload(self, array: Array) -> GpuTensor:
        card = self.cards[replica := self._replica]
        if _is_pinned(array):
            staged = tensor_of(array)
        else:
            staged = cards.pinned(array.shape, torch_dtype(array.dtype))
            # Through DLPack, older versions of NumPy would take it to be read-only.
            memory = staged.view(-1).view(torch.uint8).numpy()
            np.ndarray(array.shape, array.dtype, memory)[...] = array
        with cuda.stream(card.up):
            data = card.with_room(lambda: card.empty(array.shape, staged.dtype))
            data.copy_(staged, non_blocking=True)
            return GpuTensor(self, replica, data, card.up.record_event(), is_guest=True)

    def download(self, tensor: GpuTensor) -> Array:
        card = tensor.card
        with cuda.stream(card.down):
            card.down.wait_event(tensor.ready or card.work.record_event())
            staged = card.fetch(tensor.data)
            card.down.record_event().synchronize()
        return array_of(staged).copy()

    def synchronise(self) -> None:
        card = self.cards[self._replica]
        card.up.synchronize()
        card.work.synchronize()

    def adopt(self, name: str, given: Any) -> GpuTensor | None:
        if isinstance(given, np.ndarray) or not hasattr(given, "__dlpack_device__"):
            return None
        kind, number = given.__dlpack_device__()
        if kind != _DLPACK_CUDA:
            return None
        numbers = [card.number for card in self.cards]
        if number not in numbers:
            raise InputError(f"input {name!r} lies on cuda:{number}, and the model on {self.name}")
        try:
            # By DLPack's rules, its producer then orders it before PyTorch's current stream.
            data = given.detach() if isinstance(given, torch.Tensor) else from_dlpack(given)
            data = data.resolve_neg()
            ready = cuda.current_stream(number).record_event()
            return GpuTensor(self, numbers.index(number), data, ready, is_guest=True)
        except (BufferError, RuntimeError, UnsupportedError) as error:
            raise InputError(f"input {name!r} cannot be read as a tensor: {error}") from None

    def hand_over(self, tensor: GpuTensor) -> torch.Tensor:
        with tensor.card.turn, tensor.card.current():
            data = tensor.readable()
            done = tensor.card.work.record_event()
        done.synchronize()
        # Once it is freed, its memory must wait for whatever the caller has started on it.
        data.record_stream(cuda.current_stream(tensor.card.number))
        return data

    def buffer(self, shape: tuple[int, ...], dtype: DType) -> Array:
        if not self.holds(dtype):
            return np.zeros(shape, dtype)
        size = int(np.prod(shape)) * dtype.itemsize
        return np.ndarray(shape, dtype, cards.pinned((size,), torch.uint8).zero_().numpy())

    @property
    def _replica(self) -> int:
        """A model's other accelerators may have fewer than its first."""
        return REPLICA.get() % self.replicas


def _is_pinned(array: Array) -> bool:
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    is_plain = array.flags.c_contiguous and array.flags.writeable
    return is_plain and isinstance(owner, torch.Tensor) and owner.is_pinned()


_started = cache(Gpus)


def gpus(number: int | None) -> Gpus:
    """A plain function, which the cache can name."""
    return _started(number)
