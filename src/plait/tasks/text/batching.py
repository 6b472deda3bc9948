"""Groups tokenised lines into batches that fit a model's inputs and hold little padding."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from plait.ir import Array
from plait.loading.tensor_specs import RankedSpec
from plait.runtime.inputs import as_input, format_shape
from plait.support.errors import InputError
from plait.support.text_tables import printable
from plait.tasks.text.special_tokens import Tokens

T = TypeVar("T")
IDS, MASK, TYPES, POSITIONS = "input_ids", "attention_mask", "token_type_ids", "position_ids"


class Budget(NamedTuple):
    """Of a batch. By default, enough for GEMMs at full speed, with activations in the cache."""

    tokens: int = 2048
    padding: float = 0.1  # As a share of the tokens.

    @staticmethod
    def when_packed(threads: int) -> Budget:
        """Padding then costs only copies, and each thread should get several shards of its own."""
        return Budget(4096 * threads, 0.3)


class TextInputs:
    """The inputs of a model that reads tokens. `rows` and `length` are set if it fixes them."""

    def __init__(
        self, specs: Sequence[RankedSpec], pads_left: bool = False, first_position: int = 0
    ) -> None:
        self._specs, self.pads_left, self.first_position = specs, pads_left, first_position
        self.names = {spec.name for spec in specs}
        known = (IDS, MASK, TYPES, POSITIONS)
        if IDS not in self.names or any(s.name not in known or len(s.shape) != 2 for s in specs):
            found = ", ".join(f"{printable(s.name)} {format_shape(s.shape)}" for s in specs)
            raise InputError(
                f"text needs a model that takes {IDS} [batch, length], and at most "
                f"{', '.join(known[1:])} besides; this one takes {found or 'nothing'}. "
                "Give it a .npy or .npz file instead"
            )
        self.masked = MASK in self.names
        self.rows, self.length = (
            next((size for spec in specs if isinstance(size := spec.shape[axis], int)), None)
            for axis in (0, 1)
        )

    def batches(
        self, lengths: Sequence[int], most_rows: Callable[[int], int], budget: Budget
    ) -> Iterator[list[int]]:
        """Indices of lines, the longest first, so that one that the model refuses fails early."""
        # Padding changes the results without a mask, and on the left it may shift the positions.
        is_hidden = self.masked and not self.pads_left
        allowed = budget.padding if is_hidden else 0
        batch: list[int] = []
        width = padding = most = 0
        for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
            length = self.length or lengths[index]
            size = (len(batch) + 1) * width
            # A fixed batch is paid for whole, so there any line is better than a filler.
            wasteful = padding + width - length > allowed * size and not (self.rows and is_hidden)
            if batch and (len(batch) >= most or wasteful):
                yield batch
                batch = []
            if not batch:
                width, padding = length, 0
                most = self.rows or min(budget.tokens // width, most_rows(width))
            batch.append(index)
            padding += width - length
        if batch:
            yield batch

    def feeds(self, batch: Sequence[Tokens], pad_id: int) -> tuple[dict[str, Array], Array]:
        """The padded inputs, and which of their positions hold tokens."""
        # A fixed batch is filled with repeats, whose results the caller drops.
        rows = [*batch, *[batch[-1]] * ((self.rows or 0) - len(batch))]
        lengths = np.array([len(tokens) for tokens in rows])
        places = np.arange(self.length or lengths.max())
        mask = (places[::-1] if self.pads_left else places) < lengths[:, None]
        positions = mask.cumsum(axis=1) - 1 + self.first_position
        ids, types = np.full(mask.shape, pad_id), np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate([tokens.ids for tokens in rows])
        types[mask] = np.concatenate([tokens.type_ids for tokens in rows])
        arrays = {IDS: ids, MASK: mask, TYPES: types, POSITIONS: positions * mask}
        return {spec.name: as_input(spec, arrays[spec.name]) for spec in self._specs}, mask


def chunks(
    items: Iterable[T], size_of: Callable[[T], int], size: int, count: int | None = None
) -> Iterator[list[T]]:
    """Each ends with the item that brings it to `size`, or to `count` items."""
    chunk: list[T] = []
    total = 0
    for item in items:
        chunk.append(item)
        total += size_of(item)
        if total >= size or len(chunk) == count:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk
