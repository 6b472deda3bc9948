"""Ops that read positions from data. Negative indices count from the end."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from plait.ir import Array, Needs, Poly, TensorType, dims
from plait.ir.faults import IndexOutOfRange
from plait.ops.elementwise import Add, Max, Min, Mul
from plait.ops.primitive import Primitive


def checked_indices(indices: Array, size: int) -> Array:
    outside = indices[(indices < -size) | (indices >= size)]
    if outside.size:
        raise IndexOutOfRange(outside.flat[0], size)
    return indices


@dataclass(frozen=True)
class Gather(Primitive):
    """Replace an axis by the shape of the indices."""

    axis: int
    reads_bits = True

    def infer(self, need: Needs, x: TensorType, indices: TensorType) -> TensorType:
        need.kind("i", indices)
        need.axis(self.axis, x.rank)
        return x.with_shape(x.shape[: self.axis] + indices.shape + x.shape[self.axis + 1 :])

    def evaluate(self, x: Array, indices: Array) -> Any:
        return x.take(checked_indices(indices, x.shape[self.axis]), self.axis)

    def track(self, *inputs: Array) -> Array | None:
        x, indices = inputs
        if any(isinstance(index, Poly) for index in indices.flat):
            return None
        return np.asarray(self.evaluate(x, indices.astype(np.int64)), dtype=object)


@dataclass(frozen=True)
class GatherND(Primitive):
    """Each row of the indices addresses the axes that follow the shared `batch_axes`."""

    batch_axes: int = 0
    reads_bits = True

    def infer(self, need: Needs, x: TensorType, indices: TensorType) -> TensorType:
        need.kind("i", indices)
        shared = self.batch_axes
        need.that(0 <= shared < indices.rank, f"{indices} cannot have {shared} batch axes")
        depth = indices.shape[-1]
        fits = isinstance(depth, int) and 1 <= depth <= x.rank - shared
        need.that(fits, f"rows of {depth} indices cannot address {x}")
        assert isinstance(depth, int)
        for a, b in zip(x.shape[:shared], indices.shape, strict=False):
            need.equal(a, b, "the batch sizes differ: {} and {}")
        return x.with_shape(indices.shape[:-1] + x.shape[shared + depth :])

    def evaluate(self, x: Array, indices: Array) -> Any:
        batch = np.indices(indices.shape[:-1], sparse=True)[: self.batch_axes]
        columns = zip(np.moveaxis(indices, -1, 0), x.shape[self.batch_axes :], strict=False)
        return x[(*batch, *(checked_indices(np.asarray(column), size) for column, size in columns))]


def _element_addresses(shape: tuple[int, ...], indices: Array, axis: int) -> tuple[Array, ...]:
    addresses: list[Array] = list(np.indices(indices.shape, sparse=True))
    addresses[axis] = checked_indices(indices, shape[axis])
    return tuple(addresses)


@dataclass(frozen=True)
class GatherElements(Primitive):
    """Each index replaces its own position along an axis. Other axes may be cut short."""

    axis: int

    def infer(self, need: Needs, x: TensorType, indices: TensorType) -> TensorType:
        need.kind("i", indices)
        need.axis(self.axis, x.rank)
        need.that(x.rank == indices.rank, f"the ranks of {x} and its indices {indices} differ")
        for axis, sizes in enumerate(zip(indices.shape, x.shape, strict=True)):
            if axis != self.axis:
                need.at_most(*sizes, f"on axis {axis}, the indices span {{}} and the data {{}}")
        return x.with_shape(indices.shape)

    def evaluate(self, x: Array, indices: Array) -> Any:
        return x[_element_addresses(x.shape, indices, self.axis)]


@dataclass(frozen=True, kw_only=True)
class Scatter(Primitive):
    """The data, with updates at the places that a gather would read.

    Updates arrive in row-major order. Each replaces what is there, or is combined with it.
    """

    combine: Add | Mul | Min | Max | None = None

    @property
    @abstractmethod
    def gather(self) -> GatherElements | GatherND: ...

    def infer(
        self, need: Needs, x: TensorType, indices: TensorType, updates: TensorType
    ) -> TensorType:
        need.kind("iuf" if self.combine else "biuf", x, updates)
        places = self.gather.infer(need, x, indices)
        need.that(places.rank == updates.rank, f"expected updates of {places}, found {updates}")
        for axis, sizes in enumerate(zip(places.shape, updates.shape, strict=True)):
            need.equal(*sizes, f"expected {{}} updates along axis {axis}, found {{}}")
        need.at_most(dims.minimum(updates.size, 1), x.size, "an empty tensor cannot be updated")
        return x

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        places = self.gather.evaluate(np.arange(x.size).reshape(x.shape), indices).ravel()
        result = x.flatten()
        if self.combine:
            cast(np.ufunc, type(self.combine).function).at(result, places, updates.ravel())
        else:
            result.put(places, updates)
        return result.reshape(x.shape)


@dataclass(frozen=True)
class ScatterElements(Scatter):
    axis: int

    @property
    def gather(self) -> GatherElements:
        return GatherElements(self.axis)


class ScatterND(Scatter):
    @property
    def gather(self) -> GatherND:
        return GatherND()
