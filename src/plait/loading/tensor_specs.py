"""The commands read and write arrays, so they refuse the inputs and outputs that are not."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from plait.ir import DType
from plait.runtime.inputs import TensorSpec
from plait.support.errors import UnsupportedError


@dataclass(frozen=True)
class RankedSpec(TensorSpec):
    """A tensor whose type and rank are known."""

    dtype: DType
    shape: tuple[int | str, ...]


def require_tensors(specs: Iterable[TensorSpec], role: str) -> None:
    for spec in specs:
        if spec.kind != "tensor":
            raise _refusal(spec, role, f"is a {spec.kind}")


def ranked(spec: TensorSpec, role: str) -> RankedSpec:
    require_tensors([spec], role)
    if spec.dtype is None or spec.shape is None:
        raise _refusal(spec, role, "has a type or a rank that only a call can tell")
    return RankedSpec(**vars(spec))


def as_found(spec: TensorSpec, role: str, value: object) -> RankedSpec:
    """The spec of a value that is at hand, which overrules a stale or missing declaration."""
    if not isinstance(value, np.ndarray):
        raise _refusal(spec, role, "has no value" if value is None else "is not a tensor")
    shape = value.shape if spec.shape is None or len(spec.shape) != value.ndim else spec.shape
    return RankedSpec(spec.name, value.dtype, shape, scale=spec.scale, zero_point=spec.zero_point)


def _refusal(spec: TensorSpec, role: str, problem: str) -> UnsupportedError:
    return UnsupportedError(
        f"{role} {spec.name!r} {problem}, which this command cannot handle: "
        "call the model from Python, through plait.load"
    )
