"""PyTorch's exported programs, as far as they can be handled without importing torch."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plait.frontends.torch.imported import Imported
from plait.ir import Graph, dims
from plait.support.errors import UnsupportedError

if TYPE_CHECKING:
    from torch.export import ExportedProgram


@dataclass(frozen=True)
class Frozen:
    """An `ExportedProgram`, imported at once, since its weights are those of a live module.

    PyTorch's own format would lose the names of sizes, and cannot hold every program.
    """

    content: bytes = field(repr=False)
    fresh_mark: int

    @staticmethod
    def of(program: ExportedProgram, pins: Mapping[str, str]) -> Frozen:
        buffer = io.BytesIO()
        FlatPickler(buffer, pickle.HIGHEST_PROTOCOL).dump(imported(program, pins))
        return Frozen(buffer.getvalue(), dims.fresh_mark())


class FlatPickler(pickle.Pickler):
    """It stores a graph as a list of nodes, since following their inputs would recurse too far."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Graph):
            return NotImplemented
        function, *arguments = value.recipe()
        return function, tuple(arguments)


def imported(source: Path | ExportedProgram | Frozen, pins: Mapping[str, str]) -> Imported:
    if isinstance(source, Frozen):
        dims.skip_fresh(source.fresh_mark)
        thawed: Imported = pickle.loads(source.content)
        return thawed
    if find_spec("torch") is None:
        raise UnsupportedError("reading a .pt2 file needs PyTorch: run `pip install torch`")

    from plait.frontends.torch.archive import read_program
    from plait.frontends.torch.importer import import_program

    return import_program(read_program(source) if isinstance(source, Path) else source, pins)
