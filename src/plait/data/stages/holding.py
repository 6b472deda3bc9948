"""Counts the elements that a stage must hold, whatever the budget, against the other buffers."""

from __future__ import annotations

from contextlib import AbstractContextManager

from plait.data.stage import StageContext
from plait.support.errors import warn


class Holding(AbstractContextManager["Holding"]):
    def __init__(self, scope: StageContext) -> None:
        self._scope, self._held = scope, 0.0

    def __exit__(self, *exception: object) -> None:
        self.add(-self._held)

    def add(self, size: float) -> None:
        run = self._scope.run
        with run.lock:
            self._held += size
            run.hold(size)
        if self._held > run.ram_budget and not run.has_warned:
            run.has_warned = True
            warn(
                f"{self._scope.stage.label} holds more than the ram_budget of "
                f"{run.ram_budget:,.0f} bytes, and cannot hold less without changing the order"
            )
