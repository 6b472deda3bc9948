"""A decoder's tensors under their names in GGUF, each checked against the design."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

import numpy as np

from plait.frontends.architectures.decoders.design import DecoderDesign
from plait.frontends.weights.matrices import Matrix
from plait.frontends.weights.quantise import quantised
from plait.ir import F32, Array
from plait.support.errors import ModelError, UnsupportedError


class DecoderWeights:
    """`names` gives each tensor's name in its own file, and `read` takes that.

    `norm_offset` is what its norms' factors lack.
    """

    def __init__(
        self,
        design: DecoderDesign,
        names: Mapping[str, str],
        read: Callable[[str], Matrix],
        precision: str,
        *,
        norm_offset: float = 0,
    ) -> None:
        self._design, self._names, self._read, self._precision = design, names, read, precision
        self._norm_offset = norm_offset
        self._unread = dict(names)
        self._embeddings: Matrix | None = None

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        if name == "output" and "output.weight" not in self._names and self._design.ties_embeddings:
            assert self._embeddings
            return self._embeddings
        whole, part, total = self._source(name, rows)
        matrix = self._tensor(f"{whole}.weight", total, columns).rows(part)
        # Four bits cost far more accuracy in these two than anywhere else.
        is_outer = name in ("token_embd", "output") and self._precision == "int4"
        matrix = quantised(matrix, "int8" if is_outer else self._precision)
        self._embeddings = matrix if name == "token_embd" else self._embeddings
        return matrix

    def bias(self, name: str, size: int) -> Array | None:
        whole, part, total = self._source(name, size)
        if f"{whole}.bias" not in self._names:
            return None
        return self._vector(f"{whole}.bias", total)[part]

    def norm(self, name: str, size: int) -> Array:
        return self._vector(f"{name}.weight", size) + self._norm_offset

    def refuse_unread(self, unused: Collection[str]) -> None:
        """`unused` are the endings of names that have no part in the graph."""
        if names := [name for name in self._unread.values() if not name.endswith(tuple(unused))]:
            more = f" and {len(names) - 1} more" * (len(names) > 1)
            raise UnsupportedError(
                f"the weights hold the tensor {names[0]!r}{more}, "
                "for which the architecture has no place"
            )

    def _source(self, name: str, rows: int) -> tuple[str, slice, int]:
        """The module that holds these rows, where they lie in it, and how many it has."""
        design, (at, _, role) = self._design, name.rpartition(".")
        q, kv = design.heads * design.head_size, design.kv_heads * design.head_size
        if role in (starts := {"attn_q": 0, "attn_k": q, "attn_v": q + kv}):
            if f"{at}.attn_qkv.weight" in self._names:
                return f"{at}.attn_qkv", slice(starts[role], starts[role] + rows), q + 2 * kv
        elif role in ("ffn_gate", "ffn_up") and f"{at}.ffn_gate.weight" not in self._names:
            return (
                f"{at}.ffn_up",
                slice(rows) if role == "ffn_gate" else slice(rows, None),
                2 * rows,
            )
        return name, slice(None), rows

    def _vector(self, name: str, size: int) -> Array:
        if (found := self._tensor(name, 1, size)).encoding:
            raise UnsupportedError(f"the vector {self._names[name]!r} is quantised")
        return np.array(found.stored[0], F32)

    def _tensor(self, name: str, *shape: int) -> Matrix:
        if name not in self._names:
            raise ModelError(f"the weights lack a tensor that GGUF would call {name!r}")
        self._unread.pop(name, None)
        if (found := self._read(self._names[name])).shape != shape:
            raise ModelError(
                f"the tensor {self._names[name]!r} has the shape {list(found.shape)}, "
                f"but the model's settings call for {list(shape)}"
            )
        return found
