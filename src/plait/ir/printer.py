"""The IR as text, for tests and for `PLAIT_DUMP`."""

from __future__ import annotations

import os
from dataclasses import fields
from pathlib import Path

from plait.ir.graph import Graph, Op, Value
from plait.support.errors import InputError


def show(graph: Graph) -> str:
    names = {value: value.name or f"input{i}" for i, value in enumerate(graph.inputs)}
    for node in graph.nodes:
        for value in node.outputs:
            names[value] = f"%{len(names) - len(graph.inputs)}"

    def operands(values: tuple[Value, ...]) -> str:
        return ", ".join(names.get(value) or _show_constant(value) for value in values)

    def declared(values: tuple[Value, ...]) -> str:
        return ", ".join(f"{names[value]}: {value.type}" for value in values)

    lines = [f"graph({declared(graph.inputs)}):"]
    for node in graph.nodes:
        lines.append(f"{declared(node.outputs)} = {show_op(node.op)}({operands(node.inputs)})")
        lines += (f"  {line}" for region in node.op.regions for line in show(region).splitlines())
    return "\n  ".join([*lines, f"return {operands(graph.outputs)}"])


def show_op(op: Op) -> str:
    values = ((field, getattr(op, field.name)) for field in fields(op) if field.repr)
    attributes = ", ".join(f"{f.name}={value}" for f, value in values if value != f.default)
    return f"{op.name}<{attributes}>" if attributes else op.name


def _show_constant(value: Value) -> str:
    return str(value.data) if value.rank == 0 else f"const {value.type}"


def dumping() -> bool:
    return bool(os.environ.get("PLAIT_DUMP"))


def dump(name: str, text: str) -> None:
    """Write `text` into the folder that `PLAIT_DUMP` names, numbered in order of arrival."""
    folder = Path(os.environ["PLAIT_DUMP"])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{len(os.listdir(folder)):03}-{name}").write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"PLAIT_DUMP: cannot write to {str(folder)!r}: {error.strerror}") from None
