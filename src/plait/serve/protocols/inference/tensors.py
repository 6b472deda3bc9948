"""The protocol's data types, and tensors as its raw bytes or its lists of elements."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any

import ml_dtypes
import numpy as np

from plait.ir import Array, DType
from plait.runtime.inputs import TensorSpec, as_input
from plait.serve.http.answers import encode
from plait.serve.refusals import too_large
from plait.serve.scheduling.memory import Claim
from plait.support.errors import InputError, UnsupportedError
from plait.support.limits import MAX_RANK

# In the order of Triton's `DataType`, which counts from one.
DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<I")
_TEXT_BYTES = 64  # Of a string's object.


def datatype_of(name: str, dtype: DType | None) -> str:
    if dtype is None or dtype not in _NAMES:
        raise UnsupportedError(f"{name!r} is of {dtype}, for which the protocol has no type")
    return _NAMES[dtype]


def checked_spec(name: str, datatype: str, shape: Sequence[int], most: int) -> TensorSpec:
    """`most` bounds the elements, even of a tensor that some other axis makes empty."""
    if datatype not in DTYPES:
        raise InputError(f"input {name!r}: there is no datatype {datatype!r}")
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise InputError(f"input {name!r}: a shape has at most {MAX_RANK} sizes, none negative")
    if math.prod(filter(None, shape)) > most:
        raise too_large(f"input {name!r} has the shape {list(shape)}, past {most:,} elements")
    return TensorSpec(name, DTYPES[datatype], tuple(shape))


def from_raw(spec: TensorSpec, raw: bytes | memoryview, claim: Claim) -> Array:
    assert spec.dtype is not None
    if spec.dtype.hasobject:
        return from_elements(spec, _split(spec, raw, claim))
    if len(raw) != (size := _count(spec) * spec.dtype.itemsize):
        raise InputError(f"input {spec.name!r} has {len(raw):,} bytes, but its shape has {size:,}")
    # Any byte but zero is true, and generated code takes only one.
    flat = (
        np.frombuffer(raw, np.uint8) != 0 if spec.dtype == bool else np.frombuffer(raw, spec.dtype)
    )
    return flat.reshape(_shape(spec))


def from_elements(spec: TensorSpec, elements: list[Any]) -> Array:
    """They are flat, or nested in the tensor's own shape. No value may change but by rounding."""
    is_text, flat = spec.dtype == object, _flattened(spec, elements)
    # NumPy would give every element the size of the longest text among them.
    if not (kinds := set(map(type, flat))) <= ({str, bytes} if is_text else {bool, int, float}):
        raise InputError(f"input {spec.name!r}: expected {'strings' if is_text else 'numbers'}")
    try:
        if is_text:
            array = np.array([x.decode() if isinstance(x, bytes) else x for x in flat], object)
        else:
            # NumPy takes small integers and those past 2⁶³ together for floats.
            array = np.array(
                flat, np.uint64 if spec.dtype == np.uint64 and kinds == {int} else None
            )
    except (UnicodeError, OverflowError) as error:
        raise InputError(f"input {spec.name!r} cannot be read: {error}") from None
    converted: Array = as_input(spec, array)
    return converted.reshape(_shape(spec))


def as_tensor(result: Any) -> Array:
    """The protocol has no sequences and no maps, so each element becomes its JSON."""
    if isinstance(result, np.ndarray):
        return result
    items = result if isinstance(result, list) else [result]
    return np.array([encode(x, enc_hook=lambda x: x.tolist()).decode() for x in items], object)


def to_raw(tensor: Array) -> bytes | memoryview:
    if tensor.dtype.hasobject:
        return b"".join(_LENGTH.pack(len(x)) + x for x in map(str.encode, tensor.flat))
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data


def _shape(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(map(int, spec.shape or ()))


def _count(spec: TensorSpec) -> int:
    return math.prod(_shape(spec))


def _flattened(spec: TensorSpec, elements: list[Any]) -> list[Any]:
    is_nested = elements and isinstance(elements[0], list)
    flat = [elements]
    for size in _shape(spec) if is_nested else [_count(spec)]:
        if not all(isinstance(each, list) and len(each) == size for each in flat):
            raise InputError(f"input {spec.name!r}: its data do not fit {list(_shape(spec))}")
        flat = list(chain.from_iterable(flat))
    return flat


def _split(spec: TensorSpec, raw: bytes | memoryview, claim: Claim) -> list[bytes]:
    claim.add(min(_count(spec), len(raw) // _LENGTH.size) * 2 * _TEXT_BYTES)
    elements: list[bytes] = []
    end = 0
    while end + _LENGTH.size <= len(raw) and len(elements) < _count(spec):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(raw, end)[0]
        elements.append(bytes(raw[start:end]))
    if end != len(raw):
        raise InputError(f"input {spec.name!r}: the lengths of its strings do not fit its bytes")
    return elements
