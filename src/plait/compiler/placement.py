"""Gives each node a backend, by the order of preference and the pins, and keeps the reason."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from plait.backends.protocol import Backend
from plait.compiler.pins import NO_PINS, Pins
from plait.compiler.shape_arithmetic import is_shape_arithmetic, steering_nodes
from plait.ir import Graph, Node, describe
from plait.ops.host import Deferred, HostOp, Opaque
from plait.runtime.vm.plan import Placement
from plait.support.errors import UnsupportedError

Placements: TypeAlias = dict[Node, Placement]


@dataclass(frozen=True)
class Policy:
    named: tuple[Backend, ...]  # In order of preference.
    last_resort: Backend | None = None
    pins: Pins = NO_PINS
    inherited: Backend | None = None  # The pin of the branch or loop around these nodes.
    is_for_region: bool = False

    @property
    def accelerator(self) -> Backend | None:
        """The first backend that has memory of its own."""
        backends = (*self.named, *self.pins.backends)
        return next((backend for backend in backends if backend.accelerator), None)

    def place(self, graph: Graph) -> Placements:
        placements = {node: self.choose(node, {}) for node in graph.nodes}
        for node in steering_nodes(graph, self.is_for_region) if self.accelerator else ():
            backend, pinned = placements[node].backend, placements[node].pinned
            if backend and backend.accelerator and not pinned:
                # A round trip to the device would stall it. Pinned, since that is no fallback.
                away = {each: "shapes stay on the host" for each in self.named if each.accelerator}
                placements[node] = replace(self.choose(node, away), pinned=True)
        return placements

    def choose(self, node: Node, failures: Mapping[Backend, str]) -> Placement:
        """`failures` are the backends that have taken the node and could not compile it."""
        pin = self.pins.of(node) or self.inherited
        if pin and pin not in failures:
            return self._pinned(node, pin)
        reasons = [f"{pin.name}: {failures[pin]}"] if pin and pin not in self.named else []
        for backend in filter(None, (*self.named, self.last_resort)):
            if not (refusal := failures.get(backend) or self.refusal(backend, node)):
                return Placement(backend, "; ".join(reasons))
            if backend.accelerator and self._works_inside(backend, node):
                reason = f"the host steers the work inside, which is on {backend.name}"
                return Placement(None, reason)
            if backend in self.named:
                reasons.append(f"{backend.name}: {refusal}")
        if isinstance(node.op, Opaque):
            return Placement(None, node.op.reason)
        if isinstance(node.op, HostOp):
            return Placement(None, "; ".join(reasons) if node.op.regions else "")
        raise UnsupportedError(f"no backend runs {describe(node.sources)}: {'; '.join(reasons)}")

    def refusal(self, backend: Backend, node: Node) -> str | None:
        if self.pins.inside(node) - {backend}:
            return "a node inside it is pinned elsewhere"
        verdict = backend.supports(node)
        return None if verdict is True else verdict or "it gives no reason"

    def within(self, node: Node) -> Policy:
        """The policy for the regions of a node that runs on the host."""
        return replace(self, inherited=self.pins.of(node) or self.inherited, is_for_region=True)

    def preferring(self, backend: Backend) -> Policy:
        return replace(self, named=tuple(dict.fromkeys((backend, *self.named))))

    def fallbacks(self, graph: Graph) -> Iterator[tuple[str, str]]:
        """For each node that runs on a backend that the user did not ask for: which, and why."""
        asked = {backend.name for backend in self.named}
        for node, placement in self.place(graph).items():
            if isinstance(node.op, Opaque):
                if node.op.backend not in asked and not placement.pinned:
                    yield node.op.backend, f"{describe(node.sources)}: {placement.reason}"
            elif placement.backend and placement.backend is self.last_resort:
                if not placement.pinned:
                    yield placement.backend.name, f"{describe(node.sources)}: {placement.reason}"
            elif placement.backend is None:
                for region in node.op.regions:
                    yield from self.within(node).fallbacks(region)

    def surprises(self, graph: Graph, in_order: bool) -> Iterator[str]:
        """What was asked for and has no effect. The backends may be `in_order` of preference."""
        nodes = list(graph.all_nodes())
        if any(isinstance(node.op, Deferred) for node in nodes):
            return  # More nodes are to come.
        for word in self.pins.unused(nodes):
            yield f"the pin on {word!r} has no effect: it was folded away, or no output needs it"
        if in_order and len(self.named) > 1:
            first = self.named[0]
            refusals = Counter(self.refusal(first, n) for n in nodes if not self.pins.of(n))
            if refusals and None not in refusals:
                yield f"{first.name!r} takes no node of this model: {refusals.most_common()[0][0]}"

    def _works_inside(self, backend: Backend, node: Node) -> bool:
        working = (each for each in node.inner_nodes() if not is_shape_arithmetic(each))
        return any(not self.refusal(backend, each) for each in working)

    def _pinned(self, node: Node, pin: Backend) -> Placement:
        if not (refusal := self.refusal(pin, node)):
            return Placement(pin, "pinned", pinned=True)
        if isinstance(node.op, Opaque) and pin.name != node.op.backend:
            refusal = node.op.reason
        elif isinstance(node.op, HostOp):
            # The host only steers, and the work inside follows the pin.
            return Placement(None, f"{pin.name}: {refusal}" if node.op.regions else "", pinned=True)
        raise UnsupportedError(
            f"{describe(node.sources)} is pinned to {pin.name!r}, which refuses it: {refusal}"
        )
