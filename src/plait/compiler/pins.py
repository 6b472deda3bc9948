"""The option `pin`: which source nodes must run on which backend."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from plait.backends.protocol import Backend
from plait.ir import Node, Source, Sources
from plait.support.errors import InputError, closest


class Pins:
    def __init__(self, pins: Mapping[str, Backend], sources: Sources) -> None:
        self._pins, self.backends = pins, tuple(pins.values())
        known = _words(sources) if pins else set()
        for word in pins:
            if word not in known:
                hint = closest(word, known)
                raise InputError(f"pin: the model has no node or op type {word!r}{hint}")

    def __bool__(self) -> bool:
        return bool(self._pins)

    def of(self, node: Node) -> Backend | None:
        if not self._pins:
            return None
        return next(filter(None, (each.choice_among(self._pins) for each in node.sources)), None)

    def unused(self, nodes: Iterable[Node]) -> list[str]:
        known = _words(source for node in nodes for source in node.sources) if self else set()
        return [word for word in self._pins if word not in known]

    def inside(self, node: Node) -> set[Backend]:
        """Those that the nodes in its regions are pinned to."""
        return set(filter(None, map(self.of, node.inner_nodes()))) if self else set()


def _words(sources: Iterable[Source]) -> set[str]:
    return {word for source in sources for word in (source.name, source.op_type)}


NO_PINS = Pins({}, ())
