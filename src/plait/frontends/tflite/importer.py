"""Turns a TFLite model into a module: its interface here, and its operators in `scope`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from plait.frontends.tflite import operators, quantised  # noqa: F401  They register the lowerings.
from plait.frontends.tflite.contents import Contents, Pattern, Signature, Tensor
from plait.frontends.tflite.context import Context, State
from plait.frontends.tflite.flatbuffer import damaged
from plait.frontends.tflite.reader import content_of, read
from plait.frontends.tflite.registry import refuse_unknown
from plait.frontends.tflite.scope import TfliteScope, check_usable
from plait.frontends.tflite.state import initial_state
from plait.frontends.tflite.structure import Structure, wiring_of
from plait.ir import Declared, Module, TensorType, Value, dims
from plait.ops import Builder
from plait.support.errors import InputError, ModelError, UnsupportedError, closest


def import_model(
    source: Path | bytes,
    outputs: Sequence[str] = (),
    pins: Mapping[str, str] = {},
    signature: str | None = None,
) -> Module:
    """`outputs` names tensors of the entry point, to give in place of the model's own."""
    contents = read(content_of(source))
    entry = entry_point(contents, signature)
    return import_entry(contents, entry._replace(outputs=_wanted(entry, outputs)), pins)


def import_entry(
    contents: Contents,
    entry: Signature,
    pins: Mapping[str, str] = {},
    shapes: Mapping[Tensor, Pattern] = {},
    shares_state: bool = False,
) -> Module:
    """`shapes` replace those that the file gives to inputs.

    With `shares_state`, other entry points may write the variables that this one only reads.
    """
    wanted = entry.outputs
    structure = Structure(contents.subgraphs, entry.subgraph)
    live = structure.live(entry.subgraph, list(wanted.values()))
    refuse_unknown(structure, live)

    ends = wanted | entry.inputs
    sizes = {name: _named_sizes(name, shapes.get(t, t.pattern)) for name, t in ends.items()}
    declared = {name: _declared(name, tensor, sizes[name]) for name, tensor in ends.items()}
    inputs = {tensor: _input(name, tensor, sizes[name]) for name, tensor in entry.inputs.items()}
    context = Context(structure, pins)
    initial = initial_state(context, live)
    names = contents.state_names(context.resources)
    before: State = {
        variable: Value(TensorType(array.dtype, array.shape), name=names[variable])
        for variable, array in initial.items()
    }
    b, state = Builder(), dict(before)
    # A variable that nothing writes is a constant, and leaves the model free of state.
    writes = any(structure.writes_state(each) for each in live if each.type != "CALL_ONCE")
    if not (writes or shares_state):
        before, state = {}, {variable: b.constant(array) for variable, array in initial.items()}
    results = TfliteScope(context, b, state).run(live, inputs, list(wanted.values()))
    return Module(
        b.graph([*inputs.values(), *before.values()], [*results, *(state[v] for v in before)]),
        tuple(wanted),
        declared,
        tuple(each.source for subgraph in structure.reached for each in subgraph.operators),
        tuple(map(wiring_of, live)),
        tuple(np.array(initial[variable], order="C") for variable in before),
    )


def entry_point(contents: Contents, key: str | None) -> Signature:
    """With its inputs and outputs in the subgraph's order, which positional calls follow."""
    keys = [signature.key for signature in contents.signatures]
    if key is None and len(keys) > 1:
        raise InputError(f"the model has several signatures: set signature to one of {keys}")
    if key is not None and key not in keys:
        raise InputError(f"the model has no signature {key!r}: it has {keys or 'none'}")
    if keys:
        signature = contents.signatures[0 if key is None else keys.index(key)]
    else:
        signature = Signature("", contents.subgraphs[0], {}, {})
    subgraph = signature.subgraph
    inputs = _named(subgraph.inputs, signature.inputs)
    if len(inputs) != len(subgraph.inputs) or set(inputs.values()) != set(subgraph.inputs):
        raise damaged("its inputs do not have one name each")
    outputs = _named(subgraph.outputs, signature.outputs)
    return signature._replace(inputs=inputs, outputs=outputs)


def _named(tensors: Sequence[Tensor], names: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A tensor goes by its own name where the signature gives it none."""
    places = {tensor: place for place, tensor in enumerate(tensors)}
    covered = set(names.values())
    pairs = [*names.items(), *((t.name, t) for t in places if t not in covered)]
    if len(dict(pairs)) < len(pairs) or not covered.issubset(places):
        raise damaged("a signature does not match its subgraph")
    return dict(sorted(pairs, key=lambda pair: places[pair[1]]))


def _wanted(entry: Signature, outputs: Sequence[str]) -> dict[str, Tensor]:
    known = {tensor.name: tensor for tensor in entry.subgraph.tensors} | entry.outputs
    for name in outputs:
        if name not in known:
            raise ModelError(f"nothing defines the output {name!r}{closest(name, known)}")
    if not (wanted := {name: known[name] for name in outputs or entry.outputs}):
        raise ModelError("the model has no outputs")
    return wanted


def _named_sizes(name: str, pattern: Pattern) -> tuple[int | str, ...]:
    # Names that start with "#" are those of the symbols that Plait makes.
    stem = name.lstrip("#")
    return tuple(f"{stem}[{axis}]" if n is None else n for axis, n in enumerate(pattern))


def _declared(name: str, tensor: Tensor, sizes: tuple[int | str, ...]) -> Declared:
    check_usable(tensor)
    if tensor.is_internal:
        raise UnsupportedError(f"{name!r}: an input or output cannot have type {tensor.element}")
    scale = zero_point = None
    if (given := tensor.quantisation) and not given.is_per_channel:
        scale, zero_point = given.scales.item(), given.zero_points.item()
    return Declared("tensor", tensor.dtype, sizes, False, scale, zero_point)


def _input(name: str, tensor: Tensor, sizes: tuple[int | str, ...]) -> Value:
    if tensor.is_variable:
        raise UnsupportedError(f"the input {name!r} is also a variable tensor")
    shape = tuple(n if isinstance(n, int) else dims.symbol(n) for n in sizes)
    return Value(TensorType(tensor.dtype, shape), name=name)
