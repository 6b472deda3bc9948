"""What runs a piece: Plait as the user set it up, and the oracles, which rewrite nothing."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from plait.compiler import pipeline
from plait.ir import Sources
from plait.model import Model
from plait.support import real_onnxruntime
from plait.support.errors import BackendError
from plait.support.options import Options
from plait.tools.verify.pieces import Cutter, Piece, Tensors

# Gives those of a piece's outputs that are tensors.
Engine: TypeAlias = Callable[[Piece[Any]], Tensors]

# The types that ONNX Runtime hands over as arrays.
_ARRAY = re.compile(r"tensor\((bool|string|float|float16|double|u?int(8|16|32|64))\)")


@dataclass(frozen=True)
class Subject:
    cutter: Cutter[Any]
    options: Options
    sources: Sources  # The whole model's, since a pin may name a node outside the piece.
    warm: bool = False

    def __call__(self, piece: Piece[Any]) -> Tensors:
        if not piece.outputs:
            return {}
        module = replace(self.cutter.imported(piece), sources=self.sources)
        # The whole model has had its say on fallbacks, and no piece is worth keeping on disk.
        options = replace(self.options, strict=False, cache_dir=None)
        with (
            warnings.catch_warnings(action="ignore"),
            Model(pipeline.compile_module(module, options).program) as model,
        ):
            if self.warm:
                model.warmup(piece.feeds)
            return tensors_among(model.run(piece.feeds))


class Reference:
    """It keeps the last program, since a suspect runs several times in a row, on other feeds."""

    def __init__(self, cutter: Cutter[Any]) -> None:
        self._cutter = cutter
        self._last: tuple[object, Model] | None = None

    def __call__(self, piece: Piece[Any]) -> Tensors:
        if not piece.outputs:
            return {}
        if self._last is None or self._last[0] is not piece.model:
            self._last = None  # Two sets of decoded weights might not fit.
            module, options = self._cutter.imported(piece), Options(("reference",))
            program = pipeline.compile_module(module, options, optimise=False).program
            self._last = piece.model, Model(program)
        model = self._last[1]
        model.reset()
        return tensors_among(model.run(piece.feeds))


@dataclass(frozen=True)
class OnnxRuntime:
    folder: Path | None
    threads: int

    def __call__(self, piece: Piece[Any]) -> Tensors:
        ort = real_onnxruntime.load()
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = self.threads
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(self.folder or "")
        )
        try:
            content = piece.model.SerializeToString()
            session = ort.InferenceSession(content, options, providers=["CPUExecutionProvider"])
            names = [each.name for each in session.get_outputs() if _ARRAY.fullmatch(each.type)]
            results = session.run(names, dict(piece.feeds)) if names else []
        except Exception as error:  # Its errors have no base of their own.
            raise BackendError(f"onnxruntime cannot run the model: {error}") from None
        return dict(zip(names, results, strict=True))


def tensors_among(values: Mapping[str, Any]) -> Tensors:
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
