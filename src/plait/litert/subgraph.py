"""A subgraph as LiteRT shows it: tensors that are resized, allocated, written and read by index.

A program is a pure function, so the tensors are kept here. The arrays that an invocation has read
are replaced and never overwritten. It can therefore be repeated, for an intermediate tensor that
turns out to be wanted.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from plait.frontends.tflite.contents import Contents, Tensor
from plait.frontends.tflite.flatbuffer import Table
from plait.ir import Array, Sizes
from plait.litert.details import Details, details_of
from plait.litert.errors import ArgumentError, RunError, raising
from plait.litert.programs import Programs, Shape, known_shapes
from plait.runtime.inputs import format_shape
from plait.runtime.program import Program
from plait.support.errors import PlaitError, reporting_memory
from plait.support.limits import MAX_RANK, require_memory
from plait.support.stateful_calls import stateful_calls

# The values of all subgraphs' tensors, and by name those of the resource variables.
Memory: TypeAlias = dict[Tensor | str, Array]

# So many intermediates become outputs one by one. Whoever reads more is likely to read them all.
_MOST_SINGLE_TAPS = 2


class _Invocation(NamedTuple):
    feeds: Mapping[str, Array]
    state: Sequence[Array]


class Subgraph:
    def __init__(
        self,
        contents: Contents,
        number: int,
        tables: Sequence[Table],
        programs: Programs,
        memory: Memory,
    ) -> None:
        self.stored = contents.subgraphs[number]
        self.indices = {tensor: index for index, tensor in enumerate(self.stored.tensors)}
        self._tables, self._programs, self._memory = tables, programs, memory
        self._variables = {name: tensor for tensor, name in contents.state_names().items()}
        self._outputs = tuple(dict.fromkeys(self.stored.outputs))
        self._results = self._outputs  # And then the intermediates that have been read.
        self._shapes = {tensor: tensor.shape for tensor in self.stored.tensors}
        self._program: Program | None = None  # While the tensors are allocated.
        self._state: list[Any] = []  # The keys of the program's state in the memory.
        self._last: _Invocation | None = None
        self._writable: set[Tensor] = set()  # Those whose arrays nothing else refers to.
        self._has_inner_shapes = False

    def tensor(self, index: int) -> Tensor:
        tensors = self.stored.tensors
        if not 0 <= operator.index(index) < len(tensors):
            raise ArgumentError(f"there is no tensor {index}: the subgraph has {len(tensors)}")
        return tensors[index]

    def details(self, tensor: Tensor) -> Details:
        is_inner = tensor not in self._results and tensor not in self._programs.inputs
        if is_inner and self._program and not self._has_inner_shapes:
            inferred = self._programs.inferred_shapes(self._input_shapes())
            self._shapes |= {t: shape for t, shape in inferred.items() if t not in self._results}
            self._has_inner_shapes = True
        index = self.indices[tensor]
        return details_of(self._tables[index], index, tensor.element, self._shapes[tensor])

    def resize(self, tensor: Tensor, shape: Shape, strict: bool = False) -> None:
        if shape == self._shapes[tensor]:
            return
        prefix = f"cannot resize {tensor.name!r} to {format_shape(shape)}"
        if tensor.data is not None or tensor.is_variable:
            raise RunError(f"{prefix}: it is a {'variable' if tensor.is_variable else 'constant'}")
        if min(shape, default=0) < 0 or len(shape) > MAX_RANK:
            raise RunError(f"{prefix}: it needs at most {MAX_RANK} sizes, none of them negative")
        pairs = zip(tensor.pattern, shape, strict=False)
        if strict and (
            len(shape) != len(tensor.shape) or any(n not in (None, m) for n, m in pairs)
        ):
            signature = format_shape([-1 if n is None else n for n in tensor.pattern])
            raise RunError(f"{prefix}: strict changes only the -1s of its signature, {signature}")
        self._shapes[tensor], self._program, self._last = shape, None, None
        self._memory.pop(tensor, None)

    def allocate(self) -> None:
        """As in LiteRT, it clears the variable tensors, unless nothing has been resized."""
        if self._program:
            return
        shapes = self._input_shapes()
        with raising(RunError), reporting_memory():
            program = self._programs.program(shapes, self._results)
            interface = program.interface
            sizes = Sizes(interface.symbols((*shapes, *(x.shape for x in interface.first_state))))
            known = known_shapes(self._results, interface.result_types, sizes)
            known |= dict(zip(self._programs.inputs, shapes, strict=True))
            total = sum(math.prod(shape) * t.dtype.itemsize for t, shape in known.items())
            require_memory(total, "the inputs and outputs")
        for tensor in self._results:
            if tensor not in self._programs.inputs:
                self._memory.pop(tensor, None)
        for tensor, shape in known.items():
            if tensor not in self._memory and tensor.data is None and not tensor.is_variable:
                self._memory[tensor] = np.zeros(shape, tensor.dtype)
        self._shapes |= known
        self._program, self._has_inner_shapes = program, False
        self._state = [self._variables.get(name, name) for name in interface.state_names]
        for key, first in zip(self._state, interface.first_state, strict=True):
            self._memory.setdefault(key, first)
        self.reset_variables()

    def reset_variables(self) -> None:
        """Only variable tensors: LiteRT leaves resource variables as they are."""
        if self._program:
            for key, first in zip(self._state, self._program.interface.first_state, strict=True):
                if key in self._writable:
                    self._memory[key][...] = first
                elif key in self.indices:
                    self._memory[key] = first

    def invoke(self) -> None:
        if (program := self._program) is None:
            raise RunError("the tensors are not allocated: call allocate_tensors() first")
        memory = self._memory
        feeds = {tensor.name: memory[tensor] for tensor in self._programs.inputs}
        state = [memory[key] for key in self._state]
        stateful_calls.count += bool(state)
        try:
            values = program.run(feeds, state=state)
        except PlaitError as error:
            raise RunError(*error.args) from None
        self._last, self._writable = _Invocation(feeds, state), set()
        self._store(zip(self._results, values, strict=False))
        memory.update(zip(self._state, values[len(self._results) :], strict=True))

    def read(self, tensor: Tensor) -> Array:
        """Its array, which is not to be written to."""
        if tensor.data is not None and not tensor.is_variable:
            return tensor.data.view(np.complex64) if tensor.is_internal else tensor.data
        if tensor not in self._memory and self._last:
            self._tap(tensor, self._last)
        if (value := self._memory.get(tensor)) is None:
            raise ArgumentError(self._why_absent(tensor))
        return value

    def view(self, tensor: Tensor) -> Array:
        """Its array, through which the next invocation sees writes. A constant's is read-only."""
        value = self.read(tensor)
        if tensor not in self._memory:
            return np.broadcast_to(value, value.shape)
        if tensor not in self._writable:
            value = self._memory[tensor] = np.array(value, order="C")
            self._writable.add(tensor)
        return value

    def write(self, tensor: Tensor, given: Any) -> None:
        """LiteRT converts nothing."""
        value = np.asarray(given)
        if (old := self._memory.get(tensor)) is None:
            raise ArgumentError(f"cannot set a tensor: {self._why_absent(tensor)}")
        if (value.dtype, value.shape) != (old.dtype, old.shape):
            expected, found = (f"{x.dtype}{format_shape(x.shape)}" for x in (old, value))
            raise ArgumentError(f"cannot set {tensor.name!r}: expected {expected}, found {found}")
        if tensor in self._writable:
            old[...] = value
        else:
            self._memory[tensor] = np.array(value, order="C")
            self._writable.add(tensor)

    def _input_shapes(self) -> list[Shape]:
        return [self._shapes[tensor] for tensor in self._programs.inputs]

    def _store(self, results: Iterable[tuple[Tensor, Array]]) -> None:
        for tensor, value in results:
            if tensor.data is None and not tensor.is_variable:
                self._memory[tensor], self._shapes[tensor] = value, value.shape
                self._writable.add(tensor)

    def _tap(self, tensor: Tensor, last: _Invocation) -> None:
        """Make an intermediate tensor a result from now on, which undoes the fusions around it."""
        if tensor not in (computed := self._programs.computed()):
            return
        count = len(self._results)
        added = (tensor,) if count - len(self._outputs) < _MOST_SINGLE_TAPS else computed
        results = tuple(dict.fromkeys((*self._results, *added)))
        with raising(RunError), reporting_memory():
            program = self._programs.program(self._input_shapes(), results)
            values = program.run(last.feeds, state=last.state)
        self._program, self._results = program, results
        self._store(zip(results[count:], values[count:], strict=False))

    def _why_absent(self, tensor: Tensor) -> str:
        if tensor.data is not None and not tensor.is_variable:
            return f"{tensor.name!r} is a constant, which is compiled in"
        if self._program is None:
            return f"{tensor.name!r} is not allocated: call allocate_tensors() first"
        if tensor in self._programs.computed():
            return f"{tensor.name!r} has no value until invoke() has computed it"
        if tensor.is_internal:
            return f"{tensor.name!r} is of type {tensor.element}, which Plait does not show"
        return f"{tensor.name!r} has no value, since the outputs do not depend on it"
