"""How a kernel walks its shape: rows in the order of memory, each with its reduced elements."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from plait.backends.tensor import Tensor, coalesce
from plait.ir import Dim, Shape, dims

_BLOCK = 1024  # Elements for the four warps of one program.
_LONGEST_HELD_ROW = 8192
_FEW_TAPS = 32


@dataclass(frozen=True)
class Space:
    rows: Shape
    columns: Shape  # The reduced axes.
    strides: dict[Tensor, Shape]  # Along the rows' axes, and then along the columns'.
    is_across: bool  # Whether a row's elements lie far apart, and those of other rows between.

    @staticmethod
    def of(leader: Tensor, tensors: Sequence[Tensor], reduced: Collection[int]) -> Space:
        order = sorted(leader.order, key=lambda axis: axis in reduced)
        split, distinct = len(order) - len(reduced), list(dict.fromkeys([leader, *tensors]))
        merged = coalesce([x.transposed(order) for x in distinct], split, len(order))
        count = merged[0].rank - split
        merged = coalesce(merged, 0, split)
        shape, strides = merged[0].shape, merged[0].strides
        return Space(
            shape[:-count],
            shape[-count:],
            {x: walked.strides for x, walked in zip(distinct, merged, strict=True)},
            strides[-count - 1] == 1 != strides[-1],
        )

    @property
    def height(self) -> Dim:
        return dims.product(self.rows)

    @property
    def width(self) -> Dim:
        return dims.product(self.columns)

    @cached_property
    def block(self) -> tuple[int, int]:
        """The rows of one program, and the columns that it holds at once."""
        width = self.width
        if self.is_across:
            columns = 1 if isinstance(width, int) and width <= _FEW_TAPS else 16
        elif isinstance(width, int):
            columns = _power_of_two(width) if width <= _LONGEST_HELD_ROW else 2 * _BLOCK
        else:
            columns = _BLOCK // 4
        rows = max(_BLOCK // columns, 1)
        height = self.height
        return min(rows, _power_of_two(height)) if isinstance(height, int) else rows, columns

    @property
    def is_held(self) -> bool:
        """Whether whole rows stay in registers. Otherwise each reduction is a pass over them."""
        return isinstance(self.width, int) and self.width <= self.block[1]

    @property
    def warps(self) -> int:
        return min(max(self.block[0] * self.block[1] // 256, 1), 16)


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
