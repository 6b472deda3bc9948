"""Inputs for one step of a language model. They index its KV cache, so noise would not do."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plait.ir import Array
from plait.ops.kv_cache import PAGE
from plait.runtime.inputs import TensorSpec
from plait.support.errors import InputError, reporting_memory
from plait.support.limits import require_memory

_INPUTS = {"tokens", "positions", "sequences", "slots", "tables", "wanted", "cache"}


def is_decoder_step(specs: Sequence[TensorSpec]) -> bool:
    return {spec.name for spec in specs} == _INPUTS


def step_feeds(
    specs: Sequence[TensorSpec], given: Mapping[str, tuple[int, ...]], vocabulary: int
) -> dict[str, Array]:
    """The first tokens of one sequence. A single one is a step of decoding."""
    shape = given["tokens"]
    if given.keys() - {"tokens"} or len(shape) != 1 or not shape[0]:
        raise InputError(
            "a language model's step takes only its number of tokens, as in `shape=tokens=128`"
        )
    (count,), cache = shape, next(spec for spec in specs if spec.name == "cache")
    assert cache.shape and cache.dtype
    page: Any = cache.shape[1:]
    pages = -(-count // PAGE)
    with reporting_memory():
        require_memory(pages * math.prod(page) * cache.dtype.itemsize, "the KV cache")
        return {
            "tokens": np.random.default_rng(0).integers(vocabulary, size=count, dtype=np.int64),
            "positions": np.arange(count, dtype=np.int64),
            "sequences": np.zeros(count, np.int64),
            "slots": np.arange(count, dtype=np.int64),
            "tables": np.arange(pages, dtype=np.int64)[None],
            "wanted": np.array([count - 1], np.int64),
            "cache": np.zeros((pages, *page), cache.dtype),
        }
