"""Judges the values that a call has given to the symbols, before any code relies on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from plait.ir import Check, Graph, Poly, Sizes, describe, dims
from plait.runtime.lru import Lru
from plait.support.errors import InputError
from plait.support.limits import MAX_FOOTPRINT

# A routine shares one with the routines inside it. It grows as data decides sizes.
Symbols: TypeAlias = dict[str, int]


class Checker:
    """Runs checks once for each set of the values that they use."""

    def __init__(self, checks: Sequence[Check]) -> None:
        self._checks = checks
        used = (dim for check in checks for dim in (check.excess, *check.shown))
        self._names = sorted({name for dim in used for name in dims.symbols(dim)})
        self._passed: Lru[tuple[int, ...], None] = Lru()

    def __call__(self, symbols: Symbols) -> None:
        self._passed.get(tuple([symbols[name] for name in self._names]), self._verify)

    def _verify(self, values: tuple[int, ...]) -> None:
        sizes = Sizes(dict(zip(self._names, values, strict=True)))
        for check in self._checks:
            if failure := check.failure(sizes):
                raise InputError(failure)


class SizeLimit:
    """Refuses sizes at which arithmetic on addresses could overflow."""

    def __init__(self, graph: Graph) -> None:
        self._types = {value.type: node.sources for node in graph.nodes for value in node.outputs}
        varying = [[n for n in type_.shape if isinstance(n, Poly)] for type_ in self._types]
        self._sizes = {size for shape in varying for size in shape}
        self._degree = max(map(len, varying), default=0)
        self._fixed = max((type_.footprint for type_ in self._types), default=0)

    def check(self, sizes: Sizes) -> None:
        if self._fixed * max(map(sizes, self._sizes), default=1) ** self._degree <= MAX_FOOTPRINT:
            return
        for type_, sources in self._types.items():
            if (bound := type_.with_shape(sizes.shape(type_.shape))).is_too_large:
                raise InputError(f"{describe(sources)}: {bound} is too large a tensor")
