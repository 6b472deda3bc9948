"""A checkpoint's tensors as layers of a graph. Each is checked against the configuration."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from plait import ops
from plait.frontends.common.positions import unwrapped
from plait.frontends.weights.matrices import Matrix
from plait.ir import F32, Array, Source, Value, dims
from plait.ops import Builder
from plait.support.errors import ModelError, UnsupportedError

# Checkpoints that came from TensorFlow have its names for a norm's scale and shift.
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}


class Linear(NamedTuple):
    weight: Matrix
    bias: Array | None

    def part(self, start: int, stop: int) -> Linear:
        rows = slice(start, stop)
        return Linear(self.weight.rows(rows), None if self.bias is None else self.bias[rows])

    def __call__(self, b: Builder, x: Value) -> Value:
        y = self.weight.apply(b, x)
        return y if self.bias is None else y + b.constant(self.bias, F32)


class Parameters:
    """It also names the nodes that are built next, after the module whose tensors it gives."""

    def __init__(
        self, b: Builder, tensors: Mapping[str, Array], prefix: str, pins: Mapping[str, str]
    ) -> None:
        self._b, self._tensors, self._pins = b, tensors, pins
        self._unread = {_plain(name.removeprefix(prefix)): name for name in tensors}
        if len(self._unread) < len(tensors):
            raise ModelError("the weights hold one tensor twice, under an old name and a new one")
        self._read: list[str] = []
        self.sources: list[Source] = []
        self.norms: dict[Source, Value] = {}  # Their results, which a profile can show.

    def enter(self, name: str, kind: str) -> None:
        source = Source(name, kind)
        self._b.sources = (source._replace(pin=source.choice_among(self._pins) or ""),)
        self.sources += self._b.sources

    def stored(self, name: str, *shape: int) -> Array:
        if name not in self._unread:
            raise ModelError(f"the weights lack the tensor {name!r}, which config.json calls for")
        tensor = self._tensors[stored_name := self._unread.pop(name)]
        self._read.append(name)
        if tensor.shape != shape:
            raise ModelError(
                f"the tensor {stored_name!r} has the shape {list(tensor.shape)}, "
                f"but config.json calls for {list(shape)}"
            )
        return tensor

    def floats(self, name: str, *shape: int) -> Array:
        return self.stored(name, *shape).astype(F32, copy=False)

    def linear(self, names: Sequence[str], inputs: int, outputs: int, has_bias: bool) -> Linear:
        """Several modules are joined into one GEMM, of `outputs` in all."""
        self.enter(names[0], "Linear")

        def joined(part: str, *rest: int) -> Array:
            each = [self.stored(f"{name}.{part}", outputs // len(names), *rest) for name in names]
            each = each if len({x.dtype for x in each}) == 1 else [x.astype(F32) for x in each]
            return np.concatenate(each) if len(each) > 1 else each[0]

        return Linear(Matrix(joined("weight", inputs)), joined("bias") if has_bias else None)

    def project(self, name: str, x: Value, outputs: int, has_bias: bool = True) -> Value:
        return self.linear([name], _width(x), outputs, has_bias)(self._b, x)

    def norm(self, name: str, x: Value, epsilon: float, has_bias: bool) -> Value:
        b = self._b
        self.enter(name, "LayerNorm")
        y = b.apply(ops.LayerNorm((x.rank - 1,), epsilon), x)
        y *= b.constant(self.floats(f"{name}.weight", _width(x)))
        if has_bias:
            y += b.constant(self.floats(f"{name}.bias", _width(x)))
        self.norms[self.sources[-1]] = y
        return y

    def look_up(self, name: str, ids: Value, rows: int, width: int) -> Value:
        b = self._b
        self.enter(name, "Embedding")
        table = Matrix(self.stored(f"{name}.weight", rows, width))
        return table.look_up(b, unwrapped(b, ids, rows))

    def refuse_unread(self, unused: Sequence[str]) -> None:
        """`unused` are the beginnings of the names of modules that may be left out, as a whole."""
        spare = tuple(each for each in unused if not any(n.startswith(each) for n in self._read))
        if names := [self._unread[n] for n in self._unread if not n.startswith(spare)]:
            more = f" and {len(names) - 1} more" * (len(names) > 1)
            raise UnsupportedError(
                f"the weights hold the tensor {names[0]!r}{more}, "
                "for which the architecture in config.json has no place"
            )


def _plain(name: str) -> str:
    return re.sub(r"(?<=LayerNorm\.)(gamma|beta)$", lambda match: _OLD_NAMES[match[0]], name)


def _width(x: Value) -> int:
    (width,) = dims.known(x.shape[-1:])
    return width
