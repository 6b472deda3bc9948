"""What a model takes and gives. It is plain data, so a worker can hand it to its parent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any, TypeAlias, TypeVar

import numpy as np

from plait.ir import BOX, Array, Batching, Check, Module
from plait.runtime.inputs import TensorSpec, as_boxed_input, as_input, bind_sizes, spec_of
from plait.runtime.sizes import Symbols
from plait.support.errors import InputError

T = TypeVar("T")
# Of each input. What is not an array has none.
Shapes: TypeAlias = tuple[tuple[int, ...] | None, ...]


class Interface:
    def __init__(self, module: Module, checks: Sequence[Check], batching: Batching | str) -> None:
        """`checks` are those that the inputs' shapes decide. A text says why nothing is batched."""
        graph = module.graph
        self.inputs, self.outputs = input_specs(module), output_specs(module)
        self.first_state = tuple(np.array(value, order="C") for value in module.state)
        held = graph.inputs[len(self.inputs) :]
        self._taken = self.inputs + tuple(spec_of(value.name, value.type) for value in held)
        self.result_types = [value.type for value in graph.outputs]
        self.batching, self.aliases, self.context = batching, module.aliases, module.context
        self._names = {spec.name for spec in self.inputs}
        self._shaped = [i for i, value in enumerate(graph.inputs) if value.type != BOX]
        self._readers = [
            (spec, as_boxed_input if value.type == BOX else as_input)
            for spec, value in zip(self.inputs, graph.inputs, strict=False)
        ]
        self._checks = checks

    def read(self, feeds: Mapping[str, Any], state: Sequence[Array] = ()) -> list[Any]:
        """The inputs in their order and of their types, but with any strides, and then the state.

        By default, that is the first state.
        """
        if not isinstance(feeds, Mapping) or feeds.keys() != self._names:
            self._check_names(feeds)
        inputs = [read(spec, feeds.get(spec.name)) for spec, read in self._readers]
        if self.first_state:
            inputs += state or self.first_state
        return inputs

    def rows(self, shapes: Shapes) -> int | None:
        """The size of the batch, if there is one on which all the inputs agree."""
        if isinstance(self.batching, str):
            return None
        sizes = {
            shape[axis] if shape and axis < len(shape) else None
            for shape, axis in zip(shapes, self.batching.inputs, strict=True)
            if axis is not None
        }
        return sizes.pop() if len(sizes) == 1 else None

    def symbols(self, shapes: Shapes, rows: int | None = None) -> Symbols:
        """The values of the named dimensions: for these shapes, or for a shard of so many rows."""
        if rows is not None:
            assert isinstance(self.batching, Batching)
            shapes = tuple(map(with_size, shapes, self.batching.inputs, repeat(rows)))
        return self._bind(self._taken, shapes, self._checks)

    def check(self, shapes: Shapes) -> None:
        """Refuse shapes that do not fit, in the terms of the whole call."""
        batching = self.batching
        if isinstance(batching, Batching) and batching.fixed:
            free = [
                replace(spec, shape=with_size(spec.shape, axis, "any batch"))
                for spec, axis in zip(self.inputs, batching.inputs, strict=True)
            ]
            self._bind(free, shapes, ())
            return
        try:
            self.symbols(shapes)
        except InputError as error:
            if isinstance(batching, str) and any(map(_is_other_batch, self.inputs, shapes)):
                raise InputError(f"{error}. It takes no other batch, since {batching}") from None
            raise

    def _bind(
        self, specs: Sequence[TensorSpec], shapes: Shapes, checks: Sequence[Check]
    ) -> Symbols:
        given = [shapes[i] or () for i in self._shaped]
        return dict(bind_sizes([specs[i] for i in self._shaped], given, checks).values)

    def _check_names(self, feeds: Mapping[str, Any]) -> None:
        names = [spec.name for spec in self.inputs]
        if not isinstance(feeds, Mapping):
            raise InputError(f"expected a dict of the inputs {names}, found {type(feeds).__name__}")
        missing = (
            spec.name for spec in self.inputs if spec.name not in feeds and not spec.optional
        )
        problems = [f"there is no input {name!r}" for name in feeds if name not in names]
        problems += [f"input {name!r} is missing" for name in missing]
        if problems:
            raise InputError(f"{', '.join(problems)}; the model takes {names}")


def input_specs(module: Module) -> tuple[TensorSpec, ...]:
    """Without the state."""
    named = module.graph.inputs[: len(module.graph.inputs) - len(module.state)]
    return tuple(spec_of(v.name, v.type, module.declared.get(v.name)) for v in named)


def output_specs(module: Module) -> tuple[TensorSpec, ...]:
    named = module.graph.outputs[: len(module.graph.outputs) - len(module.state)]
    results = zip(module.output_names, named, strict=True)
    return tuple(spec_of(name, v.type, module.declared.get(name)) for name, v in results)


def with_size(shape: tuple[T, ...] | None, axis: int | None, size: T) -> tuple[T, ...] | None:
    return shape if shape is None or axis is None else (*shape[:axis], size, *shape[axis + 1 :])


def _is_other_batch(spec: TensorSpec, shape: tuple[int, ...] | None) -> bool:
    declared = spec.shape or ()
    is_fixed = len(declared) == len(shape or ()) > 1 and isinstance(declared[0], int)
    return bool(is_fixed and shape and shape[0] != declared[0])
