"""Where a model came from and how it was loaded, which is kept so that it can be read again."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plait.errors import InputError, ModelError
from plait.ir import Module
from plait.options import Options
from plait.runtime.program import Program

if TYPE_CHECKING:
    from plait.formats.onnx.importer import Source


class Origin:
    """Its methods import the compiler when they need it: onnx and LLVM are slow to load."""

    def __init__(self, source: Source, options: Options) -> None:
        from plait.formats import hub

        if isinstance(source, str) and hub.is_address(source):
            source = hub.fetch_model(source)
        if isinstance(source, str | os.PathLike):
            # Links stay unresolved: external data lies beside the link.
            self._source: Any = Path(source).absolute()
        else:
            # A ModelProto's owner may go on to change it.
            self._source = deepcopy(source) if hasattr(source, "graph") else source
        self.options = options
        self._stamp = self._file_stamp()

    def compile(self) -> Program:
        from plait.compiler import compile_module

        return compile_module(self._read(), self.options)

    def tensors(
        self, names: Sequence[str] | None, feeds: Mapping[str, Any]
    ) -> Iterator[tuple[str, Any]]:
        """The values of tensors inside the model, in the order in which it computes them."""
        from plait.compiler import compile_module

        known = [name for node in self._read().wiring for name in node.writes]
        for name in set(names or ()).difference(known):
            close = ", ".join(map(repr, get_close_matches(name, known)))
            hint = f"; the closest are {close}" if close else ""
            raise InputError(f"the model's outputs need no tensor {name!r}{hint}")
        if wanted := known if names is None else [name for name in known if name in names]:
            program = compile_module(
                self._read(wanted), replace(self.options, placement="priority")
            )
            yield from zip(wanted, program.run(feeds), strict=True)

    def _read(self, outputs: Sequence[str] = ()) -> Module:
        from plait.formats.onnx import import_model

        if self._file_stamp() != self._stamp:
            raise ModelError(f"{str(self._source)!r} has changed since it was loaded")
        return import_model(self._source, outputs, self.options.pin)

    def _file_stamp(self) -> tuple[int, int] | None:
        try:
            status = self._source.stat() if isinstance(self._source, Path) else None
        except (OSError, ValueError):
            return None
        return status and (status.st_size, status.st_mtime_ns)
