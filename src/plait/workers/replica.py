"""The model inside a worker."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from plait.backends.watch import Watch
from plait.origin import Origin
from plait.reports import Explanation, Profile
from plait.runtime.trace import Span


class Replica:
    """A request names a method, which gives an answer and some tensors."""

    def load(self, _: Sequence[Any], watch: Watch, origin: Origin) -> tuple[Any, Sequence[Any]]:
        obtained = origin.obtain()
        if obtained.is_new and obtained.path:
            obtained = origin.obtain()  # With weights that are mapped, and so shared.
        self._origin, self._program = origin, obtained.program
        self._names = [spec.name for spec in self._program.interface.inputs]
        return (self._program.interface, self._program.sharding.workload), ()

    def run(self, inputs: Sequence[Any], watch: Watch) -> tuple[Any, Sequence[Any]]:
        return None, self._program.run(self._feeds(inputs), watch, self._state(inputs))

    def run_logged(self, inputs: Sequence[Any], watch: Watch) -> tuple[Any, Sequence[Any]]:
        root = Span(wants_kernels=False)
        results = self._program.run(self._feeds(inputs), watch.probed(root), self._state(inputs))
        root.end = time.perf_counter()
        return root.summary(), results

    def warm_up(self, inputs: Sequence[Any], watch: Watch) -> tuple[Any, Sequence[Any]]:
        self._program.warm_up(self._feeds(inputs), self._state(inputs))
        return None, ()

    def report(
        self, inputs: Sequence[Any], watch: Watch, kind: type[Explanation | Profile]
    ) -> tuple[Any, Sequence[Any]]:
        return kind(self._program.trace(self._feeds(inputs), self._state(inputs))), ()

    def tensors(
        self, inputs: Sequence[Any], watch: Watch, names: Sequence[str] | None
    ) -> tuple[Any, Sequence[Any]]:
        found = dict(self._origin.tensors(names, self._feeds(inputs), self._state(inputs)))
        return list(found), list(found.values())

    def _feeds(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._names, inputs, strict=False))

    def _state(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The parent holds it, so any worker can take any call, and a lost one loses nothing."""
        return inputs[len(self._names) :]
