"""Refuses a file that is too large or too deep, before any of its calls is expanded."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from plait.support.errors import UnsupportedError
from plait.support.limits import MAX_NESTING, MAX_NODES

Body = TypeVar("Body")


def check_extent(
    root: Body, count: Callable[[Body], int], uses: Callable[[Body], Iterable[Body]]
) -> None:
    """A body has a `count` of its own nodes, which use other bodies: functions or subgraphs."""
    if (nodes := total_over_uses(root, count, uses)) > MAX_NODES:
        raise UnsupportedError(
            f"the model has {nodes:,} nodes, counting those of a function or a subgraph at each "
            f"use, but the limit is {MAX_NODES:,}"
        )


def total_over_uses(
    root: Body, count: Callable[[Body], int], uses: Callable[[Body], Iterable[Body]]
) -> int:
    """The sum of the bodies' counts, each taken as often as its body is used."""
    # By identity, since a body may not be hashable. Holding it keeps that identity its own.
    known: dict[int, tuple[Body, int, int]] = {}

    def measure(body: Body, depth: int) -> tuple[int, int]:
        """Its count with that of all it uses, and how many levels lie below it."""
        if id(body) not in known and depth <= MAX_NESTING:
            known[id(body)] = body, 0, 0  # A body that uses itself is left for the importer.
            inner = [measure(each, depth + 1) for each in uses(body)]
            levels = max((levels + 1 for _, levels in inner), default=0)
            known[id(body)] = body, count(body) + sum(n for n, _ in inner), levels
        _, total, levels = known.get(id(body), (body, 0, 0))
        if depth + levels > MAX_NESTING:
            raise UnsupportedError(
                f"the model's functions and subgraphs nest more than {MAX_NESTING} deep"
            )
        return total, levels

    return measure(root, 0)[0]
