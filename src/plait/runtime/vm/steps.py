"""A plan's tasks in the form that runs: compiled segments, transfers and the host's ops.

A step holds no node or value, so weights that a backend has packed are not kept a second time.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from plait import ops
from plait.backends.accelerator import DeviceFull, Resident, on_host
from plait.backends.device import HOST, Device
from plait.backends.protocol import THREADS, Backend, Bound, Executable
from plait.ir import DType, Shape, Sizes, Sources, describe
from plait.ir.source import listed, merge
from plait.runtime.lru import Lru
from plait.runtime.sizes import SizeLimit, Symbols
from plait.runtime.vm.plan import Cluster, Task, Transfer
from plait.support.call_context import CallContext
from plait.support.errors import BackendError, DeadlineError, InputError, warn
from plait.support.host_memory import address_of
from plait.support.interrupts import reraise_interrupt
from plait.support.limits import require_memory

Slots: TypeAlias = list[Any]

# Other backends' threads are put to sleep before a segment that lasts longer than waking them.
_WORTH_A_REST = 100e-6
_PROFILED_SIGNATURES = 16
# Among the symbols of a call whose results are to stay on the accelerator.
RESIDENT = "#resident"


class NodeFacts(NamedTuple):
    op: str
    sources: Sources
    inside: Sources  # Those of its regions, if it runs them itself.
    flops: Shape  # As factors.
    reason: str  # Why it is not on the first backend.


class Step(ABC):
    name = ""
    where: str  # A backend's name, or a transfer's two ends.
    nodes: Sequence[NodeFacts] = ()
    seconds = 0.0  # A guess.
    may_overlap = True  # Whether shards gain by running it at once, each on one thread.
    is_fresh = True  # Whether nothing else can reach its results.
    devices: Sequence[Device] = ()  # Those that it may leave busy.

    def __init__(self, task: Task) -> None:
        self.reads, self.writes, self.after = task.reads, task.writes, task.after

    @abstractmethod
    def run(self, slots: Slots, symbols: Symbols, context: CallContext) -> None: ...

    @property
    def sources(self) -> Sources:
        return merge(*(node.sources + node.inside for node in self.nodes))

    def regions(self) -> Iterable[Listing]:
        return ()


class Listing:
    """What reports see of a routine."""

    steps: Sequence[Step]
    executor: str

    def all_steps(self) -> Iterator[Step]:
        """Those of its regions too."""
        for step in self.steps:
            yield step
            for region in step.regions():
                yield from region.all_steps()


class Move(Step):
    is_for_caller = False  # Whether it brings to the host what only the caller reads.

    def __init__(self, task: Task, transfer: Transfer, sources: Sources, input_name: str) -> None:
        super().__init__(task)
        source, target = self.devices = transfer
        self.where = f"{source.name} -> {target.name}"
        self.cargo = f"a result of {describe(sources)}" if sources else f"the input {input_name!r}"
        (self.host_slot,) = task.writes if target is HOST else task.reads
        self._target = target
        self._move = source.download if target is HOST else target.upload

    def run(self, slots: Slots, symbols: Symbols, context: CallContext) -> None:
        tensor = slots[self.reads[0]]
        try:
            if self._target is HOST:
                stays = self.is_for_caller and RESIDENT in symbols and isinstance(tensor, Resident)
            else:
                stays = isinstance(tensor, Resident) and tensor.device is self._target
                tensor = tensor if stays else on_host(tensor)
            slots[self.writes[0]] = tensor if stays else self._move(tensor)
        except DeviceFull:
            raise
        except Exception as error:
            reraise_interrupt(error)
            failure = f"the transfer {self.where} of {self.cargo} failed: {cause_of(error)}"
            raise BackendError(failure) from error


class ClusterStep(Step):
    def __init__(self, task: Task, cluster: Cluster, name: str) -> None:
        super().__init__(task)
        self.name, self.strand = name, cluster.strand
        self.seconds = sum(map(ops.cost.typical_seconds, cluster.nodes))
        self.nodes = [
            NodeFacts(
                n.op.name,
                n.sources,
                merge(*(each.sources for each in n.inner_nodes())) if place.backend else (),
                ops.cost.flops_within(n) if place.backend else (0,),
                place.reason,
            )
            for n, place in cluster.placements.items()
        ]


class Action(ABC):
    """What the host does for one of its ops."""

    @abstractmethod
    def __call__(
        self, inputs: list[Any], symbols: Symbols, context: CallContext
    ) -> Sequence[Any]: ...

    def routines(self) -> Sequence[Listing]:
        return ()


class HostStep(ClusterStep):
    """One of the host's ops, and then the checks on the symbols that it has defined."""

    def __init__(
        self,
        task: Task,
        cluster: Cluster,
        name: str,
        action: Action,
        check: Callable[[Symbols], None] | None,
    ) -> None:
        super().__init__(task, cluster, name)
        op = cluster.nodes[0].op
        self.where = op.backend if isinstance(op, ops.host.Opaque) else "host"
        # Random numbers must be drawn in the rows' order.
        self.may_overlap = not isinstance(op, ops.host.HostCall | ops.host.Deferred)
        self.is_fresh = isinstance(op, ops.host.HostCall) and op.is_fresh
        self._action, self._check = action, check

    def run(self, slots: Slots, symbols: Symbols, context: CallContext) -> None:
        results = self._action([slots[slot] for slot in self.reads], symbols, context)
        for position, slot in enumerate(self.writes):
            slots[slot] = results[position]
        if self._check:
            self._check(symbols)

    def regions(self) -> Iterable[Listing]:
        return self._action.routines()


class Join(ClusterStep):
    """A concatenation. The arena lays its parts into the result, and any other is copied there."""

    where = "host"

    def __init__(self, task: Task, cluster: Cluster, name: str, op: ops.Concat) -> None:
        super().__init__(task, cluster, name)
        self._axis = op.axis

    def run(self, slots: Slots, symbols: Symbols, context: CallContext) -> None:
        parts, whole = [slots[slot] for slot in self.reads], slots[self.writes[0]]
        if whole is None:
            slots[self.writes[0]] = np.concatenate(parts, self._axis)
            return
        elements, start = whole.reshape(-1), 0
        for part in parts:
            place = elements[start : (start := start + part.size)]
            if address_of(place) != address_of(part):
                place[:] = part.reshape(-1)


class Part(ClusterStep):
    """A contiguous slice, as a view."""

    where = "host"

    def __init__(self, task: Task, cluster: Cluster, name: str, op: ops.Slice) -> None:
        super().__init__(task, cluster, name)
        self._before, self._ends = (slice(None),) * op.axis, (op.start, op.start + op.count)

    def run(self, slots: Slots, symbols: Symbols, context: CallContext) -> None:
        index = *self._before, slice(*Sizes(symbols).shape(self._ends))
        slots[self.writes[0]] = slots[self.reads[0]][index]


class _Binding(NamedTuple):
    bound: Bound
    results: list[tuple[int, Device, tuple[int, ...], DType]]
    is_tuned: bool


class Segment(ClusterStep):
    """A compiled cluster, which is bound once for each set of the sizes that it uses."""

    def __init__(
        self,
        task: Task,
        cluster: Cluster,
        name: str,
        executable: Executable,
        others: Iterable[Backend],
    ) -> None:
        super().__init__(task, cluster, name)
        assert cluster.backend
        self.backend, self.where = cluster.backend, cluster.backend.name
        self._executable = executable
        self.may_overlap = self.backend.follows_threads or not self.backend.on_host
        self._types = [value.type for value in cluster.writes]
        self.devices = [self.backend.device(type_) for type_ in self._types]
        self._symbols = sorted(cluster.graph.symbols) + [THREADS] * self.backend.follows_threads
        self._limit = SizeLimit(cluster.graph)
        held = self._types if self.backend.on_host else ()
        self._result_bytes = sum(type_.size * type_.dtype.itemsize for type_ in held)
        self._bindings: Lru[tuple[int, ...], _Binding] = Lru()
        self._instrumented: Lru[tuple[int, ...], Bound | None] = Lru(_PROFILED_SIGNATURES)
        self._resting = [
            b for b in others if b is not self.backend and self.seconds > _WORTH_A_REST
        ]

    def run(self, slots: Slots, symbols: Symbols, context: CallContext) -> None:
        """A result whose slot is filled already is written there."""
        try:
            key = tuple([symbols[name] for name in self._symbols])
            if context.probe:
                context.probe.was_planned = key in self._bindings
            bound, results, _ = self._bindings.get(key, self._bind)
            if context.probe:
                if context.probe.wants_kernels:
                    bound = self._instrumented.get(key, self._instrument) or bound
                context.probe.looked_up_at = time.perf_counter()
            outputs = []
            for slot, device, shape, dtype in results:
                if slots[slot] is None:
                    slots[slot] = device.allocate(shape, dtype)
                outputs.append(slots[slot])
            for backend in self._resting:
                backend.rest()
            bound([slots[i] for i in self.reads], outputs, context)
        except (DeadlineError, MemoryError):
            raise
        except InputError as error:
            # It names the very node already.
            error.add_note(f"in cluster {self.name} on {self.where!r}")
            raise
        except Exception as error:
            reraise_interrupt(error)
            raise self._failure(error) from error

    def tune(self, symbols: Symbols) -> None:
        key = tuple([symbols[name] for name in self._symbols])
        try:
            if not self._bindings.get(key, self._bind).is_tuned:
                self._bindings.put(key, self._bind(key, tune=True))
        except Exception as error:
            reraise_interrupt(error)
            failure = self._failure(error, "failed to be tuned")
            if self.backend.options.strict:
                raise failure from error
            warn(f"{failure}. It runs as it is.")

    def _failure(self, error: Exception, what: str = "failed") -> BackendError:
        title = f"cluster {self.name} on {self.where!r}, with {listed(self.sources)},"
        return BackendError(f"{title} {what}: {cause_of(error)}")

    def _instrument(self, key: tuple[int, ...]) -> Bound | None:
        return self._executable.instrument(Sizes(dict(zip(self._symbols, key, strict=True))))

    def _bind(self, key: tuple[int, ...], tune: bool = False) -> _Binding:
        sizes = Sizes(dict(zip(self._symbols, key, strict=True)))
        try:
            self._limit.check(sizes)
            require_memory(sizes(self._result_bytes), "its results")
            bound = self._executable.tune(sizes) if tune else self._executable.bind(sizes)
        except (ZeroDivisionError, OverflowError) as error:
            shown = {name: size for name, size in sizes.values.items() if name != THREADS}
            is_large = isinstance(error, OverflowError)
            fault = "a tensor is too large" if is_large else "the model divides a size by zero"
            raise InputError(f"with {shown}, {fault}") from None
        except DeviceFull:
            raise
        except MemoryError as error:
            raise MemoryError(f"in the cluster with {listed(self.sources)}, {error}") from None
        places = zip(self.writes, self.devices, self._types, strict=True)
        results = [(slot, device, sizes.shape(t.shape), t.dtype) for slot, device, t in places]
        return _Binding(bound, results, tune)


def cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, BackendError) else f"{type(error).__name__}: {error}"
