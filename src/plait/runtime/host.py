"""What the virtual machine does for each of the host's ops."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from plait.backends.protocol import bad_input
from plait.backends.watch import Watch
from plait.errors import InputError, ModelError
from plait.ir import BOX, Array, Graph, Node, Sizes, Sources, TensorType, describe, dims
from plait.ops.control import If, Loop
from plait.ops.host import Call, Deferred, Knowledge, ReadSizes
from plait.runtime.cache import Lru
from plait.runtime.machine import Routine
from plait.runtime.sizes import Symbols
from plait.runtime.steps import Action

# How many versions of a deferred graph stay compiled.
SPECIALISATIONS = 32

Compile: TypeAlias = Callable[[Graph], Routine]


def host_action(node: Node, compile_region: Compile, compile_deferred: Compile) -> Action:
    match node.op:
        case ReadSizes(defines=names):
            return _read_sizes(names)
        case If() as op:
            return _branch(op, [compile_region(region) for region in op.regions])
        case Loop() as op:
            return _loop(op, compile_region(op.regions[0]), node.sources)
        case Deferred() as op:
            return _Specialiser(op, compile_deferred)
        case Call() as op:
            return _call(op, node.sources)
    raise AssertionError(f"the host cannot run {node.op.name}")


class _Definer:
    """Reads symbols' values off the shapes of arrays. A size is a symbol plus a constant."""

    def __init__(self, types: Sequence[TensorType], names: Sequence[str]) -> None:
        self._places = [
            (name, position, axis, Sizes({name: 0})(size))
            for position, type_ in enumerate(types)
            for axis, size in enumerate(type_.shape)
            for name in dims.symbols(size).intersection(names)
        ]

    def __call__(self, values: Sequence[Any], symbols: Symbols) -> Sequence[Any]:
        for name, position, axis, constant in self._places:
            symbols[name] = values[position].shape[axis] - constant
        return values


def _read_sizes(names: Sequence[str]) -> Action:
    def run(inputs: list[Any], symbols: Symbols, watch: Watch) -> Sequence[Any]:
        symbols.update(zip(names, inputs[0].ravel().tolist(), strict=True))
        return inputs

    return run


def _call(op: Call, sources: Sources) -> Action:
    def run(inputs: list[Any], symbols: Symbols, watch: Watch) -> Sequence[Any]:
        try:
            results = [_well_laid(result) for result in op.function(*inputs)]
            for result, type_ in zip(results, op.results, strict=True):
                if type_ != BOX and result.dtype != type_.dtype:
                    raise ValueError(f"expected {type_.dtype}, found {result.dtype}")
        except (ValueError, IndexError) as error:
            raise bad_input(sources, error) from None
        return results

    return run


def _well_laid(value: Any) -> Any:
    """Arrays as backends expect them."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value, object if value.dtype.kind == "U" else None, order="C")
    return value


def _branch(op: If, arms: Sequence[Routine]) -> Action:
    define = _Definer(op.results, op.defines)
    captures = op.captures(range(1 + sum(len(region.inputs) for region in op.regions)))

    def run(inputs: list[Any], symbols: Symbols, watch: Watch) -> Sequence[Any]:
        arm = 0 if inputs[0] else 1
        return define(arms[arm].run([inputs[i] for i in captures[arm]], symbols, watch), symbols)

    return run


def _loop(op: Loop, body: Routine, sources: Sources) -> Action:
    count, defines = op.carried, op.defines
    stacked_types = op.results[count:]
    define_carried, define = _Definer(op.results[:count], defines), _Definer(op.results, defines)

    def stack(position: int, rows: list[Any], symbols: Symbols) -> Any:
        type_, sizes = stacked_types[position], Sizes(symbols)
        known = [None if dims.symbols(n).intersection(defines) else sizes(n) for n in type_.shape]
        if not rows:
            return _empty_stack(type_, known, op.empty[position] if op.empty else np.empty(0))
        if len(shapes := {np.shape(row) for row in rows}) > 1:
            raise InputError(f"{describe(sources)}: cannot stack the shapes {sorted(shapes)[:4]}")
        spare = known[0] - len(rows) if known and known[0] else 0
        return np.stack(rows + rows[-1:] * spare)

    def run(inputs: list[Any], symbols: Symbols, watch: Watch) -> Sequence[Any]:
        limit, go = inputs[:2]
        carried, captured = inputs[2 : 2 + count], inputs[2 + count :]
        scans: list[list[Any]] = [[] for _ in stacked_types]
        for iteration in range(int(limit)):
            if not go:
                break
            watch.check()
            define_carried(carried, symbols)
            go, *results = body.run(
                [np.array(iteration, np.int64), *carried, *captured], symbols, watch
            )
            carried = results[:count]
            for rows, row in zip(scans, results[count:], strict=True):
                rows.append(row)
        stacked = (stack(position, rows, symbols) for position, rows in enumerate(scans))
        return define([*carried, *stacked], symbols)

    return run


def _empty_stack(type_: TensorType, known: Sequence[int | None], declared: Array) -> Array:
    if type_ == BOX:
        return declared.copy()
    guesses = declared.shape if declared.ndim == type_.rank else (0,) * type_.rank
    return np.empty(
        [guess if n is None else n for n, guess in zip(known, guesses, strict=True)], type_.dtype
    )


class _Specialiser:
    """Compiles a deferred graph once for each way in which its inputs turn out."""

    def __init__(self, op: Deferred, compile_graph: Compile) -> None:
        self._op = op
        self._compile = compile_graph
        self._versions: Lru[Hashable, tuple[_Definer, Routine]] = Lru(SPECIALISATIONS)

    def __call__(self, inputs: list[Any], symbols: Symbols, watch: Watch) -> Sequence[Any]:
        key = tuple(map(_fingerprint, inputs, self._op.needs))
        define, routine = self._versions.get(key, lambda _: self._specialise(inputs))
        return routine.run(define(inputs, symbols), symbols, watch)

    def _specialise(self, inputs: Sequence[Any]) -> tuple[_Definer, Routine]:
        try:
            graph = self._op.build(inputs)
            routine = self._compile(graph)
        except ModelError as error:
            # The model may be sound for other inputs.
            raise InputError(str(error)) from None
        learnt = [
            v.type if need else BOX for v, need in zip(graph.inputs, self._op.needs, strict=True)
        ]
        names = [name for type_ in learnt for size in type_.shape for name in dims.symbols(size)]
        return _Definer(learnt, names), routine


def _fingerprint(value: Any, need: Knowledge | None) -> Hashable:
    if need is None or not isinstance(value, np.ndarray):
        return None
    if need == "value":
        return value.dtype, value.shape, value.tobytes()
    return value.dtype, tuple(
        min(size, 2) for size in value.shape
    ) if need == "ones" else value.ndim
