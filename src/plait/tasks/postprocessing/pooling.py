"""Makes one vector of a row's token vectors, in each of the modes of sentence-transformers."""

from __future__ import annotations

from enum import StrEnum

import numpy as np

from plait.ir import Array


class Pool(StrEnum):
    MEAN = "mean"
    CLS = "cls"
    LAST_TOKEN = "lasttoken"
    MAX = "max"
    WEIGHTED_MEAN = "weightedmean"
    MEAN_SQRT_LENGTH = "mean_sqrt_len_tokens"
    NONE = "none"


def pooled(vectors: Array, mask: Array, pool: Pool, skipped: int = 0) -> Array:
    """In float64, of the unmasked tokens past the first `skipped`. A row with none gives zeros."""
    positions = mask.cumsum(axis=1)
    mask = mask & (positions > skipped)
    if pool is Pool.CLS:
        mask &= positions == skipped + 1
    elif pool is Pool.LAST_TOKEN:
        mask &= positions == positions[:, -1:]
    # Selected and not multiplied, since a masked position may hold NaN.
    where, count = mask[:, :, None], mask.sum(axis=1, keepdims=True)
    if pool is Pool.MAX:
        largest = np.maximum.reduce(vectors, 1, np.float64, where=where, initial=-np.inf)
        return np.where(count, largest, 0)
    if pool is Pool.WEIGHTED_MEAN:
        weights = mask * (np.arange(1, mask.shape[1] + 1) - (positions == 0).sum(1, keepdims=True))
        count = weights.sum(axis=1, keepdims=True)
        total = np.einsum("btd,bt->bd", np.where(where, vectors, 0), weights, dtype=np.float64)
    else:
        total = vectors.sum(axis=1, where=where, dtype=np.float64)
    count = np.maximum(count, 1)
    mean: Array = total / (np.sqrt(count) if pool is Pool.MEAN_SQRT_LENGTH else count)
    return mean


def normalized(vectors: Array) -> Array:
    """Unit length along the last axis. Zero vectors stay zero."""
    # Neither step makes a copy in float64.
    norms = np.sqrt(np.einsum("...d,...d->...", vectors, vectors, dtype=np.float64))[..., None]
    scaled = np.empty_like(vectors)
    with np.errstate(invalid="ignore"):
        np.divide(vectors, np.where(norms == 0, 1, norms), out=scaled, casting="unsafe")
    return scaled
