"""Links x86-64 COFF objects into one block of code that runs at any address.

On Windows, llvmlite offers only LLVM's older linker, which allocates each section apart and aborts
the process if two lie over 2 GB from each other. Kernels need little of a linker: they have no
variables, and refer to constants and to C functions only by 32-bit distances.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from typing import NamedTuple

from plait.support.errors import BackendError

# Of the specification's records, the fields that are used.
_HEADER = struct.Struct("<HH4xII4x")
_SECTION = struct.Struct("<8s8xIII4xH2xI")
_SYMBOL = struct.Struct("<8sIh2xBx")
_RELOCATION = struct.Struct("<IIH")
_DISTANCE = struct.Struct("<i")

_AMD64, _REL32, _EXTERNAL = 0x8664, 4, 2
_MANY_RELOCATIONS, _WRITABLE = 1 << 24, 1 << 31

# `jmp [rip]`, which the address follows. It changes no register, as `__chkstk` requires.
_JUMP = b"\xff\x25\0\0\0\0"
_TRAP = b"\xcc"


class Image(NamedTuple):
    code: bytes
    offsets: dict[str, int]  # Of the symbols that the objects define.


def link(objects: Iterable[bytes], address_of: Callable[[str], int]) -> Image:
    """`address_of` finds the functions that the objects call but do not define."""
    linker = _Linker(address_of)
    for content in objects:
        linker.add(_Object(content))
    return Image(bytes(linker.code), linker.offsets)


class _Section(NamedTuple):
    name: bytes
    size: int
    start: int
    first_relocation: int
    relocation_count: int
    flags: int

    @property
    def alignment(self) -> int:
        return 1 << (self.flags >> 20 & 15 or 5) - 1


class _Symbol(NamedTuple):
    name: str
    offset: int
    section: int  # From one. Zero if it is undefined.
    is_external: bool


class _Object:
    def __init__(self, content: bytes) -> None:
        self.content = content
        machine, sections, self._symbols, self._symbol_count = _HEADER.unpack_from(content)
        if machine != _AMD64:
            raise BackendError(f"cannot link code for the machine {machine:#x}")
        self.sections = list(map(_Section._make, self._table(_SECTION, _HEADER.size, sections)))

    def symbols(self) -> dict[int, _Symbol]:
        """By their numbers, which count the auxiliary records after each too."""
        symbols, number = {}, 0
        strings = self._symbols + self._symbol_count * _SYMBOL.size
        while number < self._symbol_count:
            start = self._symbols + number * _SYMBOL.size
            name, offset, section, storage = _SYMBOL.unpack_from(self.content, start)
            if not any(name[:4]):  # A long one is among the strings.
                first = strings + int.from_bytes(name[4:], "little")
                name = self.content[first : self.content.index(0, first)]
            text = name.rstrip(b"\0").decode()
            symbols[number] = _Symbol(text, offset, section, storage == _EXTERNAL)
            number += 1 + self.content[start + _SYMBOL.size - 1]
        return symbols

    def relocations(self, section: _Section) -> Iterable[tuple[int, ...]]:
        """Each is an offset, a symbol's number and a type."""
        start, count = section.first_relocation, section.relocation_count
        if section.flags & _MANY_RELOCATIONS:  # The first record counts them, itself included.
            count = _RELOCATION.unpack_from(self.content, start)[0] - 1
            start += _RELOCATION.size
        return self._table(_RELOCATION, start, count)

    def _table(self, record: struct.Struct, start: int, count: int) -> Iterable[tuple[int, ...]]:
        return record.iter_unpack(self.content[start : start + count * record.size])


class _Linker:
    def __init__(self, address_of: Callable[[str], int]) -> None:
        self._address_of = address_of
        self._stubs: dict[str, int] = {}
        self.code = bytearray()
        self.offsets: dict[str, int] = {}

    def add(self, unit: _Object) -> None:
        # Each object keeps its own copy of a constant, close to its code.
        starts = [self._place(unit, section) for section in unit.sections]
        symbols = unit.symbols()

        def offset_of(symbol: _Symbol) -> int:
            if symbol.section > 0:
                return starts[symbol.section - 1] + symbol.offset
            return self._stub(symbol.name)

        for symbol in symbols.values():
            if symbol.is_external and symbol.section > 0:
                self.offsets[symbol.name] = offset_of(symbol)
        for section, start in zip(unit.sections, starts, strict=True):
            for offset, number, kind in unit.relocations(section):
                if kind != _REL32:
                    raise BackendError(f"cannot link a relocation of type {kind}")
                self._relocate(start + offset, offset_of(symbols[number]))

    def _place(self, unit: _Object, section: _Section) -> int:
        if section.size and section.flags & _WRITABLE:
            raise BackendError(f"cannot link the writable section {section.name!r}")
        content = unit.content[section.start : section.start + section.size]
        return self._append(content, section.alignment)

    def _stub(self, name: str) -> int:
        """A library may lie too far away for a call."""
        if name not in self._stubs:
            address = self._address_of(name).to_bytes(8, "little")
            self._stubs[name] = self._append(_JUMP + address, 16)
        return self._stubs[name]

    def _append(self, content: bytes, alignment: int) -> int:
        self.code += _TRAP * (-len(self.code) % alignment) + content
        return len(self.code) - len(content)

    def _relocate(self, field: int, target: int) -> None:
        (addend,) = _DISTANCE.unpack_from(self.code, field)
        _DISTANCE.pack_into(self.code, field, target + addend - (field + _DISTANCE.size))
