"""Where a backend's tensors lie, and in what layout. Provisional, like the backend protocol."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from plait.ir import Array, DType


class Device(Protocol):
    """Tensors pass between clusters on one device as they are, and otherwise through the host."""

    name: str

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """An uninitialised tensor."""

    def upload(self, array: Array) -> Any:
        """A tensor with the elements of an array, of any strides. Nothing will write to either."""

    def download(self, tensor: Any) -> Array:
        """A fresh row-major array, once the work that writes the tensor has ended."""

    def synchronise(self) -> None:
        """Wait for all the work that was started."""


class Host:
    """Row-major NumPy arrays, which callers and the host's backends share."""

    name = "host"

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return np.empty(shape, dtype)

    def upload(self, array: Array) -> Array:
        return np.asarray(array, order="C")

    def download(self, tensor: Array) -> Array:
        return tensor.copy()

    def synchronise(self) -> None:
        pass

    def recipe(self) -> Sequence[object]:
        return _built_in, self.name


class ChannelsLast(Host):
    """NumPy arrays of the shape [batch, channels, *space], whose channels are adjacent."""

    name = "host, channels last"

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> Array:
        batch, channels, *space = shape
        return np.moveaxis(np.empty((batch, *space, channels), dtype), -1, 1)

    def upload(self, array: Array) -> Array:
        tensor = self.allocate(array.shape, array.dtype)
        tensor[...] = array
        return tensor


HOST, CHANNELS_LAST = Host(), ChannelsLast()


def _built_in(name: str) -> Host:
    return {device.name: device for device in (HOST, CHANNELS_LAST)}[name]
