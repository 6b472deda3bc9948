"""Guesses which axes are the batch's, until a guess is proved."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice, product
from typing import NamedTuple

from plait.ir import BOX, Batching, Declared, Dim, Graph, Module, Value, dims
from plait.passes.batch.proof import Blocked, Content, Place, Proof, Rows, State
from plait.passes.batch.sweeps import refuse_time_and_space
from plait.support.errors import InputError

# For a fixed size: how many ways of giving it to the inputs' axes are tried.
_GUESSES = 16
_RECURRENT = ("LSTM", "GRU", "RNN", "Scan")


class _Batch(NamedTuple):
    """A size that may be the batch's."""

    size: Dim
    settle: Callable[[Dim], Dim]  # Writes a dimension in terms of it.

    @property
    def fixed(self) -> int | None:
        return self.size if isinstance(self.size, int) else None

    def axes(self, shape: Sequence[Dim]) -> list[int]:
        return [axis for axis, size in enumerate(shape) if self.settle(size) == self.size]


def infer_batching(module: Module) -> Batching | str:
    """Or why there is none. It takes the graph as imported: rewrites move axes of size one."""
    graph, reasons = module.graph, []
    for axis, size in _candidates(module):
        batch = _batch_of(graph, size)
        trusts = axis == 0 and batch.size == 1 and _all_lead_with_one(module, batch)
        for guess in _guesses(graph, batch):
            try:
                if batch.size == 1:
                    refuse_time_and_space(graph, guess)
                if trusts and set(guess) == {0}:
                    outputs = (0,) * len(graph.outputs)
                    return Batching(guess, outputs, 1, "every input and output has a leading 1")
                proved = _proved(module, batch, guess)
            except Blocked as blocked:
                reasons.append(str(blocked))
                continue
            is_aside = reasons and (axis or 0 not in guess)
            aside = f", but not along axis 0, where {reasons[0]}" if is_aside else ""
            return replace(proved, basis=proved.basis + aside)
    return reasons[0] if reasons else "no input has an axis that could be the batch's"


def given_batching(module: Module, given: int | Mapping[str, int | None]) -> Batching:
    """The option `batch_axes`. What it leaves out follows from the shapes, where they tell."""
    graph = module.graph
    inputs = [(value.name, value) for value in graph.inputs]
    outputs = list(zip(module.output_names, graph.outputs, strict=True))
    named = {name: given for name, _ in inputs + outputs} if isinstance(given, int) else given
    if unknown := named.keys() - {name for name, _ in inputs + outputs}:
        raise InputError(f"batch_axes: the model has no input or output {min(unknown)!r}")

    def stated(name: str, value: Value) -> int | None:
        axis, declared = named[name], module.declared.get(name, Declared())
        if axis is None or (value.type == BOX and declared.kind == "tensor" and axis >= 0):
            return axis
        if not -value.rank <= axis < value.rank:
            raise InputError(f"batch_axes: {name!r} has no axis {axis}")
        return axis % value.rank

    chosen = [(x, axis) for n, x in inputs if n in named and (axis := stated(n, x)) is not None]
    if not chosen:
        raise InputError("batch_axes must give an axis for at least one input")
    batches = [_batch_of(graph, x.shape[axis]) for x, axis in chosen if x.type != BOX]
    if len(fixed := {batch.fixed for batch in batches} - {None}) > 1 or 0 in fixed:
        raise InputError(f"batch_axes names axes that cannot be one batch: their sizes are {fixed}")

    def axis_of(name: str, value: Value) -> int | None:
        if name in named:
            return stated(name, value)
        found = {axis for batch in batches for axis in batch.axes(value.shape)}
        others = [size for axis, size in enumerate(value.shape) if axis not in found]
        is_open = value.type == BOX or (value.node and not found and any(map(dims.symbols, others)))
        if is_open or len(found) > 1 or (fixed and found - {0}):
            raise InputError(f"batch_axes must also give the axis of {name!r}, or None")
        return found.pop() if found else None

    ins, outs = (tuple(axis_of(*pair) for pair in side) for side in (inputs, outputs))
    return Batching(ins, outs, fixed.pop() if fixed else None, "batch_axes says so")


def _candidates(module: Module) -> Iterator[tuple[int, Dim]]:
    """Inputs' first axes, and then their second, as in a recurrent layer that has time first.

    Otherwise a second axis of fixed size holds channels, and a last one features, even if they
    never meet. Taking another size there would only hide a mistake.
    """
    is_recurrent = any(source.op_type in _RECURRENT for source in module.sources)
    seen: set[Dim] = {0}
    for axis in (0, 1):
        for value in module.graph.inputs:
            if value.rank <= axis or (size := value.shape[axis]) in seen:
                continue
            may_be_fixed = value.rank > axis + 1 and (axis == 0 or is_recurrent)
            if may_be_fixed or not isinstance(size, int) or (axis, size) == (0, 1):
                seen.add(size)
                yield axis, size


def _batch_of(graph: Graph, size: Dim) -> _Batch:
    """A symbol stands for all that the graph equates it with. A check may leave it one value."""
    if not (name := dims.symbol_name(size)):
        return _Batch(size, lambda dim: dim)
    names = _equated(graph, name)
    settle = dims.substitution(dict.fromkeys(names, size))
    for excess in _conditions(graph, [graph]):
        if (only := _root(settle(excess), name)) is not None:
            return _Batch(only, dims.substitution(dict.fromkeys(names, only)))
    return _Batch(size, settle)


def _conditions(outermost: Graph, graphs: Iterable[Graph]) -> Iterator[Dim]:
    """What the graphs' checks need to be zero, where the inputs' shapes alone decide that."""
    given = {name for x in outermost.inputs for size in x.shape for name in dims.symbols(size)}
    excesses = (check.excess for graph in graphs for check in graph.checks)
    return (excess for excess in excesses if dims.symbols(excess) <= given)


def _equated(graph: Graph, name: str) -> set[str]:
    """The inputs' symbols that are compared with this one, or broadcast against it."""
    graphs = [graph, *(region for node in graph.all_nodes() for region in node.op.regions)]
    pairs = []
    for excess in _conditions(graph, graphs):
        if len(pair := dims.symbols(excess)) == 2:
            first, second = pair
            if dims.substitution({first: dims.symbol(second)})(excess) == 0:
                pairs.append(pair)
    names = {name}
    while more := set().union(*(pair for pair in pairs if pair & names)) - names:
        names |= more
    return names


def _root(excess: Dim, name: str) -> int | None:
    """The positive value of a symbol that makes `excess` zero, if it is linear in that symbol."""
    constant, at_one = (dims.substitution({name: value})(excess) for value in (0, 1))
    slope = at_one - constant
    if slope == 0 or excess != constant + slope * dims.symbol(name):
        return None
    root = -constant // slope
    return root if isinstance(root, int) and root > 0 and root * slope == -constant else None


def _all_lead_with_one(module: Module, batch: _Batch) -> bool:
    graph = module.graph
    names = (*(value.name for value in graph.inputs), *module.output_names)
    for name, value in zip(names, graph.inputs + graph.outputs, strict=True):
        leading: Sequence[Dim | str] = [batch.settle(size) for size in value.shape[:1]]
        declared = module.declared.get(name, Declared())
        # What only a call can tell is taken on trust, and checked in that call.
        is_open = value.type == BOX or not all(isinstance(size, int) for size in leading)
        if value.node and is_open and declared.kind == "tensor" and not declared.optional:
            leading = (declared.shape or ())[:1]
        if list(leading) != [1]:
            return False
    return True


def _guesses(graph: Graph, batch: _Batch) -> Iterator[tuple[int | None, ...]]:
    """An input may have a fixed size by chance, so it may also have no rows."""
    found = [batch.axes(value.shape) for value in graph.inputs]
    choices = ([*axes[:2], None][: None if batch.fixed else 1] for axes in found)
    alike = [(axis,) * len(found) for axis in (0, 1) if all(axis in axes for axes in found)]
    others = (guess for guess in product(*choices) if set(guess) & {0, 1} and guess not in alike)
    return islice(chain(alike, others), _GUESSES)


def _proved(module: Module, batch: _Batch, axes: tuple[int | None, ...]) -> Batching:
    graph = module.graph
    for value in graph.inputs:
        if not batch.fixed and len(batch.axes(value.shape)) > 1:
            raise Blocked(f"input {value.name!r} has the batch's size on several axes")
    inputs = [None if axis is None else Rows(frozenset([Place(axis)])) for axis in axes]
    states = Proof(*batch).follow(graph, inputs)
    if not any(states):
        raise Blocked("no output has the inputs' rows")
    outputs = tuple(map(_output_axis, module.output_names, states))
    return Batching(axes, outputs, batch.fixed, "the rows are proved independent")


def _output_axis(name: str, state: State) -> int | None:
    if state is None:
        return None
    if state.content != Content.DATA:
        raise Blocked(f"output {name!r} holds the rows' numbers")
    axes = sorted(place.axis for place in state.places if place == Place(place.axis))
    if not axes:
        raise Blocked(f"output {name!r} merges the batch with another axis")
    if len(axes) > 1 and axes[0] > 0:
        raise Blocked(f"output {name!r} may have the batch on any of the axes {axes}")
    return axes[0]
