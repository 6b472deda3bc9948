"""Compiles a model as a session's options ask, parsing its file once."""

from __future__ import annotations

import os
from copy import deepcopy
from functools import partial
from pathlib import Path

import onnx

from plait.frontends.onnx.importer import import_proto, open_model
from plait.frontends.weights.safetensors import is_safetensors
from plait.ir import Module
from plait.ir.variant import Variant
from plait.loading.compile_cache import mapped, obtain
from plait.loading.model_source import ModelSource
from plait.loading.variants import Variants
from plait.ort.options import Edits, SessionOptions
from plait.ort.values import outline
from plait.runtime.program import Program
from plait.support.cache_folder import key_of
from plait.support.errors import InputError, UnsupportedError
from plait.support.options import Options
from plait.support.resources import MAX_THREADS

# Where the model keeps its external data, if not beside its file.
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def load(
    source: str | os.PathLike[str] | bytes, options: SessionOptions
) -> tuple[onnx.ModelProto, Variants]:
    # Not a ModelProto, which the edits would change under its owner.
    if not isinstance(source, str | os.PathLike | bytes):
        raise InputError(f"expected a model's path or its bytes, found {type(source).__name__}")

    asked, edits = options.intra_op_num_threads, deepcopy(options._edits)
    origin = ModelSource.of(
        source, Options.of(threads=min(asked, MAX_THREADS) if asked > 0 else None)
    )
    if is_safetensors(origin.source):
        raise UnsupportedError(
            f"a session takes an ONNX model, and {str(origin.source)!r} is safetensors: "
            "use plait.load"
        )
    model, folder = _edited(origin, edits)
    # Weights from elsewhere would have to be hashed too.
    elsewhere = options._entries.get(_DATA_FOLDER)
    digest = "" if edits.weights or elsewhere else origin.identity.digest
    folder = Path(elsewhere) if elsewhere else folder
    if digest and (edits.sizes_by_name or edits.sizes_by_denotation):
        # By the edits' outcome, since the cache's key does not cover this module's code.
        digest = key_of(digest, [*map(str, model.graph.input)], [*map(str, model.graph.output)])

    def obtain_variant(variant: Variant) -> Program:
        def read() -> Module:
            return import_proto(_edited(origin, edits)[0], folder, variant.outputs, {}, variant)

        return mapped(partial(obtain, digest, read, folder, origin.with_audience(), variant))

    declared = obtain(digest, partial(import_proto, model, folder), folder, origin.with_audience())
    return model, Variants(declared.program, obtain_variant)


def _edited(origin: ModelSource, edits: Edits) -> tuple[onnx.ModelProto, Path | None]:
    model, folder = open_model(origin.source)
    origin.check_unchanged()
    _fix_sizes(model.graph, edits)
    _replace_weights(model.graph, edits)
    return model, folder


def _fix_sizes(graph: onnx.GraphProto, edits: Edits) -> None:
    for info in (*graph.input, *graph.output):
        for axis in info.type.tensor_type.shape.dim:
            by_denotation = edits.sizes_by_denotation.get(axis.denotation.lower())
            size = edits.sizes_by_name.get(axis.dim_param, by_denotation)
            if size is not None and not axis.dim_value > 0:
                axis.dim_value = size


def _replace_weights(graph: onnx.GraphProto, edits: Edits) -> None:
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for name, array in edits.weights.items():
        # One set of options may serve several models, so a name that is absent is no error.
        if (old := tensors.get(name)) is None:
            continue
        new = onnx.numpy_helper.from_array(array, name)
        if (new.data_type, new.dims) != (old.data_type, old.dims):
            expected = f"{onnx.helper.tensor_dtype_to_np_dtype(old.data_type)}{list(old.dims)}"
            raise InputError(f"initializer {name!r}: expected {expected}, found {outline(array)}")
        old.CopyFrom(new)
