"""The model inside a worker."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from plait.loading.compile_cache import mapped
from plait.loading.model_source import ModelSource
from plait.runtime.reports import Explanation, Profile
from plait.runtime.vm.trace import Span
from plait.support.call_context import CallContext
from plait.support.options import Options


class Replica:
    """A request names a method, which gives an answer and some tensors."""

    def load(
        self, _: Sequence[Any], context: CallContext, origin: ModelSource, options: Options
    ) -> tuple[Any, Sequence[Any]]:
        origin = replace(origin, options=options)
        self._origin, self._program = origin, mapped(origin.obtain)
        self._names = [spec.name for spec in self._program.interface.inputs]
        return (self._program.interface, self._program.sharding.workload), ()

    def run(self, inputs: Sequence[Any], context: CallContext) -> tuple[Any, Sequence[Any]]:
        return None, self._program.run(self._feeds(inputs), context, self._state(inputs))

    def run_logged(self, inputs: Sequence[Any], context: CallContext) -> tuple[Any, Sequence[Any]]:
        root = Span(wants_kernels=False)
        results = self._program.run(self._feeds(inputs), context.probed(root), self._state(inputs))
        root.end = time.perf_counter()
        return root.summary(), results

    def warm_up(self, inputs: Sequence[Any], context: CallContext) -> tuple[Any, Sequence[Any]]:
        self._program.warm_up(self._feeds(inputs), self._state(inputs))
        return None, ()

    def report(
        self, inputs: Sequence[Any], context: CallContext, kind: type[Explanation | Profile]
    ) -> tuple[Any, Sequence[Any]]:
        return kind(self._program.trace(self._feeds(inputs), self._state(inputs))), ()

    def tensors(
        self, inputs: Sequence[Any], context: CallContext, names: Sequence[str] | None
    ) -> tuple[Any, Sequence[Any]]:
        found = dict(self._origin.tensors(names, self._feeds(inputs), self._state(inputs)))
        return list(found), list(found.values())

    def _feeds(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._names, inputs, strict=False))

    def _state(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The parent holds it, so any worker can take any call, and a lost one loses nothing."""
        return inputs[len(self._names) :]
