"""Runs a piece of a TFLite model on LiteRT's reference kernels, as a file of its own."""

from __future__ import annotations

from copy import copy

import flatbuffers  # type: ignore[import-untyped]
import numpy as np

from plait.support.errors import BackendError
from plait.support.real_litert import LITERT
from plait.tools.verify.pieces import Piece, Tensors
from plait.tools.verify.tflite_pieces import Excerpt


class LiteRt:
    def __init__(self, content: bytes) -> None:
        self._whole = LITERT.load("schema_py_generated").ModelT.InitFromPackedBuf(content, 0)
        for buffer in self._whole.buffers or ():
            if buffer.offset > 1:  # It lies past the flatbuffer's end, where no piece has anything.
                buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
                buffer.offset = buffer.size = 0

    def __call__(self, piece: Piece[Excerpt]) -> Tensors:
        excerpt, module = piece.model, LITERT.load("interpreter")
        if not excerpt.outputs:
            return {}
        try:
            interpreter = module.Interpreter(
                model_content=self._file(piece),
                experimental_op_resolver_type=module.OpResolverType.BUILTIN_REF,
            )
            interpreter.allocate_tensors()
            for index, array in zip(excerpt.inputs, piece.feeds.values(), strict=True):
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            results = [np.asarray(interpreter.get_tensor(index)) for index in excerpt.outputs]
        except (RuntimeError, ValueError) as error:
            raise BackendError(f"litert cannot run the model: {error}") from None
        return dict(zip(piece.outputs, results, strict=True))

    def _file(self, piece: Piece[Excerpt]) -> bytes:
        """The piece takes the place of the main subgraph, so the others keep their numbers."""
        excerpt, model = piece.model, copy(self._whole)
        main = copy(model.subgraphs[excerpt.subgraph])
        main.operators = [main.operators[place] for place in excerpt.operators]
        main.inputs, main.outputs, main.tensors = excerpt.inputs, excerpt.outputs, [*main.tensors]
        for index, array in zip(excerpt.inputs, piece.feeds.values(), strict=True):
            main.tensors[index] = tensor = copy(main.tensors[index])
            tensor.shape, tensor.shapeSignature = list(array.shape), None
        model.subgraphs, model.signatureDefs = [main, *model.subgraphs[1:]], None
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())
