"""Where a node came from, so that every message can speak of the user's own model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

from plait.support.text_tables import printable

T = TypeVar("T")


class Source(NamedTuple):
    name: str
    op_type: str
    pin: str = ""  # Equal nodes that are pinned to different backends are not merged.

    def choice_among(self, pins: Mapping[str, T]) -> T | None:
        """A pin by name beats one by op type."""
        return pins.get(self.name) or pins.get(self.op_type)

    def __str__(self) -> str:
        return f"{self.name!r} ({printable(self.op_type)})"


class Wiring(NamedTuple):
    """A node of the model's outermost graph, and the names of the tensors around it."""

    source: Source
    reads: tuple[str, ...]
    writes: tuple[str, ...]


Sources: TypeAlias = tuple[Source, ...]


def merge(*groups: Sources) -> Sources:
    return tuple(dict.fromkeys(source for group in groups for source in group))


class Merger:
    """A `merge` that is put off. Rewrites may merge thousands of nodes, one at a time."""

    def __init__(self, *parts: Sources | Merger) -> None:
        self._parts = parts
        leads = (part.lead if isinstance(part, Merger) else part for part in parts)
        self.lead: Sources = next(filter(None, leads), ())  # What the result starts with.

    def result(self) -> Sources:
        groups: list[Sources] = []
        seen: set[Merger] = set()
        pending: list[Sources | Merger] = [self]
        while pending:
            part = pending.pop()
            if not isinstance(part, Merger):
                groups.append(part)
            elif part not in seen:
                seen.add(part)
                pending += reversed(part._parts)
        return merge(*groups)


def describe(sources: Sources) -> str:
    if not sources:
        return "a generated node"
    more = f" and {len(sources) - 1} merged with it" if len(sources) > 1 else ""
    return f"node {sources[0]}{more}"


def by_kind(nodes: Iterable[tuple[str, str]]) -> str:
    """From pairs of a kind and a node's name, a new line for each kind."""
    names: dict[str, list[str]] = {}
    for kind, name in nodes:
        names.setdefault(kind, []).append(name)
    return "".join(
        f"\n  {printable(kind)}: node {first!r}" + f" and {len(others)} more" * bool(others)
        for kind, (first, *others) in names.items()
    )


def listed(sources: Sources, most: int = 5) -> str:
    if not sources:
        return "generated nodes"
    more = f" and {len(sources) - most} more" if len(sources) > most else ""
    return f"the node{'s' * (len(sources) > 1)} {', '.join(map(str, sources[:most]))}{more}"
