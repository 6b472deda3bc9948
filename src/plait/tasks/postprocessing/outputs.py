"""What happens to outputs after the model: pooling, layers, unit length, dropping padding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from plait.ir import Array
from plait.ir.elements import kind
from plait.loading.tensor_specs import RankedSpec
from plait.runtime.inputs import format_shape
from plait.support.errors import InputError, ModelError, warn
from plait.support.text_tables import printable
from plait.tasks.postprocessing.embedding_head import EmbeddingHead
from plait.tasks.postprocessing.head_layers import Dense, Layer, Normalize, input_size
from plait.tasks.postprocessing.pooling import Pool, normalized, pooled

# The names under which exporters give a transformer's last layer, and the finished embedding.
TOKEN_VECTORS = ("token_embeddings", "last_hidden_state")
EMBEDDING = "sentence_embedding"


@dataclass(frozen=True)
class Treatment:
    """What is done to one output. `token_axes` are those that remain after any pooling."""

    modes: tuple[Pool, ...]
    normalize: bool
    token_axes: tuple[int, ...]
    layers: tuple[Layer, ...] = ()
    skipped: int = 0  # The tokens of a prompt that the pooling leaves out.

    def apply(self, output: Array, mask: Array) -> Array:
        result = output
        if self.modes:
            mask = mask[:, : output.shape[1]]
            result = np.hstack([pooled(output, mask, mode, self.skipped) for mode in self.modes])
        for layer in self.layers:
            if input_size(layer) not in (None, result.shape[1]):
                raise ModelError(
                    f"the {type(layer).__name__} module in modules.json takes vectors of "
                    f"{input_size(layer)}, but gets vectors of {result.shape[1]}"
                )
            result = layer(result)
        return (normalized(result) if self.normalize else result).astype(output.dtype, copy=False)

    def without_padding(self, output: Array, mask: Array) -> list[Array]:
        rows = list(output)
        for axis in self.token_axes:
            rows = [
                row if kept.all() else row.compress(kept, axis - 1)
                for row, kept in zip(rows, mask, strict=True)
            ]
        return rows


@dataclass(frozen=True)
class Postprocessing:
    """`pool` and `normalize` apply to the outputs that they suit, and must suit one.

    The model's own `head` applies to its token vectors.
    """

    pool: Pool | None
    normalize: bool
    head: EmbeddingHead | None = None
    is_first_token: bool = False  # Whether the model gives only that one of the token vectors.
    prompt_length: int = 0

    @property
    def modes(self) -> tuple[Pool, ...]:
        return () if self.pool in (None, Pool.NONE) else (self.pool,)

    def treatments(
        self, outputs: Sequence[RankedSpec], token_axes: Mapping[str, tuple[int, ...]]
    ) -> dict[str, Treatment]:
        chosen = {spec.name: self._treatment(spec, token_axes[spec.name]) for spec in outputs}
        found = ", ".join(f"{printable(s.name)} {s.dtype} {format_shape(s.shape)}" for s in outputs)
        if self.modes and not any(treatment.modes for treatment in chosen.values()):
            raise InputError(f"`pool=` needs floats of shape [batch, tokens, size]; found {found}")
        if self.normalize and not any(treatment.normalize for treatment in chosen.values()):
            raise InputError(f"`normalize=` needs vectors of floats; found {found}")
        if not self.head:
            return chosen
        names = [s.name for s in outputs if _holds_token_vectors(s, token_axes[s.name])]
        names = [spec.name for spec in outputs] if self.is_first_token else names
        if names := [name for name in TOKEN_VECTORS if name in names] or names:
            chosen[names[0]] = self._with_head(chosen[names[0]], self.head)
        elif self.head.is_stated:
            self._check_built_in(self.head, outputs, found)
        return chosen

    def fingerprint(self, treatments: Mapping[str, Treatment]) -> str | None:
        """Of what the head adds to `pool` and `normalize`, if it adds anything."""
        for each in treatments.values():
            if each.layers or each.skipped or each.modes not in ((), self.modes):
                hasher = xxhash.xxh3_128(f"{' '.join(each.modes)} {each.skipped}".encode())
                for layer in each.layers:
                    for part in type(layer).__name__, *vars(layer).values():
                        hasher.update(
                            part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode()
                        )
                return hasher.hexdigest()
        return None

    def presumed_token_axes(self, outputs: Sequence[RankedSpec]) -> dict[str, tuple[int, ...]]:
        """With no mask, only the request to pool says that there are tokens, such as patches."""
        pools = self.modes or self.head
        return {spec.name: (1,) if pools and len(spec.shape) == 3 else () for spec in outputs}

    def _treatment(self, spec: RankedSpec, token_axes: tuple[int, ...]) -> Treatment:
        rank = len(spec.shape)
        vectors = kind(spec.dtype) == "f" and rank > 1 and rank - 1 not in token_axes
        modes = self.modes if _holds_token_vectors(spec, token_axes) else ()
        return Treatment(modes, self.normalize and vectors, () if modes else token_axes)

    def _with_head(self, treatment: Treatment, head: EmbeddingHead) -> Treatment:
        is_repeated = self.normalize and head.layers[-1:] == (Normalize(),)
        return replace(
            treatment,
            modes=head.modes,
            token_axes=(),
            layers=head.layers[:-1] if is_repeated else head.layers,
            skipped=0 if head.includes_prompt else self.prompt_length,
        )

    def _check_built_in(
        self, head: EmbeddingHead, outputs: Sequence[RankedSpec], found: str
    ) -> None:
        """A model without token vectors has pooled them itself, and perhaps done the rest."""
        sizes = [len(layer.weight) for layer in head.layers if isinstance(layer, Dense)]
        widths = [spec.shape[-1] for spec in outputs if spec.shape]
        lacks_dense = sizes and not any(isinstance(n, str) or n == sizes[-1] for n in widths)
        problem = f"modules.json needs token vectors, but the model gives only {found}"
        if lacks_dense or (self.prompt_length and not head.includes_prompt):
            raise ModelError(f"{problem}: pass `pool=none` for the model's own outputs")
        if not any(spec.name == EMBEDDING for spec in outputs):
            warn(f"{problem}, so the modules are taken to be part of the model")


def find_token_axes(output: RankedSpec, fixed_length: int | None) -> tuple[int, ...]:
    """The axes of an output that seem to run over tokens. Callers check their actual sizes."""
    shape = output.shape
    if fixed_length is not None:
        # A size alone proves little: [batch, 128] is as likely to be an embedding.
        return (1,) if len(shape) > 2 and shape[1] == fixed_length else ()
    return tuple(axis for axis in range(1, len(shape)) if isinstance(shape[axis], str))


def _holds_token_vectors(spec: RankedSpec, token_axes: tuple[int, ...]) -> bool:
    return kind(spec.dtype) == "f" and len(spec.shape) == 3 and token_axes == (1,)
