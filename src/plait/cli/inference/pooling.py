"""What happens to outputs after the model: pooling over tokens, unit length, dropping padding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from plait.cli.specs import RankedSpec
from plait.errors import InputError
from plait.ir import Array
from plait.ir.elements import kind
from plait.runtime.inputs import format_shape
from plait.tables import printable


class Pool(StrEnum):
    MEAN = "mean"
    CLS = "cls"


@dataclass(frozen=True)
class Treatment:
    """What is done to one output. `token_axes` are those that remain after any pooling."""

    pool: Pool | None
    normalize: bool
    token_axes: tuple[int, ...]

    def apply(self, output: Array, mask: Array) -> Array:
        if self.pool:
            output = pooled(output, mask, self.pool)
        return normalized(output) if self.normalize else output

    def without_padding(self, output: Array, mask: Array) -> list[Array]:
        rows = list(output)
        for axis in self.token_axes:
            rows = [row.compress(kept, axis - 1) for row, kept in zip(rows, mask, strict=True)]
        return rows


@dataclass(frozen=True)
class Finish:
    """What the user asked for. It applies to the outputs that it suits, and must suit one."""

    pool: Pool | None
    normalize: bool

    def treatments(
        self, outputs: Sequence[RankedSpec], token_axes: Mapping[str, tuple[int, ...]]
    ) -> dict[str, Treatment]:
        chosen = {spec.name: self._treatment(spec, token_axes[spec.name]) for spec in outputs}
        found = ", ".join(f"{printable(s.name)} {s.dtype} {format_shape(s.shape)}" for s in outputs)
        if self.pool and not any(treatment.pool for treatment in chosen.values()):
            raise InputError(f"--pool needs floats of shape [batch, tokens, size]; found {found}")
        if self.normalize and not any(treatment.normalize for treatment in chosen.values()):
            raise InputError(f"--normalize needs vectors of floats; found {found}")
        return chosen

    def presumed_token_axes(self, outputs: Sequence[RankedSpec]) -> dict[str, tuple[int, ...]]:
        """With no mask, only the request to pool says that there are tokens, such as patches."""
        return {spec.name: (1,) if self.pool and len(spec.shape) == 3 else () for spec in outputs}

    def _treatment(self, spec: RankedSpec, token_axes: tuple[int, ...]) -> Treatment:
        rank = len(spec.shape)
        vectors = kind(spec.dtype) == "f" and rank > 1 and rank - 1 not in token_axes
        pool = self.pool if vectors and rank == 3 and token_axes == (1,) else None
        return Treatment(pool, self.normalize and vectors, () if pool else token_axes)


def find_token_axes(output: RankedSpec, fixed_length: int | None) -> tuple[int, ...]:
    """The axes of an output that seem to run over tokens. Callers check their actual sizes."""
    shape = output.shape
    if fixed_length is not None:
        # A size alone proves little: [batch, 128] is as likely to be an embedding.
        return (1,) if len(shape) > 2 and shape[1] == fixed_length else ()
    return tuple(axis for axis in range(1, len(shape)) if isinstance(shape[axis], str))


def pooled(vectors: Array, mask: Array, pool: Pool) -> Array:
    """One vector for each row, from its unmasked tokens. A row without any gives zeros."""
    if pool is Pool.CLS:
        mask = mask & (mask.cumsum(axis=1) == 1)
    # Selected and not multiplied, since a masked position may hold NaN.
    total = vectors.sum(axis=1, where=mask[:, :, None], dtype=np.float64)
    mean: Array = total / np.maximum(mask.sum(axis=1, keepdims=True), 1)
    return mean.astype(vectors.dtype)


def normalized(vectors: Array) -> Array:
    """Unit length along the last axis. Zero vectors stay zero."""
    norms = np.linalg.norm(vectors.astype(np.float64), axis=-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        scaled: Array = vectors / np.where(norms == 0, 1, norms)
    return scaled.astype(vectors.dtype)
