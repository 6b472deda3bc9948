"""Lets the cache write a cluster's packed weights while its code is still being generated."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TypeAlias, TypeVar

from plait.ir import Array
from plait.support.interrupts import beside

T = TypeVar("T")
# Takes arrays of bytes, and a list that stays empty for as long as they are wanted.
Save: TypeAlias = Callable[[Sequence[Array], Sequence[bool]], None]

_WORTH_A_THREAD = 4 << 20
_SAVE: ContextVar[Save | None] = ContextVar("save", default=None)


@contextmanager
def saved_by(save: Save | None) -> Iterator[None]:
    token = _SAVE.set(save)
    try:
        yield
    finally:
        _SAVE.reset(token)


def while_saving(weights: Sequence[Array], work: Callable[[], T]) -> T:
    """The `weights` must be final, and be the very arrays that the executable will hold."""
    save = _SAVE.get()
    if not save or sum(array.nbytes for array in weights) < _WORTH_A_THREAD:
        return work()
    stops: list[bool] = []
    return beside(work, partial(save, weights, stops), partial(stops.append, True))
