"""Executables that are not plain data: the cache cannot hold them, and they may own threads."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Sequence

from plait.backends.protocol import Backend, Bound, Executable
from plait.ir import Graph, Sizes


def compile_cluster(backend: Backend, graph: Graph) -> Executable:
    return (
        backend.compile(backend.prepare(graph)) if backend.is_storable else _Foreign(backend, graph)
    )


class _Foreign(Executable):
    """It keeps the cluster, in order to compile it again."""

    def __init__(self, backend: Backend, graph: Graph) -> None:
        self._backend, self._graph = backend, graph
        self._inner = backend.compile(backend.prepare(graph))
        _alive.add(self)

    def recipe(self) -> Sequence[object]:
        return _Foreign, self._backend, self._graph

    def bind(self, sizes: Sizes) -> Bound:
        return self._inner.bind(sizes)

    def tune(self, sizes: Sizes) -> Bound:
        return self._inner.tune(sizes)

    def instrument(self, sizes: Sizes) -> Bound | None:
        return self._inner.instrument(sizes)


def _keep_for_ever() -> None:
    """Freeing one would wait for its threads, which a forked child does not have."""
    for executable in list(_alive):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(executable))


_alive: weakref.WeakSet[_Foreign] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_for_ever)
