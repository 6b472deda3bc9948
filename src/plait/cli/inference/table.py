"""The result of `plait run`, before it takes the form of a file."""

from __future__ import annotations

from dataclasses import dataclass

from plait.ir import Array


@dataclass(frozen=True)
class Ragged:
    """Rows of one type and rank, whose sizes differ. There is at least one."""

    rows: list[Array]


Column = Array | Ragged | list[str]


@dataclass(frozen=True)
class Table:
    """`rows` is None if the outputs share no first axis, and then nothing identifies a row."""

    rows: int | None
    identifiers: dict[str, Column]
    outputs: dict[str, Column]

    def columns(self) -> dict[str, Column]:
        """Outputs keep their names. An identifying column gives way by taking an underscore."""
        columns: dict[str, Column] = {}
        for name, column in self.identifiers.items():
            while name in self.outputs:
                name = f"_{name}"
            columns[name] = column
        return columns | self.outputs
