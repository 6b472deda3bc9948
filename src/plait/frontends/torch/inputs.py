"""An exported program's inputs, and all that it assumes of their sizes, as the graph's checks."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from plait.frontends.torch.names import input_paths, name_of_path, place_of
from plait.frontends.torch.sizes import Symbols, expression_of
from plait.frontends.torch.tensors import check_plain, dtype_of
from plait.frontends.torch.truths import literally, truth_of_guard
from plait.ir import I64, Dim, Source, TensorType, Value, dims
from plait.ops import Builder
from plait.support.errors import UnsupportedError

# Tracing takes every size to be at least this, yet PyTorch runs its programs on smaller ones.
_TRACED_MINIMUM = 2
# By input, for sizes that were exported as `Dim.AUTO` or `Dim.DYNAMIC`, which have no names.
AxisNames = Mapping[str, Sequence[str | None]]


def shape_environments(program: ExportedProgram) -> set[Any]:
    """Where PyTorch keeps what it knows of the program's symbols: one place, or none."""
    examples = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    modes = (getattr(example, "fake_mode", None) for example in examples)
    return {mode.shape_env for mode in modes if mode and mode.shape_env}


class Inputs:
    """`declared` is what callers pass, and `values` is what the graph's placeholders stand for.

    A size such as `2*batch` is declared as a symbol of its own, since only those get values from
    a call. A check then ties it to its formula.
    """

    def __init__(
        self,
        b: Builder,
        symbols: Symbols,
        original: ExportedProgram,
        program: ExportedProgram,
        axis_names: AxisNames,
    ) -> None:
        self._b, self._symbols, self._paths = b, symbols, input_paths(original)
        pairs = zip(
            program.graph.find_nodes(op="placeholder"),
            program.graph_signature.input_specs,
            strict=True,
        )
        self._nodes = [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]
        self._dim_names = self._users_names(original)
        for place, path in enumerate(self._paths):
            named = enumerate(axis_names.get(name_of_path(path, ()), ()))
            self._dim_names |= {(place, axis): name for axis, name in named if name}
        self._formulas: list[tuple[Value, Any, Dim]] = []
        self.declared: dict[fx.Node, Value] = {}
        for place, node in enumerate(self._nodes):
            if isinstance(node.meta.get("val"), torch.Tensor | torch.SymInt):
                self.declared[node] = self._declare(place, node.meta["val"])
        self._tie_formulas()
        self._check_ranges(original)
        self.values = {node: self._value(node) for node in self._nodes}
        for guard in original._guards_code:
            b.sources = (Source("guards", "input"),)
            complaint = re.sub(r"L\['(\w+)'\]", r"\1", f"it was exported for {guard}")
            b.need.zero(1 - truth_of_guard(guard, self._size_at), literally(complaint))

    def _users_names(self, program: ExportedProgram) -> dict[object, str]:
        """Those of the `Dim` objects, by input and axis. A file has lost them."""
        return {
            place_of(ast.parse(source, mode="eval").body, self._paths): name
            for environment in shape_environments(program)
            for source, name in environment.source_name_to_debug_name.items()
        }

    def _declare(self, place: int, example: torch.Tensor | torch.SymInt) -> Value:
        name = name_of_path(self._paths[place], [value.name for value in self.declared.values()])
        self._b.sources = (Source(name, "input"),)
        if isinstance(example, torch.SymInt):
            value = Value(TensorType(I64, ()), name=name)
            self._note(value, expression_of(example), self._b.read_sizes(value)[0])
            return value
        check_plain(example)
        sizes = [expression_of(size) for size in example.shape]
        shape: list[Dim] = []
        for axis, size in enumerate(sizes):
            if isinstance(size, int) or size.is_Integer:
                shape.append(int(size))
                continue
            # Names that start with "#" are those of the symbols that Plait makes.
            own = dims.symbol(self._dim_names.get((place, axis), f"{name.lstrip('#')}[{axis}]"))
            known = self._symbols.setdefault(size.name, own) if size.is_Symbol else own
            shape.append(own if str(known).startswith("'#") else known)
        value = Value(TensorType(dtype_of(example.dtype), tuple(shape)), name=name)
        for size, dim in zip(sizes, shape, strict=True):
            self._note(value, size, dim)
        return value

    def _note(self, value: Value, formula: Any, dim: Dim) -> None:
        if getattr(formula, "is_Symbol", False):
            self._symbols.setdefault(formula.name, dim)
        self._formulas.append((value, formula, dim))

    def _tie_formulas(self) -> None:
        for value, formula, dim in self._formulas:
            self._b.sources = (Source(value.name, "input"),)
            for root in getattr(formula, "free_symbols", ()):
                if root.name not in self._symbols:
                    self._symbols[root.name] = self._solved(value, formula, root, dim)
            expected = self._symbols.size(formula)
            self._b.need.equal(expected, dim, "a size that follows from others must be {}, not {}")

    def _solved(self, value: Value, formula: Any, root: Any, dim: Dim) -> Dim:
        """A symbol that no input shows by itself. PyTorch derives sizes by a factor and a shift."""
        factor, shift = formula.coeff(root), formula.subs(root, 0)
        if not (factor.is_Integer and shift.is_Integer and formula == factor * root + shift):
            raise UnsupportedError(f"input {value.name!r}: cannot solve its size {formula}")
        solution = (dim - int(shift)) // int(factor)
        self._b.need.at_most(0, solution, "a size is too small for its formula")
        return solution

    def _check_ranges(self, program: ExportedProgram) -> None:
        ranges = {str(symbol): limits for symbol, limits in program.range_constraints.items()}
        for value, formula, _ in self._formulas:
            self._b.sources = (Source(value.name, "input"),)
            for root in sorted(map(str, getattr(formula, "free_symbols", ()))):
                if (limits := ranges.get(root)) is None:
                    continue
                size, low, high = self._symbols[root], limits.lower, limits.upper
                if low.is_Integer:
                    least = int(low) if low > _TRACED_MINIMUM else min(int(low), 0)
                    self._b.need.at_most(least, size, "it was exported for at least {}, not {}")
                if high.is_Integer:
                    self._b.need.at_most(size, int(high), "{} is more than its maximum, {}")

    def _value(self, node: fx.Node) -> Any:
        example: Any = node.meta.get("val")
        if node not in self.declared:
            return example
        if isinstance(example, torch.SymInt):
            return self._symbols.size(example)
        self._b.sources = (Source(self.declared[node].name, "input"),)
        return self._b.reshape(self.declared[node], self._symbols.type_of(example).shape)

    def _size_at(self, source: ast.expr) -> Dim | None:
        if (found := place_of(source, self._paths)) is None:
            return None
        value, axis = self.values[self._nodes[found[0]]], found[1]
        if isinstance(value, Value):
            return None if axis is None else value.shape[axis]
        return value if axis is None and isinstance(value, Dim) else None
