"""Backends with the reference's results, and tastes, devices, speeds and faults made to order."""

import time

import numpy as np

from plait.backends import registry
from plait.backends.device import HOST
from plait.backends.protocol import Executable
from plait.backends.reference import ReferenceBackend
from plait.support.options import Options


class Remote:
    """A device whose tensors are not arrays, so that a missing transfer cannot go unnoticed."""

    def __init__(self, name="remote"):
        self.name, self.moves = name, []

    def allocate(self, shape, dtype):
        return {self: np.empty(shape, dtype)}

    def upload(self, array):
        self.moves.append("up")
        return {self: array.copy()}

    def download(self, tensor):
        self.moves.append("down")
        return tensor[self].copy()

    def synchronise(self):
        pass


class Fake(ReferenceBackend):
    """`before` is called with the cluster and the watch at the start of each run."""

    seconds_per_node = 0

    def __init__(self, name, takes=None, device=HOST, before=None, fails=None):
        super().__init__(Options())
        self.name, self.on_host, self.compiled = name, not isinstance(device, Remote), []
        self._takes, self._device, self._before, self._fails = takes, device, before, fails

    def supports(self, node):
        refused = self._takes and not self._takes(node)
        return "not to its taste" if refused else super().supports(node)

    def device(self, type_):
        return self._device

    def prepare(self, cluster):
        return cluster

    def compile(self, cluster):
        if self._fails and self._fails(cluster):
            raise RuntimeError("out of registers")
        self.compiled.append(cluster)
        return _Run(self, cluster, super().compile(super().prepare(cluster)))


class _Run(Executable):
    def __init__(self, backend, cluster, inner):
        self.backend, self.cluster, self.inner = backend, cluster, inner

    def bind(self, sizes):
        bound, backend = self.inner.bind(sizes), self.backend

        def run(inputs, outputs, context):
            if not backend.on_host:
                inputs, outputs = ([x[backend._device] for x in xs] for xs in (inputs, outputs))
            # Results are spoilt first, as they may be by any kernel, which exposes an overlap.
            for output in outputs:
                output[...] = np.nan if output.dtype.kind == "f" else 1
            if backend._before:
                backend._before(self.cluster, context)
            bound(inputs, outputs, context)

        return run


def has(op_name):
    return lambda cluster: any(node.op.name == op_name for node in cluster.nodes)


def taking(**seconds):
    """For `before`: a time for each node, by the name of its op."""
    return lambda cluster, _: time.sleep(sum(seconds.get(n.op.name, 0) for n in cluster.nodes))


def install(monkeypatch, *backends):
    """Make them available by name."""
    by_name, plug_in = {backend.name: backend for backend in backends}, registry._plug_in

    def find(name):
        def start(options):
            by_name[name].options = options
            return by_name[name]

        return (lambda: start) if name in by_name else plug_in(name)

    monkeypatch.setattr(registry, "_plug_in", find)
