"""The form in which kernels that work along one axis take their tensors."""

from __future__ import annotations

from collections.abc import Sequence

from plait.backends.tensor import Tensor, coalesce


def along(axis: int, order: Sequence[int], *tensors: Tensor) -> list[Tensor]:
    """Views of [..., axis, width], where the width is what lies inside the axis in `order`.

    The other axes are merged where they can be, and all take their sizes from the first tensor.
    """
    order = list(order or range(tensors[0].rank))
    place = order.index(axis)
    views = coalesce([x.transposed(order) for x in tensors], place + 1, len(order))
    last = views[0].rank - 1
    outer = [i for i in range(last) if i != place]
    return coalesce([x.transposed([*outer, place, last]) for x in views], 0, len(outer))


def rows(axis: int, order: Sequence[int], *tensors: Tensor) -> list[Tensor]:
    """Views of [..., axis], with the other axes in `order` and merged likewise."""
    outer = [i for i in order if i != axis]
    return coalesce([x.transposed([*outer, axis]) for x in tensors], 0, len(outer))
