"""The option `pin`: which source nodes must run on which backend."""

from __future__ import annotations

from collections.abc import Mapping
from difflib import get_close_matches

from plait.backends.protocol import Backend
from plait.errors import InputError
from plait.ir import Node, Sources


class Pins:
    def __init__(self, pins: Mapping[str, Backend], sources: Sources) -> None:
        self._pins = pins
        known = {word for source in sources for word in source} if pins else set()
        for word in pins:
            if word not in known:
                close = ", ".join(map(repr, get_close_matches(word, known)))
                hint = f"; the closest are {close}" if close else ""
                raise InputError(f"pin: the model has no node or op type {word!r}{hint}")

    def __bool__(self) -> bool:
        return bool(self._pins)

    def of(self, node: Node) -> Backend | None:
        """A pin by name beats one by op type."""
        if not self._pins:
            return None
        for words in zip(*node.sources, strict=True):
            found = {self._pins[word]: word for word in words if word in self._pins}
            if len(found) > 1:
                both = " and ".join(f"{word!r} to {b.name!r}" for b, word in found.items())
                raise InputError(f"pin gives {both}, but they compute one and the same value")
            if found:
                return next(iter(found))
        return None

    def inside(self, node: Node) -> set[Backend]:
        """Those that the nodes in its regions are pinned to."""
        inner = [each for region in node.op.regions for each in region.nodes] if self else []
        return set(filter(None, map(self.of, inner))).union(*map(self.inside, inner))


NO_PINS = Pins({}, ())
