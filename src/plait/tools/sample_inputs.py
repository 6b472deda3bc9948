"""A command's inputs: read from a file, or made up to suit the model and resemble real ones."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from plait import ops
from plait.compiler.check_order import schedule_checks
from plait.ir import BOX, Array, Graph, Module, dims
from plait.ir.elements import integer_range, kind
from plait.ir.variant import Renamed, Variant
from plait.loading import npy_files
from plait.loading.tensor_specs import RankedSpec, ranked, require_tensors
from plait.runtime.inputs import TensorSpec, bind_sizes, format_shape, spec_of
from plait.runtime.interface import input_specs, output_specs
from plait.runtime.size_names import parted_names, with_names
from plait.support.errors import InputError
from plait.support.limits import require_memory
from plait.support.text_tables import printable
from plait.tools.decoder_inputs import is_decoder_step, step_feeds

Shapes = dict[str, tuple[int, ...]]

# Sizes for dimensions that nobody named, by the kind and rank of the input: tokens and images.
_USUAL = {("i", 2): (1, 128), ("b", 2): (1, 128), ("f", 4): (1, 3, 224, 224)}


def feeds_for(
    module: Module, shapes: Sequence[str] | None, inputs: Path | None, tokens: int = 1
) -> dict[str, Array]:
    """Read from the file `inputs`, or made up in `shapes` such as "input_ids=1,128".

    A language model's step has so many `tokens`, unless it is given a shape.
    """
    if shapes and inputs:
        raise InputError("`inputs=` fixes the shapes, so it cannot be used with `shape=`")
    if inputs:
        return npy_files.as_feeds(npy_files.read_arrays(inputs), input_specs(module))
    if is_decoder_step(specs := input_specs(module)):
        (vocabulary,) = dims.known(module.graph.outputs[0].shape[-1:])
        return step_feeds(specs, {"tokens": (tokens,)} | parse_shapes(shapes or ()), vocabulary)
    return generate_feeds(module, parse_shapes(shapes or ()))


def variant_for(module: Module, feeds: Mapping[str, Array]) -> Variant:
    """The one whose dimensions' names are true of these inputs."""
    return Variant(renamed=_parted(module, {name: x.shape for name, x in feeds.items()}))


def _parted(module: Module, shapes: Shapes) -> Renamed:
    given = ((spec, shapes[spec.name]) for spec in input_specs(module) if spec.name in shapes)
    return parted_names(given) if module.has_loose_names else ()


def check_comparable(module: Module) -> None:
    require_tensors(output_specs(module), "output")


def named_sizes(graph: Graph, feeds: Mapping[str, Array]) -> dict[str, int]:
    """The values of the named dimensions, or an error if the model cannot take these shapes."""
    # A model's state is among the graph's inputs too, but is not fed.
    specs = [spec_of(v.name, v.type) for v in graph.inputs if v.type != BOX and v.name in feeds]
    checks = schedule_checks(graph)[None]
    return dict(bind_sizes(specs, [feeds[spec.name].shape for spec in specs], checks).values)


def parse_shapes(arguments: Sequence[str]) -> Shapes:
    shapes: Shapes = {}
    for argument in arguments:
        name, _, listing = argument.rpartition("=")
        sizes = [size.strip() for size in listing.split(",")] if listing else []
        if not name or not all(size.isdecimal() for size in sizes):
            raise InputError(f"expected a shape like `shape=input_ids=1,128`, found {argument!r}")
        if name in shapes:
            raise InputError(f"`shape=` names input {name!r} twice")
        shapes[name] = tuple(map(int, sizes))
    return shapes


def complete_shapes(specs: Sequence[RankedSpec], given: Shapes) -> Shapes:
    names = [spec.name for spec in specs]
    if unknown := [name for name in given if name not in names]:
        raise InputError(f"there is no input {unknown[0]!r}; the model takes {names}")
    named = [spec for spec in specs if spec.name in given]
    # The model judges a fixed first size, since it may take any batch.
    named = [
        replace(spec, shape=_loosened(spec)) if len(spec.shape) > 1 else spec for spec in named
    ]
    sizes = dict(bind_sizes(named, [given[spec.name] for spec in named], ()).values)

    def size(spec: RankedSpec, axis: int) -> int:
        declared = spec.shape[axis]
        if isinstance(declared, int):
            return sizes.get(str(_loosened(spec)[axis]), declared)
        if declared not in sizes:
            # Inputs of one form, such as ids and their mask, agree even where no name says so.
            alike = (
                given[other.name]
                for other in specs
                if other.name in given and _form(other) == _form(spec)
            )
            usual = next(alike, None) or _USUAL.get((kind(spec.dtype), len(spec.shape)), (1,))
            if axis >= len(usual):
                raise InputError(
                    f"input {spec.name!r} has the shape {format_shape(spec.shape)}: "
                    f"give its sizes with `shape={printable(spec.name)}=...`"
                )
            sizes[declared] = usual[axis]
        return sizes[declared]

    return {s.name: tuple(size(s, axis) for axis in range(len(s.shape))) for s in specs}


def _loosened(spec: RankedSpec) -> tuple[int | str, ...]:
    first, *rest = spec.shape
    return f"any batch of {first}" if isinstance(first, int) else first, *rest


def _form(spec: RankedSpec) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in spec.shape]


def _with_rank(spec: TensorSpec, given: Shapes) -> RankedSpec:
    if spec.kind == "tensor" and spec.shape is None:
        if spec.name not in given:
            raise InputError(f"input {spec.name!r} has no shape: give `shape={spec.name}=...`")
        spec = replace(spec, shape=given[spec.name])
    return ranked(spec, "input")


def generate_feeds(module: Module, given: Shapes) -> dict[str, Array]:
    """An optional input is left out, unless it is given a shape."""
    wanted = (spec for spec in input_specs(module) if not spec.optional or spec.name in given)
    renamed = _parted(module, given)
    specs = [_with_rank(with_names(spec, renamed), given) for spec in wanted]
    shapes, tables = complete_shapes(specs, given), _table_sizes(module.graph)
    random = np.random.default_rng(0)

    def values(spec: RankedSpec) -> Array:
        name, shape = spec.name.lower(), shapes[spec.name]
        if spec.dtype.kind == "O":
            raise InputError(f"input {spec.name!r} takes strings: give real ones with `inputs=`")
        if spec.scale is not None:
            return random.integers(*integer_range(spec.dtype), shape, endpoint=True)
        if "mask" in name or spec.dtype.kind == "b":
            return np.ones(shape)
        if kind(spec.dtype) == "f":
            return random.standard_normal(shape)
        if "position" in name and shape:
            return np.broadcast_to(np.arange(shape[-1]), shape)
        if "type" in name or "segment" in name:
            return np.zeros(shape)
        if spec.name in tables or spec.dtype.itemsize == 1:
            limit = min(tables.get(spec.name, 256), integer_range(spec.dtype)[1] + 1)
            return random.integers(max(limit, 1), size=shape)
        # A count, a size or a divisor: one suits them all.
        return np.ones(shape)

    try:
        # The numbers are drawn as 64-bit ones.
        require_memory(8 * sum(math.prod(shapes[spec.name]) for spec in specs), "they")
        return {spec.name: np.array(values(spec), spec.dtype, order="C") for spec in specs}
    except (MemoryError, ValueError) as error:
        raise InputError(f"cannot make inputs of the shapes {shapes}: {error}") from None


def _table_sizes(graph: Graph) -> dict[str, int]:
    """For each input that indexes tables, such as embeddings, the size of the smallest."""
    sizes: dict[str, int] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Gather):
            table, indices = node.inputs
            while indices.node and isinstance(indices.op, ops.Movement | ops.Cast):
                indices = indices.node.inputs[0]
            if indices in graph.inputs and isinstance(size := table.shape[node.op.axis], int):
                sizes[indices.name] = min(size, sizes.get(indices.name, size))
    return sizes
