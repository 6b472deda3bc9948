"""PyTorch's exported programs, as far as they can be handled without importing torch."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plait.ir import Graph, Module, dims
from plait.support.errors import ModelError, UnsupportedError, closest

if TYPE_CHECKING:
    from torch.export import ExportedProgram


@dataclass(frozen=True)
class Imported:
    """A module that gives every tensor of the outermost graph, and the names of its own outputs."""

    whole: Module
    own: tuple[str, ...]

    def giving(self, outputs: Sequence[str]) -> Module:
        graph, names = self.whole.graph, self.whole.output_names
        known, wanted = dict(zip(names, graph.outputs, strict=False)), tuple(outputs or self.own)
        for name in wanted:
            if name not in known:
                raise ModelError(f"nothing defines the output {name!r}{closest(name, known)}")
        results = (*(known[name] for name in wanted), *graph.outputs[len(names) :])
        graph = replace(graph, outputs=results)
        live = {source.name for node in graph.nodes for source in node.sources}
        needed, wiring = set(wanted), []
        for node in reversed(self.whole.wiring):
            if node.source.name in live or needed.intersection(node.writes):
                needed.update(node.reads)
                wiring.append(node)
        return replace(self.whole, graph=graph, output_names=wanted, wiring=tuple(wiring[::-1]))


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
        _FlatPickler(buffer, pickle.HIGHEST_PROTOCOL).dump(imported(program, pins))
        return Frozen(buffer.getvalue(), dims.fresh_mark())


class _FlatPickler(pickle.Pickler):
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
