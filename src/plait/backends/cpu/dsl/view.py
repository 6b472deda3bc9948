"""Strided memory, as generated code sees it."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import TypeAlias

import numpy as np

from plait.backends.cpu.dsl.emitter import TraceError, type_suffix, type_text
from plait.backends.cpu.dsl.expr import Expr, Index, Operand
from plait.backends.cpu.dsl.function import Function
from plait.ir import BOOL, F32, I32, I64, DType, Shape

# How many lanes of a vector are wanted: None for all. No memory is touched for the others.
Count: TypeAlias = "Index | None"

_BYTE = np.dtype(np.uint8)


class View:
    """Elements at `strides`, counted in elements. Vectors run along the last axis."""

    def __init__(
        self, f: Function, pointer: str, dtype: DType, shape: Shape, strides: Shape
    ) -> None:
        self.f = f
        self.dtype = dtype
        self.shape = shape
        self.strides = strides
        self.extents: tuple[Index, ...] = shape  # Less than the shape, in a `part`.
        self._pointer = Expr(f, pointer, I64)  # Only for its name, and the check of its scope.
        self._stored = _BYTE if dtype == BOOL else dtype

    @classmethod
    def of(cls, address: Expr, dtype: DType) -> View:
        """The elements from `address` on."""
        pointer = address.f.emitter.define(f"inttoptr {address} to ptr")
        return cls(address.f, pointer, dtype, (0,), (1,))

    @classmethod
    def words(cls, address: Expr) -> View:
        return cls.of(address, I64)

    @property
    def address(self) -> Expr:
        return self._pointer.derive(f"ptrtoint ptr {self._pointer.name} to i64")

    @property
    def pointer(self) -> str:
        """As an argument in LLVM's text."""
        return f"ptr {self._pointer.name}"

    def offset(self, elements: Index) -> View:
        return self._moved([elements], 0)

    def at(self, *index: Index) -> View:
        """What remains when the leading axes are fixed."""
        return self._moved(self._steps(index), len(index))

    def starting(self, *index: Index) -> View:
        """The same axes, with the origin moved along the leading ones."""
        return self._moved(self._steps(index), 0)

    def without(self, axis: int) -> View:
        """What remains when this axis is fixed at its start."""
        shape, strides = ((*x[:axis], *x[axis + 1 :]) for x in (self.shape, self.strides))
        return View(self.f, self._pointer.name, self.dtype, shape, strides)

    def part(self, start: Index, stop: Index) -> View:
        """A range of the first axis."""
        part = self.starting(start)
        part.extents = (stop - start, *self.extents[1:])
        return part

    def opaque(self) -> View:
        """The same view, of whose address LLVM forgets how it was computed.

        Strength reduction would otherwise weigh every way to derive it from the outer loops.
        """
        view = copy(self)
        view._pointer = self._pointer.derive(f"freeze ptr {self._pointer.name}")
        return view

    def of_type(self, dtype: DType) -> View:
        """Adjacent elements of another type, from the same address on."""
        return View(self.f, self._pointer.name, dtype, (0,), (1,))

    def as_floats(self) -> View:
        """Its words' bits as float32."""
        return View(self.f, self._pointer.name, F32, self.shape, self.strides)

    def in_words(self) -> View:
        """With a last axis that steps by 32 bits. It must be adjacent, and fill them."""
        packed = 4 // self.dtype.itemsize
        shape, strides = (*self.shape[:-1], self.shape[-1] // packed), (*self.strides[:-1], packed)
        return View(self.f, self._pointer.name, self.dtype, shape, strides)

    def _steps(self, index: Sequence[Index]) -> list[Index]:
        pairs = zip(index, self.strides[: len(index)], strict=True)
        return [i * stride for i, stride in pairs if stride != 0]

    def _moved(self, steps: Sequence[Index], dropped: int) -> View:
        pointer, element = self._pointer.name, type_text(self._stored)
        # The constant part goes last, where it becomes an instruction's displacement.
        fixed = sum(step for step in steps if isinstance(step, int))
        for step in [step for step in steps if not isinstance(step, int)] + [fixed] * (fixed != 0):
            offset = self.f.lift(step)
            pointer = self.f.emitter.define(f"getelementptr {element}, ptr {pointer}, {offset}")
        return View(self.f, pointer, self.dtype, self.shape[dropped:], self.strides[dropped:])

    def _element(self, index: Index | tuple[Index, ...]) -> str:
        index = index if isinstance(index, tuple) else (index,)
        if len(index) != len(self.shape):
            raise TraceError(f"{len(index)} indices into a view of {len(self.shape)} axes")
        return self.at(*index)._pointer.name

    def _loaded(self, instruction: str, lanes: int) -> Expr:
        stored = Expr(self.f, self.f.emitter.define(instruction), self._stored, lanes)
        return stored.astype(self.dtype)

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Expr:
        return self._loaded(f"load {type_text(self._stored)}, ptr {self._element(index)}", 1)

    def __setitem__(self, index: Index | tuple[Index, ...], value: Operand) -> None:
        stored = self.f.lift(value, self.dtype).astype(self._stored)
        self.f.emitter.do(f"store {stored}, ptr {self._element(index)}")

    def word(self, index: Index, count: int | None = None) -> Expr:
        """32 bits from an element on. With a `count` of elements to read, the rest are zero."""
        if self.dtype.itemsize == 4:
            return self[index]
        bits, define = 8 * count * self.dtype.itemsize if count else 32, self.f.emitter.define
        loaded = define(f"load i{bits}, ptr {self._element(index)}, align 1")
        return Expr(self.f, define(f"zext i{bits} {loaded} to i32") if bits < 32 else loaded, I32)

    def vector(self, *index: Index, count: Count = None) -> Expr:
        """A vector from `index` on. Lanes past `count` hold zeros or repeats."""
        f, stride = self.f, self.strides[-1]
        if stride == 0:
            return self[index].spread(f.lanes)
        if isinstance(stride, int):
            return self._load(self._element(index), count, stride == 1)
        result = f.variable(f.lift(0, self.dtype).spread(f.lanes))
        for adjacent in f.branch(f.lift(stride) == 1):
            result.value = self._load(self._element(index), count, adjacent)
        return result.value

    def store(self, *index: Index, value: Expr, count: Count = None) -> None:
        f, alignment = self.f, self._stored.itemsize
        stored = f.lift(value, self.dtype).astype(self._stored).spread(f.lanes)
        pointer, adjacent = self._element(index), self.strides[-1] == 1 or self.shape[-1] == 1

        def store_first(lanes: int) -> None:
            if lanes > 0:
                part = stored.shuffle(stored, range(lanes)) if 1 < lanes < f.lanes else stored
                part = part.lane(0) if lanes == 1 else part
                f.emitter.do(f"store {part}, ptr {pointer}, align {alignment}")

        if not adjacent:
            self._store_masked(stored, pointer, count, adjacent)
        elif count is None or isinstance(count, int):
            store_first(f.lanes if count is None else min(count, f.lanes))
        else:
            # If LLVM 22 finds one lane in the mask of a store that narrows, it writes four bytes.
            for is_lone in f.branch(alignment < 4 and f.lift(count) == 1):
                is_plain = is_lone or (not f.target.has_masks and f.lift(count) >= f.lanes)
                for plain in f.branch(is_plain):
                    if plain:
                        store_first(1 if is_lone else f.lanes)
                    else:
                        self._store_masked(stored, pointer, count, adjacent)

    def _store_masked(self, stored: Expr, pointer: str, count: Count, adjacent: bool) -> None:
        emitter, alignment = self.f.emitter, self._stored.itemsize
        name, kind, where = self._masked_access(pointer, adjacent, "store", "scatter")
        mask = self._mask(count)
        emitter.declare("void", name, [stored.type, kind, "i32", mask.type])
        emitter.do(f"call void @{name}({stored}, {kind} {where}, i32 {alignment}, {mask})")

    def _load(self, pointer: str, count: Count, adjacent: bool) -> Expr:
        lanes, alignment = self.f.lanes, self._stored.itemsize
        vector = type_text(self._stored, lanes)
        if adjacent and self._is_whole(count):
            return self._loaded(f"load {vector}, ptr {pointer}, align {alignment}", lanes)
        name, kind, where = self._masked_access(pointer, adjacent, "load", "gather")
        mask = self._mask(count)
        self.f.emitter.declare(vector, name, [kind, "i32", mask.type, vector])
        arguments = f"{kind} {where}, i32 {alignment}, {mask}, {vector} zeroinitializer"
        return self._loaded(f"call {vector} @{name}({arguments})", lanes)

    def _masked_access(
        self, pointer: str, adjacent: bool, plain: str, scattered: str
    ) -> tuple[str, str, str]:
        """The intrinsic's name, and the type and name of its pointer or pointers.

        Its alignment is an argument, as LLVM 20 needs. LLVM 22 upgrades that form as it parses.
        """
        f, suffix = self.f, type_suffix(self._stored, self.f.lanes)
        if adjacent:
            return f"llvm.masked.{plain}.{suffix}.p0", "ptr", pointer
        offsets = f.lane_numbers(I64) * self.strides[-1]
        each = f.emitter.define(
            f"getelementptr {type_text(self._stored)}, ptr {pointer}, {offsets}"
        )
        return f"llvm.masked.{scattered}.{suffix}.v{f.lanes}p0", f"<{f.lanes} x ptr>", each

    def _is_whole(self, count: Count) -> bool:
        return count is None or (isinstance(count, int) and count >= self.f.lanes)

    def _mask(self, count: Count) -> Expr:
        return self.f.first_lanes(self.f.lanes if count is None else count)

    def prefetch(self, to_l1: bool = False) -> None:
        """Bring the first element's line into L2, or nearer. Any address is harmless."""
        self.f.emitter.declare("void", "llvm.prefetch.p0", ["ptr", "i32", "i32", "i32"])
        arguments = f"ptr {self._pointer.name}, i32 0, i32 {2 + to_l1}, i32 1"
        self.f.emitter.do(f"call void @llvm.prefetch.p0({arguments})")
