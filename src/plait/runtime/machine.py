"""The host's virtual machine: compiled segments, and the branches and loops around them.

A routine is one graph. It passes values through numbered slots, and shares with the routines
inside it one dictionary of the symbols' values, which grows as data decides sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeAlias

from plait.backends.device import HOST
from plait.backends.protocol import Bound, Executable
from plait.backends.watch import Watch
from plait.errors import InputError
from plait.ir import Check, Graph, Poly, Sizes, Value, describe, dims
from plait.ir.types import MAX_FOOTPRINT

# How many sets of sizes keep their plans, in each segment.
SIGNATURES = 256

Symbols: TypeAlias = dict[str, int]
Action: TypeAlias = Callable[[list[Any], Symbols, Watch], Sequence[Any]]


@dataclass(frozen=True)
class Instruction:
    action: Action
    reads: Sequence[Value] = ()
    writes: Sequence[Value] = ()


class Routine:
    """Holds no graph, so weights that a backend has packed are not kept a second time."""

    def __init__(self, graph: Graph, instructions: Sequence[Instruction]) -> None:
        slots: dict[Value, int] = {}
        touched = (value for each in instructions for value in (*each.reads, *each.writes))
        for value in (*graph.inputs, *touched, *graph.outputs):
            slots.setdefault(value, len(slots))
        self._initial = [_frozen(value) for value in slots][len(graph.inputs) :]
        self._results = [slots[value] for value in graph.outputs]

        last_reader = {slots[value]: each for each in instructions for value in each.reads}
        self._code = []
        for each in instructions:
            reads, writes = ([slots[v] for v in values] for values in (each.reads, each.writes))
            frees = {slot for slot in reads if last_reader[slot] is each} - set(self._results)
            self._code.append((each.action, reads, writes, frees))

    def run(self, inputs: Iterable[Any], symbols: Symbols, watch: Watch) -> list[Any]:
        """The results may be inputs or constants. A constant is read-only."""
        slots = [*inputs, *self._initial]
        for action, reads, writes, frees in self._code:
            results = action([slots[slot] for slot in reads], symbols, watch)
            for slot, result in zip(writes, results, strict=True):
                slots[slot] = result
            for slot in frees:
                slots[slot] = None
        return [slots[slot] for slot in self._results]


def segment(graph: Graph, executable: Executable) -> Action:
    """Runs a compiled cluster, which is bound once for each set of the sizes that it uses."""
    names, results = sorted(graph.symbols), [value.type for value in graph.outputs]
    bind = lru_cache(SIGNATURES)(partial(_bind, executable, names, _SizeLimit(graph)))

    def run(inputs: list[Any], symbols: Symbols, watch: Watch) -> Sequence[Any]:
        bound, sizes = bind(*[symbols[name] for name in names]), Sizes(symbols)
        outputs = [HOST.allocate(sizes.shape(type_.shape), type_.dtype) for type_ in results]
        bound(inputs, outputs, watch)
        return outputs

    return run


def checking(checks: Sequence[Check]) -> Action:
    names = sorted(
        {name for c in checks for dim in (c.excess, *c.shown) for name in dims.symbols(dim)}
    )

    @lru_cache(SIGNATURES)
    def verify(*values: int) -> tuple[()]:
        sizes = Sizes(dict(zip(names, values, strict=True)))
        for check in checks:
            if failure := check.failure(sizes):
                raise InputError(failure)
        return ()

    return lambda inputs, symbols, watch: verify(*[symbols[name] for name in names])


class _SizeLimit:
    """Refuses sizes at which arithmetic on addresses could overflow."""

    def __init__(self, graph: Graph) -> None:
        self._types = {value.type: node.sources for node in graph.nodes for value in node.outputs}
        varying = [[n for n in type_.shape if isinstance(n, Poly)] for type_ in self._types]
        self._sizes = {size for shape in varying for size in shape}
        self._degree = max(map(len, varying), default=0)
        self._fixed = max((type_.footprint for type_ in self._types), default=0)

    def check(self, sizes: Sizes) -> None:
        if self._fixed * max(map(sizes, self._sizes), default=1) ** self._degree <= MAX_FOOTPRINT:
            return
        for type_, sources in self._types.items():
            if (bound := type_.with_shape(sizes.shape(type_.shape))).footprint > MAX_FOOTPRINT:
                raise InputError(f"{describe(sources)}: {bound} is too large a tensor")


def _bind(executable: Executable, names: Sequence[str], limit: _SizeLimit, *values: int) -> Bound:
    sizes = Sizes(dict(zip(names, values, strict=True)))
    try:
        limit.check(sizes)
        return executable.bind(sizes)
    except ZeroDivisionError:
        raise InputError(f"with {dict(sizes.values)}, the model divides a size by zero") from None
    except OverflowError:
        raise InputError(f"with {dict(sizes.values)}, a tensor is too large") from None


def _frozen(value: Value) -> Any:
    if value.data is None:
        return None
    view = value.data.view() if value.data.flags.c_contiguous else value.data.copy()
    view.flags.writeable = False
    return view
