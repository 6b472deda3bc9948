"""Turns a language model's GGUF file, or its safetensors, into a module of one decoding step."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from plait.frontends.architectures.decoders import from_config, from_gguf
from plait.frontends.architectures.decoders.design import DecoderDesign
from plait.frontends.architectures.decoders.graph import decoder_module
from plait.frontends.architectures.decoders.weights import DecoderWeights
from plait.frontends.formats import Wanted
from plait.frontends.weights.gguf import Gguf
from plait.frontends.weights.matrices import Matrix
from plait.frontends.weights.safetensors import Checkpoint
from plait.ir import F32, DType, Module
from plait.support.errors import ModelError
from plait.support.options import QUANTISED

_FLOAT16 = np.dtype(np.float16)


def import_gguf(path: Path, wanted: Wanted) -> Module:
    """As in llama.cpp, its KV cache is float16."""
    design = from_gguf.design_of(file := Gguf(path, reads_vocabulary=False))
    names = {name: name for name in file}
    weights = DecoderWeights(design, names, file.__getitem__, wanted.precision)
    return _module(design, weights, _FLOAT16, wanted, from_gguf.ROPE_TENSORS)


def import_checkpoint(checkpoint: Checkpoint, config: Mapping[str, Any], wanted: Wanted) -> Module:
    def read(name: str) -> Matrix:
        tensor = np.atleast_2d(checkpoint[name])
        return Matrix(tensor.reshape(-1, tensor.shape[-1]))

    design, is_gemma = from_config.design_of(config), config["model_type"] == "gemma3_text"
    names = {from_config.gguf_name(name, config): name for name in checkpoint}
    if len(names) < len(checkpoint):
        raise ModelError("the weights hold one tensor twice, under two names")
    weights = DecoderWeights(design, names, read, wanted.precision, norm_offset=is_gemma)
    cache_type = _FLOAT16 if wanted.precision in QUANTISED else F32
    return _module(design, weights, cache_type, wanted, ["rotary_emb.inv_freq"])


def _module(
    design: DecoderDesign,
    weights: DecoderWeights,
    cache_type: DType,
    wanted: Wanted,
    unused: Collection[str],
) -> Module:
    module = decoder_module(design, weights, cache_type, wanted.pins)
    weights.refuse_unread(unused)
    return replace(module, is_quantised=wanted.precision in QUANTISED)
