"""Reads the tables of a TFLite file, and checks how they refer to each other."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from plait.frontends.common.detection import is_tflite
from plait.frontends.tflite import schema
from plait.frontends.tflite.contents import Contents, Operator, Signature, Subgraph, Tensor
from plait.frontends.tflite.flatbuffer import Flatbuffer, Table, damaged
from plait.frontends.tflite.tensors import read_tensor
from plait.ir import Array
from plait.support.errors import ModelError, UnsupportedError

T = TypeVar("T")

_VERSION = 3
_ABSENT = -1  # In place of an optional input.


def content_of(source: Path | bytes) -> bytes:
    try:
        return source if isinstance(source, bytes) else Path(source).read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {source!s}: {error.strerror}") from None


def read(content: bytes) -> Contents:
    if not is_tflite(content):
        raise ModelError("this is not a TFLite model: it lacks the identifier TFL3")
    file = Flatbuffer(content)
    model = file.root
    if (version := model.number(0, "I")) != _VERSION:
        raise UnsupportedError(f"expected version {_VERSION} of TFLite's schema, found {version}")
    types = [_operator_type(code) for code in model.tables(1)]
    buffers = [_stored_bytes(file, buffer, inside=0, outside=1) for buffer in model.tables(4)]
    subgraphs = [_subgraph(file, table, types, buffers) for table in model.tables(2)]
    if not subgraphs:
        raise damaged("it has no subgraph")
    for subgraph in subgraphs:
        for operator in subgraph.operators:
            for number in operator.subgraphs:
                _pick(subgraphs, number, "subgraph")
    return Contents(subgraphs, [_signature(table, subgraphs) for table in model.tables(7)])


def _pick(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise damaged(f"it refers to {what} {index}, and has {len(items)}")
    return items[index]


def _stored_bytes(file: Flatbuffer, table: Table, inside: int, outside: int) -> Array:
    """A vector in the flatbuffer, or what an offset and a size mark past its end."""
    offset, size = table.number(outside, "Q"), table.number(outside + 1, "Q")
    # An offset of one is a writer's placeholder.
    return file.array("B", offset, size) if offset > 1 else table.view(inside, "B")


def _operator_type(table: Table) -> tuple[str, bool]:
    # Old files have only the one-byte code, which in new ones stops at 127.
    code = max(table.number(0, "b"), table.number(3, "i"))
    name = schema.OPERATORS.get(code, f"built-in operator {code}")
    return (table.text(1), True) if name == "CUSTOM" else (name, False)


def _subgraph(
    file: Flatbuffer, table: Table, types: Sequence[tuple[str, bool]], buffers: Sequence[Array]
) -> Subgraph:
    named: dict[str, Tensor] = {}
    for number, entry in enumerate(table.tables(0)):
        name = entry.text(3) or f"tensor_{number}"
        while name in named:
            name += f"_{number}"
        index = entry.number(2, "I")
        # Buffer 0 stands for no data, even in a file that lists no buffers.
        stored = _pick(buffers, index, "buffer") if index or buffers else file.array("B", 0, 0)
        named[name] = read_tensor(entry, name, stored)
        if (data := named[name].data) is not None:
            file.hold(data)
    tensors = list(named.values())

    def listed(owner: Table, slot: int) -> list[Tensor]:
        return [_pick(tensors, index, "tensor") for index in owner.integers(slot)]

    operators = []
    for number, entry in enumerate(table.tables(3)):
        type_, is_custom = _pick(types, entry.number(0, "I"), "operator code")
        inputs = [None if i == _ABSENT else _pick(tensors, i, "tensor") for i in entry.integers(1)]
        outputs = listed(entry, 2)
        custom = _stored_bytes(file, entry, inside=5, outside=9)
        file.spend(custom.size)
        operators.append(
            Operator(
                outputs[0].name if outputs else f"{type_}_{number}",
                type_,
                is_custom,
                inputs,
                outputs,
                listed(entry, 8),
                _options(entry, None if is_custom else schema.LAYOUTS.get(type_)),
                custom.tobytes(),
            )
        )
    return Subgraph(tensors, listed(table, 1), listed(table, 2), operators)


def _options(operator: Table, layout: schema.OptionsLayout | None) -> SimpleNamespace:
    """A table that is absent, or is another operator's, gives zeros, as it does in LiteRT."""
    if layout is None:
        return SimpleNamespace()
    tag_slot = 3 if layout.union == 1 else 11
    table = operator.table(tag_slot + 1) if operator.number(tag_slot, "B") == layout.tag else None
    options: dict[str, Any] = {}
    for slot, field in enumerate(layout.fields.split()):
        name, code, *given = field.split(":")
        default = int(given[0]) if given else 0
        if code == "text":
            options[name] = table.text(slot) if table else ""
        elif code.startswith("*"):
            options[name] = tuple(table.array(slot, code[1]).tolist()) if table else ()
        else:
            options[name] = table.number(slot, code, default) if table else 0
    return SimpleNamespace(**options)


def _signature(table: Table, subgraphs: Sequence[Subgraph]) -> Signature:
    key, subgraph = table.text(2), _pick(subgraphs, table.number(4, "I"), "subgraph")

    def named(slot: int) -> dict[str, Tensor]:
        entries = table.tables(slot)
        found = {e.text(0): _pick(subgraph.tensors, e.number(1, "I"), "tensor") for e in entries}
        if len(found) < len(entries):
            raise damaged(f"the signature {key!r} uses a name twice")
        return found

    return Signature(key, subgraph, named(0), named(1))
